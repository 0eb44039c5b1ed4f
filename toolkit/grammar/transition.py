"""The markers at which one section of an output ends, and the grammar state that follows them.

Markers are matched on strings of symbols: one character for each byte, and one for each marker token.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from toolkit.errors import GrammarError
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.grammar_state import GrammarState, accept_tokens
from toolkit.grammar.vocabulary import Bitmask, Vocabulary, set_bits
from toolkit.tokens.layout import Marker
from toolkit.tokens.special_tokens import build_trie_pattern

_FIRST_TOKEN_SYMBOL = 256
_TOKEN_SYMBOL = re.compile(r"([^\x00-\xff])")
_NUM_SEARCHED_BYTES = 6  # markers that start alike share one search of the vocabulary


class MarkerTransition:
    """A marker's text may end inside a token. `other_ids` are control tokens that free text may also contain.

    `create_next_state` receives the tokens of the marker that matched. Requests share a transition, so each
    method that runs a backend takes the budget to charge.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        markers: Sequence[Marker],
        create_next_state: Callable[[GrammarBudget, list[int]], GrammarState | None],
        other_ids: Iterable[int] = (),
    ) -> None:
        self.vocabulary = vocabulary
        self._markers = list(dict.fromkeys(map(_write_symbols, markers)))
        self.pattern = re.compile(build_trie_pattern(self._markers))
        self.prefixes = {marker[:end] for marker in self._markers for end in range(1, len(marker))}
        self._first_symbol = re.compile(f"[{re.escape(''.join({marker[0] for marker in self._markers}))}]")
        marker_ids = {atom.id for marker in markers for atom in marker.atoms if atom.id is not None}
        control_ids = {token for token in other_ids if not vocabulary.token_bytes[token]}
        self._token_symbols = {token: chr(_FIRST_TOKEN_SYMBOL + token) for token in marker_ids | control_ids}
        self._create_next_state = create_next_state
        # The keys are parts of the vocabulary's tokens and of the markers, so these caches are bounded.
        self._allowed_suffixes: dict[tuple[str, str], bool] = {}
        self._free_text_masks: dict[str, Bitmask] = {}
        self._next_tokens: dict[str, tuple[list[int], list[int]]] = {}
        self._containing_tokens = [
            token
            for start in {marker[:_NUM_SEARCHED_BYTES] for marker in self._markers if _is_text(marker)}
            for token in vocabulary.find_tokens_containing(start.encode("latin-1"))
        ]

    def get_symbols(self, token: int) -> str:
        """The symbols of `token`; none for a control token that is not allowed here."""
        return self._token_symbols.get(token) or self.vocabulary.token_bytes[token].decode("latin-1")

    def enter_first(self, budget: GrammarBudget) -> GrammarState | None:
        """The state after the first of the markers."""
        return self._enter(self._markers[0], "", budget)

    def enter_at(self, match: re.Match[str], budget: GrammarBudget) -> GrammarState | None:
        """The state after a match of `pattern` and the rest of its last token; None if that is rejected."""
        return self._enter(match[0], match.string[match.end() :], budget)

    def allows_match(self, match: re.Match[str], budget: GrammarBudget) -> bool:
        return self._allows_suffix(match[0], match.string[match.end() :], budget)

    def encode_marker(self, matched_prefix: str = "") -> list[int]:
        """The tokens of the first marker after `matched_prefix`."""
        return self._encode_symbols(self._markers[0][len(matched_prefix) :])

    def find_matched_prefix(self, text: str) -> str:
        """The longest suffix of `text` that is a proper prefix of a marker."""
        for match in self._first_symbol.finditer(text):
            if (suffix := text[match.start() :]) in self.prefixes:
                return suffix
        return ""

    def get_free_text_mask(self, matched_prefix: str, budget: GrammarBudget) -> Bitmask:
        """All text tokens, except those that complete a marker and continue with a rejected suffix."""
        if (mask := self._free_text_masks.get(matched_prefix)) is not None:
            return mask
        rejected_tokens = []
        suffixes = [matched_prefix[start:] for start in range(len(matched_prefix))]
        for token in set(self._containing_tokens).union(*map(self._find_compatible_tokens, suffixes)):
            match = self.pattern.search(matched_prefix + self.get_symbols(token))
            if match and not self.allows_match(match, budget):
                rejected_tokens.append(token)
        mask = self.vocabulary.text_mask.copy()
        set_bits(mask, self._token_symbols)
        set_bits(mask, rejected_tokens, value=False)
        self._free_text_masks[matched_prefix] = mask
        return mask

    def classify_next_tokens(self, matched_prefix: str, budget: GrammarBudget) -> tuple[list[int], list[int]]:
        """Of the tokens that continue a marker after `matched_prefix`, the allowed and the rejected ones."""
        if matched_prefix not in self._next_tokens:
            tokens: dict[bool, list[int]] = {True: [], False: []}
            for token in self._find_compatible_tokens(matched_prefix):
                text = matched_prefix + self.get_symbols(token)
                if match := self.pattern.match(text):
                    tokens[self.allows_match(match, budget)].append(token)
                elif text in self.prefixes:
                    tokens[True].append(token)
            self._next_tokens[matched_prefix] = tokens[True], tokens[False]
        return self._next_tokens[matched_prefix]

    def _find_compatible_tokens(self, prefix: str) -> set[int]:
        """A superset of the tokens that continue or complete a marker that starts with `prefix`."""
        tokens: set[int] = set()
        for marker in self._markers:
            if marker.startswith(prefix) and (remainder := marker[len(prefix) :]):
                if text := _TOKEN_SYMBOL.split(remainder, maxsplit=1)[0]:
                    tokens.update(self.vocabulary.find_compatible_tokens(text.encode("latin-1")))
                else:
                    tokens.add(ord(remainder[0]) - _FIRST_TOKEN_SYMBOL)
        return tokens

    def _enter(self, marker: str, suffix: str, budget: GrammarBudget) -> GrammarState | None:
        tokens = [self.vocabulary.byte_ids.get(ord(symbol), -1) for symbol in suffix]
        next_state = self._create_next_state(budget, self._encode_symbols(marker))
        return None if next_state is None or -1 in tokens else accept_tokens(next_state, tokens)

    def _allows_suffix(self, marker: str, suffix: str, budget: GrammarBudget) -> bool:
        """Thousands of tokens can complete a marker, and most are rejected at their suffix's first byte."""
        if not suffix:
            return True
        if (key := (marker, suffix)) not in self._allowed_suffixes:
            self._allowed_suffixes[key] = (
                self._allows_suffix(marker, suffix[:-1], budget)
                and self._enter(marker, suffix, budget) is not None
            )
        return self._allowed_suffixes[key]

    def _encode_symbols(self, symbols: str) -> list[int]:
        tokens = []
        for piece in filter(None, _TOKEN_SYMBOL.split(symbols)):
            if not _is_text(piece):
                tokens.append(ord(piece) - _FIRST_TOKEN_SYMBOL)
            elif (text_tokens := self.vocabulary.encode_bytes(data := piece.encode("latin-1"))) is None:
                raise GrammarError(
                    f"This vocabulary cannot encode the marker {data.decode(errors='replace')}."
                )
            else:
                tokens += text_tokens
        return tokens


def _write_symbols(marker: Marker) -> str:
    return "".join(
        atom.text.encode().decode("latin-1") if atom.id is None else chr(_FIRST_TOKEN_SYMBOL + atom.id)
        for atom in marker.atoms
    )


def _is_text(symbols: str) -> bool:
    return _TOKEN_SYMBOL.search(symbols) is None
