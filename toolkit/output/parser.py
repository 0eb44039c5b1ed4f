"""The incremental parser that splits output text into reasoning, answer and tool calls.

    output = [space* think-open reasoning think-close space*] (answer | space* calls space*)*

Malformed or truncated markup is kept as text.
"""

import re
import secrets
import string
from collections.abc import Callable, Sequence
from functools import lru_cache

from toolkit.output.records import Chunk, Token, ToolCall
from toolkit.tokens.formats.calls import CallError, CallParser
from toolkit.tokens.formats.patterns import AnswerPatterns, RegexWriter, compile_answer_patterns
from toolkit.tokens.formats.reader import (
    NON_WHITESPACE,
    SENTINEL_RANGE,
    SENTINELS,
    WHITESPACE,
    Reader,
    Resumable,
    Segment,
    compile_character_class,
    remove_sentinels,
)
from toolkit.tokens.layout import Layout
from toolkit.tokens.table import TokenTable

_CALL_ID_BYTES = ((string.ascii_letters + string.digits) * 5).encode()[:256]
_MAX_READ_CHARACTERS = 256  # the reader copies its unread text at each step, so longer input is split


def generate_call_id() -> str:
    """Nine alphanumeric characters: the only form that mistral-common accepts in a chat's history."""
    return secrets.token_bytes(9).translate(_CALL_ID_BYTES).decode()


class ReplyParser:
    """With `constrained`, a grammar constrains the answer, and markers after its start are ordinary text."""

    def __init__(self, table: TokenTable, layout: Layout, constrained: bool) -> None:
        # The input of `read` for each single-token marker.
        self.marker_texts = {
            token_id: sentinel + table.rows[token_id].decode()
            for token_id, sentinel in zip(layout.marker_ids, SENTINELS, strict=False)
        }
        self.num_parsed_characters = 0
        self.has_eos = False  # set before the final `read` if the output was not truncated
        self.is_in_reasoning = False
        self.is_finished = not layout.has_markup  # all further text is answer text
        self._layout, self._constrained = layout, constrained
        self._reader = Reader()
        self._calls = self._create_call_parser(self._reader) if layout.calling else None
        self._num_announced_calls = 0  # those whose id and name have been emitted
        if not self.is_finished:  # an unfinished generator would keep `self` in a reference cycle
            self._coroutine = self._parse_output()

    @property
    def pending_text(self) -> str:
        return self._reader.pending_text

    @property
    def call_error(self) -> CallError | None:
        """Why a tool call's markup is incomplete, if it is."""
        return self._calls.error if self._calls else None

    def read(self, text: str, is_final: bool = False) -> list[Segment]:
        """Consume more output, and return the segments whose kind is now known."""
        reader, offset = self._reader, self.num_parsed_characters
        if reader.passthrough and not is_final:
            pattern, kind = reader.passthrough
            if text and not pattern.search(text):  # most tokens, so they skip the chain of generators
                self.num_parsed_characters = reader.num_parsed_characters = offset + len(text)
                return [Segment(offset, text, kind, reader.call_index)]
        if self.is_finished:
            text = remove_sentinels(text)
            self.num_parsed_characters += len(text)
            return [Segment(offset, text)]
        if len(text) > _MAX_READ_CHARACTERS:
            pieces = [text[i : i + _MAX_READ_CHARACTERS] for i in range(0, len(text), _MAX_READ_CHARACTERS)]
            segments = [segment for piece in pieces for segment in ReplyParser.read(self, piece)]
            return segments + ReplyParser.read(self, "", is_final)
        reader.unread += text
        reader.is_at_end, reader.segments, reader.passthrough = is_final, [], None
        try:
            next(self._coroutine)
        except StopIteration:
            self.is_finished = True
        self.num_parsed_characters = reader.num_parsed_characters
        return reader.segments

    def chunk(self, segments: Sequence[Segment], tokens: list[Token]) -> Chunk:
        text = reasoning = arguments = ""
        deltas: list[ToolCall] = []
        for segment in segments:
            if segment.kind == "text":
                text += segment.text
            elif segment.kind == "reasoning":
                reasoning += segment.text
            elif deltas and deltas[-1].index == segment.call_index:  # a call's segments are consecutive
                arguments += segment.text  # in place, unlike on an attribute
            else:
                if deltas:
                    deltas[-1].arguments = arguments
                delta, arguments = ToolCall(segment.call_index), segment.text
                deltas.append(delta)
                if delta.index >= self._num_announced_calls:
                    assert self._calls is not None
                    self._num_announced_calls += 1
                    delta.id, delta.name = generate_call_id(), self._calls.names[delta.index]
        if deltas:
            deltas[-1].arguments = arguments
        return Chunk(text, reasoning, deltas, tokens)

    def _create_call_parser(self, reader: Reader) -> CallParser:
        layout = self._layout
        assert layout.calling is not None
        return CallParser(reader, layout.calling, tuple(self.marker_texts.items()), layout.signatures)

    def _parse_output(self) -> Resumable[None]:
        reader, layout = self._reader, self._layout
        opening = close = ""
        if thinking := layout.thinking:
            writer = RegexWriter((), tuple(self.marker_texts.items()))
            opening, close = writer.encode_marker(thinking.open), writer.encode_marker(thinking.close)
            if not thinking.opened:
                yield from reader.read_until(NON_WHITESPACE)
            if thinking.opened or (yield from reader.accept_literal(opening)):
                yield from self._parse_reasoning(close)
        if layout.calling or layout.answer:
            yield from self._parse_body(opening, close)
        reader.advance(len(reader.unread))
        reader.emit_buffer("text")

    def _parse_reasoning(self, close: str) -> Resumable[None]:
        reader, calls = self._reader, self._calls
        reader.discard_buffer()
        self.is_in_reasoning = True
        markup_start = compile_character_class(close[0] + (calls.patterns.first_characters if calls else ""))
        while self.is_in_reasoning:
            if not (yield from reader.read_until(markup_start, "reasoning")):
                return
            if (yield from reader.accept_literal(close)):
                self.is_in_reasoning = False
            elif calls and (yield from reader.peek_match(calls.patterns.triggers[False])):
                self.is_in_reasoning = not (yield from self._parse_calls_in_reasoning(calls, close))
            else:
                reader.advance(1)
        if not self._constrained:
            yield from reader.discard_whitespace()
            return
        for _ in range(self._layout.max_separator_newlines):  # the answer may start with other whitespace
            reader.discard_buffer()
            yield from reader.accept_literal("\n")
        reader.discard_buffer()

    def _parse_calls_in_reasoning(self, calls: CallParser, close: str) -> Resumable[bool]:
        """Calls count only if EOS follows them. A second parser reads ahead while their text is held back."""
        reader, lookahead = self._reader, self._create_call_parser(Reader())
        coroutine, num_buffered = lookahead.parse_final_calls(), 0
        while True:
            character_count, is_closed = reader.find_terminator(close)
            num_buffered += character_count
            lookahead.reader.unread += reader.advance(character_count)
            lookahead.reader.is_at_end = is_closed or reader.is_at_end
            try:
                next(coroutine)
            except StopIteration as stop:
                are_calls = stop.value and self.has_eos and not is_closed
                break
            yield
        if not are_calls:
            reader.retreat(min(len(lookahead.reader.unread), num_buffered - 1))
            return False
        for name, arguments in zip(lookahead.names, lookahead.list_arguments(), strict=True):
            calls.start_call(name, arguments)
        return True

    def _parse_body(self, reasoning_open: str, reasoning_close: str) -> Resumable[None]:
        """Parse answer text and calls. Whitespace beside calls is kept only between two parts of the text."""
        reader, calls, answer = self._reader, self._calls, self._layout.answer
        framing = compile_answer_patterns(answer, tuple(self.marker_texts.items())) if answer else None
        patterns = (calls.patterns if calls else None, framing)
        markup_start = _compile_markup_start("".join(part.first_characters for part in patterns if part))
        at_start, has_text = True, False
        separator: str | None = None  # the whitespace before the latest calls, if no text has followed them
        while (yield from reader.read_until(NON_WHITESPACE)):
            whitespace, was_at_start, at_start = reader.buffered_text, at_start, False
            if (
                calls
                and not (has_text and self._constrained)
                and (yield from calls.parse_section(was_at_start))
            ):
                separator = whitespace if separator is None else separator
                if reader.buffered_text.strip(WHITESPACE):
                    reader.emit_buffer("text")
                elif not has_text:
                    yield from reader.discard_whitespace()
            elif framing and reasoning_open and (yield from reader.accept_literal(reasoning_open)):
                yield from self._parse_reasoning(reasoning_close)  # any message may be reasoning
                at_start = True
            elif framing and (delimiter := (yield from reader.peek_match(framing.delimiter))):
                if has_text or self._constrained:
                    reader.emit_buffer("text")
                reader.advance(delimiter.end())
                reader.discard_buffer()
            elif framing and reader.is_at_end and self._is_in_message_header(framing):
                reader.advance(len(reader.unread))
                reader.discard_buffer()
            else:
                if has_text and separator:
                    reader.segments.append(
                        Segment(reader.num_parsed_characters, separator, is_verbatim=False)
                    )
                has_text, separator = True, None
                reader.advance(1)
                if self._constrained and not framing:
                    return
                yield from reader.read_until(markup_start, "text")
        if separator is not None:
            reader.discard_buffer()

    def _is_in_message_header(self, framing: AnswerPatterns) -> bool:
        """Whether the output is truncated after a header's first marker. Its words are never answer text."""
        unread = self._reader.unread
        is_partial = framing.delimiter.match(unread, partial=True) is not None
        return self.call_error is CallError.TRUNCATED or (is_partial and unread[0] in SENTINELS)


ParserFactory = Callable[[TokenTable, Layout, bool], ReplyParser]


@lru_cache(maxsize=64)
def _compile_markup_start(first_characters: str) -> re.Pattern[str]:
    """Whitespace is markup only before a marker. The lookbehind keeps the search linear."""
    first, space = f"[{re.escape(first_characters)}{SENTINEL_RANGE}]", f"[{WHITESPACE}]"
    return re.compile(rf"{first}|(?<!{space}){space}++(?:{first}|\Z)")
