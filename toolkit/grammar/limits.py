"""The limits on a constraint's size and on the time that it may take. docs/constraints.md lists them."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context

from toolkit.errors import GrammarError

MAX_CHARACTERS = 1_000_000  # of a schema as JSON, all tools' schemas together, or all choices together
# llguidance's memory grows with the square of these two, as in `a?a?a?...`, whatever its own limits.
MAX_PATTERN_CHARACTERS = 20_000
MAX_GRAMMAR_CHARACTERS = 50_000
MAX_SUBSCHEMAS = 10_000
MAX_DEPTH = 100  # of objects and arrays in a schema; llguidance's JSON parser stops at 128
MAX_REFERENCE_DEPTH = 200  # of subschemas when `$ref` is followed; the libraries recurse on the native stack
MAX_GROUP_DEPTH = 256  # of parentheses in GBNF, as in llama.cpp
MAX_REPEATS = 100_000  # the length of a pattern with its counted repetitions unrolled
MAX_TOOLS = 512
MAX_TOOL_CHARACTERS = 2_000_000  # of all tool definitions, with their names and descriptions

COMPILE_SECONDS = 20.0  # wall-clock time

# The other time limits are CPU time, so that a loaded machine fails no request. Each is for a whole request.
MATCH_SECONDS = 2.0
MATCH_SECONDS_PER_POSITION = 0.05  # refunded when the request's longest sequence grows by one token
MATCH_SECONDS_PER_TOKEN = 0.02  # times `n`, is refunded instead if that is more
MATCH_SECONDS_PER_CALL = 0.002  # not charged, so that `n` ordinary sequences fit in one budget
VALIDATION_SECONDS = 2.0
VALIDATION_SECONDS_PER_CHARACTER = 20e-6
INLINE_SECONDS = 0.05  # a compilation or validation that needs more restarts in a worker process

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)  # in `time.thread_time()`


def check_size(subject: str, num_characters: int, limit: int = MAX_CHARACTERS) -> None:
    if num_characters > limit:
        raise GrammarError(f"The {subject} has {num_characters:,} characters, over the limit of {limit:,}.")


def call_with_cpu_timeout[T](function: Callable[[], T], seconds: float) -> T:
    """Call `function`, in which `check_time` raises TimeoutError after `seconds` of thread CPU time."""
    context = copy_context()  # unlike a reset in `finally`, this cannot be skipped by Ctrl-C
    context.run(_deadline.set, time.thread_time() + seconds)
    return context.run(function)


def has_cpu_timeout() -> bool:
    return _deadline.get() != math.inf


def check_time() -> float | None:
    """The seconds that `call_with_cpu_timeout` has left, or None outside it. Raises TimeoutError at zero."""
    if not has_cpu_timeout():
        return None
    remaining_seconds = _deadline.get() - time.thread_time()
    if remaining_seconds <= 0:
        raise TimeoutError
    return remaining_seconds


def truncate_message(message: object, width: int = 240) -> str:
    """`message` on one line without its final period, truncated in the middle to about `width` characters."""
    line = " ".join(str(message).split()).rstrip(".")
    return line if len(line) <= width else f"{line[: width // 2]} … {line[-width // 2 :]}"
