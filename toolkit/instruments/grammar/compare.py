"""Compare two backends' bitmasks on the same ids, and classify each difference as harmless or real."""

import re
from collections.abc import Iterator, Sequence

from toolkit.instruments.grammar.records import Comparison, Difference, Nature
from toolkit.instruments.grammar.replay import replay_tokens
from toolkit.instruments.grammar.states import (
    MAX_EXAMPLES,
    ReplayState,
    TracedGrammar,
    get_allowed_ids,
    iter_states,
)

# Matches bytes that end in an optional JSON encoding: `\/`, a `\u` escape, or an unescaped DEL.
_OPTIONAL_ENCODING = re.compile(rb"(?:[^\\]|\\.)*(?:\\/|\\u[0-9a-fA-F]{1,4}|\x7f)", re.DOTALL)

_DifferenceFields = tuple[str, Nature, int, tuple[int, ...]]


def compare_backends(first: TracedGrammar, second: TracedGrammar, token_ids: Sequence[int]) -> Comparison:
    """Compare the bitmasks at each step, until either backend rejects a token."""
    steps, ending = replay_tokens(second, token_ids)
    differences: list[Difference] = []
    cache: dict[tuple[int, bytes], list[_DifferenceFields]] = {}  # masks repeat at every step of a string
    state_pairs = zip(iter_states(first, token_ids), iter_states(second, token_ids), strict=False)
    for step, (a, b) in enumerate(state_pairs):
        key = hash((a.mask.tobytes(), b.mask.tobytes())), a.json_tracker.partial_escape
        if key not in cache:
            cache[key] = [*_find_exclusive_tokens(first, a, b), *_find_exclusive_tokens(second, b, a)]
        differences += [Difference(step, *fields) for fields in cache[key]]
    mask_seconds = sum(step.mask_seconds for step in steps)
    return Comparison(
        second.backend, ending, mask_seconds, list(map(str, second.grammar.unenforced)), differences
    )


def _find_exclusive_tokens(
    traced: TracedGrammar, state: ReplayState, other_state: ReplayState
) -> Iterator[_DifferenceFields]:
    rows = traced.vocabulary.token_bytes
    forced_bytes = (
        b""
        if other_state.error
        else b"".join(rows[token_id] for token_id in other_state.matcher.forced_tokens()[:1])
    )
    groups: dict[Nature, list[int]] = {}
    for token_id in get_allowed_ids(state.mask & ~other_state.mask):
        is_minus_zero = traced.is_json and _is_minus_zero(rows[token_id], state)
        category = (
            Nature.SPELLING
            if is_minus_zero
            else _classify_difference(rows[token_id], other_state, forced_bytes, traced.is_json)
        )
        groups.setdefault(category, []).append(token_id)
    for category, token_ids in groups.items():
        yield traced.backend, category, len(token_ids), tuple(token_ids[:MAX_EXAMPLES])


def _is_minus_zero(data: bytes, state: ReplayState) -> bool:
    """Whether the token completes the integer `-0`, which only one backend allows."""
    if state.json_tracker.in_string or not (state.json_tracker.last_byte + data).endswith(b"-0"):
        return False
    return state.matcher.count_allowed_bytes(data + b".") == len(data)


def _classify_difference(
    data: bytes, rejecting_state: ReplayState, forced_bytes: bytes, is_json: bool
) -> Nature:
    """`count_allowed_bytes` is slow, so it is called only if the difference could be harmless."""
    partial_escape = rejecting_state.json_tracker.partial_escape
    may_be_retokenized = bool(forced_bytes) and data[:1] == forced_bytes[:1]
    may_be_reencoded = is_json and (bool(partial_escape) or b"\\" in data or b"\x7f" in data)
    if not (data and (may_be_retokenized or may_be_reencoded)):
        return Nature.REAL
    accepted_length = rejecting_state.matcher.count_allowed_bytes(data)
    if accepted_length == len(data):
        return Nature.TOKENISATION if may_be_retokenized else Nature.REAL
    is_optional = may_be_reencoded and _OPTIONAL_ENCODING.fullmatch(
        partial_escape + data[: accepted_length + 1]
    )
    return Nature.SPELLING if is_optional else Nature.REAL
