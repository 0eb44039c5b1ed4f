"""Advance the engine's grammar matcher over token ids, and compute the token bitmask at every step."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import GrammarError
from toolkit.grammar import Grammar
from toolkit.grammar.grammar_state import StopMatcher
from toolkit.grammar.vocabulary import Bitmask, Vocabulary
from toolkit.instruments.grammar.json_path import JsonPathTracker
from toolkit.tokens.table import TokenTable

MAX_EXAMPLES = 8


@dataclass(frozen=True)
class TracedGrammar:
    """A constraint compiled by one backend."""

    backend: str
    grammar: Grammar
    vocabulary: Vocabulary  # the id-to-bytes table that the grammar was compiled with, which may be wrong
    reference_table: TokenTable  # the tokenizer's table
    is_json: bool


@dataclass(frozen=True)
class ReplayState:
    """The state before a token. `matcher` and `json_tracker` are mutated when the iterator advances."""

    matcher: StopMatcher
    json_tracker: JsonPathTracker  # advances only if the constraint is a JSON Schema
    mask: Bitmask
    mask_seconds: float
    error: str | None  # why the mask is empty


def iter_states(traced: TracedGrammar, token_ids: Sequence[int]) -> Iterator[ReplayState]:
    """Yield the state before each token and after the last. Stop at a token that the matcher rejects."""
    matcher, json_tracker = traced.grammar.matcher(), JsonPathTracker()
    for token_id in [*token_ids, None]:
        mask, error = np.empty(traced.vocabulary.num_mask_words, np.int32), None
        start_time = time.perf_counter()
        try:
            matcher.fill_bitmask(mask)
        except GrammarError as exception:
            mask[:], error = 0, str(exception)
        yield ReplayState(matcher, json_tracker, mask, time.perf_counter() - start_time, error)
        if token_id is None or error:
            return
        try:
            matcher.accept_token(token_id)
        except GrammarError:
            return
        if traced.is_json and token_id not in traced.grammar.stop_ids:
            json_tracker.feed(traced.vocabulary.token_bytes[token_id])


def count_allowed(mask: Bitmask) -> int:
    return int(np.bitwise_count(mask.view(np.uint32)).sum())


def get_allowed_ids(mask: Bitmask, limit: int | None = None) -> list[int]:
    nonzero_words = np.flatnonzero(mask)[:limit]
    word_indices, bit_indices = np.nonzero(mask[nonzero_words, None] >> np.arange(32) & 1)
    return (nonzero_words[word_indices] * 32 + bit_indices)[:limit].tolist()


def unpack_bitmask(mask: Bitmask, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(bool)
