"""The text, the token ids and the logprob entries describe the same output."""

import math
import re
from collections.abc import Iterator
from itertools import accumulate

from toolkit.client.responses import parse_json
from toolkit.instruments.hold_back import infer_hold_back
from toolkit.instruments.inspection.context import ChoiceContext, TokenSource, quote_excerpt
from toolkit.instruments.inspection.report import Fault
from toolkit.instruments.probe.checks.logprobs import LOGPROB_TOLERANCE, matches_top_logprobs
from toolkit.output.records import Reply

PLACEHOLDER_LOGPROB = -9999
# llama.cpp's grammar for response_format allows a code fence, which its parser removes.
_JSON_FENCE = re.compile(r"\A```(?:json)?\s*(?=[\[{]|\Z)(.*?)`{0,3}\Z", re.DOTALL)
_REPLACEMENT_RUN = re.compile("\ufffd+")


def check_tokens(context: ChoiceContext) -> Iterator[Fault]:
    """The ids are checked first. If they match the text, a mismatch can only be in the logprobs."""
    for source in context.sources:
        if fault := next(_compare_output(context, source), None):
            if source is not context.sources[0] and fault.kind != "logprob-bytes":
                cause = "The token ids match the text, so logprob entries were dropped or mislabeled."
                fault = Fault("logprob-tokens", fault.message, cause)
            yield fault
            return
    yield from _check_chunk_boundaries(context)


def _compare_output(context: ChoiceContext, source: TokenSource) -> Iterator[Fault]:
    output = context.output
    replies = [reply for _, reply in context.iter_parses(source.raw_text)] if output.is_chat else []
    if output.is_plain:
        fault = _compare_text(context, source, "text", output.text, source.raw_text)
        # A server may omit the reasoning on request. A lost call is reported by `check_lost_calls`.
        if fault and not any(reply.text.strip() == output.text.strip() for reply in replies):
            yield fault
        return
    shape = (bool(output.reasoning.strip()), len(output.calls))
    candidates = [
        list(_compare_reply(context, source, reply))
        for reply in replies
        if (bool(reply.reasoning.strip()), len(reply.tool_calls)) == shape and not reply.error
    ]
    if candidates:
        yield from min(candidates, key=len)
        return
    # The markup is unknown, so the fields can only be searched for.
    for name, text in (("reasoning", output.reasoning), ("text", output.text)):
        is_found = _normalize_text(source, text).strip() in _normalize_text(source, source.raw_text)
        if not is_found and (fault := _compare_text(context, source, name, text, source.raw_text)):
            yield fault


def _compare_reply(context: ChoiceContext, source: TokenSource, reply: Reply) -> Iterator[Fault]:
    output = context.output
    for name, text, expected in (
        ("reasoning", output.reasoning, reply.reasoning),
        ("text", output.text, reply.text),
    ):
        if fault := _compare_text(context, source, name, text, expected):
            yield fault
    for call, expected_call in zip(output.calls, reply.tool_calls, strict=True):
        # Without the tools' schemas, the type of an argument that is written as raw text is unknown.
        is_comparable = context.request is not None or expected_call.arguments in source.raw_text
        arguments, expected_arguments = parse_json(call.arguments), parse_json(expected_call.arguments)
        if is_comparable and None not in (arguments, expected_arguments) and arguments != expected_arguments:
            yield Fault(
                "changed-arguments",
                f"The call to {quote_excerpt(call.name)} has the arguments {quote_excerpt(call.arguments)}, "
                f"but the {source.name} spell {quote_excerpt(expected_call.arguments)}.",
                "The tool parser converts types or strips whitespace.",
            )


def _normalize_text(source: TokenSource, text: str) -> str:
    """Decoders differ in how many U+FFFD replace invalid bytes."""
    return _REPLACEMENT_RUN.sub("\ufffd", source.remove_control_names(text))


def _compare_text(
    context: ChoiceContext, source: TokenSource, field: str, text: str, expected: str
) -> Fault | None:
    output, request = context.output, context.request
    text, expected = (_normalize_text(source, item) for item in (text, expected))
    if text == expected:
        return None
    if output.is_chat:  # parsers strip the whitespace around each field
        text, expected = text.strip(), expected.strip()
        if not text.startswith("`") and (request is None or request.json_schema is not None):
            expected = _JSON_FENCE.sub(r"\1", expected).strip()
    elif source.pieces[0][:1] and source.pieces[0][0] & 0xC0 == 0x80:  # the prompt ends inside a character
        text, expected = text[1:], expected[1:]
    if not output.is_complete:  # the last character may be incomplete
        text, expected = text.removesuffix("\ufffd"), expected.removesuffix("\ufffd")
    may_echo = not output.is_chat and (request is None or request.echo)
    if text == expected or (may_echo and text.endswith(expected)):
        return None
    if output.finish_reason is None and expected.startswith(text):  # the rest was still held back
        return None
    if context.may_have_matched_stop and _is_truncated_at_stop(context, text, expected):
        return None
    return _describe_mismatch(source, field, text, expected)


def _is_truncated_at_stop(context: ChoiceContext, text: str, expected: str) -> bool:
    if text.startswith(expected):  # llama.cpp omits every token that overlaps the stop string
        return True
    if not expected.startswith(text):
        return False
    # llama.cpp truncates the last entry too, so the stop string may be missing from the tokens.
    remainder = expected[len(text) :]
    return not context.stops or any(
        text.endswith(stop) or remainder.lstrip().startswith(stop.lstrip()) for stop in context.stops
    )


def _count_common_prefix(first: str, second: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _describe_mismatch(source: TokenSource, field: str, text: str, expected: str) -> Fault:
    offset = _count_common_prefix(text, expected)
    suffix_length = _count_common_prefix(text[offset:][::-1], expected[offset:][::-1])
    extra, missing = (
        text[offset : len(text) - suffix_length],
        expected[offset : len(expected) - suffix_length],
    )
    location = f"At character {offset:,}, the {field}"
    difference = (
        f"{location} has {quote_excerpt(extra)}, but the {source.name} spell {quote_excerpt(missing)}."
    )
    if extra.startswith("\ufffd") and missing:
        cause = "Each token is decoded separately, so a character that spans several tokens becomes U+FFFD."
        return Fault("broken-character", difference, cause)
    if missing.startswith("\ufffd") and extra and source.name == "logprob entries":
        cause = "A token's bytes are encoded from its decoded string, in which a partial character is U+FFFD."
        return Fault("logprob-bytes", difference, cause)
    if not extra:
        # A deletion is ambiguous where it repeats its context, so it is moved back to a word's start.
        if offset and missing[-1] == text[offset - 1] == " ":
            missing, location = " " + missing[:-1], f"At character {offset - 1:,}, the {field}"
        cause = "The detokenizer or a parser discards a delta, or held-back text is never flushed."
        if offset == 0 and missing.isspace():
            cause = (
                "The completion is decoded without its prompt, or stripped, which removes its leading space."
            )
        return Fault(
            "dropped-text",
            f"{location} lacks {quote_excerpt(missing)}, which is in the {source.name}.",
            cause,
        )
    if not missing:
        if text[:offset].endswith(extra):
            cause = "A delta is sent twice: the detokenizer's or a parser's offset did not advance."
            return Fault(
                "doubled-text", f"{location} repeats {quote_excerpt(extra)}, unlike the {source.name}.", cause
            )
        cause = (
            "The text includes part of the prompt or of a stop string, or tokens are missing from the list."
        )
        return Fault(
            "extra-text", f"{location} has {quote_excerpt(extra)}, which is not in the {source.name}.", cause
        )
    cause = (
        "The detokenizer uses another id-to-bytes table, the text is rewritten, or the tokenizer is wrong."
    )
    return Fault("changed-text", difference, cause)


def _check_chunk_boundaries(context: ChoiceContext) -> Iterator[Fault]:
    output = context.output
    chunk_texts = [chunk.text for chunk in output.chunks if chunk.text]
    if len(chunk_texts) < 2 or not (context.sources and output.is_plain):
        return
    source = context.sources[0]
    pieces = [piece for piece in source.pieces if piece.decode(errors="replace") not in source.control_names]
    if not b"".join(pieces).decode(errors="replace").startswith(output.text):
        return
    # Counting lead bytes counts characters, also in a token that holds part of one.
    token_ends = set(accumulate(sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces))
    chunk_ends = set(accumulate(map(len, chunk_texts[:-1])))
    if "\ufffd" not in output.text and (
        hold_back := infer_hold_back(chunk_ends, token_ends, max(map(len, context.stops), default=1) - 1)
    ):
        yield Fault(
            "split-tokens",
            f"The stream always holds back {hold_back} characters, so its chunks end inside tokens.",
            "With a stop list, the server holds back a fixed number of characters instead of whole tokens.",
        )


def check_logprobs(context: ChoiceContext) -> Iterator[Fault]:
    output, request = context.output, context.request
    if not output.entries:
        if request and request.logprobs is not False and (output.text or output.calls):
            cause = "The server ignores the option, or a parser sends its deltas without their logprobs."
            yield Fault("missing-logprobs", "The request asks for logprobs, and there are none.", cause)
        return
    has_top_logprobs = any(entry.top_logprobs for entry in output.entries)
    for index, entry in enumerate(output.entries):
        subject = f"Logprob entry {index:,} ({quote_excerpt(entry.token)})"
        if index == 0 and entry.logprob is None and not output.is_chat:  # the first token of an echoed prompt
            continue
        for logprob in (candidate.logprob for candidate in (entry, *entry.top_logprobs)):
            if logprob is None or not -math.inf < logprob <= LOGPROB_TOLERANCE:
                cause = "A masked token has a logprob of negative infinity, or the logits contain NaN."
                yield Fault("invalid-logprob", f"{subject} has a logprob of {logprob}.", cause)
                return
        # llama.cpp replaces an entry's bytes with the text that it sends, and keeps the token's id.
        is_listed = entry.id is not None and any(top.logprob == entry.logprob for top in entry.top_logprobs)
        is_placeholder = entry.logprob == PLACEHOLDER_LOGPROB or has_top_logprobs
        if (is_placeholder and not entry.top_logprobs) or not (is_listed or matches_top_logprobs(entry)):
            message = (
                f"{subject} has the logprob {entry.logprob}, and its top_logprobs are missing or disagree."
            )
            cause = "Detokenization skips control tokens, so token strings and logprobs become misaligned."
            yield Fault("misaligned-logprobs", message, cause)
            return
