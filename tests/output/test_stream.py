import math
import random

import pytest

from tests.output.support import PLAIN, create_table, read_reply, stream_tokens
from tests.support import FIELD_CASES
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import EngineError, RequestError
from toolkit.escape import escape_control_characters
from toolkit.output.holdback import HeldOutput, HoldBackReason, hold_back_to_token_boundary
from toolkit.output.logprobs import describe_token
from toolkit.output.records import Chunk, join_chunks
from toolkit.output.stream import ReplyStream
from toolkit.tokens.layout import Layout, Marker, ReasoningFormat


def get_chunk_texts(*pieces, **options):
    return [chunk.text for chunk in stream_tokens(*create_table(*pieces), **options)]


@pytest.mark.parametrize(
    ("case", "name", "text", "token_count"),
    [
        ("prompt-ends-mid-char", "gpt2", "🦊", 1),
        ("stop-inside-token", "gpt2", "go nor", 2),
    ],
)
def test_field_cases(case, name, text, token_count):
    given = FIELD_CASES[case]["input"]
    options = {key: given[key] for key in ("prompt_ids", "stop") if key in given}
    reply = read_reply(load_real_tokenizer(name).table, given["output_ids"], **options)
    assert (reply.text, len(reply.tokens)) == (text, token_count)


def test_multi_token_character_is_emitted_in_one_chunk():
    ids = [1240, 1159, 1166, 1138]
    chunk, _ = stream_tokens(load_real_tokenizer("tekken").table, ids)
    assert (chunk.text, chunk.token_ids) == ("🦊", ids)


def test_invalid_utf8_is_not_held_back():
    assert get_chunk_texts(b"\xe4", b"\xe4", b"\xed\xa0", "a") == ["\ufffd", "\ufffd" * 3, "a", ""]


def test_character_and_stop_string_can_span_control_token():
    assert read_reply(*create_table(b"\xc3", b"", b"\xa9", "a", b"", "b", "c"), stop=["ab"]).text == "é"


def test_stop_id_is_reported_without_text():
    reply = read_reply(*create_table("a", "b"), stop_ids={1})
    assert (reply.text, reply.token_ids) == ("a", [0, 1])


@pytest.mark.parametrize("pieces", [["xabcd"], ["xa", "bcd"], list("xabcd")])
def test_earliest_ending_stop_string_wins_for_any_tokenization(pieces):
    reply = read_reply(*create_table(*pieces), stop=["abcd", "c", "bc"])
    assert (reply.text, reply.stop_reason) == ("xa", "bc")


@pytest.mark.parametrize(("min_tokens", "text"), [(1, ""), (2, "ab"), (3, "ab"), (4, "abab-a")])
def test_stop_string_within_min_tokens_is_ignored(min_tokens, text):
    assert (
        read_reply(*create_table("a", "b", "a", "b", "-a"), stop=["ab"], min_tokens=min_tokens).text == text
    )


def test_include_stop_disables_hold_back():
    assert get_chunk_texts("a", "bc", stop=["ab"], include_stop=True) == ["a", "b"]


def test_held_reports_text_and_reason():
    table, ids = create_table("<thi", "nk></think>", "so ST", "AY", b" \xf0\x9f")
    reply = ReplyStream(table, Layout(ReasoningFormat(Marker("<think>"), Marker("</think>"))), stop=["STOP"])
    held = []
    for token_id in ids:
        reply.push(describe_token(table, token_id))
        reply.take()
        held.append(reply.held)
    assert held == [
        HeldOutput(HoldBackReason.MARKUP, "<thi", b"", 1),
        None,
        HeldOutput(HoldBackReason.STOP, "so ST", b"", 1),
        None,
        HeldOutput(HoldBackReason.CHARACTER, " ", b"\xf0\x9f", 1),
    ]


def test_unnecessary_hold_back_has_reason_rule():
    table, _ = create_table("a")
    reply = ReplyStream(table, PLAIN, hold_back=lambda progress: (0, 0))
    reply.push(describe_token(table, 0))
    assert reply.take() is None
    assert reply.held == HeldOutput(HoldBackReason.RULE, "a", b"", 1)


def test_logprobs_are_keyed_by_id_and_finite():
    table = load_real_tokenizer("tekken").table
    token = describe_token(table, 2, 1e-7, [(2, 1e-7), (1228, -2.5), (1000, -4.0), (0, -math.inf)])
    assert (token.name, token.bytes, token.logprob) == ("</s>", b"", 0)
    assert [(other.id, other.name, other.bytes, other.logprob) for other in token.top] == [
        (2, "</s>", b"", 0),
        (1228, "\\xe4", b"\xe4", -2.5),
        (1000, "\0", b"\0", -4),
    ]
    assert describe_token(table, 5, -math.inf).logprob == -9999
    with pytest.raises(EngineError, match="not a number"):
        describe_token(table, 5, math.nan)


def test_chunks_of_different_replies_are_not_joined():
    with pytest.raises(RequestError, match="several replies"):
        join_chunks([Chunk("a"), Chunk("b", index=1)])


def test_terminal_control_sequences_are_escaped():
    assert (
        escape_control_characters("\x1b[2J\r\x9b\u202e\ud800é\t🦊\n")
        == "\\x1b[2J\\r\\x9b\\u202e\\ud800é\t🦊\n"
    )


@pytest.mark.parametrize(
    "layout", [PLAIN, Layout(ReasoningFormat(Marker("<think>", 0), Marker("</think>", 1)))]
)
@pytest.mark.parametrize("markers", [("<think>", "</think>"), ("", "")], ids=["added", "control"])
def test_fast_path_equals_general_path(layout, markers):
    table, ids = create_table(*markers, "a", " b", "é", b"\xc3", b"\xa9", b"\xa9c", b"\xff", "", "<end>")
    rng = random.Random(0)
    for _ in range(300):
        output_ids, step_sizes = [0, *rng.choices(ids, k=12)], rng.choices([1, 1, 1, 2, 20], k=5)
        options = {"step_sizes": step_sizes, "stop_ids": {ids[-1]}, "prompt_ids": rng.choices(ids, k=1)}
        # Any policy but the default one disables the fast path.
        expected = stream_tokens(
            table,
            output_ids,
            layout,
            hold_back=lambda progress: hold_back_to_token_boundary(progress),
            **options,
        )
        assert stream_tokens(table, output_ids, layout, **options) == expected
