"""A captured response, with the deltas of each choice joined."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Annotated, Any

from pydantic import AliasChoices, Field, ValidationError

from toolkit.client import responses as wire
from toolkit.errors import RequestError
from toolkit.instruments.inspection.capture import Capture
from toolkit.output.records import ToolCall


class Entry(wire.LogprobEntry):
    id: int | None = None  # llama.cpp only


class _Logprobs(wire.Logprobs):
    content: list[Entry] = Field(default_factory=list)  # type: ignore[assignment]
    tokens: list[str] = Field(default_factory=list)
    byte_lists: list[list[Annotated[int, Field(ge=0, le=255)]]] = Field(default_factory=list, alias="bytes")

    def iter_entries(self) -> Iterator[Entry]:
        """The chat format's entries, also for the parallel lists of the completions format."""
        yield from self.content
        for token, logprob, values in zip_longest(self.tokens, self.token_logprobs, self.byte_lists):
            yield Entry.model_validate({"token": token, "logprob": logprob, "bytes": values})


class _ToolCall(wire.ToolCall):
    index: int | None = None


class _Delta(wire.Delta):
    tool_calls: list[_ToolCall] = Field(default_factory=list)  # type: ignore[assignment]


class _Choice(wire.Choice):
    index: int = 0
    delta: _Delta = Field(default_factory=_Delta, validation_alias=AliasChoices("delta", "message"))
    logprobs: _Logprobs = Field(default_factory=_Logprobs)
    stop_reason: str | int | None = Field(None, validation_alias=AliasChoices("stop_reason", "matched_stop"))
    token_ids: list[int] = Field(default_factory=list)
    prompt_token_ids: list[int] = Field(default_factory=list)


class _Document(wire.ResponseModel):
    choices: list[_Choice]
    usage: wire.Usage | None = None
    prompt_token_ids: list[int] = Field(default_factory=list)


@dataclass
class Output:
    """One choice of the response."""

    index: int
    chunks: list[_Choice] = field(default_factory=list)

    @cached_property
    def is_chat(self) -> bool:
        return any("delta" in chunk.model_fields_set for chunk in self.chunks)

    @cached_property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    @cached_property
    def reasoning(self) -> str:
        return "".join(chunk.delta.reasoning for chunk in self.chunks)

    @cached_property
    def calls(self) -> list[ToolCall]:
        functions_by_index: dict[int, list[wire.FunctionCall]] = {}
        for chunk in self.chunks:
            for call in chunk.delta.tool_calls:
                index = call.index
                if index is None:  # a name starts the next call
                    index = max(len(functions_by_index) - (not call.function.name), 0)
                functions_by_index.setdefault(index, []).append(call.function)
        return [
            ToolCall(
                index, "", "".join(part.name for part in parts), "".join(part.arguments for part in parts)
            )
            for index, parts in functions_by_index.items()
        ]

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for chunk in self.chunks for entry in chunk.logprobs.iter_entries()]

    @cached_property
    def token_ids(self) -> list[int]:
        if token_ids := [token_id for chunk in self.chunks for token_id in chunk.token_ids]:
            return token_ids
        parts = [entry.token.partition("token_id:") for entry in self.entries]
        is_id_format = all(
            not prefix and digits.isdecimal() and len(digits) < 10 for prefix, _, digits in parts
        )
        return [int(digits) for _, _, digits in parts] if is_id_format else []

    @cached_property
    def finish_reason(self) -> str | None:
        return next((chunk.finish_reason for chunk in reversed(self.chunks) if chunk.finish_reason), None)

    @cached_property
    def stop_string(self) -> str | None:
        """The stop string that the server reports to have matched."""
        return next((chunk.stop_reason for chunk in self.chunks if isinstance(chunk.stop_reason, str)), None)

    @property
    def is_complete(self) -> bool:
        return self.finish_reason in ("stop", "tool_calls")

    @property
    def is_plain(self) -> bool:
        """Whether no parser moved part of the output out of the text."""
        return not (self.reasoning or self.calls)


@dataclass
class Response:
    capture: Capture
    outputs: list[Output] = field(default_factory=list)
    usages: list[wire.Usage] = field(default_factory=list)
    prompt_ids: list[int] = field(default_factory=list)
    errors: list[tuple[int, str]] = field(default_factory=list)  # each with its line number


def build_response(capture: Capture) -> Response:
    response, outputs = Response(capture), dict[int, Output]()
    for line_number, raw_document in capture.documents:
        if _is_error(raw_document, capture):
            response.errors.append((line_number, wire.get_error_message(raw_document)))
            continue
        try:
            document = _Document.model_validate(raw_document)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "the document"
            raise RequestError(
                f"Line {line_number} of the capture is not a chat or completion response: "
                f"{location}: {first_error['msg']}."
            ) from None
        response.usages += [document.usage] if document.usage else []
        response.prompt_ids = response.prompt_ids or document.prompt_token_ids
        for choice in document.choices:
            outputs.setdefault(choice.index, Output(choice.index)).chunks.append(choice)
            response.prompt_ids = response.prompt_ids or choice.prompt_token_ids
    response.outputs = [outputs[index] for index in sorted(outputs)]
    return response


def _is_error(document: Any, capture: Capture) -> bool:
    return isinstance(document, dict) and bool(
        document.get("error") or document.get("object") == "error" or (capture.status or 200) >= 400
    )
