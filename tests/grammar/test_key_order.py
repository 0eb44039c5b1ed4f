"""No bitmask takes an optional key away: random objects in random key orders, labelled by `jsonschema`."""

import json
import random
import re
import tracemalloc
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from tests.grammar.matcher_helpers import for_each_backend, random_walk
from tests.grammar.schema_sets import compile_byte_grammar, get_byte_table
from tests.grammar.test_tool_formats import allows_keys
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar
from toolkit.grammar.lark.builder import LarkBuilder
from toolkit.grammar.lark.keys import write_unlisted_json_key
from toolkit.grammar.whitespace import DEFAULT_WHITESPACE, Whitespace

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LISTED_KEYS = ["a", "ab", "x1", "é"]
UNLISTED_KEYS = ["", "abc", "x2", "x3\t", "y", 'q"']
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False}
REVERSED_PAIR = {"b": 1, "a": 2}


def generate_schema(rng, depth):
    kind = rng.randrange(6) if depth else 0
    if kind == 0:
        return rng.choice([INTEGER, STRING, {"type": "boolean"}])
    if kind == 1:
        return {"type": "array", "items": generate_schema(rng, depth - 1)}
    keys = rng.sample(LISTED_KEYS, rng.randint(0, 4))
    optional_keywords = {
        "additionalProperties": rng.choice([False, generate_schema(rng, depth - 1)]),
        "patternProperties": {rng.choice(["^x[0-9][^a]*$", "^(x.|y)$"]): generate_schema(rng, depth - 1)},
        "minProperties": rng.randint(1, 2),
        "maxProperties": rng.randint(1, 4),
    }
    return {
        "type": "object",
        "properties": {key: generate_schema(rng, depth - 1) for key in keys},
        "required": [key for key in keys if rng.random() < 0.4],
    } | {keyword: value for keyword, value in optional_keywords.items() if rng.random() < 0.4}


def generate_value(rng, schema):
    """Mostly valid. Listed keys are shuffled unless all are required; unlisted ones follow the required."""
    if not isinstance(schema, dict) or rng.random() < 0.03:
        return rng.choice([None, 1, "s"])
    if schema["type"] == "array":
        return [generate_value(rng, schema["items"]) for _ in range(rng.randrange(3))]
    if schema["type"] != "object":
        return {"integer": 12, "string": "s t", "boolean": True}[schema["type"]]
    properties, required = schema["properties"], schema["required"]
    keys = [key for key in properties if rng.random() < (0.97 if key in required else 0.6)]
    if len(required) < len(properties):
        rng.shuffle(keys)
    start = max((index + 1 for index, key in enumerate(keys) if key in required), default=0)
    for key in rng.sample(UNLISTED_KEYS, rng.choice([0, 0, 1, 2])):
        keys.insert(rng.randint(start, len(keys)), key)

    def find_schema(key):
        patterns = schema.get("patternProperties", {})
        matches = [child for pattern, child in patterns.items() if re.search(pattern, key)]
        return properties.get(key, [*matches, schema.get("additionalProperties", INTEGER)][0])

    return {key: generate_value(rng, find_schema(key)) for key in keys}


@for_each_backend
@pytest.mark.parametrize("whitespace", [DEFAULT_WHITESPACE, Whitespace(3)], ids=["default", "flexible"])
@pytest.mark.parametrize("schema_count", [25, pytest.param(600, marks=pytest.mark.slow)])
def test_bitmask_allows_every_valid_value_in_any_key_order(backend, whitespace, schema_count):
    rng, num_valid = random.Random(0), 0
    separators = [(", ", ": "), *[(",", ":"), (" ,\n", "\t:   ")] * (whitespace != DEFAULT_WHITESPACE)]
    for _ in range(schema_count):
        schema = {
            "type": "object",
            "properties": {"a": generate_schema(rng, 2), "ab": INTEGER},
            "required": [],
        }
        oracle = jsonschema.Draft202012Validator(schema)
        try:
            grammar = compile_byte_grammar(schema, backend=backend, whitespace=whitespace)
        except GrammarError as error:  # the library rejects an unsatisfiable object even if it is optional
            assert re.match("xgrammar cannot compile the constraint: m..Properties is", str(error))
            continue
        for value in (generate_value(rng, schema) for _ in range(25)):
            text = json.dumps(value, ensure_ascii=False, separators=rng.choice(separators))
            if backend == "xgrammar" and "x3" in text:  # its patterns allow no escape sequence
                continue
            is_valid = oracle.is_valid(value)
            num_valid += is_valid
            assert grammar.accepts(text) == is_valid, (schema, text)
            if not (grammar.unenforced or "x3" in text):  # an escaped key also passes as an additional one
                assert grammar.allows(text) == is_valid, (schema, text)
    assert num_valid > 8 * schema_count


@pytest.mark.parametrize("schema_count", [25, pytest.param(400, marks=pytest.mark.slow)])
def test_random_walk_reaches_no_dead_end(schema_count):
    rng, tokenizer, num_ended = random.Random(1), load_real_tokenizer("gpt2"), 0
    table, stop_id = get_byte_table(), 0  # "!"
    preferred_ids = [table.rows.index(bytes([byte])) for byte in b'"{}[],']
    for seed in range(schema_count):
        schema = {
            "type": "object",
            "properties": {"a": generate_schema(rng, 2)},
            "additionalProperties": False,
        }
        grammar = compile_grammar(tokenizer, json_schema=schema, table=table, stop_ids=[stop_id])
        walk_rng = np.random.default_rng(seed)
        num_ended += random_walk(grammar.matcher(), table, [stop_id], walk_rng, preferred_ids)[1]
    assert num_ended > schema_count / 2


@for_each_backend
def test_whitespace_runs_are_bounded_at_every_position(backend):
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": PAIR}, "b": {}, "c": STRING}}
    grammar = compile_byte_grammar(schema, backend=backend, whitespace=Whitespace(2))
    lexemes = re.findall(r'"."|.', '{"c":"s","b":[1],"a":[{"b":1,"a":2},{}],"z":1}')
    for index in range(1, len(lexemes)):
        before, after = "".join(lexemes[:index]), "".join(lexemes[index:])
        assert grammar.allows(f"{before} \n{after}") and not grammar.allows(f"{before} \n {after}"), before


@pytest.mark.parametrize(
    "pattern",
    ["b", "^a|c$", "(^a$)|(^bc)", "^(a|b)$", "(?:^a|b)c", "a(b$|c)", "(?i)^A", "((^a)|b$)", "^$", '"'],
)
def test_pattern_properties_match_as_python_searches(pattern):
    schema = PAIR | {"properties": {"k": INTEGER, "l": INTEGER}, "patternProperties": {pattern: STRING}}
    closed = compile_byte_grammar(schema, strict=True)
    opened = compile_byte_grammar(schema | {"additionalProperties": INTEGER}, strict=True)
    for key in ["", "a", "b", "c", "ab", "ac", "bc", "cb", "abc", "cac", "cab", 'a"c']:
        is_match = bool(re.search(pattern, key))
        assert closed.allows(json.dumps({"l": 1, key: "s", "k": 1})) == is_match, key
        assert opened.accepts(json.dumps({"l": 1, key: 1, "k": 1})) != is_match, key
        assert '"' in key or opened.allows(json.dumps({key: 1})) != is_match, key


@pytest.mark.slow
def test_schema_near_the_subschema_limit_keeps_any_order():
    num_objects = 3200
    schema = {"type": "object", "properties": {f"k{index}": dict(PAIR) for index in range(num_objects)}}
    grammar = compile_byte_grammar(schema, strict=True)
    assert grammar.accepts(json.dumps({f"k{num_objects - 1}": REVERSED_PAIR, "k0": REVERSED_PAIR}))


def test_xgrammar_searches_for_a_pattern():
    grammar = compile_byte_grammar(STRING | {"pattern": "^https://|b"}, backend="xgrammar")
    assert grammar.accepts('"https://x.org"') and grammar.accepts('"abc"') and not grammar.allows('"ac"')


def test_xgrammar_reads_the_end_anchor_of_python():
    grammar = compile_byte_grammar(STRING | {"pattern": r"a\Z"}, backend="xgrammar")
    assert grammar.accepts('"ba"') and not grammar.allows('"ab"')


@for_each_backend
def test_counts_beyond_int32_compile(backend):
    largest = 2**53 - 1  # JavaScript's largest safe integer, often written for "no limit"
    item = PAIR | {"properties": {"a": STRING | {"maxLength": largest}, "b": INTEGER}}
    schema = {"type": "array", "items": item, "minItems": 2, "maxItems": largest}
    grammar = compile_byte_grammar(schema, backend=backend, strict=True)
    assert grammar.accepts(json.dumps([{"b": 1, "a": "text"}] * 3)) and not grammar.allows("[{}]")


@for_each_backend
def test_long_tuple_keeps_any_order(backend):
    schema = {"type": "array", "prefixItems": [INTEGER] * 250 + [PAIR], "minItems": 2, "items": False}
    grammar = compile_byte_grammar(schema, backend=backend, strict=True)
    assert grammar.accepts(json.dumps([1] * 250 + [REVERSED_PAIR])) and grammar.accepts("[1, 2]")
    assert not any(grammar.allows(json.dumps([1] * count)) for count in (1, 251))


def test_memory_for_unlisted_keys_is_linear_in_the_length_of_a_listed_key():
    def measure_peak_bytes(length):
        tracemalloc.start()
        try:
            write_unlisted_json_key(LarkBuilder(SimpleNamespace(name="xgrammar")), ["a" * length])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(8000) < 5 * measure_peak_bytes(2000)


def test_long_reference_chain_keeps_any_order():
    def create_link(index):
        return PAIR | {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}, "b": INTEGER}}

    definitions = {str(index): create_link(index) for index in range(90)} | {"90": PAIR}
    value = REVERSED_PAIR
    for _ in range(90):
        value = {"b": 1, "a": value}
    grammar = compile_byte_grammar({"$ref": "#/$defs/0", "$defs": definitions}, strict=True)
    assert grammar.allows(json.dumps(value))


def test_optional_object_whose_required_key_contradicts_a_pattern_is_omitted():
    impossible = PAIR | {"required": ["a", "b"], "patternProperties": {"^a": STRING}}
    grammar = compile_byte_grammar(PAIR | {"properties": PAIR["properties"] | {"c": impossible}})
    assert grammar.accepts(json.dumps(REVERSED_PAIR)) and not grammar.allows('{"c": {"a": 1, "b": 2}}')


def test_unsatisfiable_recursive_property_is_omitted():
    impossible = {"type": "integer", "minimum": 2, "maximum": 1}
    properties = {"next": {"$ref": "#/$defs/node"}, "id": impossible}
    definitions = {"node": {"type": "object", "properties": properties, "required": ["id"]}}
    schema = PAIR | {"properties": PAIR["properties"] | {"c": {"$ref": "#/$defs/node"}}, "$defs": definitions}
    grammar = compile_byte_grammar(schema)
    assert grammar.accepts(json.dumps(REVERSED_PAIR)) and not grammar.allows('{"c": {"id": 1}}')
    with pytest.raises(GrammarError, match="No JSON value satisfies"):
        compile_byte_grammar(schema | {"required": ["c"]})


@for_each_backend
def test_optional_keys_past_the_tracked_count_come_in_any_order(backend):
    keys = [f"k{index}" for index in range(100)]
    schema = PAIR | {"properties": dict.fromkeys(keys, INTEGER), "required": keys[-3:]}
    grammar = compile_byte_grammar(schema, backend=backend, strict=True)
    assert grammar.accepts(json.dumps(dict.fromkeys(reversed(keys), 1)))
    assert not grammar.allows(json.dumps(dict.fromkeys(keys[:-1], 1)))


def test_strict_tool_has_any_order_under_patterns_and_counts():
    parameters = {"properties": dict.fromkeys("ab", INTEGER), "patternProperties": {"^x": INTEGER}}
    parameters |= {"additionalProperties": False, "required": ["a", "b"], "maxProperties": 3}
    assert allows_keys(parameters, "bax", strict=True)
    assert not any(allows_keys(parameters, keys, strict=True) for keys in ("baz", ["b", "a", "x", "x1"]))
