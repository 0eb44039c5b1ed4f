"""Candidates for a draft token that need no forward pass, and how often each kind has been accepted."""

import re
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from toolkit.errors import RequestError
from toolkit.tokens import Tokenizer

NGRAM_SIZES_BYTES = (24, 12)  # below these, the last two words match, and then the last one
CONTINUATION_BYTES = 48
MAX_OCCURRENCES = 6  # of an n-gram, latest first, that vote on its continuation
VOTE_BYTES = 3
JSON_PUNCTUATION = (' "', '",', '"}', ",", " ")  # where a JSON grammar allows alternatives that are rare
ACCEPTANCE_WINDOW = 128
DEFAULT_PRIOR = 0.25
_LAST_TWO_WORDS = re.compile(rb"(?s)(\w+|.)?( ?(\w+|.))\Z")


class Candidate(NamedTuple):
    features: Hashable  # that predict acceptance; they contain no text, since all requests share their rates
    token_id: int
    prior: float = DEFAULT_PRIOR  # the acceptance rate before any result
    prior_weight: float = 2  # as a number of results


class AcceptanceStats:
    """Acceptance rates by features. Old results decay, so that the rates follow the workload."""

    def __init__(self) -> None:
        self._num_accepted: Counter[Hashable] = Counter()
        self._num_proposed: Counter[Hashable] = Counter()

    def get_probability(self, candidate: Candidate) -> float:
        features, _, prior, weight = candidate
        return (self._num_accepted[features] + prior * weight) / (self._num_proposed[features] + weight)

    def record_result(self, features: Hashable, is_accepted: bool) -> None:
        self._num_accepted[features] += is_accepted
        self._num_proposed[features] += 1
        if self._num_proposed[features] == ACCEPTANCE_WINDOW:
            self._num_accepted[features] //= 2
            self._num_proposed[features] //= 2

    def reset_results(self, features: Hashable) -> None:
        self._num_accepted[features] = self._num_proposed[features] = 0


class NgramMatch(NamedTuple):
    level: int  # 0 for the longest kind of match
    is_unanimous: bool  # the other occurrences, if any, continue in the same way
    length: int  # in bytes
    token_ids: list[int]  # that followed it

    def extend_match(self, token_ids: list[int], num_bytes: int) -> "NgramMatch | None":
        """The match after `token_ids`, if it predicts them and more. This saves a search and an encoding."""
        if len(self.token_ids) <= len(token_ids) or self.token_ids[: len(token_ids)] != token_ids:
            return None
        length = self.length + num_bytes
        level = sum(length < size for size in NGRAM_SIZES_BYTES)
        return NgramMatch(level, self.is_unanimous, length, self.token_ids[len(token_ids) :])


class NgramLookup:
    """Matches bytes and not tokens, since a word is tokenized differently after a quote and a space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.punctuation_ids = [ids[0] for ids in map(self._encode_text, JSON_PUNCTUATION) if len(ids) == 1]

    def find_match(self, text: bytes) -> NgramMatch | None:
        """The most frequent continuation of the longest suffix of `text` that occurred before."""
        if not (words := _LAST_TWO_WORDS.search(text[-NGRAM_SIZES_BYTES[0] :])):
            return None
        suffixes = [text[-size:] for size in NGRAM_SIZES_BYTES if size >= len(words[0])]
        suffixes += [words[0], b" " + words[3], words[3]]
        for level, suffix in enumerate(suffixes, len(NGRAM_SIZES_BYTES) + 3 - len(suffixes)):
            starts: dict[bytes, list[int]] = {}
            end = len(text) - 1
            for _ in range(MAX_OCCURRENCES):
                if (index := text.rfind(suffix, 0, end)) < 0:
                    break
                start = index + len(suffix)
                starts.setdefault(text[start : start + VOTE_BYTES], []).append(start)
                end = start - 1
            if starts:
                start = max(starts.values(), key=len)[0]
                token_ids = self._encode_text(
                    text[start : start + CONTINUATION_BYTES].decode(errors="ignore")
                )
                token_ids = token_ids[:-1] or token_ids  # the last token may be truncated
                return NgramMatch(level, len(starts) == 1, len(suffix), token_ids) if token_ids else None
        return None

    def _encode_text(self, text: str) -> list[int]:
        with suppress(RequestError):  # the vocabulary may lack some of its bytes
            return self._tokenizer.encode_continuation(text)
        return []


def classify_token(token: bytes) -> str:
    """A feature for acceptance rates."""
    first = token.removeprefix(b" ")[:1]
    if not first.isalnum():
        return "other" if first else "space"
    kind = "digit" if first.isdigit() else "upper" if first.isupper() else "lower"
    return "spaced-" + kind if token.startswith(b" ") else kind
