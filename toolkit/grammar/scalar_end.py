"""Ends a prefilled JSON number or literal at its trailing whitespace, which the matcher has not consumed."""

from dataclasses import dataclass, replace

from toolkit.grammar.grammar_state import GrammarState, accept_bytes
from toolkit.grammar.vocabulary import Bitmask, Vocabulary
from toolkit.grammar.whitespace import WHITESPACE_BYTES

_DELIMITERS = tuple(bytes([byte]) for byte in b",]}" + WHITESPACE_BYTES)


@dataclass
class ScalarEndState:
    """`inner_state`, except that its next token must start with a delimiter."""

    vocabulary: Vocabulary
    inner_state: GrammarState

    def compute_bitmask(self) -> Bitmask:
        tokens = (
            token
            for delimiter in _DELIMITERS
            for token in self.vocabulary.index.find_tokens_starting_with(delimiter)
        )
        return self.inner_state.compute_bitmask() & self.vocabulary.create_bitmask(tokens)

    def is_token_allowed(self, token: int) -> bool:
        return self._starts_with_delimiter(token) and self.inner_state.is_token_allowed(token)

    def accept_token(self, token: int) -> GrammarState | None:
        return self.inner_state.accept_token(token) if self._starts_with_delimiter(token) else None

    def get_forced_tokens(self) -> list[int]:
        return self.inner_state.get_forced_tokens()

    def is_accepting(self) -> bool:
        return self.inner_state.is_accepting()

    def is_terminated(self) -> bool:
        return self.is_accepting() and not self.can_continue()

    def copy(self) -> GrammarState:
        return replace(self, inner_state=self.inner_state.copy())

    def can_continue(self) -> bool:
        return any(accept_bytes(self.inner_state.copy(), data, self.vocabulary) for data in _DELIMITERS)

    def _starts_with_delimiter(self, token: int) -> bool:
        return self.vocabulary.token_bytes[token].startswith(_DELIMITERS)


def end_scalar(inner_state: GrammarState, vocabulary: Vocabulary) -> GrammarState | None:
    """`inner_state` with its current scalar ended; None if that is incomplete, such as `1.` or `tr`."""
    state = ScalarEndState(vocabulary, inner_state)
    return state if state.is_accepting() or state.can_continue() else None
