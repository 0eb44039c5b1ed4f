"""The text has no markup, token notation or broken characters, and no tool call was lost."""

import re
from collections.abc import Iterator

from toolkit.instruments.inspection.context import (
    CALL_MARKERS,
    EOS_TEXTS,
    MARKER_PATTERN,
    ChoiceContext,
    quote_excerpt,
)
from toolkit.instruments.inspection.report import Fault
from toolkit.tokens.reasoning import MISTRAL_THINK_TAGS, THINK_TAGS

# Ġ and Ċ are Maltese capitals, and ▁ draws charts, so each must follow a lowercase letter or punctuation.
_TOKEN_NOTATION = re.compile(r"[a-z,.:!?](?:[Ġ▁][A-Za-z0-9]|Ċ)|<0x[0-9A-F]{2}>")
_CALL_WITHOUT_MARKER = re.compile(
    r'<function=([\w.-]{1,64})>|\{\s*"name":\s*"([\w.-]{1,64})",\s*"(?:arguments|parameters)":'
)


def check_lost_calls(context: ChoiceContext) -> Iterator[Fault]:
    if not context.allows_calls:
        return
    output = context.output
    if fault := _find_unparsed_call(context):
        yield fault
        return
    if not output.calls and not output.text.strip() and output.is_complete:
        for name, reply in context.iter_parses(output.reasoning):
            if reply.tool_calls:
                message = (
                    f"The reasoning contains a {name} call to {quote_excerpt(reply.tool_calls[0].name)}."
                )
                cause = "The model did not close its reasoning, and the tool parser reads only the content."
                yield Fault("call-in-reasoning", message, cause)
                return
    for source in context.sources[:1]:
        for name, reply in context.iter_parses(source.raw_text):
            if reply.finish_reason == "tool_calls" and len(reply.tool_calls) > len(output.calls):
                message = (
                    f"The {source.name} spell a {name} call to {quote_excerpt(reply.tool_calls[-1].name)}, "
                    "which the response lacks."
                )
                yield Fault(
                    "lost-call", message, "The tool parser consumed the call's text and returned no call."
                )
                return


def _find_unparsed_call(context: ChoiceContext) -> Fault | None:
    text = context.output.text
    parses = [(name, reply) for name, reply in context.iter_parses(text) if reply.tool_calls or reply.error]
    if parses:
        name, reply = max(
            parses, key=lambda item: (item[1].finish_reason == "tool_calls", len(item[1].tool_calls))
        )
        if reply.finish_reason == "tool_calls":
            message = (
                f"The text contains an unparsed {name} call to {quote_excerpt(reply.tool_calls[0].name)}."
            )
            return Fault(
                "unparsed-call", message, f"The server has no tool parser, or not the one for {name}."
            )
        if context.output.finish_reason == "length":
            context.notes.append("The output reached max_tokens inside a tool call.")
            return None
        cause = (
            "The model wrote invalid markup or JSON, and the parser returned it as text; use strict tools."
        )
        return Fault("malformed-call", f"The text contains a malformed {name} call.", cause)
    tool_schemas = context.request.tool_schemas if context.request else {}
    for match in _CALL_WITHOUT_MARKER.finditer(text):
        if (tool_name := match[1] or match[2]) in tool_schemas and context.output.is_complete:
            cause = (
                "The model omitted the call's opening marker, or the detokenizer removed it before parsing."
            )
            return Fault(
                "unparsed-call", f"The text contains an unparsed call to {quote_excerpt(tool_name)}.", cause
            )
    return None


def check_markers(context: ChoiceContext) -> Iterator[Fault]:
    output, request = context.output, context.request
    if request and not request.skip_special_tokens:
        return
    has_call = any(reply.tool_calls or reply.error for _, reply in context.iter_parses(output.text))
    expected_markers = set(CALL_MARKERS if has_call or not context.allows_calls else ())
    for tags in (THINK_TAGS, MISTRAL_THINK_TAGS):  # a server need not have a reasoning parser
        if not output.reasoning and output.text.lstrip().startswith(tags.open):
            expected_markers |= set(tags)
    expected_markers |= {"</s>"} if "<s>" in output.text else set()  # an HTML element
    for marker in dict.fromkeys(MARKER_PATTERN.findall(output.text)):
        is_expected = marker in expected_markers or (not output.is_chat and marker not in EOS_TEXTS)
        if is_expected or _is_literal_text(context, marker):
            continue
        cause = "A parser missed the marker: it is the wrong parser, or the marker was split across deltas."
        if marker in EOS_TEXTS:
            cause = "The token is not among the server's EOS ids, or special tokens are not skipped."
        elif marker == THINK_TAGS.close and not output.reasoning:
            cause = "The chat template opened the reasoning, and the server has no reasoning parser for that."
        yield Fault("leaked-marker", f"The text contains the marker {quote_excerpt(marker)}.", cause)
        return


def _is_literal_text(context: ChoiceContext, text: str) -> bool:
    """Whether the model spelled `text` with ordinary tokens, or may be quoting the request."""
    if (request := context.request) and any(
        text in str(item)
        for item in (request.messages[-1:], request.prompt, request.choices, request.json_schema)
    ):
        return True
    if not (context.id_source and context.tokenizer and text in context.id_source.raw_text):
        return False
    marker_id = context.tokenizer.marker_id(text)
    return (
        marker_id not in context.output.token_ids if marker_id is not None else not context.output.reasoning
    )


def check_characters(context: ChoiceContext) -> Iterator[Fault]:
    output = context.output
    text = MARKER_PATTERN.sub(
        "", "\n".join([output.reasoning, *(call.arguments for call in output.calls), output.text])
    )
    if (match := _TOKEN_NOTATION.search(text)) and not _is_literal_text(context, match[0]):
        message = f"The output contains token notation: {quote_excerpt(text[match.start() :])}."
        cause = "Vocabulary strings are concatenated without the tokenizer's decoder, or with the wrong one."
        yield Fault("token-notation", message, cause)
    # With tokens, `check_tokens` decides whether the model generated invalid UTF-8.
    has_token_bytes = context.id_source or (
        context.logprob_source and "\ufffd".encode() not in b"".join(context.logprob_source.pieces)
    )
    is_biased = context.request and context.request.logit_bias
    if "\ufffd" in (text if output.is_complete else text.rstrip("\ufffd")) and not (
        has_token_bytes or is_biased
    ):
        cause = (
            "Each token is decoded separately, or the model generated invalid UTF-8; token ids would tell."
        )
        yield Fault("broken-character", "The output contains U+FFFD, the replacement character.", cause)
