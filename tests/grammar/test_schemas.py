"""JSON schemas: keywords enforced by the token bitmask or by the validator, and invalid schemas."""

import json
import socket

import pytest

from tests.grammar.matcher_helpers import for_each_backend
from tests.support import FIELD_CASES
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar import compile_grammar, limits

DRAFT4, DRAFT7 = "http://json-schema.org/draft-04/schema#", "https://json-schema.org/draft-07/schema"
INTEGER = {"type": "integer"}


def compile_schema(schema, **options):
    return compile_grammar(load_real_tokenizer("smollm2"), json_schema=schema, **options)


def build_closed_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def build_nested_arrays(depth):
    schema = INTEGER
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def build_reference_chain(length, link=lambda reference: {"items": reference}, last=INTEGER):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": last}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {}}, ['{"a": 1}', "1"], ["{a}"]),
        (True, ["null"], [""]),
        ('\ufeff{"type":\r\n"null"}', ["null"], ["1"]),
        ({"type": "object", "required": ["k"]}, ['{"k": 1}'], ["{}"]),
        ({"type": "string", "format": "made-up"}, ['"a"'], ["1"]),
        ({"type": "integer", "uniqueItems": True, "x-guidance": {"lenient": 5}}, ["1"], ["[1]"]),
        ({"type": "array", "uniqueItems": False, "maxItems": 1.0}, ["[1]"], ["[1, 1]"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [str(2**62)], [str(2**63)]),
        ({"type": "number", "multipleOf": 0.01}, ["0.07", "19.99"], ["0.075"]),
        ({"type": "array", "items": [INTEGER], "additionalItems": False}, ["[1]"], ["[1, 2]", '["a"]']),
        ({"$schema": DRAFT4, "type": "integer", "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"$schema": DRAFT4, "const": 1}, ["1"], ["2"]),
        (
            {"$schema": DRAFT7, "$ref": "#/definitions/n", "maximum": 1, "definitions": {"n": INTEGER}},
            ["5"],
            ["[]"],
        ),
        ({"$ref": "#/components/n", "components": {"n": INTEGER}}, ["5"], ["[]"]),
        ({"type": "null", "$defs": {"unused": {"not": {"$ref": "#/gone"}}}}, ["null"], ["1"]),
        (
            build_closed_object(pattern=INTEGER, **{"not": INTEGER}),
            ['{"pattern": 1, "not": 2}'],
            ['{"not": 2, "pattern": 1}'],
        ),
        ({"oneOf": [INTEGER, {"type": "string"}]}, ["1", '"a"'], ["null"]),
        ({"oneOf": [{"const": i, "title": "t"} for i in range(1500)]}, ["1499"], ["1500"]),
        (
            {"oneOf": [build_closed_object(a=INTEGER), build_closed_object(b=INTEGER)]},
            ['{"b": 1}'],
            ['{"a": 1, "b": 1}'],
        ),
        (build_nested_arrays(98), ["[" * 98 + "1" + "]" * 98], ["[1]"]),
    ],
)
def test_bitmask_enforces_schemas_that_compile_under_strict(schema, valid, invalid):
    grammar = compile_schema(schema, strict=True)
    assert all(map(grammar.accepts, valid)) and not any(map(grammar.allows, invalid))


RECURSIVE_BESIDE_TYPE = {"properties": {"a": {"$ref": "#", "type": "object"}, "n": INTEGER}}


@pytest.mark.parametrize(
    ("schema", "unenforced", "valid", "invalid"),
    [
        (
            build_closed_object(**{"a/b": {"uniqueItems": True}}),
            "uniqueItems at #/properties/a~1b",
            '{"a/b": [1]}',
            '{"a/b": [1, 1.0]}',
        ),
        ({"$ref": "#/$defs/n", "$defs": {"n": {"not": {"const": 1}}}}, "not at #/$defs/n", "2", "1"),
        ({"pattern": "^(?!x)"}, "pattern at #", '"a"', '"x"'),
        ({"format": "json-pointer"}, "format at #", '"/a"', '"a"'),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf at #", "1.5", "1"),
        ({"oneOf": [{"const": 1}, {"enum": [1.0, 2]}]}, "oneOf at #", "2", "1"),
        (
            {"oneOf": [{"properties": {"k": {"const": k}}, "required": ["k"]} for k in "ab"]},
            "oneOf at #",
            '{"k": "a"}',
            "1",
        ),
        ({"dependencies": {"a": ["b"]}}, "dependencies at #", '{"b": 1}', '{"a": 1}'),
        ({"const": 2**64 + 1}, "const at #", str(2**64 + 1), str(2**64)),
        (
            RECURSIVE_BESIDE_TYPE,
            "$ref at #/properties/a",
            '{"a": {"a": {"n": 1}}}',
            '{"a": {"a": {"n": []}}}',
        ),
    ],
)
def test_unenforced_keyword_is_validated_or_rejected_under_strict(schema, unenforced, valid, invalid):
    grammar = compile_schema(schema)
    assert list(map(str, grammar.unenforced)) == [unenforced]
    assert grammar.accepts(valid) and grammar.allows(invalid) and not grammar.accepts(invalid)
    with pytest.raises(GrammarError) as error:
        compile_schema(schema, strict=True)
    assert f"cannot enforce {unenforced}." in str(error.value)


def test_xgrammar_strict_accepts_only_allowlisted_keywords():
    assert compile_schema(
        build_closed_object(n=INTEGER | {"maximum": 5}), backend="xgrammar", strict=True
    ).accepts('{"n": 5}')
    undeclared = {"type": "object", "required": ["k"]}
    with pytest.raises(GrammarError, match="xgrammar's token bitmask cannot enforce required at #"):
        compile_schema(undeclared, backend="xgrammar", strict=True)
    assert not compile_schema(undeclared, backend="xgrammar").accepts("{}")


def test_max_length_allows_escape_sequences():
    case = FIELD_CASES["maxlength-breaks-escapes"]["input"]
    grammar = compile_schema(case["schema"])
    assert all(map(grammar.allows, case["accept"])) and not any(map(grammar.allows, case["reject"]))


@for_each_backend
def test_validation_error_names_the_keyword_and_json_path(backend):
    grammar = compile_schema(
        build_closed_object(a={"type": "array", "items": {"enum": [1]}, "uniqueItems": True}), backend=backend
    )
    with pytest.raises(
        GrammarError, match=r"The reply breaks uniqueItems at \$\.a: \[1, 1\] has repeated items\.$"
    ):
        grammar.parse('{"a": [1, 1]}')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (build_closed_object(a={"type": "strnig"}), "invalid at #/properties/a/type: 'strnig'"),
        (
            {"$ref": "#/components/n", "components": {"n": {"minimum": "1"}}},
            "invalid at #/components/n/minimum",
        ),
        ({"$schema": ["x"]}, "invalid at #/.schema"),
        ("{'type': 'string'}", "not JSON"),
        ("[]", "A schema is a JSON object"),
        ({"enum": {1, 2}}, "not JSON"),
        ({"minimum": float("nan")}, "not JSON"),
        ('{"minimum": 1e999}', "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ({"pattern": "(a"}, "not a regular expression"),
        ({"$schema": DRAFT4, "patternProperties": {"(": {}}}, "not a regular expression"),
        ({"$ref": "#/$defs/gone"}, "'#/.defs/gone' at # does not resolve within the schema"),
        ({"not": {"$ref": "#/required/0"}, "required": ["a"]}, "does not point to a schema"),
        (False, "No JSON value satisfies"),
        ({"enum": []}, "No JSON value satisfies"),
        ({"$ref": "#"}, "No JSON value satisfies"),
        (build_closed_object(child={"$ref": "#"}), "No JSON value satisfies"),
        (INTEGER | {"minimum": 3, "maximum": 1}, r"minimum \(3\) is greater than maximum"),
        (build_nested_arrays(101), "nested more than 100"),
        (build_nested_arrays(5000), "nested more than 100"),
        ("[" * 100_000, "nested more than 100"),
        ('{"const":' + "[" * 100 + "]" * 100 + "}", "nested more than 100"),
        ("[" * 400_000 + "]" * 400_000, "nested more than 100"),
        ('"' + '\\"' * 400_000, "not JSON"),
        (build_reference_chain(150), "chain is more than 200"),
        ({"anyOf": [{}] * 50_000}, "more than 10,000 subschemas"),
        ({"description": "a" * 1_000_000}, "over the limit of 1,000,000"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_schema_raises_a_one_line_error(schema, message):
    with pytest.raises(GrammarError, match=message) as error:
        compile_schema(schema)
    assert "\n" not in str(error.value) and len(str(error.value)) < 400


def test_depth_limit_is_inclusive_and_ignores_brackets_in_strings():
    schema = {"type": "null", "description": '\\"' + "[{" * 200, "default": json.loads("[" * 99 + "]" * 99)}
    assert compile_schema(schema).allows("null")


@for_each_backend
def test_remote_reference_is_rejected_without_a_connection(backend):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        reference = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        for schema in (reference, {"not": reference}, {"if": {}, "then": reference}):
            with pytest.raises(GrammarError, match="not fetched"):
                compile_schema(schema, backend=backend)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_input_schema_is_not_mutated():
    schema = {"$schema": DRAFT7, "oneOf": [INTEGER, {"type": "null"}], "title": "t"}
    before = json.dumps(schema)
    compile_schema(schema)
    assert json.dumps(schema) == before


@pytest.mark.parametrize(
    "text", ["NaN", "[Infinity]", "", "{", "1" * 5000, "[" * 100_000], ids=lambda text: text[:9]
)
def test_parse_rejects_invalid_json(text):
    with pytest.raises(GrammarError, match="not JSON"):
        compile_schema({}).parse(text)


BACKTRACKING_PATTERN, BACKTRACKING_INPUT = "^(a|aa|a?a)+$", "a" * 80 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKING_PATTERN}, BACKTRACKING_INPUT),
        ({"$schema": DRAFT7, "items": {"$ref": "#"}, "pattern": BACKTRACKING_PATTERN}, [BACKTRACKING_INPUT]),
        ({"patternProperties": {BACKTRACKING_PATTERN: {}}}, {BACKTRACKING_INPUT: 1}),
        (
            {"additionalProperties": False, "patternProperties": {BACKTRACKING_PATTERN: {}}},
            {BACKTRACKING_INPUT: 1},
        ),
        (
            {"unevaluatedProperties": False, "allOf": [{"patternProperties": {BACKTRACKING_PATTERN: {}}}]},
            {BACKTRACKING_INPUT: 1},
        ),
    ],
)
def test_backtracking_pattern_times_out(schema, value, monkeypatch):
    monkeypatch.setattr(limits, "VALIDATION_SECONDS", 0.05)
    with pytest.raises(GrammarError, match="seconds to validate"):
        compile_schema(schema).parse(json.dumps(value))


def test_schema_with_exponentially_many_paths_is_validated():
    doubling = build_reference_chain(40, lambda reference: {"anyOf": [reference, reference]})
    grammar = compile_schema({"not": {"$ref": doubling["$ref"]}, "$defs": doubling["$defs"]})
    assert grammar.parse('"a"') == "a"
    tree = compile_schema(
        {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (0, 1, 2)]}
    )
    with pytest.raises(GrammarError, match="breaks"):
        tree.parse("[" * 40 + "1" + "]" * 40)


def test_long_output_is_validated_within_the_timeout():
    rows = [{"id": i, "name": f"row {i}"} for i in range(5000)]
    schema = {
        "type": "array",
        "items": build_closed_object(id=INTEGER, name={"pattern": "^row"}),
        "uniqueItems": True,
    }
    assert compile_schema(schema).parse(json.dumps(rows)) == rows
