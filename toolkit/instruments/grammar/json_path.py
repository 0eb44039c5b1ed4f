"""Track the JSON path of the current position in a byte stream."""

import json
import re
from dataclasses import dataclass

from toolkit.instruments.token_view import truncate_text

MAX_PATH_SEGMENTS = 24
MAX_KEY_CHARACTERS = 60
_PARTIAL_ESCAPE = re.compile(rb"\\(u[0-9a-fA-F]{0,3})?")


@dataclass(slots=True)
class _Container:
    index: int | None  # None in an object
    key: str | None = None  # formatted as a path segment; None until the key has been read


class JsonPathTracker:
    """Parses a prefix of valid JSON. It does not validate: invalid input gives a wrong path, not an error."""

    def __init__(self) -> None:
        self._stack: list[_Container] = []
        self._string: bytearray | None = None
        self.last_byte = b""
        self.partial_escape = b""  # an incomplete escape sequence, such as \u00

    @property
    def in_string(self) -> bool:
        return self._string is not None

    @property
    def path(self) -> str:
        """For example, `$.cars[2].brand`. Inside a key, the path is that of the enclosing object."""
        containers = self._stack[-MAX_PATH_SEGMENTS:]
        segments = (
            container.key or "" if container.index is None else f"[{container.index}]"
            for container in containers
        )
        return ("$" if len(containers) == len(self._stack) else "$…") + "".join(segments)

    def feed(self, data: bytes) -> None:
        self.last_byte = data[-1:] or self.last_byte
        for byte in data:
            if self._string is None:
                self._handle_punctuation(chr(byte))
            elif byte == ord('"') and not self.partial_escape:
                self._end_string(self._string)
            else:
                escape = self.partial_escape + bytes([byte])
                self.partial_escape = escape if _PARTIAL_ESCAPE.fullmatch(escape) else b""
                self._string.append(byte)

    def _handle_punctuation(self, character: str) -> None:
        if character == '"':
            self._string = bytearray()
        elif character in "{[":
            self._stack.append(_Container(0 if character == "[" else None))
        elif character in "}]" and self._stack:
            self._stack.pop()
        elif character == "," and self._stack:
            index = self._stack[-1].index
            self._stack[-1] = _Container(None if index is None else index + 1)

    def _end_string(self, string: bytearray) -> None:
        self._string = None
        if self._stack and self._stack[-1] == _Container(None):
            self._stack[-1].key = _format_path_segment(string.decode(errors="replace"))


def _format_path_segment(raw_key: str) -> str:
    try:
        key = json.loads(f'"{raw_key}"')
    except ValueError:  # a faulty mask allowed an invalid escape
        key = raw_key
    key = truncate_text(key, MAX_KEY_CHARACTERS)
    return f".{key}" if key.isidentifier() else f"[{key!r}]"
