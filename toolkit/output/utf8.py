"""Character boundaries in UTF-8 that arrives one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from toolkit.tokens.table import TokenTable

MAX_INCOMPLETE_BYTES = 3  # a character has at most four bytes


def decode_utf8_prefix(data: bytes) -> tuple[str, bytes]:
    """Decode `data` with replacement. Returns the text and any incomplete UTF-8 sequence at its end."""
    if data.isascii():
        return data.decode(), b""
    text, consumed_count = utf_8_decode(data, "replace", False)
    remainder = data[consumed_count:]
    if remainder and not is_one_character(
        remainder
    ):  # Python also buffers a surrogate's prefix, which is invalid
        return text + remainder.decode(errors="replace"), b""
    return text, remainder


def is_one_character(data: bytes) -> bool:
    """Whether `data`, which must start with a lead byte, is one character or a prefix of one."""
    return len(data.decode(errors="replace")) == 1


def get_incomplete_bytes(table: TokenTable, ids: Sequence[int]) -> bytes:
    """The incomplete UTF-8 sequence at the end of `ids`, or b""."""
    tail = b""
    for token in reversed(ids):
        tail = table.rows[token] + tail
        if len(tail) >= MAX_INCOMPLETE_BYTES:
            break
    return decode_utf8_prefix(tail)[1]
