"""The benchmark's requests. Each index gives a different prompt, so no whole prompt hits a prefix cache."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from toolkit.client.request_fields import build_object_schema
from toolkit_data import DATA

Schema = dict[str, Any]

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRACT = json.loads((DATA / "workloads/extract.json").read_text(encoding="utf-8"))
PERSON: Schema = EXTRACT["schema"]
DEPARTMENTS: list[str] = PERSON["properties"]["department"]["enum"]


@dataclass(frozen=True)
class BenchmarkRequest:
    """A chat with at most one constraint. Without one, it generates exactly `max_tokens` tokens."""

    system: str
    user: str
    max_tokens: int
    schema: Schema | None = None
    tool_schema: Schema | None = None  # the parameters of the only tool, which must be called
    sampling_params: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.user}]

    @property
    def is_unconstrained(self) -> bool:
        return self.schema is None and self.tool_schema is None

    @property
    def options(self) -> dict[str, Any]:
        """The options that have the same name in our Python API and in OpenAI's API."""
        options = {"max_tokens": self.max_tokens, **self.sampling_params}
        if self.is_unconstrained:
            options["ignore_eos"] = True
        if self.template_kwargs:
            options["chat_template_kwargs"] = self.template_kwargs
        if self.tool_schema is not None:
            function = {
                "name": "add_person",
                "description": "Add a person to the directory.",
                "parameters": self.tool_schema,
            }
            tools = [{"type": "function", "function": function}]
            options |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        return options


Workload = Callable[[int], BenchmarkRequest]


def get_paragraph(index: int) -> str:
    epoch, offset = divmod(index, len(EXTRACT["paragraphs"]))
    return (f"Record {epoch}. " if epoch else "") + str(EXTRACT["paragraphs"][offset])


def extract(index: int) -> BenchmarkRequest:
    """Build the request that extracts a `PERSON` from paragraph `index`.

    >>> extract(0).schema == PERSON
    True
    """
    return BenchmarkRequest(EXTRACT["system"], get_paragraph(index), 160, schema=PERSON)


def classify(index: int) -> BenchmarkRequest:
    """Servers have no common field for choices, but all accept an enum. Some wrap it in a code fence."""
    schema = {"type": "string", "enum": DEPARTMENTS}
    return BenchmarkRequest(
        "Name the department in which this person works.", get_paragraph(index), 16, schema=schema
    )


def build_tool_call_request(index: int) -> BenchmarkRequest:
    schema = build_object_schema(
        **{name: PERSON["properties"][name] for name in ("name", "age", "city", "department")}
    )
    return BenchmarkRequest(
        "Add the person described by the user.", get_paragraph(index), 96, tool_schema=schema
    )


def build_long_strings_request(index: int) -> BenchmarkRequest:
    schema = build_object_schema(story={"type": "string"}, moral={"type": "string"})
    return BenchmarkRequest(
        "Write a long story about this person, and its moral, as JSON.",
        get_paragraph(index),
        96,
        schema=schema,
    )


def build_chat_request(index: int) -> BenchmarkRequest:
    topic = get_paragraph(index).split(" and has ")[0]
    return BenchmarkRequest("Write a long story about this person.", f"{index}. {topic}.", 96)


def build_sampling_request(index: int) -> BenchmarkRequest:
    sampling_params = {"temperature": 0.8, "top_p": 0.9, "seed": index, "logprobs": 5}
    return replace(build_chat_request(index), sampling_params=sampling_params)


def create_prefill_workload(paragraph_count: int, max_tokens: int) -> Workload:
    def build_request(index: int) -> BenchmarkRequest:
        text = "\n".join(get_paragraph(index + offset) for offset in range(paragraph_count))
        return BenchmarkRequest("Summarise these people.", f"File {index}.\n{text}", max_tokens)

    return build_request


def create_schema_workload(schemas: Sequence[Schema]) -> Workload:
    """Each request uses the next of `schemas`, so its latency includes grammar compilation."""

    def build_request(index: int) -> BenchmarkRequest:
        schema = schemas[index % len(schemas)]
        return BenchmarkRequest("Describe this person as JSON.", get_paragraph(index), 96, schema=schema)

    return build_request


WORKLOADS: dict[str, Workload] = {
    "extract": extract,
    "classify": classify,
    "tools": build_tool_call_request,
    "long-strings": build_long_strings_request,
    "chat": build_chat_request,
    "sampling": build_sampling_request,
    "prefill": create_prefill_workload(5, max_tokens=1),  # about 500 tokens
    "long-prompt": create_prefill_workload(43, max_tokens=16),  # about 4,000 tokens
}
