"""Detects the output format, the markup of reasoning and tool calls, from a tokenizer and its chat format."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from toolkit.errors import RequestError
from toolkit.tokens import template_probe
from toolkit.tokens.formats.catalog import HERMES
from toolkit.tokens.formats.detection import PROBE_ARGUMENTS, find_probe_call
from toolkit.tokens.formats.families import (
    CHANNEL_FORMATS,
    MISTRAL_THINK,
    THINK,
    MessageFormat,
    find_channel_format,
)
from toolkit.tokens.layout import Layout, Marker, ToolCallFormat
from toolkit.tokens.reasoning import MISTRAL_THINK_TAGS, split_reasoning_block
from toolkit.tokens.table import TokenKind
from toolkit.tokens.tokenizer import Tokenizer

_SPECIAL_KINDS = (TokenKind.CONTROL, TokenKind.ADDED)
_TAGGED_CALL = re.compile(r"""<tool_call>\s*\{\s*["'](name["']:[^{}]*["'])?arguments["']:""")


def detect_layout(
    tokenizer: Tokenizer,
    prompt_ids: Sequence[int],
    *,
    reasoning_parser: str = "auto",
    tools: bool = False,
    must_call: bool = False,
    enable_thinking: bool = True,
) -> Layout:
    """Detect the output format of the reply to `prompt_ids`.

    `tools` means that the reply may call tools, and `must_call` that a grammar forces it to. Without
    `enable_thinking`, only the prompt can open reasoning, unless the format has channels.

    >>> from toolkit.tokens.packaged import packaged_tokenizer
    >>> tokenizer = packaged_tokenizer("qwen3")
    >>> layout = detect_layout(tokenizer, tokenizer.encode_chat("Hi"), tools=True)
    >>> layout.thinking.open.text, layout.calling.name
    ('<think>', 'qwen3-hermes')
    """
    calling = detect_tool_call_format(tokenizer) if tools else None
    if tools and calling is None:
        # Unconstrained, the model would use its own call format, which would be returned as answer text.
        if not must_call:
            raise RequestError(
                f"{tokenizer.name} writes tool calls in a format that Tokenglass cannot parse, "
                'so tool_choice must be "required", "none" or a named function.'
            )
        calling = HERMES.bind_tokens(tokenizer.marker_id)
    if reasoning_parser not in ("auto", "think", "none"):
        raise RequestError(f'reasoning_parser must be "auto", "think" or "none", not {reasoning_parser!r}.')
    message_format = detect_message_format(tokenizer) if tools or reasoning_parser != "none" else None
    if reasoning_parser == "think" and not (message_format and message_format.answer_open):
        message_format = THINK
    if message_format is None:
        return Layout(None, calling)
    is_opened, is_closed, turn = _read_reasoning_state(tokenizer, prompt_ids, message_format)
    answer = message_format.bind_answer(tokenizer.marker_id, opened=message_format.answer_open in turn)
    # A closed section means that the template disabled reasoning, or that the answer has started.
    # A channel's name is ordinary text, which would leak into the answer if the channel were not parsed.
    may_reason = enable_thinking or is_opened or message_format in CHANNEL_FORMATS
    if is_closed or reasoning_parser == "none" or not may_reason:
        return Layout(None, calling, answer=answer)
    return Layout(message_format.bind_reasoning(tokenizer.marker_id, is_opened), calling, answer=answer)


@lru_cache(maxsize=16)
def detect_message_format(tokenizer: Tokenizer) -> MessageFormat | None:
    """The markup of reasoning and of the answer, or None if a response cannot reason."""
    if channel_format := find_channel_format(tokenizer.chat_template or tokenizer.codec.markers):
        return channel_format
    if not tokenizer.supports_reasoning:
        return None
    return MISTRAL_THINK if tokenizer.reasoning_tags == MISTRAL_THINK_TAGS else THINK


def _read_reasoning_state(
    tokenizer: Tokenizer, prompt_ids: Sequence[int], message_format: MessageFormat
) -> tuple[bool, bool, str]:
    """Whether the prompt has opened the reasoning, whether it has closed it, and its last turn's text."""
    tags = message_format.tags
    markers = [Marker(text, tokenizer.marker_id(text)) for text in message_format.markers]
    turn, is_assistant_turn = _read_last_turn(tokenizer, prompt_ids, markers)
    if not is_assistant_turn:
        if message_format.answer_open:  # these tags also delimit the earlier turns
            turn = turn.rpartition(tags.close)[2]
        return tags.open in turn, turn.rfind(tags.close) > turn.rfind(tags.open), turn
    # Only leading blocks are reasoning. A template may write an empty one before a prefill's own.
    empty_block = re.match(rf"\s*{re.escape(tags.open)}\s*{re.escape(tags.close)}", turn)
    block = split_reasoning_block(turn[empty_block.end() if empty_block else 0 :], tags, allow_open=True)
    return block is not None, bool(block.closing if block else turn.strip()), turn


@lru_cache(maxsize=16)
def _detect_assistant_header(tokenizer: Tokenizer) -> str:
    """The text with which the chat format starts the turn to generate, up to any reasoning tag."""
    prompt, history = (
        _render_probe(tokenizer, [template_probe.QUESTION], add_generation_prompt=value).partition(
            template_probe.QUESTION["content"]
        )[2]
        for value in (True, False)
    )
    if not prompt.startswith(history):  # some formats end with EOS in place of the generation prompt
        history = history.removesuffix(tokenizer.token_names.get("eos_token", ""))
    header = prompt.removeprefix(history) or prompt
    message_format = detect_message_format(tokenizer)
    for tag in message_format.tags if message_format else tokenizer.reasoning_tags or ():
        header = header.partition(tag)[0]
    return header.strip()


def _read_last_turn(tokenizer: Tokenizer, ids: Sequence[int], markers: Sequence[Marker]) -> tuple[str, bool]:
    """The text after the last special token or assistant header, and whether it follows that header.

    Where a reasoning tag is a token, the same text in other tokens is replaced with "_".
    """
    table, tag_ids = tokenizer.table, {marker.id for marker in markers}
    if ids and max(ids) >= len(table):  # a raw prompt may contain padding ids
        ids = [token_id for token_id in ids if token_id < len(table)]
    start = len(ids)
    while start and (ids[start - 1] in tag_ids or table.kinds[ids[start - 1]] not in _SPECIAL_KINDS):
        start -= 1
    turn = ""
    for is_tag, group in groupby(ids[start:], key=tag_ids.__contains__):
        text = table.decode_with_names(group)
        for marker in markers:
            if marker.id is not None and not is_tag:
                text = text.replace(marker.text, "_")
        turn += text
    header = _detect_assistant_header(tokenizer)
    before = table.decode_with_names(ids[max(start - len(header.encode()), 0) : start])
    _, found_header, after = (before + turn).rpartition(header) if header else ("", "", "")
    return (after, True) if found_header and len(after) <= len(turn) else (turn, False)


@lru_cache(maxsize=16)
def detect_tool_call_format(tokenizer: Tokenizer) -> ToolCallFormat | None:
    """The format that parses a probe call back from the chat format's text, or None if there is none."""
    question, tools = template_probe.QUESTION, [template_probe.TOOL]
    tool_prompt = _render_probe(tokenizer, [question], tools=tools)
    if template_probe.TOOL_NAME not in tool_prompt:
        return HERMES.bind_tokens(tokenizer.marker_id)
    messages = [question, template_probe.build_call_message(PROBE_ARGUMENTS), template_probe.RESULT]
    text = _render_probe(tokenizer, messages, tools=tools).rpartition(question["content"])[2]
    if call := find_probe_call(text, PROBE_ARGUMENTS):
        return call.call_format.bind_tokens(tokenizer.marker_id)
    return HERMES.bind_tokens(tokenizer.marker_id) if _TAGGED_CALL.search(tool_prompt) else None


def _render_probe(tokenizer: Tokenizer, messages: list[dict], **settings: Any) -> str:
    with suppress(RequestError):
        return tokenizer.table.decode_with_names(tokenizer.encode_chat(messages, **settings))
    return ""
