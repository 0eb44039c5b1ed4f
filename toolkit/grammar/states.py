"""The grammar states that need no backend: free text, newlines, and the markers between an output's sections.

Each is a GrammarState whose `accept_token` returns the next state.
"""

from dataclasses import dataclass, replace
from typing import Self

from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.grammar_state import GrammarState
from toolkit.grammar.transition import MarkerTransition
from toolkit.grammar.vocabulary import Bitmask, Vocabulary, set_bits
from toolkit.grammar.whitespace import WHITESPACE_BYTES

_WHITESPACE = WHITESPACE_BYTES.decode()


class BaseState:
    """The defaults of an immutable state that forces nothing and is not accepting."""

    def get_forced_tokens(self) -> list[int]:
        return []

    def is_accepting(self) -> bool:
        return False

    def is_terminated(self) -> bool:
        return False

    def copy(self) -> Self:
        return self


@dataclass
class FreeTextState(BaseState):
    vocabulary: Vocabulary
    control_ids: list[int]  # which are also allowed

    def compute_bitmask(self) -> Bitmask:
        mask = self.vocabulary.text_mask
        return mask | self.vocabulary.create_bitmask(self.control_ids) if self.control_ids else mask

    def is_token_allowed(self, token: int) -> bool:
        return bool(self.vocabulary.token_bytes[token]) or token in self.control_ids

    def accept_token(self, token: int) -> GrammarState | None:
        return self if self.is_token_allowed(token) else None

    def is_accepting(self) -> bool:
        return True


@dataclass
class FinalState(BaseState):
    vocabulary: Vocabulary

    def compute_bitmask(self) -> Bitmask:
        return self.vocabulary.create_bitmask(())

    def is_token_allowed(self, token: int) -> bool:
        return False

    def accept_token(self, token: int) -> None:
        return None

    def is_accepting(self) -> bool:
        return True

    def is_terminated(self) -> bool:
        return True


@dataclass
class TextUntilMarkerState(BaseState):
    """Free text up to a marker, which is forced once `num_remaining_tokens` reaches zero."""

    transition: MarkerTransition
    budget: GrammarBudget
    allows_end: bool
    num_remaining_tokens: int | None = None
    matched_prefix: str = ""

    def apply_token_limit(self) -> GrammarState:
        if self.num_remaining_tokens != 0:
            return self
        return ForcedTokensState(
            self.transition, self.budget, self.transition.encode_marker(self.matched_prefix)
        )

    def compute_bitmask(self) -> Bitmask:
        return self.transition.get_free_text_mask(self.matched_prefix, self.budget)

    def is_token_allowed(self, token: int) -> bool:
        transition = self.transition
        if not (symbols := transition.get_symbols(token)):
            return False
        match = transition.pattern.search(self.matched_prefix + symbols)
        return match is None or transition.allows_match(match, self.budget)

    def accept_token(self, token: int) -> GrammarState | None:
        transition = self.transition
        if not (symbols := transition.get_symbols(token)):
            return None
        text = self.matched_prefix + symbols
        if match := transition.pattern.search(text):
            return transition.enter_at(match, self.budget)
        matched_prefix = transition.find_matched_prefix(text)
        if self.num_remaining_tokens is None and matched_prefix == self.matched_prefix:
            return self
        num_remaining = None if self.num_remaining_tokens is None else self.num_remaining_tokens - 1
        state = TextUntilMarkerState(transition, self.budget, self.allows_end, num_remaining, matched_prefix)
        return state.apply_token_limit()

    def is_accepting(self) -> bool:
        return self.allows_end


@dataclass
class ForcedTokensState(BaseState):
    """The remaining tokens of a marker that must come next."""

    transition: MarkerTransition
    budget: GrammarBudget
    tokens: list[int]

    def compute_bitmask(self) -> Bitmask:
        return self.transition.vocabulary.create_bitmask(self.tokens[:1])

    def is_token_allowed(self, token: int) -> bool:
        return token == self.tokens[0]

    def accept_token(self, token: int) -> GrammarState | None:
        if token != self.tokens[0]:
            return None
        if len(self.tokens) == 1:
            return self.transition.enter_first(self.budget)
        return ForcedTokensState(self.transition, self.budget, self.tokens[1:])

    def get_forced_tokens(self) -> list[int]:
        return self.tokens


@dataclass
class NewlineState(BaseState):
    """Optional newlines, which are markup, before `next_state`. Other whitespace belongs to `next_state`."""

    vocabulary: Vocabulary
    next_state: GrammarState
    max_newlines: int

    def compute_bitmask(self) -> Bitmask:
        mask = self.next_state.compute_bitmask().copy()
        if self.max_newlines:
            set_bits(mask, self.vocabulary.index.find_tokens_starting_with(b"\n"), value=False)
            set_bits(mask, self.vocabulary.index.find_prefix_tokens(b"\n" * self.max_newlines))
        return mask

    def is_token_allowed(self, token: int) -> bool:
        if not self._is_markup(token):
            return self.next_state.is_token_allowed(token)
        return token in self.vocabulary.index.find_prefix_tokens(b"\n" * self.max_newlines)

    def accept_token(self, token: int) -> GrammarState | None:
        if not self._is_markup(token):
            return self.next_state.accept_token(token)
        max_newlines = self.max_newlines - len(self.vocabulary.token_bytes[token])
        return replace(self, max_newlines=max_newlines) if self.is_token_allowed(token) else None

    def _is_markup(self, token: int) -> bool:
        return self.max_newlines > 0 and self.vocabulary.token_bytes[token].startswith(b"\n")

    def is_accepting(self) -> bool:
        return self.next_state.is_accepting()

    def copy(self) -> Self:
        return replace(self, next_state=self.next_state.copy())


@dataclass
class BranchState(BaseState):
    """Either a marker comes first, or `alternative` applies. Both advance while the bytes match both.

    Whitespace before the marker is allowed only if `alternative` accepts it, so it rules out neither branch.
    """

    transition: MarkerTransition
    budget: GrammarBudget
    alternative: GrammarState | None
    matched_prefix: str = ""

    def compute_bitmask(self) -> Bitmask:
        transition, alternative = self.transition, self.alternative
        mask = (
            alternative.compute_bitmask().copy() if alternative else transition.vocabulary.create_bitmask(())
        )
        allowed_tokens, rejected_tokens = transition.classify_next_tokens(self.matched_prefix, self.budget)
        set_bits(mask, allowed_tokens)
        set_bits(mask, rejected_tokens, value=False)
        return mask

    def is_token_allowed(self, token: int) -> bool:
        transition = self.transition
        if symbols := transition.get_symbols(token):
            if match := transition.pattern.match(self.matched_prefix + symbols):
                return transition.allows_match(match, self.budget)
            if self.matched_prefix + symbols in transition.prefixes:
                return True
        return self.alternative is not None and self.alternative.is_token_allowed(token)

    def accept_token(self, token: int) -> GrammarState | None:
        transition = self.transition
        symbols = transition.get_symbols(token)
        text = self.matched_prefix + symbols
        if match := transition.pattern.match(text):
            return transition.enter_at(match, self.budget)
        alternative = self.alternative.accept_token(token) if self.alternative else None
        if symbols and text in transition.prefixes:
            return BranchState(transition, self.budget, alternative, text)
        text = text.lstrip(_WHITESPACE)
        if alternative and symbols and (not text or text in transition.prefixes):
            return BranchState(transition, self.budget, alternative, text)
        return alternative

    def is_accepting(self) -> bool:
        return self.alternative is not None and self.alternative.is_accepting()

    def copy(self) -> Self:
        return replace(self, alternative=self.alternative and self.alternative.copy())


@dataclass
class ClosableState:
    """A constrained answer that `closing`, the markup after it, may follow wherever it can end."""

    state: GrammarState
    closing: ForcedTokensState

    def compute_bitmask(self) -> Bitmask:
        mask = self.state.compute_bitmask()
        return mask | self.closing.compute_bitmask() if self.state.is_accepting() else mask

    def is_token_allowed(self, token: int) -> bool:
        return self._is_closing(token) or self.state.is_token_allowed(token)

    def accept_token(self, token: int) -> GrammarState | None:
        if self._is_closing(token):
            return self.closing.accept_token(token)
        state = self.state.accept_token(token)
        return state and ClosableState(state, self.closing)

    def get_forced_tokens(self) -> list[int]:
        return self.state.get_forced_tokens()

    def is_accepting(self) -> bool:
        return self.state.is_accepting()

    def is_terminated(self) -> bool:
        return self.state.is_terminated()

    def copy(self) -> "ClosableState":
        return ClosableState(self.state.copy(), self.closing)

    def _is_closing(self, token: int) -> bool:
        return self.closing.is_token_allowed(token) and self.state.is_accepting()
