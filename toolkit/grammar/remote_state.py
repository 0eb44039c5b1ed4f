"""A grammar state whose matcher runs in a worker process."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import numpy as np

from toolkit.grammar import limits
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.protocol import Detail, Snapshot
from toolkit.grammar.vocabulary import Bitmask, is_bit_set
from toolkit.grammar.worker_pool import Worker, WorkerPool, call_with_restore

generate_id = count().__next__  # for grammars and states


@dataclass(eq=False)
class RemoteGrammar:
    """A compiled grammar that any worker of `pool` can load."""

    pool: WorkerPool
    id: int
    serialized_grammar: Any
    initial_snapshot: Snapshot | None = None  # shared by all sequences
    is_slow_to_load: bool = False  # if so, a foreground worker would not stay one

    def load(self, worker: Worker, budget: GrammarBudget) -> None:
        was_foreground = not worker.niceness
        worker.call(
            "load_grammar",
            self.id,
            self.serialized_grammar,
            budget=budget,
            cpu_timeout=limits.COMPILE_SECONDS,
        )
        self.is_slow_to_load |= was_foreground and bool(worker.niceness)


class RemoteState:
    """A GrammarState that keeps its token history, from which any worker can rebuild the state.

    A token that the last snapshot allows is accepted locally, and sent with the next query.
    """

    is_remote = True

    def __init__(self, grammar: RemoteGrammar, budget: GrammarBudget, tokens: Sequence[int] = ()) -> None:
        self._grammar = grammar
        self._budget = budget
        self._tokens = list(tokens)
        self._id = self._base_id = generate_id()
        self._num_base_tokens = len(tokens)  # the token count of the worker's state `_base_id`
        self._snapshot: Snapshot | None = None
        self._pending_forced_tokens: tuple[int, ...] = ()  # known to be allowed next, in this order

    def compute_bitmask(self) -> Bitmask:
        return np.frombuffer(self._get_snapshot(Detail.MASK).mask_bytes, np.int32)

    def is_token_allowed(self, token: int) -> bool:
        return is_bit_set(self.compute_bitmask(), token)

    def accept_token(self, token: int) -> Self | None:
        snapshot = self._snapshot
        forced_tokens = (snapshot and snapshot.forced_tokens) or self._pending_forced_tokens
        if forced_tokens and forced_tokens[0] == token:
            self._pending_forced_tokens = forced_tokens[1:]
        elif snapshot and snapshot.detail >= Detail.MASK and self.is_token_allowed(token):
            self._pending_forced_tokens = ()
        else:
            return self if self.accept_prefix([token]) else None
        self._tokens.append(token)
        self._snapshot = None
        return self

    def accept_prefix(self, tokens: Sequence[int]) -> int:
        """Accept `tokens` up to the first that is rejected, and return their count."""
        return self._update(tokens, Detail.IS_ACCEPTING)

    def get_forced_tokens(self) -> list[int]:
        return list(self._get_snapshot(Detail.FORCED_TOKENS).forced_tokens)

    def is_accepting(self) -> bool:
        return self._get_snapshot(Detail.IS_ACCEPTING).is_accepting

    def is_terminated(self) -> bool:
        return self._get_snapshot(Detail.MASK).is_terminated

    def copy(self) -> "RemoteState":
        return self.copy_with_budget(self._budget)

    def copy_with_budget(self, budget: GrammarBudget) -> "RemoteState":
        state = copy(self)
        state._budget, state._tokens, state._id = budget, self._tokens.copy(), generate_id()
        return state

    def _get_snapshot(self, detail: Detail) -> Snapshot:
        if not self._tokens and self._grammar.initial_snapshot:
            self._snapshot = self._grammar.initial_snapshot
        if self._snapshot is None or self._snapshot.detail < detail:
            self._update((), detail)
        assert self._snapshot is not None
        return self._snapshot

    def _update(self, new_tokens: Sequence[int], detail: Detail) -> int:
        budget = self._budget
        cpu_timeout = budget.start_matching(len(self._tokens) + len(new_tokens))
        cpu_timeout += len(new_tokens) * limits.MATCH_SECONDS_PER_CALL

        is_background = budget.is_overloaded or budget.is_slow_to_restore or self._grammar.is_slow_to_load

        def update_state(worker: Worker) -> tuple[Any, float]:
            def call() -> Any:
                base_id = self._base_id if self._num_base_tokens else self._grammar.id
                allowed_tokens = self._tokens[self._num_base_tokens :]
                args = (self._id, base_id, self._num_base_tokens, allowed_tokens, new_tokens, detail)
                return worker.call("update_state", *args, budget=budget, cpu_timeout=cpu_timeout)

            return call_with_restore(worker, call, lambda: self._restore(worker))

        try:
            (num_accepted, snapshot), seconds = self._grammar.pool.run(update_state, budget, is_background)
        except TimeoutError:
            raise budget.exhaust_matching() from None
        self._tokens += new_tokens[:num_accepted]
        self._base_id, self._num_base_tokens = self._id, len(self._tokens)
        if num_accepted:
            self._pending_forced_tokens = ()
        if num_accepted or self._snapshot is None or self._snapshot.detail < detail:
            self._snapshot = snapshot
        if not self._tokens and detail == Detail.FORCED_TOKENS:
            self._grammar.initial_snapshot = snapshot
        budget.charge_matching(seconds - len(new_tokens) * limits.MATCH_SECONDS_PER_CALL)
        return num_accepted

    def _restore(self, worker: Worker) -> None:
        """Rebuild the base state in a worker that does not have it."""
        budget, args = self._budget, (self._grammar.id, self._id, self._tokens[: self._num_base_tokens])
        was_foreground = not worker.niceness
        call_with_restore(
            worker,
            lambda: worker.call("load_state", *args, budget=budget, cpu_timeout=limits.COMPILE_SECONDS),
            lambda: self._grammar.load(worker, budget),
        )
        self._base_id = self._id
        # Otherwise each call would leave the worker that it was just restored in, and restore again.
        budget.is_slow_to_restore |= was_foreground and bool(worker.niceness)
