"""The id-to-bytes table that masks, streaming, stop strings, logprobs and parsers share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class TokenKind(StrEnum):
    TEXT = "text"
    CONTROL = "control"  # a structural token such as EOS: it has a name and no bytes
    ADDED = "added"  # a marker such as Qwen's <think>: it has bytes, but plain text never encodes to it
    PADDING = "padding"  # a row of the LM head that no token uses


@dataclass(frozen=True, eq=False, repr=False)
class TokenTable:
    """The bytes and kind of every id. Tables compare by identity, so they are cheap cache keys.

    Attributes:
        rows: The bytes of each id. Control and padding tokens have none.
        kinds: The kind of each id: "text", "control", "added" or "padding".
        control_names: Maps the id of each control token to its literal text.
    """

    rows: Sequence[bytes]
    kinds: Sequence[TokenKind]
    control_names: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, token: int) -> str:
        """A non-empty display name. Invalid or incomplete UTF-8 is escaped, as in `\\xe4`."""
        text = self.control_names.get(token) or self.rows[token].decode("utf-8", "backslashreplace")
        return text or f"<{self.kinds[token]} {token}>"

    def decode_with_names(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with the name of each token that has no bytes."""
        return b"".join(self.rows[token] or self.name(token).encode() for token in ids).decode(
            errors="replace"
        )

    def pad_to_width(self, width: int) -> "TokenTable":
        """This table, extended with padding to `width`, the vocabulary size of a model's logits."""
        padding_count = width - len(self)
        if padding_count <= 0:
            return self
        rows, kinds = (
            [*self.rows, *[b""] * padding_count],
            [*self.kinds, *[TokenKind.PADDING] * padding_count],
        )
        return TokenTable(rows, kinds, self.control_names)
