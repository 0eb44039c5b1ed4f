"""The interface to a tokenizer library, and the notations that vocabularies share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from toolkit.tokens.table import TokenKind, TokenTable

Segment = str | int  # plain text, or the id of a control token or marker

SPACE_MARK = "▁"  # how SentencePiece, and vocabularies converted from it, write a space
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
# The character that represents each byte in a byte-level vocabulary.
BYTE_ALPHABET = "".join(
    chr(b if b in _PRINTABLE_BYTES else 256 + _UNPRINTABLE_BYTES.index(b)) for b in range(256)
)


class Codec(ABC):
    """A vocabulary and its upstream encoder."""

    table: TokenTable
    lossy = False  # encoding and decoding may not round-trip
    uses_space_mark = False  # spaces are encoded as SPACE_MARK
    auto_bos_id: int | None = None  # the BOS that upstream prepends to every prompt, if any

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The upstream ids of a complete text, with special-token text encoded as plain text."""

    @abstractmethod
    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode`, but without a dummy prefix or normalisation."""

    def encode_segments(self, segments: Sequence[Segment]) -> list[int]:
        """The upstream ids of plain text interleaved with special token ids."""
        ids: list[int] = []
        for segment in segments:
            ids += [segment] if isinstance(segment, int) else self.encode(segment)
        return ids

    def decode_token_string(self, piece: str) -> bytes:
        """The bytes of a text token, from its string in the upstream vocabulary."""
        return decode_piece(piece, byte_fallback=True) if self.uses_space_mark else piece.encode()

    @cached_property
    def markers(self) -> dict[str, int]:
        """The id of each control token and marker, by its literal text."""
        table, special_kinds = self.table, (TokenKind.CONTROL, TokenKind.ADDED)
        return {
            table.name(token_id): token_id
            for token_id, kind in enumerate(table.kinds)
            if kind in special_kinds
        }


def build_table(texts: dict[int, bytes], controls: dict[int, str], added: dict[int, str]) -> TokenTable:
    """A table from the three kinds of token. Ids that none of them uses are padding."""
    size = max([*texts, *controls, *added]) + 1
    rows = [texts.get(token_id, b"") for token_id in range(size)]
    kinds = [TokenKind.TEXT if row else TokenKind.PADDING for row in rows]
    for token_id, text in added.items():
        rows[token_id], kinds[token_id] = text.encode(), TokenKind.ADDED
    for token_id in controls:
        rows[token_id], kinds[token_id] = b"", TokenKind.CONTROL
    return TokenTable(rows, kinds, controls)


def decode_piece(piece: str, byte_fallback: bool) -> bytes:
    """The bytes of a piece in SentencePiece's notation, such as `▁the` or `<0xE4>`."""
    if byte_fallback and (match := BYTE_PIECE.fullmatch(piece)):
        return bytes.fromhex(match[1])
    return piece.replace(SPACE_MARK, " ").encode()
