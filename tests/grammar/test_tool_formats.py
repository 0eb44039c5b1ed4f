"""What each tool-call format's grammar allows is parsed as a valid call, with parameters in any order."""

import json
from itertools import permutations

import jsonschema
import numpy as np
import pytest

from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, random_walk
from tests.output.support import read_reply
from tests.tokens.marker_vocabulary import MARKER_KINDS, create_template_tokenizer
from toolkit.errors import GrammarError
from toolkit.grammar.constraint import compile_grammar
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.tokens.formats.catalog import GEMMA4, HERMES, LLAMA_PYTHONIC, QWEN_XML, TOOL_CALL_FORMATS
from toolkit.tokens.layout import Layout

TREE = {
    "type": "object",
    "properties": {
        "on": {"type": "boolean"},
        "next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]},
    },
    "required": ["on"],
    "additionalProperties": False,
}
PARAMETERS = {
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "note": {"type": ["string", "null"], "minLength": 5, "maxLength": 6},
        "level": {"enum": ["7", "low", None, [1, "a"]]},
        "size": {"type": "integer", "minimum": 3, "maximum": 12},
        "pair": {
            "type": "array",
            "prefixItems": [{"const": "x"}],
            "items": {"type": "boolean"},
            "minItems": 2,
            "maxItems": 3,
        },
        "tree": {"$ref": "#/$defs/tree"},
        "never": {"type": "integer", "minimum": 2, "maximum": 1},
    },
    "required": ["size", "code"],
    "$defs": {"tree": TREE},
}
INTEGER = {"type": "integer"}


def compile_tool(call_format, parameters, marker_kind="control", strict=False, **options):
    tokenizer = create_template_tokenizer("smollm2", marker_kind)
    layout = Layout(calling=call_format.bind_tokens(tokenizer.marker_id))
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
    return tokenizer, compile_output_grammar(tokenizer, layout, tools=tools, **options)


def is_allowed(call_format, parameters, text, **options):
    tokenizer, grammar = compile_tool(call_format, parameters, **options)
    try:
        accept_tokens(grammar.matcher(), [*tokenizer.encode_prompt(text), *tokenizer.eos_ids])
    except GrammarError:
        return False
    return True


def allows_keys(parameters, keys, **options):
    members = ", ".join(f'"{key}": 1' for key in keys)
    text = f'<tool_call>{{"name": "f", "arguments": {{{members}}}}}</tool_call>'
    return is_allowed(HERMES, parameters, text, **options)


@pytest.mark.parametrize("num_walks", [2, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "call_format", TOOL_CALL_FORMATS, ids=lambda variant: f"{variant.name}-{variant.form}"
)
def test_random_walk_of_the_grammar_is_parsed_as_valid_calls(call_format, num_walks):
    rng, num_calls = np.random.default_rng(0), 0
    for marker_kind in MARKER_KINDS:
        tokenizer, grammar = compile_tool(call_format, PARAMETERS, marker_kind, True, tool_choice="required")
        for _ in range(num_walks):
            ids, ended = random_walk(grammar.matcher(), tokenizer.table, tokenizer.eos_ids, rng, (), 400)
            reply = read_reply(tokenizer.table, ids, grammar.layout, stop_ids=set(tokenizer.eos_ids))
            assert not ended or (reply.tool_calls and not reply.text), tokenizer.table.decode_with_names(ids)
            for call in reply.tool_calls if ended else reply.tool_calls[:-1]:
                jsonschema.validate(json.loads(call.arguments), PARAMETERS | {"additionalProperties": False})
                num_calls += 1
    assert num_calls >= num_walks


@for_each_backend
def test_parameters_come_in_any_order_each_once_and_only_if_listed(backend):
    parameters = {"properties": dict.fromkeys("abc", INTEGER), "required": ["b"]}
    for keys in ["".join(keys) for count in range(4) for keys in permutations("abc", count)]:
        assert allows_keys(parameters, keys, backend=backend) == ("b" in keys)
    assert not any(allows_keys(parameters, keys, backend=backend) for keys in ("bb", "aba", "bz"))


@pytest.mark.parametrize(
    ("parameters", "is_open"),
    [
        ({"properties": {"a": INTEGER}}, False),
        ({"allOf": [{"properties": {"a": INTEGER}}]}, False),
        ({"$ref": "#/$defs/p", "$defs": {"p": {"properties": {"a": INTEGER}}}}, False),
        ({"properties": {"a": INTEGER}, "additionalProperties": True}, True),
        ({"properties": {"a": INTEGER}, "additionalProperties": INTEGER}, True),
        ({"properties": {"a": INTEGER}, "patternProperties": {"^z": INTEGER}}, True),
        ({"properties": {"a": INTEGER}, "if": {}, "then": {"properties": {"z": INTEGER}}}, True),
        ({"type": "object"}, True),
    ],
)
def test_unlisted_parameter_is_allowed_only_if_the_schema_asks(parameters, is_open):
    assert allows_keys(parameters, "a") and allows_keys(parameters, "za") == is_open


@pytest.mark.parametrize(("backend", "capacity"), [("llguidance", 64), ("xgrammar", 5)])
def test_parameters_past_the_tracked_count_are_not_lost(backend, capacity):
    keys = [f"k{index}" for index in range(capacity + 4)]
    parameters = {"properties": dict.fromkeys(keys, INTEGER), "required": keys[:-2]}
    shuffled = [keys[-1], keys[-4], *reversed(keys[:-4]), keys[-2], keys[-3]]
    assert allows_keys(parameters, shuffled, backend=backend)
    assert not allows_keys(parameters, shuffled[:-1], backend=backend)


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([("f", '{"a": 1, "a": 2}')], "repeats the parameter 'a'"),
        ([("f", '{"z": 1}')], "'z' is not allowed"),
        ([("f", "{}"), ("f", "{}")], "allows only one"),
    ],
)
def test_calls_that_bypassed_the_bitmask_are_validated(calls, cause):
    _, grammar = compile_tool(HERMES, {"properties": {"a": INTEGER}}, parallel_tool_calls=False)
    with pytest.raises(GrammarError, match=cause):
        grammar.parse("", calls)


def test_raw_format_forces_the_markup_around_a_value():
    parameters = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    choice = {"type": "function", "function": {"name": "f"}}
    tokenizer, grammar = compile_tool(GEMMA4, parameters, tool_choice=choice)
    matcher, forced = grammar.matcher(), []
    while tokens := matcher.forced_tokens():
        forced += tokens
        accept_tokens(matcher, tokens)
    assert tokenizer.table.decode_with_names(forced) == '<|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>'


def test_bare_markup_starts_a_call_only_with_a_tools_name():
    parameters = {"properties": {"a": INTEGER}}
    assert is_allowed(LLAMA_PYTHONIC, parameters, "[g(z=)]") and is_allowed(
        LLAMA_PYTHONIC, parameters, "So [f(z=)]"
    )
    assert is_allowed(LLAMA_PYTHONIC, parameters, "[f(a=1)]") and not is_allowed(
        LLAMA_PYTHONIC, parameters, "[f(z=)]"
    )
    assert is_allowed(QWEN_XML, parameters, "<function=g>") and not is_allowed(
        QWEN_XML, parameters, "a <function=f>"
    )


@pytest.mark.parametrize("value", ["", "a\n<b>", "\n\n", "</param\n</parameter", "a </parameter>\n"])
def test_raw_string_ends_only_at_a_line_that_starts_with_its_closing_markup(value):
    parameters = {"properties": {"a": {"anyOf": [{"const": "a"}, {"type": "string"}]}}}
    call = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert is_allowed(QWEN_XML, parameters, call.format(value))
    assert not is_allowed(QWEN_XML, parameters, call.format(value + "\n</parameter>a"))


def test_what_a_raw_format_cannot_enforce_or_write_is_rejected():
    with pytest.raises(GrammarError, match=r"'f': The schema is strict.*qwen3-xml.*format"):
        compile_tool(QWEN_XML, {"properties": {"a": {"type": "string", "format": "ipv6"}}}, strict=True)
    with pytest.raises(GrammarError, match="cannot write a parameter named 'a>b'"):
        compile_tool(QWEN_XML, {"properties": {"a>b": INTEGER}})


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
def test_gemma_writes_and_parses_any_key(marker_kind):
    for key in [
        "",
        " a",
        "a ",
        "a:b",
        "a,b",
        "{a}",
        "[a]",
        "(a",
        ")a",
        "'a",
        '"a',
        "a\nb",
        "true",
        "x" * 300,
    ]:
        arguments = {key: {key: [{key: 1}]}}
        parameters = {"properties": {key: {"const": arguments[key]}}, "required": [key]}
        tokenizer, grammar = compile_tool(
            GEMMA4, parameters, marker_kind, tool_choice="required", parallel_tool_calls=False
        )
        stop_ids, rng = tokenizer.eos_ids, np.random.default_rng(0)
        ids, _ = random_walk(grammar.matcher(), tokenizer.table, stop_ids, rng, (), 2000)
        (call,) = read_reply(tokenizer.table, ids, grammar.layout, stop_ids=set(stop_ids)).tool_calls
        assert json.loads(call.arguments) == arguments


def test_json_object_has_any_order_only_if_it_has_optional_keys():
    tokenizer = create_template_tokenizer("smollm2")
    optional = {"type": "object", "properties": dict.fromkeys("ab", INTEGER), "required": ["b"]}
    schema = {
        "type": "object",
        "properties": {"x": INTEGER, "y": {"items": optional}},
        "required": ["x", "y"],
    }
    grammar = compile_grammar(tokenizer, json_schema=schema)
    assert grammar.allows('{"x": 1, "y": [{"b": 1, "a": 2, "z": 3}, {"a": 1, "b": 2}]}')
    assert not any(grammar.allows(f'{{"x": 1, "y": [{item}]}}') for item in ('{"a": 1}', '{"b": 1, "b": 1}'))
    assert not grammar.allows('{"y": [], "x": 1}')
    assert tokenizer.decode(grammar.matcher().forced_tokens()).startswith('{"x')
