"""Random calls go through each real chat template. The parser and the grammar must accept them."""

import json
import random

import pytest

from tests.grammar.matcher_helpers import accept_tokens
from tests.output.support import read_reply
from tests.tokens.marker_vocabulary import MARKER_KINDS, create_template_tokenizer
from tests.tokens.test_replay import list_templates
from toolkit.grammar.output_grammar import compile_output_grammar
from toolkit.tokens.dialect import detect_layout, detect_message_format, detect_tool_call_format
from toolkit.tokens.formats.families import OUTPUT_FORMATS

FORMATS_BY_TEMPLATE = {
    "qwen3_v2": ("qwen3-hermes", "tagged"),
    "qwen3_coder_next": ("qwen3-xml", "json-values"),
    "qwen3_5_nothink": ("qwen3-xml", "json-values"),
    "qwen3_coder_v2": ("qwen3-xml", "python-values"),
    "llama3_1": ("llama", "json"),
    "lfm2_2_5_v4": ("llama", "lfm"),
    "mistral_nemo": ("mistral", "list"),
    "mistral_medium_3_5": ("mistral", "named"),
    "gemma4": ("gemma4", "gemma4"),
    "gptoss": ("gpt-oss", "harmony"),
    "glm4moe": ("glm", "4.5"),
    "glm4_7": ("glm", "4.7"),
    "deepseekv3_v2": ("deepseek", "v3"),
    "deepseekv3_v5": ("deepseek", "v3.1"),
    "deepseekv4_1_flash": ("deepseek", "v4.1"),
}
# These write a quote or a backslash inside a quoted string without escaping it, so no parser can invert them.
LOSSY_TEMPLATES = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")

STRING_PIECES = (
    *(
        "a",
        " ",
        "  x",
        "\n",
        "\t",
        '"',
        "'",
        "\\",
        "\\n",
        "é🦊",
        "5",
        "null",
        "true",
        "{",
        "}",
        "]",
        ",",
        ":",
        ")",
    ),
    *(
        "<",
        "</",
        "&amp;",
        "<tool_call>",
        "</tool_call>",
        "</function>",
        "<arg_key>",
        "[ARGS]",
        "<|end|>",
        "</think>",
    ),
)
POINT = {
    "type": "object",
    "properties": {"y": {"type": "number"}, "x": {"type": "string"}},
    "required": ["x"],
}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": -9},
    "ratio": {"type": "number"},
    "is_set": {"type": "boolean"},
    "unit": {"enum": ["1", "c f"]},
    "point": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 3},
    "extra": {"type": "object"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"], "$defs": {"point": POINT}}
TOOLS = [
    {"type": "function", "function": {"name": "get-weather", "description": "A.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get", "description": "B.", "parameters": {"properties": {}}}},
]


def create_random_call(rng, backend):
    def create_text():
        return "".join(rng.choices(STRING_PIECES, k=rng.randint(0, 5)))

    def create_point():
        members = [("y", 1.5), ("x", create_text())]
        return dict(
            members if backend == "xgrammar" else rng.sample(members, 2)
        )  # it orders nested JSON keys

    values = {
        "text": create_text(),
        "count": rng.choice([0, -9, 10**12]),
        "ratio": rng.choice([2, -0.25, 1e21]),
        "is_set": rng.random() < 0.5,
        "unit": rng.choice(["1", "c f"]),
        "point": rng.choice([None, create_point()]),
        "points": [create_point() for _ in range(rng.randint(0, 2))],
        "extra": rng.choice([{}, {"a b": [None, True, create_text(), {"c": []}]}]),
    }
    keys = [key for key in rng.sample(list(values), len(values)) if key == "text" or rng.random() < 0.6]
    return ("get", {}) if rng.random() < 0.15 else ("get-weather", {key: values[key] for key in keys})


def render_calls(tokenizer, call_format, calls):
    """The ids from the first call's markup to the end of the turn, as the model would generate them."""
    tool_calls = [
        {"id": f"call0000{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    question = {"role": "user", "content": "Q"}
    chat = [question, {"role": "assistant", "content": "", "tool_calls": tool_calls}]
    ids = tokenizer.encode_chat(chat, TOOLS, add_generation_prompt=False)
    ids = ids[len(ids) - ids[::-1].index(*tokenizer.encode("Q")) :]
    names = list(map(tokenizer.table.name, ids))
    triggers = [marker.text for group in call_format.list_trigger_markers([calls[0][0]]) for marker in group]
    texts = (tokenizer.table.decode_with_names(ids[index : index + 80]) for index in range(len(ids)))
    start = next(index for index, text in enumerate(texts) if text.startswith(tuple(triggers)))
    eos_ids = {tokenizer.marker_id(text) for family in OUTPUT_FORMATS.values() for text in family.eos_texts}
    end = next((index for index in range(start, len(ids)) if ids[index] in eos_ids), len(ids))
    trailer = tokenizer.encode("</assistant>")  # Laguna's EOS, which this vocabulary lacks
    end = next((i for i in range(start, end) if ids[i : i + len(trailer)] == trailer), end)
    if call_format.name == "qwen3-hermes" and "</tool_call>" in names[start:end]:  # as for other unknown EOS
        end -= names[start:end][::-1].index("</tool_call>")
    while not names[end - 1].strip():
        end -= 1
    return ids[start:end]


def check_round_trips(template, marker_kind, backend, num_examples):
    tokenizer, rng = create_template_tokenizer(template, marker_kind), random.Random(template)
    prompt_ids = tokenizer.encode_chat("Q", TOOLS)
    layout = detect_layout(tokenizer, prompt_ids, tools=True)
    prefix = []
    if layout.thinking and layout.thinking.opened:
        prefix = tokenizer.encode_prompt("hm" + detect_message_format(tokenizer).tags.close)
    grammars = [
        compile_output_grammar(tokenizer, layout, tools=TOOLS, tool_choice=choice, backend=backend)
        for choice in ("auto", "required")
    ]
    is_parallel = (layout.calling.name, layout.calling.form) not in (
        ("llama", "json"),
        ("gpt-oss", "harmony"),
    )
    for _ in range(num_examples):
        calls = [create_random_call(rng, backend) for _ in range(rng.randint(1, 1 + is_parallel))]
        ids = [*prefix, *render_calls(tokenizer, layout.calling, calls), tokenizer.eos_ids[0]]
        reply = read_reply(tokenizer.table, ids, grammars[0].layout, stop_ids=set(tokenizer.eos_ids))
        parsed_calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        assert (json.dumps(parsed_calls, sort_keys=True), reply.text) == (
            json.dumps(calls, sort_keys=True),
            "",
        )
        for grammar in grammars:
            accept_tokens(grammar.matcher(), ids)
            grammar.parse("", [(call.name, call.arguments) for call in reply.tool_calls])


@pytest.mark.parametrize("template", FORMATS_BY_TEMPLATE)
def test_format_is_detected_and_calls_round_trip(template):
    call_format = detect_tool_call_format(create_template_tokenizer(template))
    assert (call_format.name, call_format.form) == FORMATS_BY_TEMPLATE[template]
    for marker_kind in MARKER_KINDS:
        check_round_trips(template, marker_kind, "llguidance", num_examples=5)


@pytest.mark.slow
@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
@pytest.mark.parametrize("template", FORMATS_BY_TEMPLATE)
def test_calls_round_trip_on_xgrammar(template, marker_kind):
    check_round_trips(template, marker_kind, "xgrammar", num_examples=10)


@pytest.mark.slow
def test_calls_round_trip_through_every_packaged_template(subtests):
    for template in list_templates():
        if template not in LOSSY_TEMPLATES and detect_tool_call_format(create_template_tokenizer(template)):
            with subtests.test(template):
                check_round_trips(template, "control", "llguidance", num_examples=20)
