"""Calls and tool definitions in the forms that OpenAI's API allows and some templates do not."""

import json

import pytest

from tests.tokens.chats import create_tool_chat
from tests.tokens.marker_vocabulary import create_template_tokenizer


@pytest.mark.parametrize("template", ["gemma4", "deepseekv4_1_flash"])
def test_argument_text_is_rendered_in_the_templates_own_syntax(template):
    tokenizer, arguments = create_template_tokenizer(template), {"city": "Bern", "days": 2}
    expected = tokenizer.encode_chat(create_tool_chat(arguments))
    assert tokenizer.encode_chat(create_tool_chat(json.dumps(arguments))) == expected


@pytest.mark.parametrize("template", ["gptoss", "qwen3_coder_v2"])
@pytest.mark.parametrize("fields", [{}, {"description": None, "parameters": None}])
def test_tool_needs_only_a_name(template, fields):
    tokenizer = create_template_tokenizer(template)
    ids = tokenizer.encode_chat("Hi", [{"type": "function", "function": {"name": "get_time", **fields}}])
    assert "get_time" in tokenizer.decode(ids)


@pytest.mark.parametrize(("default", "expected"), [(1, "// default: 1"), (None, "// default: null")])
def test_default_of_an_enum_need_not_be_a_string(default, expected):
    tokenizer = create_template_tokenizer("gptoss")
    parameters = {"properties": {"level": {"type": "integer", "enum": [1, 2], "default": default}}}
    tools = [{"type": "function", "function": {"name": "zoom", "parameters": parameters}}]
    assert expected in tokenizer.decode(tokenizer.encode_chat("Hi", tools))
