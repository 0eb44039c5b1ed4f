"""The token bitmask of a bounded number agrees with the validator."""

import json
import random
import re
import sys
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator

from tests.grammar.matcher_helpers import for_each_backend
from tests.grammar.schema_sets import compile_byte_grammar
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.tokens.dialect import detect_layout

BOUNDS = [0, 0, 1, -1, 0.5, -0.5, 0.1, 0.3, 0.25, 1.25, -1.75, 1.05, 10, 99.99, -100, 0.001, 1000000]
OFFSETS = [Decimal(text) * sign for text in ("0", "1", "0.5", "0.1", "0.01", "0.00001") for sign in (1, -1)]
POSITIVE = {"type": "number", "exclusiveMinimum": 0}

WIDE_RANGES = [{"exclusiveMinimum": -index - 1.5, "maximum": index + 1.5} for index in range(30)]


def generate_range(rng):
    lower, upper = sorted(rng.sample(BOUNDS, 2))
    bounds = [
        (rng.choice(["minimum", "exclusiveMinimum"]), lower),
        (rng.choice(["maximum", "exclusiveMaximum"]), upper),
    ]
    return dict(rng.sample(bounds, 2 if upper - lower > 0 and rng.random() < 0.6 else 1))


def list_nearby_texts(bounds, decimal_counts):
    """Numbers at and around each bound and zero, with and without trailing zeros."""
    numbers = [Decimal(str(center)) + offset for center in (0, *bounds) for offset in OFFSETS]
    return {f"{number:.{count}f}" for number in [*numbers, Decimal("-0")] for count in decimal_counts}


@for_each_backend
@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (POSITIVE, ["0.50", "0.10", "0.050"], ["0", "0.00", "-0.50"]),
        ({"type": "number", "minimum": -1, "maximum": 1}, ["-0.50", "0.50", "-1.00", "0"], ["-1.01"]),
        ({"type": "number", "maximum": 0.5}, ["0.50"], ["0.5000000000000001", "0.50000000000000009"]),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.90"], ["1.0", "0.99999999999999999"]),
        ({"type": ["number", "null"], "exclusiveMaximum": 0}, ["-0.50", "null"], ["0", '""']),
        ({"type": "array", "items": {"anyOf": [POSITIVE, {"type": "null"}]}}, ["[0.50, null]"], ["[0.0]"]),
        ({"$ref": "#/$defs/price", "$defs": {"price": POSITIVE}}, ["0.50"], ["0"]),
        ({"type": "object", "properties": {"minimum": POSITIVE}}, ['{"minimum": 0.50}'], ['{"minimum": 0}']),
        (
            {"type": "number", "minimum": -1, "maximum": 1},
            ["-0", "-0.0", "0.123456789012345678"],
            ["-", "0."],
        ),
        ({"type": "number", "minimum": 1e-8, "maximum": 2e-8}, ["0.000000015"], ["", "0", "0.00000003"]),
        (POSITIVE | {"maximum": 1e-40}, [f"0.{'0' * 40}5"], ["0.1", "0"]),
        ({"type": "number", "minimum": -1e15, "maximum": 1e15}, ["-" + "9" * 15, "999.5"], ["2" + "0" * 15]),
        (
            {
                "type": "object",
                "additionalProperties": False,
                "properties": {'"\\é\n': POSITIVE, "b": {"enum": ["\0", "🦊"]}},
            },
            [r'{"\"\\é\n": 0.00000010, "b": "🦊"}', r'{"b": "\u0000"}'],
            ['{"b": ""}'],
        ),
        ({"type": "integer", "exclusiveMinimum": 0.5, "maximum": 2.5}, ["1", "2"], ["0", "3"]),
    ],
)
def test_valid_number_can_end(backend, schema, accepted, rejected):
    grammar = compile_byte_grammar(schema, backend=backend, strict=True)
    assert [text for text in accepted + rejected if grammar.allows(text)] == accepted


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        ({"allOf": [{"minimum": -1}, {"exclusiveMaximum": 1}]}, ["-0.50", "0.50", '"a"'], ["1", "-2"]),
        ({"allOf": [{"minimum": -bound} for bound in (2.5, 1.5, 3.5)]}, ["-0.50", "-1.50"], ["-1.6"]),
        ({"allOf": [{"minimum": -bound - 0.5} for bound in range(30)]}, ["-0.5", "7"], ["-0.6"]),
        ({"allOf": WIDE_RANGES}, ["0.50", "-0.50", "1.50"], ["1.51", "-1.5"]),
        ({"allOf": [POSITIVE | {"multipleOf": 0.25}] * 30}, ["0.50", "8.5"], ["0", "0.3"]),
        ({"allOf": [{"multipleOf": 0.25}, {"multipleOf": 0.15}]}, ["0.75", "1.5"], ["0.25", "0.3"]),
        (
            {
                "allOf": [{"$ref": f"#/$defs/{index}"} for index in range(30)],
                "$defs": dict(enumerate(WIDE_RANGES)),
            },
            ["0.50", "-0.50"],
            ["1.51"],
        ),
        (
            {"allOf": [{"properties": {"a": {"items": bounds}}} for bounds in WIDE_RANGES]},
            ['{"a": [0.50, -0.50]}'],
            ['{"a": [1.51]}'],
        ),
        ({"allOf": [{"type": "integer"}, {"exclusiveMinimum": 0}]}, ["1"], ["0", "0.5"]),
        ({"type": "number", "minimum": 0.5, "maximum": 0.5}, ["0.5", "0.50"], ["0.51"]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": 0}, ["1.0"], ["0.50"]),
        (POSITIVE | {"maximum": 1e-40}, [f"0.{'0' * 40}50"], ["0.1", "0"]),
    ],
)
def test_llguidance_combines_bounds(schema, accepted, rejected):
    grammar = compile_byte_grammar(schema, strict=True)
    assert [text for text in accepted + rejected if grammar.allows(text)] == accepted


def test_xgrammar_enforces_bounds_at_the_extremes_of_a_double():
    schema = {"type": "number", "exclusiveMinimum": 5e-324, "maximum": sys.float_info.max}
    grammar, largest = compile_byte_grammar(schema, backend="xgrammar"), int(sys.float_info.max)
    accepted, rejected = (
        [f"{Decimal(str(sys.float_info.max)):f}", f"0.{'0' * 322}1", "1.0"],
        [str(largest + 1), f"0.{'0' * 323}5"],
    )
    assert [text for text in accepted + rejected if grammar.allows(text)] == accepted


def test_xgrammar_bounds_a_number_in_a_tool_call():
    tokenizer = load_real_tokenizer("smollm2")
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {"properties": {"x": POSITIVE}}}}]
    layout = detect_layout(tokenizer, [], tools=True)
    matcher = compile_output_grammar(
        tokenizer, layout, tools=tools, tool_choice="required", backend="xgrammar"
    ).matcher()
    call = b'<tool_call>{"name": "pay", "arguments": {"x": 0.00000010}}</tool_call>'
    assert matcher.count_allowed_bytes(call) == len(call)
    assert matcher.count_allowed_bytes(call.replace(b"10}", b"00}")) == call.index(b"}")


def test_empty_range_error_quotes_the_given_bounds():
    with pytest.raises(GrammarError, match=r"minimum \(5\) is equal to exclusiveMaximum \(5\)"):
        compile_byte_grammar({"type": "number", "minimum": 5, "exclusiveMaximum": 5})


@for_each_backend
def test_random_ranges_agree_with_jsonschema(backend):
    rng = random.Random(0)
    for _ in range(40):
        bounds = generate_range(rng)
        schema = {"type": "number", **bounds}
        grammar, validator = compile_byte_grammar(schema, backend=backend), Draft202012Validator(schema)
        texts = list_nearby_texts(bounds.values(), (0, 1, 2, 3, 6, 8))
        expected = {text for text in texts if validator.is_valid(json.loads(text))}
        assert set(filter(grammar.allows, texts)) == expected, schema


@for_each_backend
def test_random_digits_agree_with_jsonschema(backend):
    """Each text shares a prefix with a bound, so the comparison is decided at every digit index."""
    rng = random.Random(1)
    for _ in range(40):
        lower, upper = sorted(rng.randint(-(10**9), 10**9) / 10 ** rng.randint(0, 12) for _ in range(2))
        bounds = {
            rng.choice(["minimum", "exclusiveMinimum"]): lower,
            rng.choice(["maximum", "exclusiveMaximum"]): upper,
        }
        schema = {"type": "number", **dict(rng.sample(sorted(bounds.items()), rng.choice([1, 2, 2])))}
        texts = set()
        for bound in (lower, upper):
            bound_text = f"{Decimal(str(bound)):f}"
            for length in range(1 + (bound < 0), len(bound_text) + 1):
                texts |= {bound_text[:length] + suffix for suffix in ("", "1", "5", "9", "09", "50")}
        texts = {text for text in texts if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text)}
        if backend == "llguidance":  # it pads a bound with zeros to at most 8 decimals
            texts -= {t for t in texts if re.search(r"\.\d{8,}0$", t) and float(t) in (lower, upper)}
        grammar, validator = compile_byte_grammar(schema, backend=backend), Draft202012Validator(schema)
        expected = {text for text in texts if validator.is_valid(json.loads(text))}
        assert set(filter(grammar.allows, texts)) == expected, schema


def test_random_range_intersections_agree_with_jsonschema():
    rng = random.Random(2)
    for _ in range(20):
        member = rng.choice(BOUNDS) + 0.0001
        ranges = [generate_range(rng) for _ in range(100)]
        ranges = [bounds for bounds in ranges if Draft202012Validator(bounds).is_valid(member)]
        schema = {"type": "number", "allOf": [{"allOf": ranges[:5]}, *ranges[5:]]}
        grammar, validator = compile_byte_grammar(schema, strict=True), Draft202012Validator(schema)
        texts = list_nearby_texts(set(BOUNDS), (0, 2, 6))
        expected = {text for text in texts if validator.is_valid(json.loads(text))}
        assert set(filter(grammar.allows, texts)) == expected, schema


@pytest.mark.parametrize("step", ["0.01", "0.25", "0.125", "0.12", "0.5", "2.5"])
def test_random_ranges_with_a_step_agree_with_decimal_arithmetic(step):
    rng = random.Random(step)
    for _ in range(8):
        bounds = generate_range(rng)
        texts = list_nearby_texts(bounds.values(), range(len(step.partition(".")[2]) + 1))
        validator = Draft202012Validator(bounds)
        expected = {t for t in texts if Decimal(t) % Decimal(step) == 0 and validator.is_valid(json.loads(t))}
        if expected:
            grammar = compile_byte_grammar(
                {"type": "number", "multipleOf": float(step), **bounds}, strict=True
            )
            assert set(filter(grammar.allows, texts)) == expected, bounds


def test_real_model_ends_a_price_with_a_trailing_zero(engine):
    prompt = "Reply with only this number: 0.50"
    reply = engine.chat(prompt, json_schema=POSITIVE, temperature=0, max_tokens=30)
    assert (reply.text, reply.finish_reason) == ("0.50", "stop")
