"""Parses tool calls incrementally, in any format of `catalog.py`. Arguments are emitted as JSON."""

import json
from contextlib import suppress
from enum import Enum
from json.encoder import encode_basestring

import regex

from toolkit.tokens.formats.patterns import ClosingStep, MarkerTexts, compile_call_patterns
from toolkit.tokens.formats.reader import NON_WHITESPACE, WHITESPACE, Reader, Resumable
from toolkit.tokens.formats.signatures import ALL_TYPES, ToolSignatures
from toolkit.tokens.formats.values import (
    is_json,
    read_json_object,
    read_literal,
    read_raw_string,
    read_raw_value,
)
from toolkit.tokens.layout import ToolCallFormat, ValueSyntax

_STRING_TYPE = frozenset({"string"})
_OTHER_TYPES = ALL_TYPES - _STRING_TYPE


class CallError(Enum):
    TRUNCATED = "The output ends inside a tool call."
    MALFORMED = "The output has a malformed tool call."


class CallParser:
    """A call is created at the start of its arguments, and is streamed from there."""

    def __init__(
        self,
        reader: Reader,
        call_format: ToolCallFormat,
        marker_texts: MarkerTexts,
        signatures: ToolSignatures | None,
    ) -> None:
        self.reader = reader
        self.patterns = compile_call_patterns(call_format, marker_texts)
        self.names: list[str] = []  # by call index
        self.error: CallError | None = None  # the first
        self._format, self._signatures = call_format, signatures

    def parse_section(self, at_start: bool) -> Resumable[bool]:
        """Parse consecutive calls. If none starts here, this returns False and consumes nothing.

        The buffer, which may hold whitespace before the calls, is discarded with their markup.
        """
        reader, patterns = self.reader, self.patterns
        header = yield from reader.peek_match(patterns.first_headers[at_start])
        if not (header and self._is_call(header)):
            return (yield from self._parse_section_without_call(at_start))
        while header:
            if not (yield from self._parse_call(header)):
                return True
            if not (self._format.section_open and self._format.separator is not None):
                return True
            yield from reader.read_until(NON_WHITESPACE)
            header = yield from reader.peek_match(patterns.next_header)
        if self._is_partial(patterns.next_header) and reader.unread:
            self._set_error(CallError.TRUNCATED)
        else:
            yield from self._parse_closing_steps(patterns.section_close)
        return True

    def parse_final_calls(self) -> Resumable[bool]:
        """Whether the rest of the input is complete calls with valid JSON, and whitespace."""
        reader = self.reader
        while (yield from self.parse_section(at_start=not self.names)) and not self.error:
            if not (yield from reader.read_until(NON_WHITESPACE)):
                return bool(self.names) and all(map(is_json, self.list_arguments()))
        return False

    def list_arguments(self) -> list[str]:
        """The JSON text of each call, if the reader has kept all of its segments."""
        pieces: list[list[str]] = [[] for _ in self.names]
        for segment in self.reader.segments:
            pieces[segment.call_index].append(segment.text)
        return list(map("".join, pieces))

    def _is_call(self, match: regex.Match[str]) -> bool:
        """Without a marker before it, as in `[f(`, only the name of a known tool starts a call."""
        if self._signatures is None or match.groupdict().get("name") is None:
            return True
        return match.starts("commit")[0] <= match.start("name") or _read_name(match) in self._signatures

    def _parse_section_without_call(self, at_start: bool) -> Resumable[bool]:
        reader, patterns = self.reader, self.patterns
        trigger = yield from reader.peek_match(patterns.triggers[at_start])
        if not (trigger and self._is_call(trigger)):
            return False
        if self._format.section_close and (match := (yield from reader.peek_match(patterns.empty_section))):
            reader.advance(match.end())
            reader.discard_buffer()
            return True
        is_truncated = self._is_partial(patterns.first_headers[at_start])
        self._set_error(CallError.TRUNCATED if is_truncated else CallError.MALFORMED)
        return False

    def _parse_call(self, header: regex.Match[str]) -> Resumable[bool]:
        reader, arguments, name = self.reader, self._format.arguments, _read_name(header)
        reader.advance(header.end())
        if not name:
            return (yield from self._parse_call_with_trailing_name())
        self.start_call(name, "{")
        if arguments.is_json:
            is_complete = yield from read_json_object(reader, "arguments")
        elif arguments.syntax == ValueSyntax.GEMMA:
            is_complete = yield from read_literal(reader, self.patterns.gemma_quote, opened="{")
        else:
            is_complete = yield from self._parse_parameters(name)
        if not is_complete:
            self._set_error(CallError.MALFORMED if reader.unread else CallError.TRUNCATED)
            if self.error is CallError.TRUNCATED:  # the unfinished part of an argument is not answer text
                reader.advance(len(reader.unread))
                reader.discard_buffer()
            return False
        return (yield from self._parse_closing_steps(self.patterns.call_close))

    def _parse_call_with_trailing_name(self) -> Resumable[bool]:
        """A JSON call whose name follows its arguments is held until the name is known."""
        reader, (name_step, *other_steps) = self.reader, self.patterns.call_close
        arguments = "{" + (yield from reader.capture_text(read_json_object(reader, None)))
        yield from reader.read_until(NON_WHITESPACE)
        if not (match := (yield from reader.peek_match(name_step.pattern))):
            return self._report_mismatch(name_step.pattern)
        reader.advance(match.end())
        self.start_call(_read_name(match), arguments)
        return (yield from self._parse_closing_steps(other_steps))

    def start_call(self, name: str, arguments: str) -> None:
        self.reader.call_index = len(self.names)
        self.names.append(name)
        self.reader.emit_translation(arguments)

    def _parse_parameters(self, name: str) -> Resumable[bool]:
        reader, arguments, pattern, separator = (
            self.reader,
            self._format.arguments,
            self.patterns.parameter,
            "",
        )
        while match := (yield from reader.peek_match(pattern)):
            reader.advance(match.end())
            if (key := match["key"]) is None:
                reader.emit_translation("}")
                return True
            for character, escape in reversed(arguments.key_escapes):
                key = key.replace(escape, character)
            key = key if arguments.value_close else key.strip(WHITESPACE)
            reader.emit_translation(f"{separator}{encode_basestring(key)}: ")
            if not arguments.value_close:
                is_complete = yield from read_literal(reader)
            elif arguments.string_open:
                is_complete = yield from self._parse_value(
                    _OTHER_TYPES if match["string"] is None else _STRING_TYPE
                )
            else:
                types = self._signatures.get_types(name, key) if self._signatures else ALL_TYPES
                is_complete = yield from self._parse_value(types)
            if not is_complete:
                return False
            separator = ", "
        return self._report_mismatch(pattern)

    def _parse_value(self, types: frozenset[str]) -> Resumable[bool]:
        """Parse a value and its closing markup, in a format that writes strings raw."""
        reader, close, padding = self.reader, self.patterns.value_close, self._format.arguments.value_padding
        terminator = padding + close if padding and (yield from reader.accept_literal(padding)) else close
        if padding and (yield from reader.accept_literal(close)):  # an empty value with only one padding
            reader.emit_translation('""')
            return True
        if types == _STRING_TYPE:
            return (yield from read_raw_string(reader, terminator))
        while not (reader.unread or reader.is_at_end):
            yield
        if "string" in types or not reader.unread.startswith(("{", "[")):
            allows_python = "string" not in types or self._format.arguments.syntax == ValueSyntax.PYTHON
            return (yield from read_raw_value(reader, terminator, types, allows_python))
        if not (yield from read_literal(reader)):
            return False
        yield from reader.read_until(NON_WHITESPACE)
        yield from reader.accept_literal(close)  # optional, since a container's end is unambiguous
        return True

    def _parse_closing_steps(self, steps: list[ClosingStep]) -> Resumable[bool]:
        reader = self.reader
        for pattern, is_optional in steps:
            yield from reader.read_until(NON_WHITESPACE)
            if match := (yield from reader.peek_match(pattern)):
                reader.advance(match.end())
                reader.discard_buffer()
            elif not is_optional or (reader.unread and self._is_partial(pattern)):
                return self._report_mismatch(pattern)
        return True

    def _is_partial(self, pattern: regex.Pattern[str]) -> bool:
        """After a failed match: whether the cause is the end of the input."""
        return self.reader.is_at_end and pattern.match(self.reader.unread, partial=True) is not None

    def _report_mismatch(self, pattern: regex.Pattern[str]) -> bool:
        is_truncated = not self.reader.unread or self._is_partial(pattern)
        return self._set_error(CallError.TRUNCATED if is_truncated else CallError.MALFORMED)

    def _set_error(self, error: CallError) -> bool:
        self.error = self.error or error
        return False


def _read_name(match: regex.Match[str]) -> str:
    name = match["name"] or ""
    if "\\" in name:
        with suppress(ValueError):
            return json.loads(f'"{name}"').encode().decode()  # rejects a lone surrogate
    return name
