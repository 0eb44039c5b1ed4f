"""JSON that is not a schema is an error, although the specification would read it as one that allows all."""

import json

import pytest

from tests.grammar.schema_sets import compile_byte_grammar
from tests.support import read_jsonl, require_external_dataset
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.grammar.schema import Schema
from toolkit.tokens.dialect import detect_layout

STRING = {"type": "string"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"name": "string", "age": "integer"}, "not a JSON Schema: 'name' is not a keyword"),
        ({"title": "Dune", "year": 1965}, "not a JSON Schema: 'year'"),
        ({"id": 7}, "not a JSON Schema: 'id'"),
        ({"name": STRING}, "not a JSON Schema: 'name'"),
        ({"type": "object", "name": STRING, "required": ["name"]}, "not a JSON Schema: 'name'"),
        ({"name": "string", "format": "string"}, "not a JSON Schema: 'name'"),
        ({"name": "string", "pattern": "string"}, "not a JSON Schema: 'name'"),
        ({"product": "string", "minimum": 0}, "not a JSON Schema: 'product'"),
        ({"name": STRING, "items": {"type": "array"}}, "not a JSON Schema: 'name'"),
        ({"type": "object", "fields": {"name": STRING}}, "not a JSON Schema: 'fields'"),
        ({"type": "object", "fields": [{"name": "a", "type": "string"}]}, "not a JSON Schema: 'fields'"),
        ({"type": "object", "Properties": {"name": STRING}}, "not a JSON Schema: 'Properties'"),
        (
            {"type": "object", "properties": {"address": {"street": "string", "zip": "integer"}}},
            "#/properties/address is not a JSON Schema: 'street'",
        ),
        ({"items": {"type": "object", "fields": {"name": STRING}}}, "#/items is not a JSON Schema: 'fields'"),
        ({"type": "array", "item": STRING}, "not a JSON Schema: 'item'"),
        ({"typ": "object"}, "not a JSON Schema: 'typ'"),
        ({"model": "m", "messages": []}, "not a JSON Schema: 'model'"),
        ({"$schema": "https://example.com/tsconfig", "compilerOptions": {}}, "'compilerOptions'"),
        ({"response_format": {"type": "json_object"}}, "wrapper around a schema.*'response_format'"),
        ('{"type": "string", "type": "integer"}', "repeats the key 'type'"),
        ('{"properties": {"a": {}, "b": {}, "\\u0061": false}}', "repeats the key 'a'"),
    ],
)
def test_lookalike_is_rejected(value, message, strict):
    with pytest.raises(GrammarError, match=message):
        compile_byte_grammar(value, strict=strict)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "Anything", "description": "string", "default": 1, "examples": [1], "$comment": "c"},
        {"$schema": "http://json-schema.org/draft-04/schema#", "id": "urn:a", "definitions": {"a": STRING}},
        {"x-order": 1, "nullable": True},
        {"type": "array", "name": "flags", "version": 2},
    ],
)
def test_annotations_stay_valid(schema):
    assert compile_byte_grammar(schema, strict=True).accepts("[true]")


def test_tool_parameters_without_properties_are_rejected():
    tokenizer = load_real_tokenizer("smollm2")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"city": STRING}}}]
    with pytest.raises(GrammarError, match="Tool 'weather': This is not a JSON Schema: 'city'"):
        compile_output_grammar(tokenizer, detect_layout(tokenizer, [], tools=True), tools=tools)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string", "dtype": "str"}, '"a"'),
        ({"type": "integer", "name": "number"}, "1"),
        ({"type": "array", "items": {"type": ["integer", "null"], "dtype": "int"}}, "[1]"),
        ({"name": "string", "properties": {"color": STRING}}, '{"color": "red"}'),
        ({"type": "object", "additionalProperties": STRING, "dtype": "str"}, '{"color": "red"}'),
    ],
)
def test_annotation_whose_value_is_a_type_name_stays_valid(schema, text):
    grammar = compile_byte_grammar(schema, strict=True)
    assert grammar.accepts(text) and not grammar.accepts('{"color": 1}')


@pytest.mark.parametrize("name", ["awkward", "json-schema-test-suite", "jsonschemabench-sample"])
def test_no_published_schema_is_a_lookalike(name):
    errors = []
    for row in read_jsonl(require_external_dataset(f"schemas/{name}.jsonl")):
        try:
            Schema(json.dumps(row["schema"]))
        except GrammarError as error:
            errors.append(f"{row['name']}: {error}")
    assert [error for error in errors if "not a JSON Schema" in error or "wrapper" in error] == []
