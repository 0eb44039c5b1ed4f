"""`parse_output`: the engine's parser, applied to a finished output without a model."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Literal

from toolkit.errors import RequestError
from toolkit.output.logprobs import describe_token
from toolkit.output.parser import ReplyParser
from toolkit.output.records import Chunk, Reply, join_chunks
from toolkit.output.stream import ReplyStream
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.dialect import detect_layout, detect_message_format, detect_tool_call_format
from toolkit.tokens.formats.calls import CallError
from toolkit.tokens.formats.families import GetMarkerId, MessageFormat, get_output_format
from toolkit.tokens.formats.signatures import ToolSignatures
from toolkit.tokens.formats.values import is_json
from toolkit.tokens.layout import Layout, ToolCallFormat
from toolkit.tokens.messages import check_text
from toolkit.tokens.table import TokenTable

_SPECIAL_TOKEN_TEXT = re.compile(r"<[|｜][^<>\s]{1,64}>|<\w{1,64}\|>|\[/?[A-Z_]{4,64}\]")
_EMPTY_TABLE = TokenTable((), ())


def parse_output(
    output: str | Sequence[int],
    *,
    output_format: str | None = None,
    tokenizer: Tokenizer | str | PathLike[str] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    prompt: str | Sequence[int] | None = None,
    finish_reason: Literal["stop", "length"] | None = None,
) -> Reply:
    """Split a model's raw output into reasoning, answer and tool calls. It needs no model.

    Args:
        output: Text with special tokens written out, or token ids. A final EOS is optional.
        output_format: A family of formats, such as "qwen3-xml". The variant that parses `output` is used.
        tokenizer: A `Tokenizer`, a hub id or a directory, from which the format is detected. Token ids
            require it.
        tools: Definitions in the format of Chat Completions, Responses or Messages. They give the types of
            arguments that are written without quotes.
        prompt: The prompt or its end, as text or ids, which may have opened the reasoning. Without it, a
            closing tag that has no opening tag ends the reasoning.
        finish_reason: "stop" or "length", if you know how the generation ended and `output` has no EOS.

    Example:
        >>> text = "<tool_call>get_time<arg_key>offset</arg_key><arg_value>2</arg_value></tool_call>"
        >>> reply = parse_output(text, output_format="glm")
        >>> reply.finish_reason, reply.tool_calls[0].name, reply.tool_calls[0].arguments
        ('tool_calls', 'get_time', '{"offset": 2}')
    """
    if finish_reason not in (None, "stop", "length"):
        raise RequestError(f'finish_reason must be "stop", "length" or None, not {finish_reason!r}.')
    if output_format is None and tokenizer is None:
        raise RequestError("parse_output needs output_format, or a tokenizer from which to detect it.")
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(tokenizer)
    text, ids = _read_text_or_ids(output, "output", tokenizer)
    prompt_text, prompt_ids = (
        (None, None) if prompt is None else _read_text_or_ids(prompt, "prompt", tokenizer)
    )
    get_marker_id: GetMarkerId = tokenizer.marker_id if tokenizer and ids is not None else lambda _: None

    if output_format is not None:
        family = get_output_format(output_format)
        call_formats: Sequence[ToolCallFormat | None] = family.call_formats
        message_format: MessageFormat | None = _select_message_format(
            family.message_formats, text, prompt_text
        )
    else:
        assert tokenizer is not None
        call_format = detect_tool_call_format(tokenizer)
        if call_format is None and tools:
            detect_layout(tokenizer, [], tools=True)  # raises the error that a request would get
        call_formats, message_format = [call_format], detect_message_format(tokenizer)
    markers = [marker.text for variant in call_formats if variant for marker in variant.markers]
    layout = _create_layout(message_format, get_marker_id, text, prompt_text, markers)
    layout = replace(layout, signatures=_read_signatures(tools))

    eos_texts = [tokenizer.table.name(token_id) for token_id in tokenizer.eos_ids] if tokenizer else []
    eos_texts += [
        eos for variant in call_formats if variant for eos in get_output_format(variant.name).eos_texts
    ]
    stop_ids: frozenset[int] = frozenset()
    if ids is None:
        eos_text = next((eos for eos in eos_texts if text.rstrip().endswith(eos)), None)
        text = text if eos_text is None else text.rstrip().removesuffix(eos_text)
        has_eos = eos_text is not None
    else:
        assert tokenizer is not None
        stop_ids = frozenset(ids[-1:]) & {*map(tokenizer.marker_id, eos_texts)}
        has_eos = bool(stop_ids)
    finish_reason = finish_reason or ("stop" if has_eos else None)

    replies = []
    for variant in call_formats:
        layout = replace(layout, calling=variant and variant.bind_tokens(get_marker_id))
        if tokenizer and ids is not None:
            parser, chunk = _parse_ids(tokenizer.table, layout, ids, stop_ids, finish_reason != "length")
        else:
            parser = ReplyParser(_EMPTY_TABLE, layout, constrained=False)
            parser.has_eos = finish_reason != "length"
            chunk = parser.chunk(parser.read(text, is_final=True), [])
        replies.append(_build_reply(chunk, parser, finish_reason))
        if replies[-1].finish_reason == "tool_calls":
            break
    reply = max(replies, key=_rank_reply)
    reply.prompt_ids = prompt_ids or []
    return reply


def _read_text_or_ids(value: Any, name: str, tokenizer: Tokenizer | None) -> tuple[str, list[int] | None]:
    """The text, in which each control token is its name, and the ids if `value` is not text."""
    if isinstance(value, str):
        return check_text(value, name).decode(), None
    try:
        if isinstance(value, bytes | bytearray | Mapping):
            raise TypeError
        ids = list(map(operator.index, value))
    except TypeError:
        raise RequestError(f"{name} must be a string or a list of token ids.") from None
    if tokenizer is None:
        raise RequestError(f"{name} is a list of token ids, which needs tokenizer.")
    for token_id in (min(ids), max(ids)) if ids else ():
        tokenizer.kind(token_id)  # rejects an id that is out of range
    return tokenizer.table.decode_with_names(ids), ids


def _read_signatures(tools: Any) -> ToolSignatures | None:
    """Takes the tools of the Chat Completions, Responses and Messages APIs."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list, not {type(tools).__name__}.")
    load_schemas = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise RequestError(f'tools[{index}] must be {{"type": "function", "function": {{"name": ...}}}}.')
        load_schemas[function["name"]] = partial(function.get, "parameters", function.get("input_schema"))
    return ToolSignatures(load_schemas)


def _select_message_format(
    candidates: Sequence[MessageFormat], text: str, prompt: str | None
) -> MessageFormat:
    def rank_format(candidate: MessageFormat) -> tuple[bool, ...]:
        turn = _read_last_turn(prompt or "", candidate)
        return (
            any(marker in turn for marker in candidate.markers),
            text.lstrip().startswith(candidate.tags.open),
            any(marker in text for marker in candidate.markers),
        )

    return max(candidates, key=rank_format)


def _read_last_turn(prompt: str, message_format: MessageFormat) -> str:
    """The text after the last special token that is not a marker of `message_format`."""
    matches = _SPECIAL_TOKEN_TEXT.finditer(prompt)
    return prompt[max((m.end() for m in matches if m[0] not in message_format.markers), default=0) :]


def _create_layout(
    message_format: MessageFormat | None,
    get_marker_id: GetMarkerId,
    text: str,
    prompt: str | None,
    call_markers: Sequence[str],
) -> Layout:
    if message_format is None:
        return Layout()
    tags, answer = message_format.tags, message_format.bind_answer(get_marker_id)
    if prompt is None:  # a closing tag that precedes every other marker implies that the prompt opened it
        before_close, close, _ = text.partition(tags.close)
        is_opened = bool(close) and not any(
            m in before_close for m in (*message_format.markers, *call_markers)
        )
    else:
        turn = _read_last_turn(prompt, message_format)
        is_opened = turn.rfind(tags.open) > turn.rfind(tags.close)
        if tags.close in turn and not is_opened and answer is None:
            return Layout()
    if text.lstrip().startswith((tags.open, message_format.answer_open or tags.open)):
        is_opened = False  # the output has its own opening tag
    return Layout(message_format.bind_reasoning(get_marker_id, is_opened), answer=answer)


def _parse_ids(
    table: TokenTable, layout: Layout, ids: Sequence[int], stop_ids: frozenset[int], has_eos: bool
) -> tuple[ReplyParser, Chunk]:
    stream = ReplyStream(table, layout, stop_ids=stop_ids)
    for token_id in ids:
        stream.push(describe_token(table, token_id))
    stream.parser.has_eos = has_eos
    return stream.parser, stream.finish()


def _build_reply(chunk: Chunk, parser: ReplyParser, finish_reason: str | None) -> Reply:
    reply, error = join_chunks([chunk]), parser.call_error
    finished_calls = reply.tool_calls[:-1] if error else reply.tool_calls
    invalid_call = next((call for call in finished_calls if not is_json(call.arguments)), None)
    if invalid_call:
        reply.finish_reason = "invalid"
        reply.error = f"The arguments of the call to {json.dumps(invalid_call.name)} are not JSON."
    elif error is CallError.MALFORMED or (error and finish_reason == "stop"):
        reply.finish_reason, reply.error = "invalid", error.value
    elif error or finish_reason == "length" or (parser.is_in_reasoning and finish_reason is None):
        reply.finish_reason = "length"
    else:
        reply.finish_reason = "tool_calls" if reply.tool_calls else "stop"
    return reply


def _rank_reply(reply: Reply) -> tuple[int, ...]:
    """The variant that explains most of the output ranks highest."""
    is_valid = reply.finish_reason == "tool_calls"
    return (
        is_valid,
        len(reply.tool_calls),
        -len(reply.text),
        reply.finish_reason == "length",
        bool(reply.error),
    )
