import json
import random
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.support import ROOT
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer
from toolkit.errors import RequestError
from toolkit.faults.streaming import fixed_count, matching_suffix, no_hold_back
from toolkit.instruments.stream.captures import parse_capture
from toolkit.output.holdback import HoldBackReason

FIXTURE = json.loads((ROOT / "data/toolkit_data/recorded/stream_vllm_0.8.5.json").read_text("utf-8"))
RUNS = [
    (case["ids"], run["params"], run["chunks_per_token"]) for case in FIXTURE["cases"] for run in case["runs"]
]
WORDS = (  # noqa: SIM905
    "the harbour lighthouse keeper counted 1,204 ships before midnight; nobody believed her, although "
    "extraordinary things happen every Tuesday. Größe naïve привет 안녕하세요 你好 🦜"
).split()


def generate_text(rng, word_count=60):
    return " ".join(rng.choices(WORDS, k=word_count))


def simulate_fixed_hold_back(tokenizer, ids, characters):
    """Chunks from a server with a fixed hold-back, implemented independently of the engine."""
    prefixes = accumulate(map(tokenizer.token_bytes, ids))
    ends = [max(0, len(data.decode(errors="ignore")) - characters) for data in prefixes]
    text = b"".join(map(tokenizer.token_bytes, ids)).decode()
    return [text[start:end] for start, end in pairwise([0, *ends[:-1], len(text)])]


@pytest.mark.parametrize(("ids", "params", "chunks"), RUNS)
def test_hold_back_is_inferred_from_vllm_fixture_chunks(ids, params, chunks):
    has_hold_back = "stop" in params and not params.get("include_stop_str_in_output")
    expected = max(map(len, params["stop"])) - 1 if has_hold_back else None
    qwen = load_real_tokenizer("qwen3")
    for trace in (
        tk.trace_stream(qwen, chunks=filter(None, chunks)),
        tk.trace_stream(qwen, ids, chunks=chunks),
    ):
        assert (trace.hold_back, trace.ok, trace.mismatch) == (expected, not has_hold_back, None)


def test_reported_vllm_stream_matches_simulated_hold_back():
    ids, params, chunks = RUNS[1]
    qwen = load_real_tokenizer("qwen3")
    trace = tk.trace_stream(qwen, chunks=chunks)
    assert trace.finding.startswith("The stream always holds back 9 characters")
    assert "`<think>`" in trace.finding
    assert trace.to_frame().cuts[0] == [3, 4]  # <th|i|nk>
    assert "stop string has 10 characters" in str(trace)

    simulated = tk.trace_stream(qwen, ids, stop=params["stop"], hold_back=fixed_count)
    assert [step.sent for step in simulated.steps] == chunks
    assert simulated.cuts == trace.cuts
    assert [step.held for step in simulated.steps[:3]] == ["<think>", "<think>\n", "ink>\nOkay"]
    assert [step.held for step in trace.steps[:3]] == ["<think>", "<think>\n", "ink>\nOkay"]


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
def test_random_injected_hold_back_is_inferred(name):
    tokenizer, rng = load_real_tokenizer(name), random.Random(name)
    for _ in range(8):
        ids, characters = tokenizer.encode_continuation(generate_text(rng)), rng.randint(1, 40)
        chunks = simulate_fixed_hold_back(tokenizer, ids, characters)
        merged = [
            "".join(chunks[i : i + 2]) for i in range(0, len(chunks), 2)
        ]  # a loaded server coalesces chunks
        assert tk.trace_stream(tokenizer, ids, chunks=chunks).hold_back == characters
        assert tk.trace_stream(tokenizer, chunks=merged).hold_back == characters


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
def test_correct_streams_have_no_splits(name):
    tokenizer, rng = load_real_tokenizer(name), random.Random(name)
    for _ in range(8):
        text = generate_text(rng)
        spans = pairwise([0, *sorted(rng.sample(range(len(text)), 8)), len(text)])
        non_canonical_ids = [token for a, b in spans for token in tokenizer.encode_continuation(text[a:b])]
        trace = tk.trace_stream(tokenizer, non_canonical_ids, stop=["the harbour.", "🦜!"])
        assert trace.ok and not trace.cuts and "".join(trace.chunks) == text
        assert tk.trace_stream(tokenizer, non_canonical_ids, chunks=trace.chunks).cuts == []
        trace_without_ids = tk.trace_stream(tokenizer, chunks=trace.chunks)
        assert trace_without_ids.ok and trace_without_ids.hold_back is None


def test_random_splits_are_not_attributed_to_hold_back():
    tokenizer, rng = load_real_tokenizer("gpt2"), random.Random(0)
    for _ in range(30):
        text = generate_text(rng).encode("ascii", "ignore").decode()
        ids = tokenizer.encode(text)
        starts = [0, *accumulate(len(tokenizer.token_bytes(token)) for token in ids)]
        ends = sorted(rng.sample(range(1, len(text)), 40))
        trace = tk.trace_stream(tokenizer, ids, chunks=[text[a:b] for a, b in pairwise([0, *ends, None])])
        assert [starts[cut.step] + cut.offset for cut in trace.cuts] == [e for e in ends if e not in starts]
        assert trace.hold_back is None and not trace.ok


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from([*b"ab \xf0\x9f\xa6\x9c\xed\xa0\xe4\xff"]), max_size=12), st.data())
def test_arbitrary_bytes_stream_and_render_correctly(data, strategy_data):
    tekken = load_real_tokenizer("tekken")
    ids = [1000 + byte for byte in data]
    ids.insert(strategy_data.draw(st.integers(0, len(ids))), 3)  # a control token
    trace = tk.trace_stream(
        tekken, ids, stop=strategy_data.draw(st.sampled_from([(), "ab", "\ufffda", "🦜"]))
    )
    assert trace.ok and str(trace)
    assert "".join(step.sent for step in trace.steps) == "".join(trace.chunks)
    assert trace.stopped or "".join(trace.chunks) == bytes(data).decode(errors="replace")


def test_each_hold_back_has_a_reason():
    trace = tk.trace_stream(
        load_real_tokenizer("tekken"), text="one two, 🦜 two three four", stop="two three"
    )
    holds = [(step.held, step.reason) for step in trace.steps if step.reason]
    assert holds[0] == holds[-1] == (" two", HoldBackReason.STOP)
    assert {reason for _, reason in holds[1:-1]} == {HoldBackReason.CHARACTER}
    assert trace.ok and trace.stopped == "two three" and "".join(trace.chunks) == "one two, 🦜 "


def test_matching_suffix_hold_back_splits_tokens():
    text = "Here is some text and the end, for the sake of it."
    trace = tk.trace_stream(load_real_tokenizer("gpt2"), text=text, stop="end.", hold_back=matching_suffix)
    assert not trace.ok and trace.hold_back is None
    assert {cut.cause for cut in trace.cuts} == {HoldBackReason.STOP}
    assert "could begin a stop string" in trace.finding


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": "one two three", "stop": "two three", "hold_back": no_hold_back}, "leak `two`"),
        ({"chunks": ["one", " STOP"], "stop": "STOP"}, "leak `STOP`"),
        ({"text": "a🦜", "chunks": ["a", "\ufffd", "\ufffd"]}, "break a character"),
        ({"text": "one two", "chunks": ["one"]}, "lose `␣two`"),
        ({"text": "red fox", "chunks": ["red", "fox"]}, "`fox` where the tokens decode to `␣fox`"),
        ({"text": " red fox", "chunks": ["red", " fox"]}, "`red␣fox` where the tokens decode to `␣red␣fox`"),
        ({"ids": [], "chunks": ["a"]}, "contain `a`"),
    ],
)
def test_finding_describes_text_mismatch(arguments, message):
    trace = tk.trace_stream(load_real_tokenizer("gpt2"), **arguments)
    assert not trace.ok and message in trace.finding and str(trace)


@pytest.mark.parametrize("first", ["Hello", "  Hello"])
def test_sentencepiece_may_drop_the_first_space(first):
    tokenizer = load_real_tokenizer("sentencepiece")
    trace = tk.trace_stream(tokenizer, tokenizer.encode(f"{first} world"), chunks=[first, " world"])
    assert trace.ok and not trace.cuts


def test_lossy_encoding_is_not_reported_as_server_error():
    t5 = load_real_tokenizer("t5")
    assert tk.trace_stream(t5, chunks=["Hello", " world"]).ok
    assert tk.trace_stream(t5, chunks=[" Hello", " world"]).ok
    with pytest.raises(RequestError, match="cannot encode this text losslessly"):
        tk.trace_stream(t5, chunks=["Hello", " {x}"])


def test_replacement_character_without_ids_is_reported():
    gpt2 = load_real_tokenizer("gpt2")
    trace = tk.trace_stream(gpt2, chunks=["a", "\ufffd", " b"])
    assert "contain U+FFFD" in trace.finding and not trace.ok
    assert tk.trace_stream(gpt2, [step.id for step in trace.steps], chunks=trace.chunks).ok
    assert "U+FFFD" not in str(tk.trace_stream(gpt2, chunks=["a", " b"]))


def test_long_stream_view_includes_first_mismatch():
    chunks = [" é"] * 1000
    chunks[400] = " b"
    trace = tk.trace_stream(load_real_tokenizer("gpt2"), text=" é" * 1000, chunks=chunks)
    assert len(trace.steps) == 1000 and "Steps 350 to 549 of" in str(trace)


def test_html_size_is_bounded_for_long_stream():
    tokenizer = load_real_tokenizer("gpt2")
    ids = np.array(tokenizer.encode(generate_text(random.Random(1), 6000))[:10_000])
    trace = tk.trace_stream(tokenizer, ids, stop="<|im_end|>", hold_back=fixed_count)
    assert len(trace.to_frame()) == 10_000 and trace.hold_back == 9
    assert len(trace.to_html()) < 400_000 and len(str(trace)) < 20_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass ids, text or chunks"),
        ({"ids": [1], "text": "a"}, "not both"),
        ({"ids": "hello"}, "list of integers"),
        ({"ids": [-1]}, "id -1 is out of range"),
        ({"ids": [0] * 200_001}, "at most 200,000"),
        ({"chunks": "abc"}, "list of strings"),
        ({"chunks": 5}, "list of strings"),
        ({"chunks": []}, "contains no text"),
        ({"text": b"a"}, "must be a string"),
        ({"chunks": ["a"], "hold_back": fixed_count}, "hold_back cannot be combined"),
        ({"text": "a", "stop": ""}, "stop"),
    ],
)
def test_invalid_input_raises_request_error(arguments, message):
    with pytest.raises(RequestError, match=message):
        tk.trace_stream(load_real_tokenizer("gpt2"), **arguments)


def test_sse_capture_is_parsed():
    deltas = [{"role": "assistant"}, {"reasoning": "a", "reasoning_content": "a"}, {"content": "b\u2028"}]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"text": "c"}]}, {"choices": [], "usage": {}}]
    lines = ["HTTP/1.1 200 OK", ": ping", "data:"]
    lines += [f"data: {json.dumps(e, ensure_ascii=False)}" for e in events]
    assert parse_capture("\r\n\r\n".join([*lines, "data: [DONE]"])) == ["a", "b\u2028", "c"]
    assert parse_capture('["data: x", ""]') == ["data: x", ""]


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        ("hello", "neither"),
        ("[1]", "not a list of strings"),
        ('\ndata: {"error": {}}', "Line 2"),
        ('data: {"choices": [{"index": 1, "text": "a"}]}', "second choice"),
    ],
)
def test_invalid_capture_is_rejected(capture, message):
    with pytest.raises(RequestError, match=message):
        parse_capture(capture)
