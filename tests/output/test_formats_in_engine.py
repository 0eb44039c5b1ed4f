"""A scripted model writes each kind of format in the real engine, and its reply is accepted as history."""

import json

import pytest

from tests.engine.scripted import chat_streamed_and_unstreamed, create_scripted_engine
from tests.output.support import get_reply_fields
from tests.tokens.marker_vocabulary import create_template_tokenizer
from tests.tokens.real import load_with_template
from tests.tokens.reference_tokenizers import read_template
from tests.tokens.test_replay import convert_reply
from toolkit.output.parsing import parse_output

PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "near": {"anyOf": [{"type": "object"}, {"type": "null"}]},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "T.",
            "parameters": {"properties": PROPERTIES, "required": ["port"]},
        },
    }
]
CALL = ("tide", '{"near": {"a": 1}, "port": " 12", "days": 2}')
HERMES_CALL = f'<tool_call>\n{{"name": "tide", "arguments": {CALL[1]}}}\n</tool_call>'


def write_template(call, prompt, before_calls="", after_calls=""):
    """No Kimi or Llama 4 template is packaged. These write calls as canitoolcall's fixtures show them."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>{{ m.content }}"
        f"{{% if m.tool_calls %}}{before_calls}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{after_calls}"
        "{% endif %}<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant<|im_middle|>{prompt}{{% endif %}}"
    )


KIMI_K2 = write_template(
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    "{{ c.function.arguments | tojson }}<|tool_call_end|>",
    "<think>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
)
KIMI_K3 = write_template(
    '<|open|>call tool="{{ c.function.name }}" index="1"<|sep|>{% for k, v in c.function.arguments.items() %}'
    '<|open|>argument key="{{ k }}" type="{{ "string" if v is string else "object" }}"<|sep|>'
    "{{ v if v is string else v | tojson }}<|close|>argument<|sep|>{% endfor %}<|close|>call<|sep|>",
    "<|open|>think<|sep|>",
    "<|open|>tools<|sep|>",
    "<|close|>tools<|sep|>",
)
LLAMA4 = write_template(
    "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %})",
    "",
    "[",
    "]",
)
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
K3_RESPONSE = "hm<|close|>think<|sep|><|open|>response<|sep|>"
CASES = {
    "kimi-k2": (
        KIMI_K2,
        "hm</think>So.<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0"
        f"<|tool_call_argument_begin|>{CALL[1]}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "kimi-k3": (
        KIMI_K3,
        f"{K3_RESPONSE}So.<|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="tide" index="1"<|sep|>'
        '<|open|>argument key="near" type="object"<|sep|>{"a": 1}<|close|>argument<|sep|>'
        '<|open|>argument key="port" type="string"<|sep|> 12<|close|>argument<|sep|>'
        '<|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "harmony": (
        "gptoss",
        f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{CALL[1]}",
    ),
    "gemma4": (
        "gemma4",
        "<|channel>thought\nhm<channel|>So."
        '<|tool_call>call:tide{near:{a:1},port:<|"|> 12<|"|>,days:2}<tool_call|>',
    ),
    "qwen3-xml": (
        "qwen3_6",
        'hm</think>\n\nSo.\n\n<tool_call>\n<function=tide>\n<parameter=near>\n{"a": 1}\n</parameter>\n'
        "<parameter=port>\n 12\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
}


def chat_with_script(tokenizer, script, **options):
    with create_scripted_engine(tokenizer, script) as engine:
        return chat_streamed_and_unstreamed(engine, "Hi", max_tokens=400, temperature=0, **options)[0]


@pytest.mark.parametrize("name", CASES)
def test_reasoning_text_and_call_are_parsed_and_accepted_as_history(name):
    template, script = CASES[name]
    tokenizer = create_template_tokenizer(template)
    reply = chat_with_script(tokenizer, script, tools=TOOLS)
    assert (get_reply_fields(reply), reply.finish_reason) == (("hm", "So.", [CALL]), "tool_calls")
    reparsed = parse_output(reply.token_ids, tokenizer=tokenizer, tools=TOOLS, prompt=reply.prompt_ids)
    assert (get_reply_fields(reparsed), reparsed.finish_reason) == (get_reply_fields(reply), "tool_calls")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "low"}
    ids = tokenizer.encode_chat([{"role": "user", "content": "Hi"}, convert_reply(reply), result], TOOLS)
    history = tokenizer.table.decode_with_names(ids).rpartition("Hi")[2]
    assert all(text in history for text in ("So.", "tide", " 12", "low")) and '"arguments"' not in history


def test_llama_calls_need_no_marker_and_other_json_is_text():
    llama3_1 = load_with_template("llama3", read_template("llama3_1"))
    reply = chat_with_script(llama3_1, '{"name": "tide", "parameters": {"port": "Bergen"}}', tools=TOOLS)
    assert get_reply_fields(reply) == ("", "", [("tide", '{"port": "Bergen"}')])
    text = '{"name": "Ada", "parameters": {}}'
    reply = chat_with_script(create_template_tokenizer("llama3_1"), text, tools=TOOLS)
    assert (get_reply_fields(reply), reply.finish_reason) == (("", text, []), "stop")
    script = "[tide(near={'a': 1}, port=' 12', days=2)]"
    assert get_reply_fields(chat_with_script(create_template_tokenizer(LLAMA4), script, tools=TOOLS)) == (
        "",
        "",
        [CALL],
    )


@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>42"),
        (KIMI_K3, f"{K3_RESPONSE}42<|close|>response<|sep|><|close|>message<|sep|>"),
    ],
    ids=["harmony", "kimi-k3"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"regex": "[0-9]+"},
        {"regex": "[0-9]+", "tools": TOOLS},
        {"choices": ["42", "7"]},
        {"thinking_budget": 9},
    ],
    ids=lambda options: "+".join(options),
)
def test_answer_is_read_and_constrained_inside_its_markup(template, script, options):
    reply = chat_with_script(create_template_tokenizer(template), script, **options)
    assert (get_reply_fields(reply), reply.finish_reason) == (("hm", "42", []), "stop")


@pytest.mark.parametrize(
    ("script", "expected", "finish_reason"),
    [
        (f"<think>hm{HERMES_CALL}\n{HERMES_CALL}\n", ("hm", "", [CALL, CALL]), "tool_calls"),
        (f"<think>{HERMES_CALL}</think>No.", (HERMES_CALL, "No.", []), "stop"),
        (f"<think>{HERMES_CALL} Or{HERMES_CALL}", (f"{HERMES_CALL} Or", "", [CALL]), "tool_calls"),
        (f"<think>{HERMES_CALL[:-12]}", (HERMES_CALL[:-12], "", []), "stop"),
        (f"<think>{HERMES_CALL.replace('2}', '[]}')}", None, "invalid"),
    ],
    ids=["eos", "closed", "text between", "unfinished", "invalid"],
)
def test_calls_in_reasoning_count_only_if_eos_follows_them(script, expected, finish_reason):
    reply = chat_with_script(create_template_tokenizer("qwen3_v2", "added"), script, tools=TOOLS)
    assert reply.finish_reason == finish_reason and expected in (None, get_reply_fields(reply))


def test_gemma_channel_is_parsed_even_if_thinking_is_disabled():
    tokenizer, settings = create_template_tokenizer("gemma4"), {"enable_thinking": False}
    reply = chat_with_script(tokenizer, "<|channel>thought\n<channel|>42", chat_template_kwargs=settings)
    assert get_reply_fields(reply) == ("", "42", [])


def test_structural_tag_constrains_only_the_tagged_part():
    structure = {"begin": "<n>", "schema": {"const": 7}, "end": "</n>"}
    structural_tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<n"]}
    reply = chat_with_script(
        create_template_tokenizer("smollm2"), "So <n>8</n>", structural_tag=structural_tag
    )
    assert (reply.text, reply.finish_reason) == ("So <n>7</n>", "stop")


def test_prompt_requests_the_templates_own_call_format():
    tokenizer = create_template_tokenizer("deepseekv3_v5")  # which renders calls, but not tool definitions
    prompt = tokenizer.table.decode_with_names(tokenizer.encode_chat("Hi", TOOLS))
    assert (
        f"tool_name<｜tool▁sep｜>{json.dumps({'parameter_name': 'value'})}" in prompt
        and "<tool_call>" not in prompt
    )


def test_leading_channel_block_in_history_is_reasoning():
    tokenizer = create_template_tokenizer("gptoss")

    def encode_answer(**fields):
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", **fields}]
        return tokenizer.encode_chat(chat, add_generation_prompt=False)

    assert encode_answer(content=f"{ANALYSIS}<|channel|>final<|message|>42") == encode_answer(
        content="42", reasoning="hm"
    )
