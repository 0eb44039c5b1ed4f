"""Replay token ids through a grammar, record each step, and classify the outcome."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import dropwhile, islice

from toolkit.errors import GrammarError
from toolkit.grammar.grammar_state import GrammarState, accept_tokens
from toolkit.grammar.vocabulary import Bitmask, Vocabulary, is_bit_set
from toolkit.grammar.whitespace import WHITESPACE_BYTES
from toolkit.instruments.grammar.records import Choice, Ending, Outcome, Step
from toolkit.instruments.grammar.states import (
    MAX_EXAMPLES,
    ReplayState,
    TracedGrammar,
    count_allowed,
    get_allowed_ids,
    iter_states,
)
from toolkit.tokens.table import TokenTable

MAX_EXPANDED_CONTINUATIONS = 12  # with more continuations than this, only their first bytes are listed
MAX_EXPECTED_BYTES = 32
_WORD_END = re.compile(rb'\w["\s,]\Z')


def replay_tokens(traced: TracedGrammar, token_ids: Sequence[int]) -> tuple[list[Step], Ending]:
    stop_ids = traced.grammar.stop_ids
    stop_mask = traced.vocabulary.create_bitmask(stop_ids)
    control_mask = _build_control_mask(traced.vocabulary, traced.reference_table) & ~stop_mask
    steps: list[Step] = []
    offset = 0
    for index, state in enumerate(iter_states(traced, token_ids)):
        if index < len(token_ids):
            steps.append(_build_step(traced, state, token_ids[index], offset, control_mask))
            offset += len(steps[-1].bytes)
    if index < len(token_ids):
        steps[-1].choice = Choice.REJECTED
        is_text = steps[-1].id not in stop_ids and _is_text(traced, token_ids)
        valid = (
            is_text
            and not any(step.has_byte_mismatch for step in steps)
            and _get_validation_error(traced, token_ids) is None
        )
        return steps, replace(_explain_rejection(traced, state, steps), valid=valid)

    path = state.json_tracker.path if traced.is_json else None
    if state.error:
        return steps, Ending(Outcome.EMPTY_MASK, offset, path, error=state.error)
    if not any(is_bit_set(state.mask, token_id) for token_id in stop_ids):
        expected = _find_expected_bytes(traced, token_ids)
        if b"" not in expected:  # without an EOS id, the mask cannot show that the text may end
            return steps, Ending(Outcome.UNFINISHED, offset, path, expected=expected)
    if error := _get_validation_error(traced, token_ids):
        return steps, Ending(Outcome.INVALID, offset, path, error=error)
    return steps, Ending(Outcome.ACCEPTED, offset, path, valid=True)


def _is_text(traced: TracedGrammar, token_ids: Sequence[int]) -> bool:
    """Whether `token_ids` are text tokens followed only by stop ids. The validator sees only text."""
    stop_ids = traced.grammar.stop_ids
    content_ids = dropwhile(stop_ids.__contains__, reversed(token_ids))
    return all(traced.reference_table.rows[token_id] and token_id not in stop_ids for token_id in content_ids)


def _get_validation_error(traced: TracedGrammar, token_ids: Sequence[int]) -> str | None:
    """Validate the text independently of the mask, and return the error message, if any."""
    text = b"".join(
        traced.reference_table.rows[token_id]
        for token_id in token_ids
        if token_id not in traced.grammar.stop_ids
    )
    try:
        traced.grammar.parse(text.decode())
    except UnicodeDecodeError as error:
        return f"Byte {error.start:,} is not part of a UTF-8 character."
    except GrammarError as error:
        return str(error)
    return None


def _build_step(
    traced: TracedGrammar, state: ReplayState, token_id: int, offset: int, control_mask: Bitmask
) -> Step:
    data = traced.reference_table.rows[token_id]
    grammar_bytes = data if token_id in traced.grammar.stop_ids else traced.vocabulary.token_bytes[token_id]
    allowed_count = count_allowed(state.mask)
    if not is_bit_set(state.mask, token_id):
        choice = Choice.UNMASKED
    elif allowed_count == 1 or state.matcher.forced_tokens()[:1] == [token_id]:
        choice = Choice.FORCED
    else:
        choice = Choice.SAMPLED
    return Step(
        id=token_id,
        bytes=data,
        seen=grammar_bytes,
        offset=offset,
        path=state.json_tracker.path if traced.is_json else None,
        choice=choice,
        allowed=allowed_count,
        examples=get_allowed_ids(state.mask, MAX_EXAMPLES),
        mask_seconds=state.mask_seconds,
        controls_allowed=count_allowed(state.mask & control_mask),
        blank=bool(grammar_bytes)
        and not grammar_bytes.strip(WHITESPACE_BYTES)
        and not state.json_tracker.in_string,
    )


@lru_cache(maxsize=8)
def _build_control_mask(vocabulary: Vocabulary, reference_table: TokenTable) -> Bitmask:
    return vocabulary.create_bitmask(token_id for token_id, row in enumerate(reference_table.rows) if not row)


def _explain_rejection(traced: TracedGrammar, state: ReplayState, steps: list[Step]) -> Ending:
    last_step = steps[-1]
    if state.error:
        return Ending(
            Outcome.EMPTY_MASK, last_step.offset, last_step.path, last_step.bytes, error=state.error
        )
    # The matcher may accept a prefix of the token. After a byte mismatch, that prefix is not in the text.
    accepted_prefix = (
        b""
        if last_step.has_byte_mismatch
        else last_step.seen[: state.matcher.count_allowed_bytes(last_step.seen)]
    )
    if accepted_prefix == last_step.seen:  # all bytes match, so the id itself was rejected, like a stop id
        accepted_prefix = b""
    state.json_tracker.feed(accepted_prefix)
    previous_ids = [step.id for step in steps[:-1]]
    has_stopped = not traced.grammar.stop_ids.isdisjoint(previous_ids)
    return Ending(
        Outcome.REJECTED,
        offset=last_step.offset + len(accepted_prefix),
        path=state.json_tracker.path if traced.is_json else None,
        found=last_step.bytes[len(accepted_prefix) :] or traced.reference_table.name(last_step.id).encode(),
        expected=[b""]
        if has_stopped
        else _find_expected_bytes(
            traced, [*previous_ids, *map(traced.vocabulary.byte_ids.__getitem__, accepted_prefix)]
        ),
    )


def _find_expected_bytes(traced: TracedGrammar, token_ids: Sequence[int]) -> list[bytes]:
    """List the bytes allowed after `token_ids`. If there are few, extend each to the end of its word."""
    state = accept_tokens(traced.grammar.create_state(), token_ids)
    if state is None:
        return []
    expected: list[bytes] = []
    queue = deque(_iter_next_bytes(state, traced.vocabulary))
    while queue:
        data, next_state = queue.popleft()
        capacity = MAX_EXPANDED_CONTINUATIONS - len(expected) - len(queue)
        if (
            capacity > 0
            and len(data) < MAX_EXPECTED_BYTES
            and not (next_state.is_accepting() or _WORD_END.search(data))
        ):
            successors = list(islice(_iter_next_bytes(next_state, traced.vocabulary), capacity + 1))
            if len(successors) == 1 or (data.isalpha() and 0 < len(successors) <= capacity):
                queue += [(data + byte, successor_state) for byte, successor_state in successors]
                continue
        expected.append(data)
    return sorted(expected) + [b""] * state.is_accepting()


def _iter_next_bytes(state: GrammarState, vocabulary: Vocabulary) -> Iterator[tuple[bytes, GrammarState]]:
    scratch_state = state.copy()
    for byte, token_id in vocabulary.byte_ids.items():
        if next_state := scratch_state.accept_token(token_id):
            yield bytes([byte]), next_state
            scratch_state = state.copy()
