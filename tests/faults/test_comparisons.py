"""Small inputs whose expected counts can be computed by hand."""

from tests.engine.scripted import create_scripted_engine
from tests.tokens.real import load_real_tokenizer
from toolkit.faults.comparisons import compare_formatters, compare_hold_backs, compare_tables, random_rows
from toolkit.faults.versions import OURS

EOS, HELLO, WORLD, PARTIAL = 2, 22177, 4304, 1228


def test_formatter_faults_are_counted_by_row():
    rows = [
        (HELLO, -0.1, [(HELLO, -0.1), (WORLD, -2.5)]),
        (EOS, 0.0, [(EOS, 0.0)]),
        (HELLO, -0.1, [(HELLO, -0.1), (EOS, -2.5), (WORLD, -4.0)]),
        (HELLO, -0.1, [(HELLO, -0.1), (PARTIAL, -2.5)]),
    ]
    counts = compare_formatters(load_real_tokenizer("tekken").table, rows)
    assert list(counts) == ["crashes", "missing entries", "wrong names", "wrong values", "wrong bytes"]
    assert counts.T.to_dict("list") == {
        "0.8.5": [2, 1, 1, 1, 1],
        "0.9.0": [1, 2, 2, 2, 1],
        "0.10.0": [0, 0, 2, 0, 1],
        OURS: [0, 0, 0, 0, 0],
    }


def test_formatters_fail_only_on_control_and_partial_tokens():
    tekken = load_real_tokenizer("tekken")
    assert not compare_formatters(tekken.table, random_rows(tekken, 100, edge_case_rate=0)).any(axis=None)
    counts = compare_formatters(tekken.table, random_rows(tekken, 100, edge_case_rate=0.5))
    assert counts.loc["0.8.5"].all() and not counts.loc[OURS].any()


def test_hold_backs_are_measured():
    qwen = load_real_tokenizer("qwen3")
    ids = [qwen.marker_id("<think>"), *(qwen.encode(piece)[0] for piece in ("Hi", ">", ">", "!"))]
    measured = compare_hold_backs(qwen, [ids], [">>"])
    assert list(measured) == ["split tags", "split tokens", "leaked bytes", "delay in steps"]
    assert measured.to_numpy().tolist() == [
        [1, 2, 0, round(2 / 9, 2)],  # <think | >H | i
        [0, 0, 2, 0],
        [0, 0, 3, 0],
        [0, 0, 1, 0],
        [1, 1, 0, round(1 / 9, 2)],  # <think | >Hi
        [0, 0, 0, round(7 / 9, 2)],  # <think> waits one step
    ]


def test_tables_are_compared_on_both_backends():
    with create_scripted_engine(load_real_tokenizer("smollm2"), '"brand"') as engine:
        request = {"messages": "Hi", "json_schema": {"const": "brand"}, "max_tokens": 12}
        results = compare_tables(engine, request, replies=2)
    assert list(results["valid share"]) == [0, 0, 1, 1, 1, 1]
    assert list(results["can write 🦜"]) == [False] * 4 + [True] * 2
    assert list(results["control tokens in strings"]) == [16] * 4 + [0] * 2


def test_random_rows_supports_vocabulary_without_partial_tokens():
    t5 = load_real_tokenizer("t5")
    ids = [id for _, _, top in random_rows(t5, 200, edge_case_rate=0.5) for id, _ in top]
    assert 400 < sum(id in t5.table.control_names for id in ids) < 600


def test_compare_hold_backs_accepts_single_stop_string_and_match_at_offset_zero():
    gpt2 = load_real_tokenizer("gpt2")
    for text in ("one two three", "two three"):
        replies = [gpt2.encode(text)]
        measured = compare_hold_backs(gpt2, replies, "two")
        assert measured.equals(compare_hold_backs(gpt2, replies, ["two"]))
        assert measured["leaked bytes"].tolist() == [0, 3, 9, 0, 0, 0]
