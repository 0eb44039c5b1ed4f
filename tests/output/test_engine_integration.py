"""The parser and the grammar share one output format, and must agree on every byte in the real engine."""

import pytest

from tests.engine.scripted import create_scripted_engine
from tests.output.support import get_reply_fields
from tests.tokens.real import load_real_tokenizer
from toolkit.output.records import join_chunks

NOTE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": NOTE_SCHEMA}}]
JSON_WITH_MARKERS = '{"text": "</tool_call> <tool_call> </think> }"}'
CALL = f'<tool_call>\n{{"name": "note", "arguments": {JSON_WITH_MARKERS}}}\n</tool_call>'
REASONING_BLOCK = "<think>\nhm\n</think>\n\n"


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])  # markers as tokens, and as bytes
@pytest.mark.parametrize(
    ("script", "options", "text", "calls"),
    [
        (" yes", {"choices": [" yes", " no"]}, " yes", 0),
        (JSON_WITH_MARKERS, {"json_schema": NOTE_SCHEMA, "tools": TOOLS}, JSON_WITH_MARKERS, 0),
        (CALL, {"json_schema": NOTE_SCHEMA, "tools": TOOLS}, "", 1),
        (f"Sure.\n{CALL}\n{CALL}", {"tools": TOOLS, "stop": ["}"]}, "Sure.", 2),
    ],
    ids=["leading space", "json answer", "call in place of json", "text and two calls"],
)
def test_constrained_reply_is_valid_streamed_and_unstreamed(name, script, options, text, calls):
    with create_scripted_engine(load_real_tokenizer(name), REASONING_BLOCK + script) as engine:
        options = options | {"reasoning_parser": "think", "max_tokens": 150}
        for reply in (engine.chat("Hi", **options), join_chunks(engine.stream("Hi", **options))):
            assert get_reply_fields(reply) == ("\nhm\n", text, [("note", JSON_WITH_MARKERS)] * calls)
            assert reply.finish_reason == ("tool_calls" if calls else "stop")


def test_mistral_accepts_generated_call_id_in_history():
    tekken, script = (
        load_real_tokenizer("tekken"),
        '[TOOL_CALLS][{"name": "note", "arguments": {"text": "a"}}]',
    )
    with create_scripted_engine(tekken, script) as engine:
        [call] = engine.chat("Hi", tools=TOOLS).tool_calls
    function = {"name": call.name, "arguments": call.arguments}
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": "done"},
    ]
    assert tekken.decode(tekken.encode_chat(history, TOOLS)).count(call.id) == 2
