"""A grammar state whose matcher runs in the caller's thread until it proves slow, and then in a worker.

llguidance holds the GIL in every matcher call except the bitmask, and its limits do not bound an ambiguous
parse, whose cost grows with each token. So another thread would not isolate a slow request.
"""

import gc
from collections.abc import Sequence
from threading import get_ident
from time import perf_counter, thread_time
from typing import Any, Self

from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.grammar_state import GrammarState
from toolkit.grammar.remote_state import RemoteGrammar, RemoteState
from toolkit.grammar.vocabulary import Bitmask

# The wall clock is cheap but includes preemption, so a slow call only switches its request to the CPU clock.
_METERING_THRESHOLD_SECONDS = 0.002


class InlineState:
    """Charges its request's budget for each call. The timing is repeated in each method to save a call."""

    __slots__ = ("_budget", "_grammar", "_state", "_tokens")

    def __init__(
        self, state: GrammarState, grammar: RemoteGrammar, budget: GrammarBudget, tokens: list[int]
    ) -> None:
        self._state = state  # its `accept_token` must work in place, as a backend's does
        self._grammar = grammar
        self._budget = budget
        self._tokens = tokens

    @property
    def is_remote(self) -> bool:
        return isinstance(self._state, RemoteState)

    def compute_bitmask(self) -> Bitmask:
        if self._budget.is_metered:
            return self._call_metered("compute_bitmask")
        start = perf_counter()
        mask = self._state.compute_bitmask()
        if perf_counter() - start > _METERING_THRESHOLD_SECONDS:
            self._budget.is_metered = True
        return mask

    def is_token_allowed(self, token: int) -> bool:
        if self._budget.is_metered:
            return self._call_metered("is_token_allowed", token)
        start = perf_counter()
        is_allowed = self._state.is_token_allowed(token)
        if perf_counter() - start > _METERING_THRESHOLD_SECONDS:
            self._budget.is_metered = True
        return is_allowed

    def accept_token(self, token: int) -> Self | None:
        if self._budget.is_metered:
            next_state = self._call_metered("accept_token", token)
        else:
            start = perf_counter()
            next_state = self._state.accept_token(token)
            if perf_counter() - start > _METERING_THRESHOLD_SECONDS:
                self._budget.is_metered = True
        if next_state is None:
            return None
        self._tokens.append(token)
        return self

    def accept_prefix(self, tokens: Sequence[int]) -> int:
        """Accept `tokens` up to the first that is rejected, and return their count."""
        for index, token in enumerate(tokens):
            if self.accept_token(token) is None:
                return index
        return len(tokens)

    def get_forced_tokens(self) -> list[int]:
        if self._budget.is_metered:
            return self._call_metered("get_forced_tokens")
        start = perf_counter()
        tokens = self._state.get_forced_tokens()
        if perf_counter() - start > _METERING_THRESHOLD_SECONDS:
            self._budget.is_metered = True
        return tokens

    def is_accepting(self) -> bool:
        return self._call_metered("is_accepting") if self._budget.is_metered else self._state.is_accepting()

    def is_terminated(self) -> bool:
        return self._state.is_terminated()

    def copy(self) -> "InlineState | RemoteState":
        return self.copy_with_budget(self._budget)

    def copy_with_budget(self, budget: GrammarBudget) -> "InlineState | RemoteState":
        if isinstance(self._state, RemoteState):
            return self._state.copy_with_budget(budget)
        return InlineState(self._state.copy(), self._grammar, budget, self._tokens.copy())

    def _call_metered(self, method: str, *args: int) -> Any:
        budget = self._budget
        if budget.is_slow and not self.is_remote and get_ident() != budget.inline_thread_id:
            self._state = RemoteState(self._grammar, budget, self._tokens)
        if self.is_remote:
            return getattr(self._state, method)(*args)
        budget.start_matching(len(self._tokens))
        collection_counts, start = gc.get_count()[1:], thread_time()
        result = getattr(self._state, method)(*args)
        seconds = thread_time() - start
        # A garbage collection pause is not the request's cost. But the counts also change when another thread
        # collects, so only one slow call of a request goes uncharged.
        if (
            seconds > _METERING_THRESHOLD_SECONDS
            and gc.get_count()[1:] != collection_counts
            and not budget.has_uncharged_call
        ):
            budget.has_uncharged_call = True
        else:
            budget.charge_matching(seconds)
        if budget.is_overloaded:
            budget.mark_slow()
        return result
