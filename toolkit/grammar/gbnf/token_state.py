"""The grammar state of a GBNF grammar with token references, over either backend."""

import numpy as np

from toolkit.errors import GrammarError
from toolkit.grammar.gbnf.token_references import UNREFERENCED_CLASS, TokenReferences
from toolkit.grammar.grammar_state import GrammarState
from toolkit.grammar.vocabulary import Bitmask, is_bit_set, set_bits

MAX_PARSES = 64
_MAX_FORCED_TOKENS = 64  # for each call: a rule such as `root ::= <a> root` forces tokens without end


class TokenReferenceState:
    """Gives the backend each token as its class's placeholder and, if no reference lists it, also as text.

    Where both match, as in `!<think>* "."`, the parse forks. So there is a list of backend states,
    whose `allows` and `accept_token` must take placeholder ids, which lie past the end of the bitmask.
    """

    def __init__(self, references: TokenReferences, parses: list[GrammarState]) -> None:
        self._references = references
        self._parses = parses
        self._bitmask: Bitmask | None = None

    def compute_bitmask(self) -> Bitmask:
        if self._bitmask is None:
            references = self._references
            bitmask = references.vocabulary.create_bitmask(())
            for parse in self._parses:
                bitmask |= self._compute_text_bitmask(parse)
            for class_index in references.matched_classes:
                if any(self._allows_class(parse, class_index) for parse in self._parses):
                    bitmask |= references.class_bitmasks[class_index]
            self._bitmask = bitmask
        return self._bitmask

    def is_token_allowed(self, token: int) -> bool:
        return is_bit_set(self.compute_bitmask(), token)

    def accept_token(self, token: int) -> GrammarState | None:
        references = self._references
        class_index = int(references.class_indexes[token])
        is_text = class_index == UNREFERENCED_CLASS and bool(references.vocabulary.token_bytes[token])
        successors = []
        for parse in self._parses:
            if self._allows_class(parse, class_index):
                if is_text and parse.is_token_allowed(
                    token
                ):  # only a fork copies, which is linear in the output's length
                    successors.append(parse.copy().accept_token(token))
                successors.append(parse.accept_token(references.placeholder_ids[class_index]))
            elif is_text:
                successors.append(parse.accept_token(token))
        parses = [parse for parse in successors if parse is not None]
        if len(parses) > MAX_PARSES:
            raise GrammarError(
                f"The output has more than {MAX_PARSES} parses, because a negated token reference (!<...>) "
                "and a string or character class of the GBNF grammar match the same tokens."
            )
        if not parses:
            return None
        self._parses, self._bitmask = parses, None
        return self

    def get_forced_tokens(self) -> list[int]:
        """Read from the bitmasks, because a backend's own forced tokens disregard the token classes."""
        token_ids: list[int] = []
        state: GrammarState | None = self
        while state and len(token_ids) < _MAX_FORCED_TOKENS and not state.is_accepting():
            if (token_id := _find_only_token(state.compute_bitmask())) is None:
                break
            token_ids.append(token_id)
            state = (self.copy() if state is self else state).accept_token(token_id)
        return token_ids

    def is_accepting(self) -> bool:
        return any(parse.is_accepting() for parse in self._parses)

    def is_terminated(self) -> bool:
        return self.is_accepting() and not self.compute_bitmask().any()

    def copy(self) -> GrammarState:
        state = TokenReferenceState(self._references, [parse.copy() for parse in self._parses])
        state._bitmask = self._bitmask
        return state

    def _allows_class(self, parse: GrammarState, class_index: int) -> bool:
        references = self._references
        return class_index in references.matched_classes and parse.is_token_allowed(
            references.placeholder_ids[class_index]
        )

    def _compute_text_bitmask(self, parse: GrammarState) -> Bitmask:
        """The tokens that the character rules of `parse` match."""
        references, vocabulary = self._references, self._references.vocabulary
        bitmask = parse.compute_bitmask().copy()
        token_id = _find_only_token(bitmask)
        if token_id is not None and references.class_indexes[token_id] != UNREFERENCED_CLASS:
            # llguidance offers only the canonical token of forced text, and a reference excludes that one.
            candidate_ids = vocabulary.find_compatible_tokens(vocabulary.token_bytes[token_id])
            set_bits(
                bitmask, [candidate for candidate in candidate_ids if parse.copy().accept_token(candidate)]
            )
        return bitmask & references.class_bitmasks[UNREFERENCED_CLASS]


def _find_only_token(bitmask: Bitmask) -> int | None:
    (word_indexes,) = bitmask.nonzero()
    if len(word_indexes) != 1:
        return None
    word = int(bitmask.view(np.uint32)[word_indexes[0]])
    return 32 * int(word_indexes[0]) + word.bit_length() - 1 if word.bit_count() == 1 else None
