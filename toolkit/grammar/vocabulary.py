"""A token table as a grammar needs it: which ids are text, how bytes are encoded, and token bitmasks."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import TokenglassError
from toolkit.tokens.table import TokenTable
from toolkit.tokens.token_index import get_token_index

Bitmask = NDArray[np.int32]  # id i is bit i % 32 of word i // 32

_PARTIAL_CHARACTERS = re.compile("([\udc80-\udcff]+)")


def is_bit_set(mask: Bitmask, token: int) -> bool:
    """Whether the bit of `token` is set."""
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def set_bits(mask: Bitmask, tokens: Iterable[int], value: bool = True) -> None:
    mask_bytes = mask.data.cast("B")
    for token in tokens:
        bit = 1 << (token & 7)
        mask_bytes[token >> 3] = mask_bytes[token >> 3] | bit if value else mask_bytes[token >> 3] & ~bit


class Vocabulary:
    """An id is text if `table` gives it bytes. `table` takes precedence over `encode`, the tokenizer's."""

    def __init__(self, table: TokenTable, encode: Callable[[str], Iterable[int]]) -> None:
        self.table = table
        self.token_bytes = table.rows
        self.num_mask_words = (len(table) + 31) // 32
        self._encode = encode
        self.index = get_token_index(table)
        # Where two ids have the same bytes the later is used: SentencePiece lists its byte fallbacks first.
        self.byte_ids = {
            byte: ids[-1] for byte in range(256) if (ids := self.index.find_equal_tokens(bytes([byte])))
        }
        is_text = np.zeros(self.num_mask_words * 32, bool)
        is_text[: len(table)] = [bool(data) for data in table.rows]
        self.text_mask: Bitmask = np.packbits(is_text, bitorder="little").view(np.int32)
        # A grammar forces the same few strings in every sequence.
        self.encode_forced_bytes = lru_cache(maxsize=4096)(self._encode_for_backend)
        self.find_tokens_containing = lru_cache(maxsize=16)(self._find_tokens_containing)

    def build_backend_tokens(self) -> list[bytes]:
        """The bytes of each id for a backend, followed by extra tokens that lie beyond our bitmasks.

        Those are the bytes that have no token, which llguidance would otherwise skip where they are forced,
        and last the backend's own EOS, since stop ids are handled outside it. UTF-8 never contains 0xFF, so
        no text matches a control or padding token, but a grammar can still reference its id.
        """
        missing_bytes = [b"" if byte in self.byte_ids else bytes([byte]) for byte in range(256)]
        tokens = [*self.table.pad_to_width(32 * self.num_mask_words).rows, *missing_bytes, b""]
        return [data or b"\xff<[%d]>" % token for token, data in enumerate(tokens)]

    def create_bitmask(self, tokens: Iterable[int]) -> Bitmask:
        mask = np.zeros(self.num_mask_words, np.int32)
        set_bits(mask, tokens)
        return mask

    def decode_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in tokens)

    def encode_text(self, text: str) -> list[int]:
        """The tokenizer's ids for `text`, or no ids if it cannot encode it."""
        with suppress(IndexError, TokenglassError):
            return list(self._encode(text))
        return []

    def encode_bytes(self, data: bytes) -> list[int] | None:
        """The ids for `data`, or None if it contains a byte that this vocabulary cannot encode."""
        tokens = self._encode_for_backend(data)
        return None if any(token >= len(self.token_bytes) for token in tokens) else tokens

    def _encode_for_backend(self, data: bytes) -> list[int]:
        """Forced bytes may start and end inside a character, and the tokenizer takes only whole ones."""
        segments = filter(None, _PARTIAL_CHARACTERS.split(data.decode(errors="surrogateescape")))
        return [
            token
            for text in segments
            for token in self._encode_segment(text.encode(errors="surrogateescape"))
        ]

    def _encode_segment(self, data: bytes) -> list[int]:
        """The tokenizer's ids if they decode to `data` under the table, and otherwise the longest matches."""
        with suppress(UnicodeDecodeError, IndexError):
            tokens = self.encode_text(data.decode())
            if self.decode_bytes(tokens) == data:
                return tokens
        tokens, start = [], 0
        while start < len(data):
            matches = self.index.find_prefix_tokens(data[start : start + self.index.max_token_length])
            tokens.append(matches[-1] if matches else 32 * self.num_mask_words + data[start])
            start += len(self.token_bytes[matches[-1]]) if matches else 1
        return tokens

    def find_compatible_tokens(self, data: bytes) -> list[int]:
        """The tokens that can come next in a text that continues with `data`."""
        return self.index.find_prefix_tokens(data[:-1]) + self.index.find_tokens_starting_with(data)

    def _find_tokens_containing(self, data: bytes) -> list[int]:
        return [token for token, token_bytes in enumerate(self.token_bytes) if data in token_bytes]
