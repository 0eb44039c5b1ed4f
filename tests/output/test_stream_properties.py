"""Properties of a stream for any ids, stop strings and step sizes, against a non-incremental decoder."""

from functools import cache
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.output.support import PLAIN, stream_tokens
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer
from toolkit.output.logprobs import describe_token
from toolkit.output.records import join_chunks
from toolkit.output.stream import ReplyStream

pytestmark = pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
property_settings = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def decode(data):
    return data.decode(errors="replace")


def join_token_bytes(table, ids):
    return b"".join(table.rows[token_id] for token_id in ids)


def find_incomplete_suffix(data):
    """The incomplete UTF-8 sequence at the end of `data`, found by brute force."""
    endings = [bytes([first]) + b"\x80" * count for first in (0x80, 0xA0) for count in range(3)]
    for tail in (data[-1:], data[-2:], data[-3:]):
        for ending in endings:
            text = (tail + ending).decode(errors="ignore")
            if len(text) == 1 and text.encode() == tail + ending:
                return tail
    return b""


def decode_complete_prefix(data):
    return decode(data.removesuffix(find_incomplete_suffix(data)))


def truncate_at_stop(text, stops, include_stop):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end if include_stop else end - len(stop)], stop
    return text, None


@cache
def create_edge_case_id_strategy(name):
    """Partial characters, control tokens, and a few short tokens that make stop strings overlap."""
    tokenizer = load_real_tokenizer(name)
    rows = tokenizer.table.rows
    partial = [token_id for token_id, row in enumerate(rows) if "\ufffd" in decode(row)]
    control = [token_id for token_id, row in enumerate(rows) if not row]
    short = [
        token_id
        for token_id, row in enumerate(rows)
        if row in (b"a", b"b", b"ab", b"aa", b"ba", b" a", b"\n")
    ]
    characters = [tokenizer.encode_continuation(text) for text in ("🦊", " 😊", "齉", "ݨ", "안녕", "é")]
    singles = [st.sampled_from(ids) for ids in (partial, control, short, short)]
    single = st.one_of(*singles, st.integers(0, len(rows) - 1)).map(lambda token_id: [token_id])
    runs = st.lists(single | st.sampled_from(characters), min_size=3, max_size=14)
    return runs.map(lambda runs: [token_id for run in runs for token_id in run])


@st.composite
def draw_case(draw, name):
    """Prompt ids, output ids, and stop strings that match fully or partially."""
    table, ids = load_real_tokenizer(name).table, draw(create_edge_case_id_strategy(name))
    rng = Random(repr(ids))  # Hypothesis favours small numbers, whose stops would seldom span two tokens
    prompt = rng.choice([0, 0, 1, 2, 3])
    text, stops = decode(join_token_bytes(table, ids[prompt:])), []
    for _ in range(rng.randrange(4) if text else 0):
        offset = rng.randrange(len(text))
        stops.append(text[offset : offset + rng.randint(1, 8)] + rng.choice(["", "", "@", "ab"]))
    return table, ids[:prompt], ids[prompt:], stops


@property_settings
@given(
    data=st.data(),
    step_sizes=st.sampled_from([(1,), (), (2,), (1, 3), (3, 1, 2)]),
    include_stop=st.sampled_from([False, False, True]),
)
def test_chunks_equal_decoded_bytes_and_end_at_token_boundaries(name, data, step_sizes, include_stop):
    table, prompt, ids, stops = data.draw(draw_case(name))
    chunks = stream_tokens(
        table, ids, step_sizes=step_sizes, prompt_ids=prompt, stop=stops, include_stop=include_stop
    )
    reply = join_chunks(chunks)
    start = find_incomplete_suffix(join_token_bytes(table, prompt))
    assert (reply.text, reply.stop_reason) == truncate_at_stop(
        decode(start + join_token_bytes(table, ids)), stops, include_stop
    )

    texts = [decode_complete_prefix(start + join_token_bytes(table, ids[:n])) for n in range(len(ids) + 1)]
    token_count = next(
        (n for n, text in enumerate(texts) if truncate_at_stop(text, stops, False)[1]), len(ids)
    )
    expected = [
        (token_id, table.rows[token_id], -position / 8) for position, token_id in enumerate(ids[:token_count])
    ]
    assert [(token.id, token.bytes, token.logprob) for token in reply.tokens] == expected

    for chunk in chunks:
        decoded = decode(start + b"".join(token.bytes for token in chunk.tokens))
        assert decoded.startswith(chunk.text) if chunk.stop_reason else chunk.text == decoded
        start = b""


@property_settings
@given(data=st.data())
def test_hold_back_is_minimal(name, data):
    table, _, ids, stops = data.draw(draw_case(name))
    reply, emitted_count = ReplyStream(table, PLAIN, stop=stops), 0
    for count, token_id in enumerate(ids, 1):
        reply.push(describe_token(table, token_id))
        if reply.stopped:
            break
        emitted_count += len(chunk.tokens) if (chunk := reply.take()) else 0
        all_bytes = join_token_bytes(table, ids[:count])
        text = decode_complete_prefix(all_bytes)
        partial_stop_offsets = (
            offset for offset in range(len(text)) if any(stop.startswith(text[offset:]) for stop in stops)
        )
        safe = text[: next(partial_stop_offsets, len(text))]

        def can_emit(n, all_bytes=all_bytes, safe=safe):
            prefix = join_token_bytes(table, ids[:n])
            is_character_boundary = decode(prefix) + decode(all_bytes[len(prefix) :]) == decode(all_bytes)
            return (
                is_character_boundary
                and safe.startswith(decode(prefix))
                and len(prefix) <= len(all_bytes) - len(find_incomplete_suffix(all_bytes))
            )

        assert emitted_count == max(filter(can_emit, range(count + 1)))
