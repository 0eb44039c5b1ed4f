"""One request's time budget for grammar work, and the cancellation of that work."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from toolkit.errors import GrammarError
from toolkit.grammar import limits

# A leaky bucket of CPU time that separates sustained or very slow matching from an occasional slow bitmask.
_LOAD_THRESHOLD_SECONDS = 0.03
_LOAD_CAPACITY_SECONDS = 0.1
_LOAD_LEAK_SECONDS_PER_POSITION = 0.003


class GrammarBudget:
    """All sequences of a request share one budget. `cancel` and the flags are safe to use from any thread.

    >>> budget = GrammarBudget()
    >>> budget.cancel()
    >>> budget.is_cancelled
    True
    """

    def __init__(
        self, num_sequences: int = 1, *, may_block: bool = False, parent: "GrammarBudget | None" = None
    ) -> None:
        """`may_block` is for a caller that never reads `is_slow`. Cancelling `parent` cancels this budget."""
        self.is_cancelled = False
        # While True, a call to one of the request's matchers may block, so the engine's thread makes none.
        self.is_slow = False
        # While False, inline matchers skip the CPU clock, which costs a system call.
        self.is_metered = False
        # The thread that was in an inline call when `is_slow` was set. Its remaining calls must not block.
        self.inline_thread_id: int | None = None
        self.worker_pid: int | None = None  # the worker that last served the request, and caches its states
        self.is_slow_to_restore = False  # whether rebuilding a state in another worker has proved slow
        self.has_uncharged_call = False  # an inline call that overlapped a garbage collection
        self.validation_lock = threading.RLock()
        self._may_block = may_block
        self._parent = parent
        self._position = 0  # the token count of the longest sequence
        self._seconds_per_position = max(
            limits.MATCH_SECONDS_PER_POSITION, num_sequences * limits.MATCH_SECONDS_PER_TOKEN
        )
        self._match_seconds = 0.0
        self._load_seconds = 0.0
        self._is_match_exhausted = False
        self._validation_seconds = 0.0
        self._num_validated_characters = 0
        self._validation_error: str | None = None

    def cancel(self) -> None:
        """Stop the request's compilation, matching and validation. Returns at once."""
        self.is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled or (self._parent is not None and self._parent.is_cancelled):
            raise GrammarError("The request was cancelled.")

    @property
    def is_overloaded(self) -> bool:
        """Whether the request's recent matcher calls took enough CPU time to delay other requests."""
        return self._load_seconds > _LOAD_THRESHOLD_SECONDS

    def mark_slow(self) -> None:
        """Set `is_slow` from within an inline matcher call."""
        if not (self.is_slow or self._may_block):
            self.inline_thread_id = threading.get_ident()
        self.is_slow = True

    def start_matching(self, position: int) -> float:
        """The CPU seconds available to a matcher call for a sequence of `position` tokens."""
        self.raise_if_cancelled()
        if self._is_match_exhausted:
            raise self.exhaust_matching()
        if (num_tokens := position - self._position) > 0:
            self._position = position
            self._match_seconds = max(self._match_seconds - num_tokens * self._seconds_per_position, 0)
            self._load_seconds = max(self._load_seconds - num_tokens * _LOAD_LEAK_SECONDS_PER_POSITION, 0)
        return limits.MATCH_SECONDS - self._match_seconds + limits.MATCH_SECONDS_PER_CALL

    def charge_matching(self, seconds: float) -> None:
        if (excess_seconds := seconds - limits.MATCH_SECONDS_PER_CALL) > 0:
            self._match_seconds += excess_seconds
            self._load_seconds = min(self._load_seconds + excess_seconds, _LOAD_CAPACITY_SECONDS)
            if self._match_seconds > limits.MATCH_SECONDS:
                raise self.exhaust_matching()

    def exhaust_matching(self) -> GrammarError:
        """Make every later matcher call of the request fail, and return the error."""
        self._is_match_exhausted = self.is_metered = True
        return GrammarError(
            f"Matching the constraint exceeded the request's limit of {limits.MATCH_SECONDS:g} seconds of "
            f"CPU time plus {self._seconds_per_position * 1000:g} ms per token; it may be ambiguous."
        )

    def start_validation(self, num_characters: int) -> float:
        """The CPU seconds available to validate a text of `num_characters`."""
        self.raise_if_cancelled()
        if self._validation_error:
            raise GrammarError(self._validation_error)
        self._num_validated_characters += num_characters
        return self._get_validation_limit() - self._validation_seconds

    def charge_validation(self, seconds: float) -> None:
        self._validation_seconds += seconds

    def exhaust_validation(self) -> GrammarError:
        """Make every later validation of the request fail, and return the error."""
        self._validation_error = (
            f"The request's output took over {self._get_validation_limit():.3g} seconds to validate, which "
            f"is the CPU time limit for {self._num_validated_characters:,} characters."
        )
        return GrammarError(self._validation_error)

    def _get_validation_limit(self) -> float:
        extra_seconds = self._num_validated_characters * limits.VALIDATION_SECONDS_PER_CHARACTER
        return limits.VALIDATION_SECONDS + extra_seconds


_compile_budget: ContextVar[GrammarBudget | None] = ContextVar("compile_budget", default=None)


@contextmanager
def use_compile_budget(budget: GrammarBudget) -> Iterator[None]:
    """Within this context, `budget.cancel()` makes the calling thread's compilations raise GrammarError."""
    token = _compile_budget.set(budget)
    try:
        yield
    finally:
        _compile_budget.reset(token)


def create_blocking_budget() -> GrammarBudget:
    """A budget for a caller that gave none. It is cancelled with the current compile budget, if any."""
    return GrammarBudget(may_block=True, parent=_compile_budget.get())
