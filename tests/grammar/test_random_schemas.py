"""Random schemas and values, labelled by the unmodified `jsonschema` package."""

import json
import random

import jsonschema
import pytest

from tests.grammar.matcher_helpers import for_each_backend
from tests.grammar.schema_sets import compile_byte_grammar
from toolkit.errors import GrammarError

TYPES = ["integer", "number", "string", "array", "object", "null", ["string", "integer"], ["object", "array"]]
SCALARS = [0, 1, 2, 7, -1, 1.5, "", "a", "b", "abc", None, True]


def generate_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(SCALARS)
    if kind == 2:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {key: generate_value(rng, depth - 1) for key in "abc" if rng.random() < 0.5}


def generate_schema(rng, depth, has_references):
    def generate_child():
        return rng.random() < 0.5 if rng.random() < 0.15 else generate_schema(rng, depth - 1, has_references)

    def generate_children():
        return [generate_child() for _ in range(rng.randint(1, 2))]

    leaf_generators = {
        **dict.fromkeys(["minimum", "exclusiveMaximum", "multipleOf"], lambda: rng.randint(1, 3)),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], lambda: rng.randrange(3)),
        **dict.fromkeys(["minProperties", "maxProperties"], lambda: rng.randrange(3)),
        "const": lambda: generate_value(rng, 1),
        "enum": lambda: [generate_value(rng, 1) for _ in range(3)],
        "pattern": lambda: rng.choice(["^a", "b", "^.$"]),
        "required": lambda: rng.sample("abc", rng.randint(1, 2)),
        **({"$ref": lambda: "#/$defs/shared"} if has_references else {}),
    }
    nested_generators = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], generate_children),
        **dict.fromkeys(["items", "additionalProperties"], generate_child),
        "properties": lambda: {key: generate_child() for key in "ab" if rng.random() < 0.7},
        "patternProperties": lambda: {rng.choice(["^a", "^[bc]"]): generate_child()},
    }
    generators = leaf_generators | nested_generators if depth else leaf_generators
    keywords = rng.sample(
        [*leaf_generators, *(nested_generators if depth else ()), *(nested_generators if depth else ())],
        rng.randint(1, 3),
    )
    type_keyword = {"type": rng.choice(TYPES)} if rng.random() < 0.5 else {}
    return type_keyword | {keyword: generators[keyword]() for keyword in keywords}


@for_each_backend
@pytest.mark.parametrize("schema_count", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_strict_bitmask_and_validator_agree_with_jsonschema(backend, schema_count):
    rng, strict_count = random.Random(0), 0
    for _ in range(schema_count):
        schema = generate_schema(rng, 2, True) | {"$defs": {"shared": generate_schema(rng, 1, False)}}
        values, oracle = [generate_value(rng) for _ in range(40)], jsonschema.Draft202012Validator(schema)
        try:
            grammar = compile_byte_grammar(schema, backend=backend)
        except GrammarError:
            assert backend == "xgrammar" or not any(map(oracle.is_valid, values)), schema
            continue
        strict_count += not grammar.unenforced
        for value in values:
            if grammar.allows(text := json.dumps(value)):
                assert grammar.accepts(text) == oracle.is_valid(value), (schema, text)
                assert grammar.unenforced or oracle.is_valid(value), (schema, text)
    assert strict_count > schema_count / 50
