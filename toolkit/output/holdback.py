"""Hold-back policies: how much of the generated output a stream may emit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

StreamOffset = tuple[int, int]  # (character count, token count) from the start of the output


@dataclass(slots=True)
class Progress:
    """The input of a hold-back policy. Counts start at the first output token and include markup."""

    stop: Sequence[str]
    include_stop: bool
    tokens: int = 0
    characters: int = 0
    safe: int = 0  # the number of characters that can no longer become part of a stop string or a marker
    # The offsets that are both a token boundary and a character boundary.
    boundaries: list[StreamOffset] = field(default_factory=lambda: [(0, 0)])


HoldBack = Callable[[Progress], StreamOffset]


def hold_back_to_token_boundary(progress: Progress) -> StreamOffset:
    """The default policy: emit up to the last token boundary within `progress.safe` characters."""
    boundaries = progress.boundaries
    if boundaries[-1][0] <= progress.safe:
        return boundaries[-1]
    return boundaries[bisect_left(boundaries, (progress.safe + 1, 0)) - 1]


class HoldBackReason(StrEnum):
    """Why output is held back."""

    STOP = "stop"  # the text ends with a prefix of a stop string
    MARKUP = "markup"  # it may be a marker, the header of a tool call, or the whitespace before either
    CHARACTER = "character"  # the last token ends inside a UTF-8 sequence
    RULE = "rule"  # only the hold-back policy requires it


@dataclass(frozen=True)
class HeldOutput:
    """The output that a stream has received and not emitted."""

    reason: HoldBackReason
    text: str
    unfinished: bytes  # an incomplete UTF-8 sequence after `text`
    tokens: int
