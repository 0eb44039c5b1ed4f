"""Measure, over a dataset, where a JSON schema's mask overrides the model."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from toolkit.client.responses import parse_json
from toolkit.errors import RequestError
from toolkit.grammar import Grammar, compile_grammar
from toolkit.instruments.distortion.advice import suggest_change
from toolkit.instruments.distortion.report import Distortion, Occurrence
from toolkit.instruments.grammar.overrides import OVERRIDE_THRESHOLD, Lexeme, Override, find_overrides
from toolkit.instruments.grammar.probabilities import split_reply
from toolkit.instruments.grammar.records import Step
from toolkit.instruments.grammar.trace import DEFAULT_MAX_TOKENS, prepare_request, trace_grammar
from toolkit.tokens.table import TokenTable

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine
    from toolkit.engine.options import SamplingKwargs

MAX_CONTINUATION_TOKENS = 24  # for a preferred value
BATCH_SIZE = 16  # prompts; a batch is scored while its KV blocks are still in the prefix cache
_UNSUPPORTED_OPTIONS = {"n", "tools", "choices", "regex", "grammar", "grammar_backend", "stop"}
_UNQUOTED_VALUE = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?|true|false|null")
_LEADING_VALUE = re.compile(r'[\s,:]*("(?:[^"\\\n]|\\.)*"?|[^\s,\]}]+|[\]}])')


def measure_distortion(
    engine: "Engine",
    prompts: Iterable[Any],
    *,
    json_schema: Any,
    backend: str = "llguidance",
    **options: "Unpack[SamplingKwargs]",
) -> Distortion:
    """Generate a reply to each prompt under `json_schema`, and report what the mask removed, by JSON path.

    Args:
        engine: The model.
        prompts: Each is a user's text, a list of messages, or the ids of a raw prompt.
        json_schema: A JSON Schema or a Pydantic model.
        backend: "llguidance" or "xgrammar".
        **options: Request options. The defaults are `temperature=0` and `max_tokens=512`.

    Returns:
        A report with the `paths`, each with the model's preferred values and a suggested change.

    Example:
        import toolkit as tk

        schema = {"type": "object", "properties": {"price": {"type": "integer"}}, "required": ["price"]}
        report = tk.measure_distortion(engine, ["Write as JSON: the price is 4.75."], json_schema=schema)
        print(report.finding)
    """
    if not hasattr(engine, "with_seams"):  # not isinstance: importing Engine would import torch
        raise RequestError(f"engine must be an Engine, not {type(engine).__name__}.")
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise RequestError("prompts must be a list of prompts.")
    if not (prompt_list := list(prompts)):
        raise RequestError("prompts is empty.")
    if json_schema is None:
        raise RequestError("json_schema is required.")
    if unsupported := options.keys() & _UNSUPPORTED_OPTIONS:
        raise RequestError(
            f"{min(unsupported)} is not supported: each prompt gets one reply under json_schema."
        )
    request_options = {"temperature": 0, "max_tokens": DEFAULT_MAX_TOKENS, **options}
    request_options |= {"json_schema": json_schema, "grammar_backend": backend}
    requests = [prepare_request(engine, prompt, request_options) for prompt in prompt_list]
    grammar = compile_grammar(engine.tokenizer, json_schema=json_schema, backend=backend)

    texts: list[str] = []
    occurrences: list[Occurrence] = []
    unfinished: list[int] = []
    for start in range(0, len(requests), BATCH_SIZE):
        batch = requests[start : start + BATCH_SIZE]
        measurements: list[_Measurement] = []
        for index, (request, reply) in enumerate(zip(batch, engine.run(batch), strict=True), start):
            context_ids, tokens = split_reply(request, reply)
            ids = [token.id for token in tokens]
            trace = trace_grammar(
                engine, prompt=context_ids, ids=ids, json_schema=json_schema, backend=backend
            )
            texts.append(trace.text)
            unfinished += [index] * (reply.finish_reason != "stop")
            measurements += _measure_reply(index, context_ids, trace.steps, engine.table)
        _fill_preferred_values(engine, measurements)
        occurrences += [_build_occurrence(item, grammar) for item in _drop_quoting(measurements)]
    return Distortion(texts, occurrences, unfinished)


@dataclass
class _Measurement:
    """What the mask removed at one lexeme of one reply."""

    prompt_index: int
    text: bytes  # the whole reply
    lexeme: Lexeme
    opens_quote: bool
    removed: float
    prefix_ids: list[int] | None = None  # above the threshold: the ids up to the preferred token, inclusive
    first_bytes: bytes = b""  # the part of the preferred value that `prefix_ids` contain
    preferred: str | None = None

    @property
    def actual(self) -> str:
        return self.text[self.lexeme.start : self.lexeme.end].decode(errors="replace").rstrip(": ")


def _measure_reply(
    index: int, context_ids: list[int], steps: list[Step], table: TokenTable
) -> Iterator[_Measurement]:
    text = b"".join(step.bytes for step in steps)
    groups: dict[tuple[Lexeme, bool], list[Override]] = {}
    for override in find_overrides(steps, table):
        groups.setdefault((override.lexeme, override.opens_quote), []).append(override)
    for (lexeme, opens_quote), overrides in groups.items():
        removed = 1 - math.prod(1 - override.probability for override in overrides)
        measurement = _Measurement(index, text, lexeme, opens_quote, removed)
        if removed > OVERRIDE_THRESHOLD:
            largest = max(overrides, key=lambda override: override.probability)
            ids = [*(step.id for step in steps[: largest.step]), largest.token_id]
            measurement.prefix_ids = context_ids + ids
            prefix = b"".join(table.rows[token_id] for token_id in ids)
            measurement.first_bytes = _skip_prefix(prefix, text[: lexeme.start])
        yield measurement


def _drop_quoting(measurements: list[_Measurement]) -> Iterator[_Measurement]:
    """A masked opening quote counts only if the string would hold another value, not already reported."""
    overridden = {
        (item.prompt_index, item.lexeme) for item in measurements if item.preferred and not item.opens_quote
    }
    for item in measurements:
        # "4.75" and "4.75 dollars" both hold 4.75.
        values = map(parse_json, _UNQUOTED_VALUE.findall(item.preferred or ""))
        is_other_value = item.preferred is not None and parse_json(item.actual) not in values
        if not item.opens_quote or (is_other_value and (item.prompt_index, item.lexeme) not in overridden):
            yield item


def _build_occurrence(item: _Measurement, grammar: Grammar) -> Occurrence:
    path = re.sub(r"\[\d+\]", "[*]", item.lexeme.path)
    if item.actual in (",", "}", "]"):  # the container's path, not its last member's
        path = re.sub(r"(\.\w+|\[\*\]|\['[^']*'\])\Z", "", path)
    category = "value" if item.lexeme.is_value else "structure"
    suggestion = (
        None if item.preferred is None else suggest_change(grammar, item.text, item.lexeme, item.preferred)
    )
    return Occurrence(
        item.prompt_index, path, category, item.removed, item.actual, item.preferred, suggestion
    )


def _skip_prefix(text: bytes, prefix: bytes) -> bytes:
    """The rest of `text` after `prefix`, from which it may differ in whitespace."""
    remaining_count, offset = len(b"".join(prefix.split())), 0
    while remaining_count and offset < len(text):
        remaining_count -= not text[offset : offset + 1].isspace()
        offset += 1
    return text[offset:]


def _fill_preferred_values(engine: "Engine", measurements: list[_Measurement]) -> None:
    """Complete each overridden lexeme greedily, with no mask."""
    items = [(item, item.prefix_ids) for item in measurements if item.prefix_ids]
    requests = [engine.prepare(ids, temperature=0, max_tokens=MAX_CONTINUATION_TOKENS) for _, ids in items]
    for (item, _), reply in zip(items, engine.run(requests), strict=True):
        text = (item.first_bytes + b"".join(token.bytes for token in reply.tokens)).decode(errors="replace")
        try:
            _, length = json.JSONDecoder().raw_decode(text.lstrip())
            item.preferred = text.lstrip()[:length]
        except ValueError:
            item.preferred = match[1] if (match := _LEADING_VALUE.match(text)) else text.strip()
