"""The records of a grammar trace."""

import builtins
from dataclasses import dataclass, field
from enum import StrEnum

from toolkit.instruments.saved_keys import saved_keys


class Choice(StrEnum):
    SAMPLED = "sampled"  # the mask allowed more than one token
    FORCED = "forced"
    UNMASKED = "off the mask"  # the matcher accepts its bytes, but the mask excludes this token
    REJECTED = "rejected"


@saved_keys(
    id="id",
    bytes="bytes",
    seen="seen",
    offset="offset",
    path="path",
    choice="choice",
    allowed="allowed",
    examples="examples",
    mask_seconds="mask_seconds",
    controls_allowed="controls_allowed",
    blank="blank",
    probability="probability",
    removed="removed",
    blocked="blocked",
)
@dataclass(slots=True)
class Step:
    """One token of a `GrammarTrace`. The probabilities require a model, and are before temperature.

    Attributes:
        id: The token id.
        bytes: The token's bytes in the tokenizer's table.
        seen: The token's bytes in the grammar's table.
        offset: The token's offset in bytes from the start of the text.
        path: The token's JSON path, if the constraint is a schema.
        choice: "forced", "sampled", "rejected", or "off the mask" if the matcher accepts the token's bytes
            but the mask allows only another tokenization of them.
        allowed: The number of ids that the mask allowed.
        examples: Eight allowed ids: the most probable if there is a model, and otherwise the lowest.
        mask_seconds: The time to fill the mask, measured once during the replay.
        controls_allowed: The number of allowed ids that have no bytes, excluding stop ids.
        blank: Whether `seen` is all whitespace, outside a JSON string.
        probability: The token's probability.
        removed: The total probability of the masked ids.
        blocked: The five most probable masked ids, with their probabilities.
    """

    id: int
    bytes: builtins.bytes
    seen: builtins.bytes
    offset: int
    path: str | None
    choice: Choice
    allowed: int
    examples: list[int]
    mask_seconds: float
    controls_allowed: int
    blank: bool
    # These require a model. They are computed from raw logits, before temperature and masking.
    probability: float | None = None
    removed: float | None = None
    blocked: list[tuple[int, float]] = field(default_factory=list)

    @property
    def has_byte_mismatch(self) -> bool:
        """Whether `seen` differs from `bytes`."""
        return self.seen != self.bytes


class Outcome(StrEnum):
    ACCEPTED = "accepted"
    INVALID = "invalid"  # the mask allowed every token, but validation failed
    REJECTED = "rejected"
    UNFINISHED = "unfinished"
    EMPTY_MASK = "empty mask"


@saved_keys(
    outcome="outcome",
    offset="offset",
    path="path",
    found="found",
    expected="expected",
    error="error",
    valid="valid",
)
@dataclass(frozen=True)
class Ending:
    """How a `GrammarTrace` ended.

    Attributes:
        outcome: "accepted", "rejected", "unfinished", "empty mask", or "invalid" if the mask allowed every
            token but validation failed.
        offset: The offset of the first rejected byte, or of the end of the text.
        path: The JSON path at `offset`, if the constraint is a schema.
        found: The bytes from `offset` to the end of that token.
        expected: The allowed continuations. `b""` stands for the end of the text.
        error: The error message, if there is one.
        valid: Whether the whole text passes validation, even if the mask rejects it.
    """

    outcome: Outcome
    offset: int
    path: str | None
    found: bytes = b""
    expected: list[bytes] = field(default_factory=list)
    error: str | None = None
    valid: bool = False


class Nature(StrEnum):
    TOKENISATION = "tokenisation"  # the other backend allows the same bytes as different tokens
    SPELLING = "spelling"  # the other backend allows a different encoding of the same JSON value
    REAL = "real"


@saved_keys(step="step", backend="backend", nature="nature", count="count", examples="examples")
@dataclass(frozen=True, slots=True)
class Difference:
    """Tokens that only one backend allows at a step."""

    step: int
    backend: str
    nature: Nature
    count: int
    examples: tuple[int, ...]


@saved_keys(
    backend="backend",
    ending="ending",
    mask_seconds="mask_seconds",
    unenforced="unenforced",
    differences="differences",
)
@dataclass(frozen=True)
class Comparison:
    """The result of replaying the same ids with the other backend."""

    backend: str
    ending: Ending
    mask_seconds: float
    unenforced: list[str]
    differences: list[Difference]


@saved_keys(kind="kind", step="step", message="message")
@dataclass(frozen=True)
class Flag:
    kind: str
    step: int | None
    message: str
