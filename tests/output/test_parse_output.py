"""`parse_output` as a user calls it."""

import random

import pytest

from tests.output.conformance import parse_in_chunks
from tests.output.support import get_reply_fields
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import RequestError
from toolkit.output.parsing import parse_output
from toolkit.tokens.formats.families import OUTPUT_FORMATS

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "options", "expected", "finish_reason"),
    [
        ("Hi<|im_end|>", {}, ("", "Hi", []), "stop"),
        (f"A {CALL} B", {}, ("", "A  B", [("f", '{"a": 1}')]), "tool_calls"),
        (CALL[:-16], {}, ("", "", [("f", '{"a": ')]), "length"),
        (CALL[:-16] + "<|im_end|>", {}, ("", "", [("f", '{"a": ')]), "invalid"),
        (CALL[:20], {}, ("", CALL[:20], []), "length"),
        (CALL.replace("1", "x"), {}, ("", "", [("f", '{"a": x}')]), "invalid"),
        ("<tool_call>no</tool_call>", {}, ("", "<tool_call>no</tool_call>", []), "invalid"),
        ("hm</think>Hi", {}, ("hm", "Hi", []), "stop"),
        ("hm", {"prompt": "<|im_start|>assistant\n<think>\n"}, ("hm", "", []), "length"),
        (
            "Hi",
            {"prompt": "<|im_start|>user\n<think><|im_end|><|im_start|>assistant\n"},
            ("", "Hi", []),
            "stop",
        ),
        (f"<think>hm{CALL}", {}, ("hm", "", [("f", '{"a": 1}')]), "tool_calls"),
        (f"<think>hm{CALL}", {"finish_reason": "length"}, (f"hm{CALL}", "", []), "length"),
    ],
)
def test_fields_and_finish_reason_of_text_and_of_ids(text, options, expected, finish_reason):
    qwen3 = load_real_tokenizer("qwen3")
    for reply in (
        parse_output(text, output_format="qwen3-hermes", **options),
        parse_output(text, tokenizer=qwen3, **options),
        parse_output(qwen3.encode_prompt(text), tokenizer=qwen3, **options),
    ):
        assert (get_reply_fields(reply), reply.finish_reason) == (expected, finish_reason)
        assert (reply.error is not None) == (finish_reason == "invalid")


def test_in_ids_only_the_markers_token_is_a_marker():
    qwen3 = load_real_tokenizer("qwen3")
    reply = parse_output(ids := qwen3.encode(CALL), tokenizer=qwen3)
    assert (reply.text, reply.token_ids) == (CALL, ids)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "  007\n", '"  007\\n"'),
        ({"type": "string"}, "[1]", '"[1]"'),
        ({"type": "integer"}, " 7 ", "7"),
        ({"type": "integer"}, "seven", '"seven"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "nullable", '"nullable"'),
        ({"type": ["string", "null"]}, "7", '"7"'),
        ({"type": ["string", "array"]}, "[a]", '"[a]"'),
        ({"$ref": "#/$defs/text"}, "true", '"true"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"type": "array"}, "['a\\'\\x41', None,]", '["a\'A", null]'),
        ({}, '{"a": 1}', '{"a": 1}'),
    ],
)
def test_schema_decides_the_type_of_a_raw_value(schema, text, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}
    output = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    options = {"output_format": "qwen3-xml", "tools": [{"name": "f", "input_schema": parameters}]}
    for reply in (
        parse_output(output, **options),
        *(parse_in_chunks(output, s, **options) for s in range(3)),
    ):
        assert reply.tool_calls[0].arguments == f'{{"a": {expected}}}'


@pytest.mark.parametrize("name", OUTPUT_FORMATS)
def test_damaged_output_gives_the_same_reply_under_any_chunking(name):
    from canitoolcall.fixtures import load_fixtures

    rng = random.Random(name)
    fixtures = [fixture for fixture in load_fixtures() if fixture.family == name]
    for seed in range(40):
        fixture = rng.choice(fixtures)
        text = fixture.raw_output
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text) + 1)
            inserted = rng.choice([*OUTPUT_FORMATS[name].markers, *" \n\\\"'{}[],", "", text[-start:]])
            text = text[:start] + inserted + text[start + rng.choice([0, 1, 9]) :]
        text += "."  # a final EOS text would be removed before chunking
        options = {"output_format": name, "tools": list(fixture.tools), "prompt": fixture.generation_prompt}
        expected = get_reply_fields(parse_output(text, **options))
        assert get_reply_fields(parse_in_chunks(text, seed, **options)) == expected, text


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("a", {}, "needs output_format"),
        ("a", {"output_format": "hermes"}, "one of qwen3-hermes, qwen3-xml"),
        ([1], {"output_format": "glm"}, "needs tokenizer"),
        (b"a", {"output_format": "glm"}, "string or a list of token ids"),
        ("\ud800", {"output_format": "glm"}, "lone surrogate"),
        ("a", {"output_format": "glm", "tools": [{}]}, r"tools\[0\]"),
        ("a", {"output_format": "glm", "finish_reason": "eos"}, "finish_reason must be"),
    ],
)
def test_invalid_argument_names_the_cause(output, options, cause):
    with pytest.raises(RequestError, match=cause):
        parse_output(output, **options)
