"""A constraint starts after an assistant prefill, and the validator sees the prefill plus the reply."""

import json
import re

import jsonschema
import pytest

from tests.engine.scripted import chat_streamed_and_unstreamed, create_scripted_engine
from tests.grammar.matcher_helpers import for_each_backend
from tests.grammar.schema_sets import compile_byte_grammar
from tests.tokens.chats import decode_with_control_tokens, load_with_named_template
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer
from toolkit.engine.assistant_prefill import find_answer_prefill
from toolkit.engine.options import Options
from toolkit.errors import GrammarError

WEATHER = {
    "type": "object",
    "properties": {"day": {"type": "string"}, "sky": {"enum": ["sunny", "cloudy"]}},
    "required": ["day", "sky"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}}]
OPTIONS = {"chat_template_kwargs": {"continue_final_message": True}, "temperature": 0, "max_tokens": 40}


def build_messages(prefill):
    return [
        {"role": "user", "content": "Friday's weather as JSON?"},
        {"role": "assistant", "content": prefill},
    ]


@pytest.mark.parametrize(
    "prefill",
    ['{"day": "Friday",', '{\n  "day":"Friday",\n  ', '{"day": "Fri', '{"day": "Friday", "sky": "sunny"}'],
)
def test_real_model_completes_the_prefilled_object(engine, prefill):
    reply, _ = chat_streamed_and_unstreamed(engine, build_messages(prefill), json_schema=WEATHER, **OPTIONS)
    assert reply.finish_reason == "stop" and reply.parsed == json.loads(prefill + reply.text)
    jsonschema.validate(reply.parsed, WEATHER)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "It is (sunny|cloudy)"},
        {"grammar": 'root ::= "It is " ("sunny" | "cloudy")'},
        {"choices": ["It is sunny", "It is cloudy", "No"]},
    ],
)
def test_text_constraints_continue_the_prefill(engine, constraint):
    request = engine.prepare_chat(build_messages("It is"), **constraint, **OPTIONS)
    [reply] = engine.run([request])
    assert request.assistant_prefill == "It is" and reply.text in (" sunny", " cloudy")
    assert (reply.finish_reason, reply.parsed) == ("stop", "It is" + reply.text)


def test_prefill_that_violates_the_constraint_is_rejected(engine):
    with pytest.raises(GrammarError, match=r"""continue_final_message.*diverges at the end of '{"day": 5'"""):
        engine.prepare_chat(build_messages('{"day": 5,'), json_schema=WEATHER, **OPTIONS)


def test_prefill_is_empty_unless_a_constraint_consumes_it(engine):
    assert engine.prepare_chat(build_messages("{"), **OPTIONS).assistant_prefill == ""
    assert engine.prepare_chat(build_messages("{"), json_schema=WEATHER).assistant_prefill == ""
    required_call = {"tools": TOOLS, "tool_choice": "required", "json_schema": WEATHER}
    assert (
        engine.prepare_chat(build_messages("I will check."), **required_call, **OPTIONS).assistant_prefill
        == ""
    )


def test_validator_sees_the_prefill():
    with create_scripted_engine(load_real_tokenizer("smollm2"), " 1]") as engine:
        reply = engine.chat(
            build_messages("[1,"), json_schema={"type": "array", "uniqueItems": True}, **OPTIONS
        )
    assert (reply.text, reply.finish_reason) == (" 1]", "invalid") and "uniqueItems" in reply.error


@pytest.mark.parametrize(
    ("prefill", "script"),
    [
        ('{"day": "', '<think>", "sky": "sunny"}'),
        ('<think>\nHm.\n</think>\n\n{"day": "', '<think>", "sky": "sunny"}'),
        ('{"day": "<think>', '", "sky": "sunny"}'),
    ],
)
def test_reasoning_is_not_part_of_the_prefilled_answer(prefill, script):
    with create_scripted_engine(load_real_tokenizer("qwen3"), script) as engine:
        reply, _ = chat_streamed_and_unstreamed(
            engine, build_messages(prefill), json_schema=WEATHER, tools=TOOLS, **OPTIONS
        )
    assert (reply.text, reply.parsed) == (script, {"day": "<think>", "sky": "sunny"})


def test_prefill_of_open_reasoning_leaves_the_whole_answer_to_the_reply():
    answer = '{"day": "Friday", "sky": "sunny"}'
    with create_scripted_engine(load_real_tokenizer("smollm2"), f" yes</think>{answer}") as engine:
        reply = engine.chat(
            build_messages("<think>Hm,"), json_schema=WEATHER, reasoning_parser="think", **OPTIONS
        )
    assert (reply.reasoning, reply.text, reply.finish_reason) == (" yes", answer, "stop")


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
def test_prefill_of_text_parts_equals_the_end_of_the_prompt(name):
    tokenizer = load_real_tokenizer(name)
    if not (tokenizer.chat_template or tokenizer.mistral_chat):
        pytest.skip("the tokenizer has no chat format")
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages, template_kwargs = build_messages(parts), OPTIONS["chat_template_kwargs"]
    ids = tokenizer.encode_chat(messages, **template_kwargs)
    prefill = find_answer_prefill(tokenizer, messages, ids, Options(regex=".*", **OPTIONS))
    assert "".join(prefill.split()) == "onetwo"
    assert tokenizer.decode(ids).endswith(prefill)


@for_each_backend
@pytest.mark.parametrize(
    "spacing", [{}, {"indent": 2}, {"separators": (",", ":")}, {"separators": (" ,", " :\t")}]
)
def test_every_prefix_of_a_json_text_can_be_completed(backend, spacing):
    value = {"a, b": ['x:"y\\', "é ", 1.5, True], "c": {"d": [None]}}
    grammar, text = (
        compile_byte_grammar({}, backend=backend),
        json.dumps(value, ensure_ascii=False, **spacing),
    )
    canonical = json.dumps(value, ensure_ascii=False)
    for end in range(1, len(text) + 1):
        prefill = text[:end]
        # The same position in the canonical text, before or after any space.
        non_whitespace = "".join(prefill.split())
        suffixes = [
            canonical[i:]
            for i in range(len(canonical) + 1)
            if "".join(canonical[:i].split()) == non_whitespace
        ]
        prefilled_grammar = grammar.consume_prefill(prefill)
        assert value in [
            prefilled_grammar.parse(suffix) for suffix in suffixes if prefilled_grammar.accepts(suffix)
        ], prefill


def test_whitespace_inside_a_prefilled_number_is_rejected():
    with pytest.raises(GrammarError, match=r"diverges at the end of '\[1 '"):
        compile_byte_grammar({}).consume_prefill("[1 2")


@pytest.mark.parametrize("name", ["tekken", "llama3", "smollm2"])
def test_prompt_keeps_the_trailing_whitespace_that_the_constraint_consumes(name):
    tokenizer = load_with_named_template(name, "llama3_1") if name == "llama3" else load_real_tokenizer(name)
    with create_scripted_engine(tokenizer, "sunny") as engine:
        for prefill in ("It is", "It is ", "It is  ", "It is\n", "It is\n ", "It is \n"):
            choices = [f"{prefill}sunny", f"{prefill}cloudy"]
            reply = engine.chat(build_messages(prefill), choices=choices, **OPTIONS)
            assert decode_with_control_tokens(tokenizer, reply.prompt_ids).endswith(prefill)
            assert (reply.text, reply.parsed) == ("sunny", choices[0])


@for_each_backend
@pytest.mark.parametrize(
    ("prefill", "valid_suffix", "invalid_suffixes"),
    [
        ('{"a": 1 ', "}", ["2}", ".5}", "e1}"]),
        ("[1.5\n", ", 2]", ["2]", "e1]"]),
        ("1 ", "", ["2", ".5"]),
        ("[true ", "]", []),
        ('["a 1 ', '2"]', []),
    ],
)
def test_trailing_whitespace_ends_a_prefilled_number(backend, prefill, valid_suffix, invalid_suffixes):
    grammar = compile_byte_grammar({}, backend=backend).consume_prefill(prefill)
    assert grammar.accepts(valid_suffix) and grammar.parse(valid_suffix) == json.loads(prefill + valid_suffix)
    assert [suffix for suffix in invalid_suffixes if grammar.allows(suffix)] == []


@for_each_backend
@pytest.mark.parametrize(
    ("schema", "prefill"), [({}, "[1. "), ({}, "- "), ({}, "[tr "), ({"enum": [10, 12]}, "1 ")]
)
def test_trailing_whitespace_after_an_incomplete_scalar_is_rejected(backend, schema, prefill):
    with pytest.raises(GrammarError, match=re.escape(f"diverges at the end of {prefill!r}")):
        compile_byte_grammar(schema, backend=backend).consume_prefill(prefill)


@pytest.mark.parametrize(
    ("schema", "prefill", "expected_text"),
    [
        ({"properties": {"a": {"type": "integer"}}, "additionalProperties": False}, '{"a": 1 ', "}"),
        ({"type": "integer"}, "1 ", ""),
    ],
)
def test_model_cannot_extend_a_number_after_trailing_whitespace(schema, prefill, expected_text):
    with create_scripted_engine(load_real_tokenizer("smollm2"), "2}") as engine:
        reply = engine.chat(build_messages(prefill), json_schema=schema, **OPTIONS)
    assert (reply.text, reply.finish_reason) == (expected_text, "stop")
    assert reply.parsed == json.loads(prefill + expected_text)
