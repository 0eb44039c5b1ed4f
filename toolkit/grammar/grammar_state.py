"""The interface of a grammar state, which has no stop ids, and the Matcher that adds them."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from toolkit.errors import GrammarError
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.vocabulary import Bitmask, Vocabulary, set_bits


class GrammarState(Protocol):
    """A grammar state: a backend's parser state, or one of `states.py`."""

    def compute_bitmask(self) -> Bitmask:
        """The bitmask of allowed tokens. The array may be shared, so it must not be modified."""

    def is_token_allowed(self, token: int) -> bool:
        """The bit of `token` in the bitmask."""

    def accept_token(self, token: int) -> "GrammarState | None":
        """The state to use from now on; or None, with this one unchanged, if its bytes are rejected."""

    def get_forced_tokens(self) -> list[int]:
        """The canonical tokens that every continuation starts with, for jump-forward decoding."""

    def is_accepting(self) -> bool:
        """Whether this is an accepting state."""

    def is_terminated(self) -> bool:
        """Whether this is an accepting state that allows no token."""

    def copy(self) -> "GrammarState": ...


def accept_tokens(state: GrammarState, tokens: Iterable[int]) -> GrammarState | None:
    """The state after `tokens`, or None if one is rejected. `state` must not be used afterwards."""
    for token in tokens:
        next_state = state.accept_token(token)
        if next_state is None:
            return None
        state = next_state
    return state


def accept_bytes(state: GrammarState, data: bytes, vocabulary: Vocabulary) -> GrammarState | None:
    tokens = vocabulary.encode_bytes(data)
    return None if tokens is None else accept_tokens(state, tokens)


class StopTokens:
    """A request's stop ids. One that is a text token is no longer available to the constraint as text."""

    def __init__(self, vocabulary: Vocabulary, ids: frozenset[int], marker_ids: Iterable[int] = ()) -> None:
        if out_of_range := [token for token in ids if not 0 <= token < len(vocabulary.table)]:
            raise GrammarError(
                f"The stop id {out_of_range[0]} is not among the {len(vocabulary.table)} token ids."
            )
        self.vocabulary = vocabulary
        self.ids = ids
        self.content_mask = vocabulary.text_mask.copy()  # the tokens that can be allowed before the end
        set_bits(self.content_mask, marker_ids)
        set_bits(self.content_mask, ids, value=False)
        # One byte for each id, since a bit test costs more on the path of every token.
        self.is_content = np.unpackbits(self.content_mask.view(np.uint8), bitorder="little").tobytes()
        self.text_ids = [token for token in ids if vocabulary.token_bytes[token]]


class StopMatcher:
    """The Matcher over any grammar state: stop ids are allowed in an accepting state and in no other."""

    def __init__(self, state: GrammarState, stop_tokens: StopTokens, budget: GrammarBudget) -> None:
        self._state = state
        self._stop_tokens = stop_tokens
        self._budget = budget
        self._vocabulary = stop_tokens.vocabulary
        self._is_content = stop_tokens.is_content
        self._num_ids = len(stop_tokens.is_content)
        self._is_stopped = False

    def fill_bitmask(self, mask: Bitmask) -> None:
        if self._budget.is_cancelled:
            self._budget.raise_if_cancelled()
        stop_tokens, num_words = self._stop_tokens, self._vocabulary.num_mask_words
        if len(mask) > num_words:
            mask[num_words:] = 0
            mask = mask[:num_words]
        if self._is_stopped:
            mask[:] = 0
        else:
            np.bitwise_and(self._state.compute_bitmask(), stop_tokens.content_mask, out=mask)
        if self._is_stopped or self._state.is_accepting():
            set_bits(mask, stop_tokens.ids)
        elif not np.count_nonzero(mask):
            set_bits(mask, self._find_noncanonical_tokens())
            if not np.count_nonzero(mask):
                raise GrammarError(self._explain_empty_mask())

    def is_token_allowed(self, token: int) -> bool:
        if self._budget.is_cancelled:
            self._budget.raise_if_cancelled()
        if self._is_stopped or not (0 <= token < self._num_ids and self._is_content[token]):
            return token in self._stop_tokens.ids and self._is_accepting()
        return self._state.is_token_allowed(token) or (
            bool(self._stop_tokens.text_ids) and token in self._find_noncanonical_tokens()
        )

    def accept_token(self, token: int) -> None:
        if self._budget.is_cancelled:
            self._budget.raise_if_cancelled()
        if not self._is_stopped and 0 <= token < self._num_ids and self._is_content[token]:
            if (next_state := self._state.accept_token(token)) is not None:
                self._state = next_state
                return
        elif token in self._stop_tokens.ids and self._is_accepting():
            self._is_stopped = True
            return
        raise GrammarError(f"The constraint does not allow token {token} here.")

    def forced_tokens(self) -> list[int]:
        if self._budget.is_cancelled:
            self._budget.raise_if_cancelled()
        tokens = [] if self._is_stopped else self._state.get_forced_tokens()
        if tokens:
            for index, token in enumerate(tokens):
                if not (token < self._num_ids and self._is_content[token]):
                    return tokens[:index]
        return tokens

    def is_finished(self) -> bool:
        if self._budget.is_cancelled:
            self._budget.raise_if_cancelled()
        return self._is_stopped or self._state.is_terminated()

    def copy(self) -> "StopMatcher":
        matcher = StopMatcher(self._state.copy(), self._stop_tokens, self._budget)
        matcher._is_stopped = self._is_stopped
        return matcher

    def count_allowed_bytes(self, data: bytes) -> int:
        """The number of leading bytes of `data` that are allowed next, in any tokenization."""
        state = None if self._is_stopped else self._state.copy()
        for index, byte in enumerate(data):
            token = self._vocabulary.byte_ids.get(byte)
            state = state.accept_token(token) if state and token is not None else None
            if state is None:
                return index
        return len(data)

    def _is_accepting(self) -> bool:
        return self._is_stopped or self._state.is_accepting()

    def _find_noncanonical_tokens(self) -> list[int]:
        """Other tokens for forced bytes, where the canonical token, alone in the bitmask, is a stop id."""
        state = self._state
        stop_id = next((token for token in self._stop_tokens.text_ids if state.is_token_allowed(token)), None)
        if stop_id is None or state.get_forced_tokens()[:1] != [stop_id]:
            return []
        candidates = self._vocabulary.find_compatible_tokens(self._vocabulary.token_bytes[stop_id])
        return [token for token in candidates if self._is_content[token] and state.copy().accept_token(token)]

    def _explain_empty_mask(self) -> str:
        for token in sorted(self._stop_tokens.ids):
            if self._state.is_token_allowed(token):
                name = self._vocabulary.table.name(token)
                return f"The constraint needs the token {name!r} here, but its id {token} is a stop id."
        return "The constraint reached a dead end: no token of this vocabulary can continue it."
