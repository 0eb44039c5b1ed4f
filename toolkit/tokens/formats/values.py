"""Reads the values of arguments in any syntax, and emits them as JSON while they arrive.

Each function returns whether the value was complete. If it was not, the reader is at its end or at the error.
"""

import json
import re
from functools import lru_cache
from json.encoder import encode_basestring

from toolkit.tokens.formats.reader import (
    NON_WHITESPACE,
    SENTINEL_RANGE,
    WHITESPACE,
    Reader,
    Resumable,
    SegmentKind,
    compile_character_class,
    remove_sentinels,
)

_JSON_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_JSON_SYNTAX = re.compile(r'["{}\\]')
_JSON_STRING_STOP, _JSON_OBJECT_STOP = compile_character_class('"\\'), compile_character_class('"{}\\')
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_SCALAR_END = re.compile(rf"[,)\]}}<{WHITESPACE}{SENTINEL_RANGE}]")
_KEY_END = re.compile(rf"[:,{{}}\n{SENTINEL_RANGE}]")
_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_PARTIAL_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]?|u[0-9a-fA-F]{0,3}|U[0-9a-fA-F]{0,7})?")
_QUOTED_STRING_STOPS = {quote: compile_character_class(quote + _JSON_ESCAPED) for quote in "'\""}
_TYPES_BY_FIRST_CHARACTER = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def escape_json(text: str) -> str:
    return encode_basestring(remove_sentinels(text))[1:-1]


def read_json_object(reader: Reader, kind: SegmentKind | None) -> Resumable[bool]:
    """Emit or buffer a JSON object unchanged. Its opening brace has been read."""
    depth, is_in_string, escaped_index = 1, False, -1
    while True:
        text = reader.unread
        for match in _JSON_SYNTAX.finditer(text):
            character, index = match[0], match.start()
            if index == escaped_index:
                continue
            if character == '"':
                is_in_string = not is_in_string
            elif is_in_string:
                escaped_index = index + 1 if character == "\\" else -1
            elif character == "{":
                depth += 1
            elif character == "}" and not (depth := depth - 1):
                text = text[: index + 1]
                break
        reader.advance(len(text))
        if kind:
            reader.emit_buffer(kind)
        if not depth or reader.is_at_end:
            return not depth
        escaped_index -= len(text)
        if kind and escaped_index < 0:
            reader.passthrough = (_JSON_STRING_STOP if is_in_string else _JSON_OBJECT_STOP, kind)
        yield


@lru_cache(maxsize=64)
def _compile_raw_string_stop(terminator: str) -> re.Pattern[str]:
    return compile_character_class(terminator[0] + _JSON_ESCAPED)


def read_raw_string(reader: Reader, terminator: str, prefix: str = '"') -> Resumable[bool]:
    """Emit `prefix`, and the text before `terminator` as the rest of a JSON string."""
    passthrough: tuple[re.Pattern[str], SegmentKind] = (_compile_raw_string_stop(terminator), "arguments")
    while True:
        character_count, is_terminated = reader.find_terminator(terminator)
        text = prefix + escape_json(reader.advance(character_count))
        if is_terminated:
            reader.advance(len(terminator))
            reader.emit_translation(text + '"')
            return True
        reader.emit_translation(text)
        if reader.is_at_end:
            return False
        prefix, reader.passthrough = "", None if reader.unread else passthrough
        yield


def read_raw_value(
    reader: Reader, terminator: str, types: frozenset[str], allows_python: bool
) -> Resumable[bool]:
    """Emit the text before `terminator` as a value of one of `types` if it is one, and else as a string.

    The text is held only while it can still be such a value. A container is JSON, unless `allows_python`.
    """
    pieces, length = [], 0
    while True:
        character_count, is_terminated = reader.find_terminator(terminator)
        pieces.append(reader.advance(character_count))
        length += character_count
        if is_terminated:
            reader.advance(len(terminator))
            reader.emit_translation(
                _convert_raw_value(remove_sentinels("".join(pieces)), types, allows_python)
            )
            return True
        # After its first characters, a candidate is held to its end, which keeps this linear.
        is_undecided = length - character_count <= len("false")
        if reader.is_at_end or (is_undecided and not _may_start_value("".join(pieces), types)):
            return (yield from read_raw_string(reader, terminator, '"' + escape_json("".join(pieces))))
        yield


def _may_start_value(text: str, types: frozenset[str]) -> bool:
    if not (text := text.strip(WHITESPACE)):
        return True
    if text[0] in "{[":
        return _TYPES_BY_FIRST_CHARACTER[text[0]] in types
    if text[0] in "-0123456789":
        return "number" in types and not text.strip("0123456789+-.eE")
    return any(
        word.startswith(text) and _TYPES_BY_FIRST_CHARACTER[value[0]] in types
        for word, value in _CONSTANTS.items()
    )


def _convert_raw_value(text: str, types: frozenset[str], allows_python: bool) -> str:
    stripped = text.strip(WHITESPACE)
    if stripped and _may_start_value(stripped, types) and (stripped == text or "string" not in types):
        if stripped in _CONSTANTS or is_json(stripped):
            return _CONSTANTS.get(stripped, stripped)
        if allows_python and stripped[0] in "{[":
            reader = Reader()
            reader.unread, reader.is_at_end = stripped, True
            is_complete = run_to_end(read_literal(reader, allows_unquoted=False)) and not reader.unread
            if is_complete and is_json(converted := "".join(segment.text for segment in reader.segments)):
                return converted
    return encode_basestring(text)


def is_json(text: str) -> bool:
    def reject_constant(constant: str) -> None:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=reject_constant, parse_int=str)  # `int` limits the number of digits
    except (ValueError, RecursionError):
        return False
    return True


def run_to_end[T](operation: Resumable[T]) -> T:
    """The result of an operation on a reader that has all of its input."""
    try:
        next(operation)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The operation suspended although the reader is at its end.")


def read_literal(
    reader: Reader, raw_quote: str = "", opened: str = "", allows_unquoted: bool = True
) -> Resumable[bool]:
    """Emit a JSON or Python literal as JSON. `raw_quote` delimits strings without escapes.

    `opened` is the literal's opening bracket if that has been emitted. With `allows_unquoted`, any other
    word is a key or a string.
    """
    closers = [_CLOSING_BRACKETS[opened]] if opened else []
    is_key, separator = opened == "{", ""
    while character := (yield from reader.read_until(NON_WHITESPACE)):
        if closers and character in ",:":
            reader.advance(1)
            # A separator is emitted with the next value, since JSON has no trailing commas.
            is_key, separator = character == "," and closers[-1] == "}", character + " "
            continue
        if character in ",:)]}":
            if not closers or character != closers.pop():
                return False
            reader.advance(1)
            reader.emit_translation("}" if character == "}" else "]")
            is_key = False
        elif character in _CLOSING_BRACKETS:
            closers.append(_CLOSING_BRACKETS[reader.advance(1)])
            is_key = character == "{"
            reader.emit_translation(separator + ("{" if is_key else "["))
        elif raw_quote and character == raw_quote[0] and (yield from reader.accept_literal(raw_quote)):
            if not (yield from read_raw_string(reader, raw_quote, separator + '"')):
                return False
        elif character in "'\"":
            if not (yield from _read_quoted_string(reader, separator)):
                return False
        else:
            word = yield from reader.capture_text(reader.read_until(_KEY_END if is_key else _SCALAR_END))
            if not (word and reader.unread):
                return False
            if is_key or not (word in _CONSTANTS or _JSON_NUMBER.fullmatch(word)):
                if not allows_unquoted:
                    return False
                word = encode_basestring(word.rstrip(WHITESPACE))
            reader.emit_translation(separator + _CONSTANTS.get(word, word))
        if not closers:
            return True
        separator = ""
    return False


def _read_quoted_string(reader: Reader, separator: str) -> Resumable[bool]:
    quote = reader.advance(1)
    reader.emit_translation(separator + '"')
    while character := (yield from reader.read_until(_QUOTED_STRING_STOPS[quote], "arguments")):
        if character == quote:
            reader.advance(1)
            reader.emit_translation('"')
            return True
        if character != "\\":
            reader.emit_translation(escape_json(reader.advance(1)))
            continue
        while _PARTIAL_ESCAPE.fullmatch(reader.unread) and not reader.is_at_end:
            yield
        if not (match := _ESCAPE.match(reader.unread)):
            return False
        reader.emit_translation(_convert_escape(reader.advance(match.end())))
    return False


def _convert_escape(escape: str) -> str:
    if escape[1] in '"\\/bfnrt' or (escape[1] == "u" and len(escape) > 2):
        return escape
    if len(escape) > 2:
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    return "'" if escape[1] == "'" else escape_json(escape)  # as in Python, an unknown escape is literal
