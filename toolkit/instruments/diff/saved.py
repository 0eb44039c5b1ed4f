"""The saved form of a tokenizer diff, which does not include the tokenizers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import with_config
from typing_extensions import TypedDict

from toolkit.instruments.blocks import Block
from toolkit.instruments.data_view import build_data_blocks
from toolkit.instruments.diff.report import build_records
from toolkit.instruments.diff.text import RoundTripFailure
from toolkit.instruments.diff.vocabulary import CauseGroup
from toolkit.instruments.saved_keys import BYTES_AS_HEX, saved_keys, to_saved_dict


class SavedDivergence(TypedDict):
    number: int
    text: str
    offset: int
    minimal: str
    a: list[bytes] | None
    b: list[bytes] | None


@with_config(BYTES_AS_HEX)
class SavedText(TypedDict):
    count: int
    divergence_count: int
    divergences: list[SavedDivergence]
    failed_trip_count: int
    failed_trips: list[RoundTripFailure]
    tokens_per_byte: dict[str, dict[str, float]]


class SavedPrompt(TypedDict):
    ids: list[int]
    refusal: str | None


@with_config(BYTES_AS_HEX)
class SavedChat(TypedDict):
    a: SavedPrompt
    b: SavedPrompt
    causes: list[str]


@saved_keys(a="a", b="b", vocabulary="vocabulary", text="text", chat="chat")
@dataclass(frozen=True)
class SavedTokenizerDiff:
    a: str
    b: str
    vocabulary: list[CauseGroup]
    text: SavedText | None = None
    chat: SavedChat | None = None

    def build_blocks(self) -> Iterator[Block]:
        return build_data_blocks(to_saved_dict(self))

    def to_records(self) -> list[dict[str, Any]]:
        """The file does not store the bytes of differing ids, so their rows have no `a` and `b`."""
        divergences = self.text["divergences"] if self.text else []
        return build_records(self.vocabulary, divergences, self.chat["causes"] if self.chat else [])
