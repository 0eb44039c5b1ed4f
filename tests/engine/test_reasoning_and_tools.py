"""Chat templates, grammars and output parsers together, on upstream tokenizers, streamed and unstreamed."""

import json

import pytest

from tests.engine.scripted import chat_streamed_and_unstreamed, create_scripted_engine
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer

CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY_SCHEMA}}
    for name in ("weather", "clock")
]
REASONING_BLOCK = "<think>\nOkay, the user said hello.\n</think>\n\n"
BACKENDS = ["llguidance", "xgrammar"]


def get_tool_calls(reply):
    return [(call.name, json.loads(call.arguments)["city"]) for call in reply.tool_calls]


def format_tool_call(name, city):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'city': city}})}\n</tool_call>"


def run_scripted_chat(tokenizer, script, **options):
    with create_scripted_engine(load_real_tokenizer(tokenizer), script) as engine:
        return chat_streamed_and_unstreamed(engine, "Hello", temperature=0, max_tokens=150, **options)


def test_stop_strings_do_not_split_think_tags_across_chunks():
    reply, chunks = run_scripted_chat(
        "qwen3", REASONING_BLOCK + "Hi!", reasoning_parser="none", stop=["<|im_end|>"]
    )
    assert reply.text == REASONING_BLOCK + "Hi!"
    assert [chunk.text for chunk in chunks[:3]] == ["<think>", "\n", "Okay"]
    assert sum("</think>" in chunk.text for chunk in chunks) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_grammar_and_stop_strings_do_not_apply_to_reasoning(backend):
    script = REASONING_BLOCK + '{"city": "</think>"}'
    reply, _ = run_scripted_chat(
        "qwen3", script, json_schema=CITY_SCHEMA, stop=["user"], grammar_backend=backend
    )
    assert (reply.reasoning.strip(), reply.parsed) == ("Okay, the user said hello.", {"city": "</think>"})


def test_thinking_budget_forces_the_reasoning_end_marker():
    reply, _ = run_scripted_chat("qwen3", REASONING_BLOCK + "yes", thinking_budget=4, choices=["yes"])
    assert (reply.reasoning.strip(), reply.text, reply.finish_reason) == ("Okay, the", "yes", "stop")


@pytest.mark.parametrize("backend", BACKENDS)
def test_qwen_format_supports_parallel_tool_calls(backend):
    script = (
        REASONING_BLOCK
        + format_tool_call("weather", "Oslo")
        + "\n"
        + format_tool_call("clock", "</tool_call>")
    )
    reply, _ = run_scripted_chat("qwen3", script, tools=TOOLS, grammar_backend=backend)
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert get_tool_calls(reply) == [("weather", "Oslo"), ("clock", "</tool_call>")]
    reply, _ = run_scripted_chat(
        "qwen3", script, tools=TOOLS, grammar_backend=backend, parallel_tool_calls=False
    )
    assert get_tool_calls(reply) == [("weather", "Oslo")]


def test_mistral_format_parses_a_list_of_tool_calls():
    tool_calls = [{"name": name, "arguments": {"city": "Oslo"}} for name in ("weather", "clock")]
    reply, _ = run_scripted_chat("tekken", "[TOOL_CALLS]" + json.dumps(tool_calls), tools=TOOLS)
    assert get_tool_calls(reply) == [("weather", "Oslo"), ("clock", "Oslo")]


def test_tool_choice_none_disables_tool_calls():
    reply, _ = run_scripted_chat(
        "qwen3", format_tool_call("weather", "Oslo"), tools=TOOLS, tool_choice="none"
    )
    assert (reply.tool_calls, reply.finish_reason) == ([], "stop")


def test_required_tool_call_works_when_the_chat_template_lacks_tool_support(engine):
    named_tool_choice = {"type": "function", "function": {"name": "clock"}}
    options = {"tools": TOOLS, "temperature": 0, "max_tokens": 100, "parallel_tool_calls": False}
    reply, _ = chat_streamed_and_unstreamed(
        engine, "What time is it in Oslo?", tool_choice=named_tool_choice, **options
    )
    assert ([name for name, _ in get_tool_calls(reply)], reply.finish_reason) == (["clock"], "tool_calls")
    reply = engine.chat("What time is it in Oslo?", tool_choice="required", **options)
    assert (len(get_tool_calls(reply)), reply.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokenizer", LOSSLESS_TOKENIZERS)
def test_every_tokenizer_generates_json_with_forced_tokens(tokenizer, backend):
    with create_scripted_engine(load_real_tokenizer(tokenizer), '{"city": "Zürich 🦜"}') as engine:
        reply = engine.generate("JSON:", json_schema=CITY_SCHEMA, grammar_backend=backend, temperature=0)
    assert (reply.parsed, reply.finish_reason) == ({"city": "Zürich 🦜"}, "stop")
    assert any(token.forced for token in reply.tokens[:-1])
