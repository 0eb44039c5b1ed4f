"""Drives a matcher as the engine does, and checks at each step that its methods agree with each other."""

import numpy as np
import pytest

from toolkit.grammar.grammar_state import StopMatcher

BACKENDS = ("llguidance", "xgrammar")
for_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def get_allowed_ids(matcher: StopMatcher, vocab_size):
    """The ids in the bitmask. The buffer starts with stale bits, as the engine's does."""
    mask = np.full((vocab_size + 31) // 32, -1, np.int32)
    matcher.fill_bitmask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def accept_tokens(matcher, tokens):
    for token in tokens:
        matcher.accept_token(token)
    return matcher


def random_walk(matcher, table, stop_ids, rng, preferred_ids=(), steps=200):
    """Random allowed tokens, biased to `preferred_ids`, and whether a stop id ended them."""
    tokens, preferred_ids = [], [*preferred_ids, *stop_ids]
    while len(tokens) < steps:
        allowed_ids = get_allowed_ids(matcher, len(table))
        is_allowed = np.zeros(len(table), bool)
        is_allowed[allowed_ids] = True
        for token in [*preferred_ids, *rng.choice(allowed_ids, 5), *rng.integers(len(table), size=5)]:
            assert matcher.is_token_allowed(int(token)) == is_allowed[token], (tokens, token)
        assert not matcher.is_finished() or set(allowed_ids) == set(stop_ids)
        forced_tokens = matcher.forced_tokens()
        assert not set(forced_tokens) & set(stop_ids)
        candidates = [token for token in preferred_ids if is_allowed[token]]
        for token in forced_tokens or [
            int(rng.choice(candidates if candidates and rng.random() < 0.7 else allowed_ids))
        ]:
            assert matcher.is_token_allowed(token), (tokens, token)
            matcher.accept_token(token)
            if token in stop_ids:
                return tokens, True
            tokens.append(token)
    return tokens, False
