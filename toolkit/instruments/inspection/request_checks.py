"""The output satisfies its constraint, its tools' schemas, its stop strings and its finish reason."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar import limits
from toolkit.grammar.patterns import compile_pattern
from toolkit.grammar.schema import Schema
from toolkit.grammar.validator import Validator
from toolkit.instruments.inspection.context import ChoiceContext, quote_excerpt
from toolkit.instruments.inspection.report import Fault
from toolkit.instruments.probe.checks.structured import MAX_WHITESPACE_RUN
from toolkit.tokens.reasoning import THINK_TAGS

_CONSTRAINT_CAUSE = (
    "The constraint was ignored, a keyword is not enforced, or the grammar's byte table is wrong."
)
_JSON_START = re.compile(r'\s*(?:[-\d"\[{tfn`]|\Z)')
_CONTROL_NAME = re.compile(r"<[|｜].+[|｜]>|</?s>")


def _get_validation_error(
    context: ChoiceContext, schema: Any, text: str, tool_name: str | None = None
) -> str | None:
    try:
        validator = Validator(Schema(json.dumps(schema)))
    except GrammarError as error:
        context.notes.append(f"A schema of the request was not applied: {error}")
        return None
    timeout = limits.VALIDATION_SECONDS + limits.VALIDATION_SECONDS_PER_CHARACTER * len(text)
    try:
        limits.call_with_cpu_timeout(lambda: validator.parse(text, tool_name), timeout)
    except GrammarError as error:
        return str(error)
    except TimeoutError:
        context.notes.append(f"Schema validation exceeded its timeout of {timeout:.0f} s.")
    return None


def check_calls(context: ChoiceContext) -> Iterator[Fault]:
    output, request = context.output, context.request
    tool_schemas = request.tool_schemas if request else {}
    for call in output.calls:
        if not call.name or (request and call.name not in tool_schemas):
            cause = "The name is missing or repeated in the deltas, or the model invented the tool."
            yield Fault("unknown-tool", f"A call names the unknown tool {quote_excerpt(call.name)}.", cause)
        elif call is output.calls[-1] and not output.is_complete:
            context.notes.append(f"The output ended inside or after the call to {quote_excerpt(call.name)}.")
        elif error := _get_validation_error(context, {"type": "object"}, call.arguments or "{}", call.name):
            cause = "The streaming parser repeats or drops argument text, or the model wrote invalid JSON."
            yield Fault(
                "invalid-arguments", f"{error} Its arguments are {quote_excerpt(call.arguments)}.", cause
            )
        elif error := _get_validation_error(
            context, tool_schemas.get(call.name, {}), call.arguments or "{}", call.name
        ):
            cause = "The parser converts types or strips whitespace, or the arguments are not constrained."
            yield Fault("argument-schema", error, cause)


def check_constraint(context: ChoiceContext) -> Iterator[Fault]:
    output, request = context.output, context.request
    if request is None or output.calls or request.echo or output.finish_reason is None:
        return
    text = output.text
    if text.lstrip().startswith(THINK_TAGS.open):  # no reasoning parser; the constraint applies after the tag
        text = text.partition(THINK_TAGS.close)[2].lstrip()
    is_whole = output.is_complete and not context.may_have_matched_stop
    if request.choices:
        expected = [_truncate_at_stop(context, choice).strip() for choice in request.choices]
        is_prefix = not output.is_complete and any(
            choice.startswith(text.strip().removesuffix("\ufffd")) for choice in expected
        )
        if text.strip() not in expected and not is_prefix and (text or not output.reasoning):
            message = f"The text is {quote_excerpt(text)}, not a choice such as {quote_excerpt(expected[0])}."
            yield Fault("constraint", message, _CONSTRAINT_CAUSE)
    elif request.regex is not None and is_whole:
        try:
            if not compile_pattern(request.regex).fullmatch(text, timeout=limits.VALIDATION_SECONDS):
                yield Fault(
                    "constraint",
                    f"The text {quote_excerpt(text)} does not match the regex.",
                    _CONSTRAINT_CAUSE,
                )
        except (GrammarError, TimeoutError) as error:
            context.notes.append(f"The request's regex was not applied: {error}")
    elif request.json_schema is not None:
        yield from _check_control_tokens(context)
        if (is_whole or not _JSON_START.match(text)) and (
            error_message := _get_validation_error(context, request.json_schema, text)
        ):
            yield Fault("constraint", error_message, _CONSTRAINT_CAUSE)


def _truncate_at_stop(context: ChoiceContext, text: str) -> str:
    includes_stop = bool(context.request and context.request.include_stop_str_in_output)
    ends = (text.index(stop) + len(stop) * includes_stop for stop in context.stops if stop in text)
    return text[: min(ends, default=len(text))]


def _check_control_tokens(context: ChoiceContext) -> Iterator[Fault]:
    output = context.output
    for source in context.sources if output.is_plain and output.text.lstrip()[:1] in ("{", "[", '"') else []:
        pieces = source.pieces[:-1] if output.is_complete else source.pieces
        names = (piece.decode(errors="replace") for piece in pieces)
        if name := next((n for n in names if n in source.control_names and _CONTROL_NAME.fullmatch(n)), None):
            cause = (
                "The grammar treats a control token as its literal text, so the mask allows it in a string."
            )
            yield Fault("control-token", f"The JSON contains the control token {quote_excerpt(name)}.", cause)
            return


def check_ending(context: ChoiceContext) -> Iterator[Fault]:
    output, request = context.output, context.request
    whitespace_length = len(output.text) - len(output.text.rstrip())
    if output.finish_reason == "length" and whitespace_length > MAX_WHITESPACE_RUN:
        cause = "The grammar allows unbounded whitespace between JSON tokens, and the model loops on it."
        yield Fault(
            "whitespace-loop", f"The text ends with {whitespace_length:,} whitespace characters.", cause
        )
    elif output.finish_reason == "length":
        context.notes.append("The output reached max_tokens or the context length.")
    if output.finish_reason == "tool_calls" and not output.calls:
        cause = "The tool parser detected a call and then failed to parse it."
        yield Fault("lost-call", "finish_reason is tool_calls, but there is no call.", cause)
    has_answer = output.text.strip() or output.calls
    if output.finish_reason == "stop" and output.reasoning.strip() and not has_answer:
        is_json = request and request.json_schema is not None and output.reasoning.lstrip().startswith("{")
        if is_json or not (context.stops and context.may_have_matched_stop):
            cause = (
                "The reasoning parser waits for a closing tag, which is not generated with thinking disabled."
            )
            yield Fault("answer-in-reasoning", "The response has reasoning and no content.", cause)
    if request is None:
        return
    if output.finish_reason == "stop" and not context.may_have_matched_stop:
        if output.calls and isinstance(request.tool_choice, str):  # OpenAI reports "stop" for a named tool
            cause = "The server does not update finish_reason after parsing, so clients skip the call."
            yield Fault("finish-reason", "The response has a tool call, but finish_reason is stop.", cause)
        elif not output.calls and request.tools and request.tool_choice not in ("auto", "none"):
            cause = "The server ignores tool_choice, or its parser dropped the call."
            yield Fault("lost-call", "tool_choice requires a call, and there is none.", cause)
    if request.echo:
        if isinstance(request.prompt, str) and not output.text.startswith(request.prompt):
            message = "The request sets echo, but the text does not start with the prompt."
            yield Fault("ignored-option", message, "The server accepts echo and ignores it.")
    elif not request.include_stop_str_in_output and (
        stop := next((stop for stop in request.stop if stop in output.text), None)
    ):
        cause = "Stop strings are matched only at token ends, or are ignored."
        yield Fault("stop-string", f"The text contains the stop string {quote_excerpt(stop)}.", cause)
