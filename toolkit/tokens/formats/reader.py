"""A cursor over incrementally arriving text, for a recursive-descent parser.

A method that may need more input is a generator: it yields to suspend, and is resumed when text is added.
Text moves from `unread` to a lookahead buffer. It counts as parsed once the parser emits the buffer as a
segment of the output, or discards it as markup.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import regex

type Resumable[T] = Generator[None, None, T]
SegmentKind = Literal["text", "reasoning", "arguments"]

# A single-token marker is read as a sentinel followed by its text. Sentinels are surrogates, which decoded
# bytes never contain, so no other tokens can match such a marker. Offsets do not count sentinels.
SENTINELS = "".join(map(chr, range(0xD800, 0xD820)))
SENTINEL_RANGE = f"{SENTINELS[0]}-{SENTINELS[-1]}"
_SENTINEL = re.compile(f"[{SENTINEL_RANGE}]")

WHITESPACE = " \t\r\n"
NON_WHITESPACE = re.compile(f"[^{WHITESPACE}]")


@dataclass(slots=True)
class Segment:
    """A substring of the output, and the field that it belongs to."""

    offset: int
    text: str
    kind: SegmentKind = "text"
    call_index: int = -1  # only for "arguments"
    # If False, `text` is a translation, such as XML to JSON. It cannot be split, and `offset` is that of the
    # last character that it translates.
    is_verbatim: bool = True


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.is_at_end = False  # no more text will arrive
        self.num_parsed_characters = 0
        self.segments: list[Segment] = []
        self.call_index = -1  # of the latest tool call
        # Set before a suspension. Text without a match is then emitted as this kind, with no resumption.
        self.passthrough: tuple[re.Pattern[str], SegmentKind] | None = None
        self._buffer: list[str] = []

    @property
    def pending_text(self) -> str:
        return remove_sentinels("".join(self._buffer) + self.unread)

    @property
    def buffered_text(self) -> str:
        return "".join(self._buffer)

    def advance(self, character_count: int) -> str:
        """Move unread text into the buffer, and return it."""
        text, self.unread = self.unread[:character_count], self.unread[character_count:]
        self._buffer.append(text)
        return text

    def retreat(self, character_count: int) -> None:
        """Move the end of the buffer back to the unread text."""
        text = "".join(self._buffer)
        offset = len(text) - character_count
        self._buffer, self.unread = [text[:offset]], text[offset:] + self.unread

    def discard_buffer(self) -> str:
        """Count the buffered text as parsed markup, and return it."""
        text = "".join(self._buffer)
        if not text.isascii():
            text = _SENTINEL.sub("", text)
        self._buffer.clear()
        self.num_parsed_characters += len(text)
        return text

    def emit_buffer(self, kind: SegmentKind) -> None:
        offset = self.num_parsed_characters
        if text := self.discard_buffer():
            self.segments.append(Segment(offset, text, kind, self.call_index))

    def emit_translation(self, text: str, kind: SegmentKind = "arguments") -> None:
        """Emit `text` in place of the buffer."""
        if self._buffer:
            self.discard_buffer()
        if text:
            self.segments.append(Segment(self.num_parsed_characters - 1, text, kind, self.call_index, False))

    def read_until(self, pattern: re.Pattern[str], kind: SegmentKind | None = None) -> Resumable[str]:
        """Buffer the text before `pattern`, or emit it as `kind`. Returns the next character, or ""."""
        while True:
            match = pattern.search(self.unread)
            if character_count := match.start() if match else len(self.unread):
                self.advance(character_count)
            if kind and self._buffer:
                self.emit_buffer(kind)
            if match or self.is_at_end:
                return self.unread[:1]
            self.passthrough = kind and (pattern, kind)
            yield

    def find_terminator(self, terminator: str) -> tuple[int, bool]:
        """How many unread characters are certain to precede `terminator`, and whether it follows."""
        text = self.unread
        if (index := text.find(terminator)) >= 0:
            return index, True
        index = -1 if self.is_at_end else text.find(terminator[0], max(len(text) - len(terminator), 0))
        while index >= 0 and not terminator.startswith(text[index:]):
            index = text.find(terminator[0], index + 1)
        return (len(text) if index < 0 else index), False

    def accept_literal(self, literal: str) -> Resumable[bool]:
        """Buffer `literal` if it comes next."""
        while len(self.unread) < len(literal) and literal.startswith(self.unread) and not self.is_at_end:
            yield
        return self.unread.startswith(literal) and bool(self.advance(len(literal)))

    def peek_match(self, pattern: regex.Pattern[str]) -> Resumable[regex.Match[str] | None]:
        """Match `pattern` without advancing. Each resumption starts again, so its length must be bounded.

        No match may be a prefix of another, or the result would depend on how the text arrives.
        """
        while not (self.unread or self.is_at_end):
            yield
        # Arguments 4 and 5 are `concurrent` and `partial`. Keywords and releasing the GIL double the time.
        while (match := pattern.match(self.unread, None, None, False, True)) and match.partial:
            if self.is_at_end:
                return None
            yield
        return match

    def discard_whitespace(self) -> Resumable[str]:
        """Discard the buffer and any whitespace that follows it, and return both."""
        pieces = []
        while True:
            self.advance(len(self.unread) - len(self.unread.lstrip(WHITESPACE)))
            pieces.append(self.discard_buffer())
            if self.unread or self.is_at_end:
                return "".join(pieces)
            yield

    def capture_text(self, operation: Resumable[object]) -> Resumable[str]:
        """Run `operation`, and return the text that it buffers."""
        start = len(self._buffer)
        yield from operation
        return remove_sentinels("".join(self._buffer[start:]))


def remove_sentinels(text: str) -> str:
    return text if text.isascii() else _SENTINEL.sub("", text)


def compile_character_class(characters: str) -> re.Pattern[str]:
    """It also matches sentinels, as each `Reader.passthrough` pattern must."""
    return re.compile(f"[{re.escape(characters)}{SENTINEL_RANGE}]")
