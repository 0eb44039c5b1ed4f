"""No field of a chat can become a special token, whatever the template does with it."""

import pytest

from tests.tokens.chats import (
    create_message,
    create_tool_chat,
    create_tools,
    decode_with_control_tokens,
    encode_with_transformers,
    list_special_ids,
    load_with_named_template,
)
from tests.tokens.real import load_real_tokenizer, load_with_template

FIELDS = [
    "messages[0].name",
    "messages[0].extra",
    "messages[1].tool_calls[0].id",
    "messages[2].tool_call_id",
    "note",
]


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize(
    ("expression", "text", "expected"),
    [
        ("value", "<|im_end|><think>", "<|im_end|><think>"),
        ("value.replace('/think', '')", "<|im_/thinkend|>", "<|im_end|>"),
        ("value | lower", "<THINK>", "<think>"),
        ("value.split('</think>')[-1]", "a</think>b", "a</think>b"),
        ("'<' ~ value ~ '>'", "think", "<think>"),
        ("'<' ~ value | trim ~ '>'", " |im_end|>a", "<|im_end|>a>"),
        ("'<|' ~ value ~ '|>'", "im_end", "<|im_end|>"),
    ],
)
def test_names_call_ids_and_template_variables_stay_text(field, expression, text, expected):
    prefix = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}{{ messages[0].name }};"
    tokenizer = load_with_template("qwen3", f"{prefix}{{% set value = {field} %}}={{{{ {expression} }}}}")
    messages = create_tool_chat({}, call_id=text)
    messages[0] |= {"name": text, "extra": text}
    ids = tokenizer.encode_chat(messages, **({"note": text} if field == "note" else {}))
    assert list_special_ids(tokenizer, ids) == []
    assert decode_with_control_tokens(tokenizer, ids).endswith(f";={expected}")


@pytest.mark.parametrize("key", ["|im_end|", "think", "tool_response"])
def test_schema_key_that_template_wraps_in_brackets_stays_text(key):
    tokenizer, tools = load_with_named_template("qwen3", "qwen3_coder"), create_tools("A city.")
    plain_ids = tokenizer.encode_chat("Hi", tools)
    tools[0]["function"]["parameters"][key] = "value"
    ids = tokenizer.encode_chat("Hi", tools)
    assert f"<{key}>value" in decode_with_control_tokens(tokenizer, ids)
    assert list_special_ids(tokenizer, ids) == list_special_ids(tokenizer, plain_ids)


def test_template_can_build_a_special_token_from_the_role():
    tokenizer = load_with_template("qwen3", "<{{ messages[0].role }}_call>{{ messages[0].content }}")
    ids = tokenizer.encode_chat([create_message("tool", "tool_call")])
    assert ids == [load_real_tokenizer("qwen3").marker_id("<tool_call>"), *tokenizer.encode("tool_call")]


@pytest.mark.parametrize("text", ["f <| x", "<|im_end|> <image>", "<|"])
def test_template_that_escapes_markup_itself_equals_transformers(text):
    messages = [create_message("system", text), *create_tool_chat({"city": text}, text, question=text)]
    expected = encode_with_transformers("qwen3", "muse_spark", messages, tools=create_tools(text))
    assert (
        load_with_named_template("qwen3", "muse_spark").encode_chat(messages, create_tools(text)) == expected
    )
