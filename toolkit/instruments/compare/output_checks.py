"""The stages that turn token ids into a response: the detokenizer and the parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.client.responses import parse_json
from toolkit.instruments.compare.alignment import AlignedOutput
from toolkit.instruments.compare.prompt_checks import build_excerpts, get_token_names
from toolkit.instruments.compare.results import Stage, StageResult
from toolkit.instruments.compare.target import ChatPrompt, Generation, Prompt
from toolkit.instruments.token_view import format_count, quote_token
from toolkit.output.parsing import parse_output
from toolkit.tokens import Tokenizer

_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True)
class GreedyOutput:
    prompt: Prompt | list[int]
    prompt_ids: list[int] | None  # None if the candidate's are unknown and differ from the reference's
    generation: Generation
    aligned: AlignedOutput

    @property
    def has_verified_tokens(self) -> bool:
        """Whether the candidate reported every id, or the reference confirmed an edit of them."""
        return self.aligned.is_edited or bool(self.generation.token_ids and self.generation.has_all_token_ids)

    @property
    def lacks_tokens(self) -> bool:
        """Whether fewer tokens are known than the candidate counted."""
        return len(self.aligned.ids) < (self.generation.token_count or 0)


def check_outputs(outputs: Sequence[GreedyOutput], tokenizer: Tokenizer) -> list[StageResult]:
    """The results of the stages `detokenizer` and `parser`."""
    faults: dict[Stage, StageResult] = {}
    checked_counts: dict[Stage, int] = {"detokenizer": 0, "parser": 0}
    for output in outputs:
        stage, fault = _check_output(output, tokenizer)
        if stage is not None:
            checked_counts[stage] += 1
            if fault:
                faults.setdefault(stage, fault)
    if fault := _find_broken_character(outputs):
        faults.setdefault("detokenizer", fault)
    descriptions: dict[Stage, tuple[str, str]] = {
        "detokenizer": ("the text agrees with the tokens", "no plain output has known tokens"),
        "parser": ("equal fields", "no output with token ids has reasoning or a tool call"),
    }
    return [
        faults.get(stage)
        or (
            StageResult(stage, "same", f"{agreement} in {format_count(count, 'output')}")
            if (count := checked_counts[stage])
            else StageResult(stage, "not tested", reason)
        )
        for stage, (agreement, reason) in descriptions.items()
    ]


def _check_output(output: GreedyOutput, tokenizer: Tokenizer) -> tuple[Stage | None, StageResult | None]:
    """The stage that this output tests, and any fault."""
    generation, ids = output.generation, output.aligned.ids
    if output.aligned.is_edited:
        return "detokenizer", _describe_edit(output, tokenizer)
    if not generation.has_all_token_ids or ids != generation.token_ids:
        return ("detokenizer" if ids and output.prompt_ids else None), None
    text = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")
    if isinstance(output.prompt, ChatPrompt):
        reply = parse_output(
            ids,
            tokenizer=tokenizer,
            tools=output.prompt.tools,
            prompt=output.prompt_ids,
            finish_reason="length" if generation.is_truncated else "stop",
        )
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        if not output.prompt.tools and calls:  # servers parse calls only if the request has tools
            return None, None
        expected = Generation(reply.text, reply.reasoning, calls)
        if generation.reasoning or generation.tool_calls or _normalize(reply.text) != _normalize(text):
            # Servers differ in how they return a call that max_tokens truncates.
            if generation.is_truncated and output.prompt.tools:
                return None, None
            return "parser", _compare_fields(expected, generation)
    if _normalize(text) == _normalize(generation.text):
        return "detokenizer", None
    detail = (
        f"the {'streamed ' * generation.is_streamed}text is not the decoding of the candidate's own tokens"
    )
    names = get_token_names(ids, tokenizer)
    for index in range(len(ids)):
        if _normalize(tokenizer.decode(ids[:index] + ids[index + 1 :])) == _normalize(generation.text):
            detail = (
                f"the {'streamed ' * generation.is_streamed}text lacks the token {quote_token(names[index])}"
            )
            break
    return "detokenizer", _describe_texts("detokenizer", detail, text, generation.text)


def _describe_edit(output: GreedyOutput, tokenizer: Tokenizer) -> StageResult:
    aligned = output.aligned
    names = get_token_names(aligned.ids, tokenizer)
    index = min(aligned.dropped_indices + aligned.doubled_indices)
    is_dropped = index in aligned.dropped_indices
    received = names[:index] + [names[index]] * (0 if is_dropped else 2) + names[index + 1 :]
    subject = "stream" if output.generation.is_streamed else "response"
    detail = f"the {subject} {'lacks' if is_dropped else 'repeats'} the token {quote_token(names[index])}"
    return StageResult("detokenizer", "differs", detail, {}, *build_excerpts(names, received))


def _find_broken_character(outputs: Sequence[GreedyOutput]) -> StageResult | None:
    """Without token ids, only the unstreamed text shows that a U+FFFD in the stream is a fault."""
    for streamed in (output for output in outputs if output.generation.is_streamed):
        text = streamed.generation.text
        prefix, replacement, _ = _normalize(text).partition("\ufffd")
        for other in (output.generation.text for output in outputs if output.prompt == streamed.prompt):
            following = other.strip().removeprefix(prefix)[:1]
            if (
                replacement
                and other.strip().startswith(prefix)
                and not following.isascii()
                and following != "\ufffd"
            ):
                detail = f"the stream replaces the character {quote_token(following)} with U+FFFD"
                return _describe_texts("detokenizer", detail, other, text)
    return None


def _compare_fields(expected: Generation, received: Generation) -> StageResult | None:
    def parse_calls(generation: Generation) -> list[tuple[str, Any]]:
        return [(name, parse_json(arguments, arguments)) for name, arguments in generation.tool_calls]

    if parse_calls(expected) != parse_calls(received):
        texts = [" ".join(map(" ".join, item.tool_calls)) for item in (expected, received)]
        return _describe_texts(
            "parser", "the tool calls differ from those in the candidate's own tokens", *texts
        )
    if expected.reasoning.strip() and not received.reasoning.strip():
        detail = "the candidate does not separate the reasoning from the content"
        return _describe_texts("parser", detail, expected.text, received.text)
    for name, texts in (
        ("reasoning", [expected.reasoning, received.reasoning]),
        ("content", [expected.text, received.text]),
    ):
        if _normalize(texts[0]) != _normalize(texts[1]):
            return _describe_texts(
                "parser", f"the {name} differs from that in the candidate's own tokens", *texts
            )
    return None


def _describe_texts(stage: Stage, detail: str, expected: str, received: str) -> StageResult:
    return StageResult(
        stage, "differs", detail, {}, *build_excerpts(_WORD.findall(expected), _WORD.findall(received))
    )


def _normalize(text: str) -> str:
    """Servers differ in outer whitespace, and in how they return a truncated last character."""
    return text.rstrip("\ufffd").strip()
