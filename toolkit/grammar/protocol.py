"""The values that a grammar worker process and its parent exchange."""

from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple


class MessageKind(Enum):
    """The first element of each message from a worker."""

    RESULT = auto()
    ERROR = auto()
    STARTUP_ERROR = auto()
    ENCODE = auto()  # the parent answers with the token ids of a text
    GET_TABLE = auto()  # the parent answers with its TokenTable


class CacheMissError(Exception):
    """The worker does not hold the grammar, state or validator that a call refers to."""


class CompileResult(NamedTuple):
    serialized_grammar: Any  # for `Backend.deserialize`
    unenforced: tuple[Any, ...]
    can_match_inline: bool


class Detail(IntEnum):
    """How much of a Snapshot to compute. Each level includes the previous ones."""

    IS_ACCEPTING = 0
    MASK = 1
    FORCED_TOKENS = 2


class Snapshot(NamedTuple):
    """What a grammar state answers, so that one round trip serves several queries."""

    detail: Detail
    is_accepting: bool
    is_terminated: bool = False
    mask_bytes: bytes = b""
    forced_tokens: tuple[int, ...] = ()
