import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.engine.scripted import create_scripted_engine
from tests.support import ROOT
from tests.tokens import reference_tokenizers
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer
from toolkit.errors import RequestError
from toolkit.faults.tables import collapsed_table, lossy_table
from toolkit.grammar.whitespace import UNBOUNDED_WHITESPACE
from toolkit.instruments.grammar.json_path import JsonPathTracker

FIXTURE_DIRECTORY = ROOT / "data/toolkit_data/recorded"
CAR_SCHEMA = json.loads((FIXTURE_DIRECTORY / "grammar_table_vllm_0.8.2.json").read_text("utf-8"))["schema"]
VEHICLE_SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["sedan", "suv", "truck"]},
        "years": {"type": "array", "items": {"type": "integer"}},
        "note": {"type": "string"},
    },
    "required": ["kind", "years", "note"],
    "additionalProperties": False,
}
VEHICLE_JSON = '{"kind": "suv", "years": [1999, 2024], "note": "Größe \\"🦜\\" parked near the harbour"}'


def get_flag_kinds(trace):
    return [flag.kind for flag in trace.flags]


def test_reported_vllm_output_is_attributed_to_collapsed_table():
    fixture = json.loads((FIXTURE_DIRECTORY / "grammar_report_replay.json").read_text("utf-8"))[
        "without_first_line"
    ]
    tekken = load_real_tokenizer("tekken")
    faults = {"table": collapsed_table(tekken), "whitespace": UNBOUNDED_WHITESPACE}
    trace = tk.trace_grammar(tekken, json_schema=CAR_SCHEMA, ids=fixture["ids"], backend="xgrammar", **faults)
    assert (trace.text, trace.seen) == (fixture["text"], fixture["grammar_sees"])
    assert "maps id 1221 to `ra`" in trace.finding
    assert get_flag_kinds(trace) == [
        "misread",
        "whitespace loop",
        "unfinished",
        "control tokens",
        "wrong table",
    ]
    assert "129,944 ids from id 1128 on, through collapsed duplicates" in trace.flags[-1].message


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_table_after_upstream_fix_gives_empty_mask_and_allows_control_tokens(backend):
    tekken = load_real_tokenizer("tekken")
    faults = {"table": lossy_table(tekken), "backend": backend}
    emoji_trace = tk.trace_grammar(tekken, json_schema={"const": "a🦜"}, text='"a', **faults)
    assert emoji_trace.finding.startswith("The text reaches an empty mask at byte 2")
    assert "lossy UTF-8 at 1,435 ids" in emoji_trace.flags[-1].message
    string_trace = tk.trace_grammar(tekken, json_schema={"type": "string"}, text='"a"', **faults)
    assert "allows 999 control tokens" in string_trace.finding


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
def test_valid_text_has_no_flags(name):
    trace = tk.trace_grammar(load_real_tokenizer(name), json_schema=VEHICLE_SCHEMA, text=VEHICLE_JSON)
    assert trace.ok and trace.finding.startswith("The text is accepted")
    assert trace.text == trace.seen == VEHICLE_JSON
    assert {step.choice for step in trace.steps} == {"forced", "sampled"}
    assert {"$", "$.kind", "$.years[1]", "$.note"} <= set(trace.to_frame().path)


@pytest.mark.parametrize("name", ["gpt2", "sentencepiece", "smollm2"])
def test_randomly_swapped_rows_are_detected(name):
    tokenizer, rng = load_real_tokenizer(name), random.Random(name)
    ids = tokenizer.encode_continuation(VEHICLE_JSON)
    for _ in range(3):
        used_id, other_id = rng.choice(ids), rng.randrange(1000, len(tokenizer) - 1)
        rows = list(tokenizer.table.rows)
        rows[used_id], rows[other_id] = rows[other_id], rows[used_id]
        trace = tk.trace_grammar(tokenizer, json_schema=VEHICLE_SCHEMA, ids=ids, table=rows)
        assert (trace.flags[0].kind, trace.flags[0].step) == ("misread", ids.index(used_id))
        assert "another id's bytes at 2 ids" in trace.flags[-1].message


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_injected_byte_is_rejected_at_its_offset(backend):
    for index in range(len(VEHICLE_JSON)):
        text = VEHICLE_JSON[:index] + "\x01" + VEHICLE_JSON[index:]
        ending = tk.trace_grammar(
            load_real_tokenizer("gpt2"), json_schema=VEHICLE_SCHEMA, text=text, backend=backend
        ).ending
        assert (ending.outcome, ending.offset) == ("rejected", len(VEHICLE_JSON[:index].encode()))
        assert ending.found.startswith(b"\x01") and not ending.valid


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (
            '{"kind": "van"',
            'rejected at byte 10, in $.kind: found `van`, expected `sedan"`, `suv"` or `truck"`.',
        ),
        ('{"kind": "suv", "years": [1, x', "byte 29, in $.years[1]: found `x`, expected `-` or `0` to `9`."),
        ('{"kindle', 'rejected at byte 6, in $: found `le`, expected `":␣"`.'),
        ('{"kind": "se', 'a valid prefix but unfinished at byte 12, in $.kind: expected `dan"`.'),
        ("", 'unfinished at byte 0, in $: expected `{"kind"`.'),
        (VEHICLE_JSON + "!", "found `!`, expected the end."),
    ],
)
def test_finding_states_offset_path_and_expected_bytes(text, finding):
    trace = tk.trace_grammar(load_real_tokenizer("tekken"), json_schema=VEHICLE_SCHEMA, text=text)
    assert trace.finding.endswith(finding) and not trace.ok and str(trace)


def test_valid_text_rejected_by_mask_is_flagged_as_stricter_mask():
    indented = json.dumps(json.loads(VEHICLE_JSON), indent=2, ensure_ascii=False)
    tokenizer = load_real_tokenizer("gpt2")
    assert get_flag_kinds(tk.trace_grammar(tokenizer, json_schema=VEHICLE_SCHEMA, text=indented)) == [
        "rejected",
        "stricter mask",
    ]
    assert tk.trace_grammar(
        tokenizer, json_schema=VEHICLE_SCHEMA, text=indented, whitespace=UNBOUNDED_WHITESPACE
    ).ok


def test_invalid_utf8_is_not_reported_as_valid():
    ids = [1000 + byte for byte in b'"a\x9c"']
    trace = tk.trace_grammar(load_real_tokenizer("tekken"), json_schema={"type": "string"}, ids=ids)
    assert get_flag_kinds(trace) == ["rejected"] and trace.ending.found == b"\x9c"


def test_whitespace_loop_is_flagged_only_outside_strings():
    def trace_array(text):
        schema = {"type": "array"}
        return tk.trace_grammar(
            load_real_tokenizer("gpt2"), json_schema=schema, text=text, whitespace=UNBOUNDED_WHITESPACE
        )

    assert get_flag_kinds(trace_array("[" + "\t" * 30 + "]")) == ["whitespace loop"]
    assert trace_array('["' + " " * 30 + '"]').ok


@pytest.mark.parametrize(
    ("constraint", "text", "expected"),
    [
        ({"json_schema": {}}, json.dumps({"a": {"b": [1]}}, indent=4), []),
        ({"regex": "(?s).*"}, "def f():\r\n    if x:\n\n        return 1", []),
        ({"choices": ["a" + " " * 12 + "b"]}, "a" + " " * 12 + "b", []),
        ({"json_schema": {}}, "[\n" + " " * 100 + "]", ["whitespace loop"]),
        ({"json_schema": {}}, "[" + "\n " * 8 + "]", ["whitespace loop"]),
        ({"json_schema": {}}, "[\n" + " " * 12, ["whitespace loop", "unfinished"]),
    ],
)
def test_indent_and_forced_whitespace_are_not_flagged_as_loop(constraint, text, expected):
    trace = tk.trace_grammar(
        load_real_tokenizer("gpt2"), **constraint, text=text, whitespace=UNBOUNDED_WHITESPACE
    )
    assert get_flag_kinds(trace) == expected


def test_unenforced_keyword_is_flagged_and_validated():
    schema = {"type": "array", "uniqueItems": True}
    assert get_flag_kinds(
        tk.trace_grammar(load_real_tokenizer("gpt2"), json_schema=schema, text="[1, 2]")
    ) == ["unenforced"]
    trace = tk.trace_grammar(load_real_tokenizer("gpt2"), json_schema=schema, text="[1, 1]")
    assert get_flag_kinds(trace) == ["invalid", "unenforced"] and "uniqueItems" in trace.finding


def test_stop_id_is_accepted_only_at_end_of_text():
    tokenizer = load_real_tokenizer("gpt2")
    (yes,), (eos,) = tokenizer.encode("yes"), tokenizer.eos_ids
    cases = [
        ([yes, eos], "accepted", []),
        ([eos], "rejected", [b"no", b"yes"]),
        ([yes, eos, yes], "rejected", [b""]),
    ]
    for ids, outcome, expected in cases:
        ending = tk.trace_grammar(tokenizer, choices=["yes", "no"], ids=ids).ending
        assert (ending.outcome, ending.expected, ending.path) == (outcome, expected, None)


def test_control_token_inside_text_makes_it_invalid():
    tekken = load_real_tokenizer("tekken")
    one, two, space, eos, control = *(1000 + byte for byte in b"12 "), 2, 3
    for ids, valid in [([one, eos, two], False), ([space, control, one], False), ([space, one, eos], True)]:
        ending = tk.trace_grammar(tekken, json_schema={"type": "integer"}, ids=ids).ending
        assert (ending.outcome, ending.valid) == ("rejected", valid)


def test_text_is_accepted_by_tokenizer_without_eos(tmp_path):
    reference_tokenizers.write_byte_fallback(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text("utf-8").replace("</s>", "<fin>"), "utf-8")
    tokenizer = tk.load_tokenizer(file)
    assert tokenizer.eos_ids == ()
    outcomes = [
        tk.trace_grammar(tokenizer, regex="abb?", text=item).ending.outcome for item in ("a", "ab", "abb")
    ]
    assert outcomes == ["unfinished", "accepted", "accepted"]


def test_non_canonical_tokenization_of_forced_bytes_is_not_flagged():
    tokenizer = load_real_tokenizer("gpt2")
    trace = tk.trace_grammar(
        tokenizer, choices=["positive"], ids=[tokenizer.encode(c)[0] for c in "positive"]
    )
    assert trace.ok and trace.steps[0].choice == "off the mask"


def test_allowed_ids_match_regex():
    tokenizer = load_real_tokenizer("gpt2")
    trace = tk.trace_grammar(tokenizer, regex="[0-9]{1,5}", text="12345")
    for i, step in enumerate(trace.steps):
        digits = {
            item
            for item, row in enumerate(tokenizer.table.rows)
            if row.isdigit() and step.offset + len(row) <= 5
        }
        assert set(trace.allowed(i)) == digits | set(tokenizer.eos_ids if i else ())
        assert (step.allowed, step.examples) == (len(trace.allowed(i)), trace.allowed(i)[:8])
    with pytest.raises(RequestError, match="step 9 is out of range"):
        trace.at(9)


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_harmless_differences_are_not_flagged(backend):
    trace = tk.trace_grammar(
        load_real_tokenizer("gpt2"),
        json_schema=VEHICLE_SCHEMA,
        text=VEHICLE_JSON,
        backend=backend,
        compare=True,
    )
    assert trace.ok and trace.finding.endswith("have only harmless differences.")
    assert {(d.backend, d.nature) for d in trace.comparison.differences} == {
        ("xgrammar", "tokenisation"),
        ("xgrammar", "spelling"),
    }


def test_minus_zero_is_a_harmless_difference():
    trace = tk.trace_grammar(
        load_real_tokenizer("gpt2"), json_schema={"type": "integer"}, text="-5", compare=True
    )
    assert trace.ok and [(d.step, d.nature) for d in trace.comparison.differences] == [(1, "spelling")]


def test_real_differences_are_flagged():
    tokenizer, schema = load_real_tokenizer("gpt2"), {"type": "string", "maxLength": 4}
    trace = tk.trace_grammar(tokenizer, json_schema=schema, text='"a\\n"', compare=True)
    assert get_flag_kinds(trace) == ["backends disagree", "masks differ"] and trace.flags[0].step == 2
    real_differences = [
        d for d in trace.comparison.differences if d.nature == "real" and d.backend == "xgrammar"
    ]
    for token in real_differences[0].examples:  # the json module is the oracle
        with pytest.raises(json.JSONDecodeError):
            json.loads(b'"a' + tokenizer.token_bytes(token) + b'"')


def test_backends_that_reject_at_different_bytes_disagree():
    schema = {"type": "string", "maxLength": 4}
    trace = tk.trace_grammar(
        load_real_tokenizer("gpt2"), json_schema=schema, text='"a\\nbbbbbb"', compare=True
    )
    assert (trace.ending.offset, trace.comparison.ending.offset) == (6, 2)
    assert get_flag_kinds(trace) == ["rejected", "backends disagree", "masks differ"]


def test_each_view_states_its_step_range():
    def get_displayed_ranges(steps):
        trace = tk.trace_grammar(load_real_tokenizer("gpt2"), regex="( a)*", text=" a" * steps)
        return [re.findall(r"Steps 0 to (\d+) of", view) for view in (str(trace), trace.to_html())]

    assert [get_displayed_ranges(48), get_displayed_ranges(100), get_displayed_ranges(200)] == [
        [[], []],
        [["47"], []],
        [["47"], ["159"]],
    ]


def test_html_size_is_bounded_for_long_trace():
    text = json.dumps([{"brand": f"Ford {i}", "model": "T", "car_type": "sedan"} for i in range(500)])
    schema = {"type": "array", "items": CAR_SCHEMA}
    trace = tk.trace_grammar(load_real_tokenizer("gpt2"), json_schema=schema, text=text[:-1] + "x")
    assert len(trace.to_frame()) > 10_000
    assert len(trace.to_html()) < 700_000 and len(str(trace)) < 10_000
    assert f"Step {len(trace.steps) - 1:,}," in str(trace) and "Step 5,000," in str(trace.at(5000))


def test_generated_trace_probabilities_match_engine_logprobs(engine):
    prompt, options = "Describe a car.", {"json_schema": CAR_SCHEMA, "temperature": 0, "max_tokens": 12}
    trace = tk.trace_grammar(engine, prompt=prompt, **options)
    reply = engine.chat(prompt, logprobs=5, **options)
    assert [(s.id, s.choice == "forced") for s in trace.steps] == [(t.id, t.forced) for t in reply.tokens]
    for i, (step, token) in enumerate(zip(trace.steps, reply.tokens, strict=True)):
        assert step.probability == pytest.approx(np.exp(token.logprob), rel=1e-3)
        allowed = set(trace.allowed(i))
        blocked = {top.id: np.exp(top.logprob) for top in token.top if top.id not in allowed}
        assert dict(step.blocked[: len(blocked)]) == pytest.approx(blocked, rel=1e-3)
    first_probs = np.exp(engine.logits(reply.prompt_ids, len(reply.prompt_ids) - 1)[0].astype(float))
    assert trace.steps[0].removed == pytest.approx(
        1 - first_probs[trace.allowed(0)].sum() / first_probs.sum(), rel=1e-4
    )
    assert "Steps where the mask overrode the model" in str(trace)


def test_generated_trace_uses_engine_grammar_table_hook(engine):
    faulty_engine = engine.with_seams(replace(engine.seams, grammar_table=collapsed_table))
    options = {"json_schema": CAR_SCHEMA, "temperature": 0, "max_tokens": 6}
    trace = tk.trace_grammar(faulty_engine, prompt="Describe a car.", **options)
    assert (
        trace.flags[0].kind == "misread"
        and trace.text == faulty_engine.chat("Describe a car.", **options).text
    )


def test_reasoning_is_excluded_and_long_reply_is_scored_in_chunks():
    answer = json.dumps(list(range(1000, 1150)))
    with create_scripted_engine(
        load_real_tokenizer("smollm2"), f"<think>Count.</think>\n\n{answer}"
    ) as engine:
        options = {"json_schema": {"type": "array"}, "reasoning_parser": "think", "temperature": 0}
        trace = tk.trace_grammar(engine, prompt="Count.", max_tokens=280, **options)
        assert len(trace.steps) > 256 and answer.startswith(trace.text)
        assert all(step.removed is not None for step in trace.steps)
        with pytest.raises(RequestError, match="inside its reasoning"):
            tk.trace_grammar(engine, prompt="Count.", max_tokens=4, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass text or ids"),
        ({"text": "a", "ids": [1]}, "not both"),
        ({"prompt": "a"}, "requires a model"),
        ({"text": "a", "temperature": 0}, "no option named 'temperature'"),
        ({"text": "a", "n": 2}, "n is not supported"),
        ({"ids": [10**9]}, "id 1000000000 is out of range"),
        ({"text": "a", "backend": "other"}, "no grammar backend"),
        ({"text": "a", "choices": ["a"]}, "exactly one"),
        ({"text": "a", "table": []}, "no non-empty row"),
        ({"text": "a", "whitespace": -4}, "Whitespace"),
    ],
)
def test_invalid_input_raises_request_error(arguments, message):
    with pytest.raises(RequestError, match=message):
        tk.trace_grammar(load_real_tokenizer("gpt2"), regex="a", **arguments)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3) | st.text('ab"\\{[,:é\n', min_size=1, max_size=4), max_size=6))
def test_json_path_tracker_returns_current_path(path):
    value = "HERE"
    for part in reversed(path):
        siblings = [{"x": ['}"\\']}] * part if isinstance(part, int) else None
        value = {"": [1, {}], part: value} if siblings is None else [*siblings, value]
    tracker = JsonPathTracker()
    tracker.feed(json.dumps(value).partition("HERE")[0].encode())
    parts = [f".{part}" if isinstance(part, str) and part.isidentifier() else f"[{part!r}]" for part in path]
    assert tracker.in_string and tracker.path == "$" + "".join(parts)
