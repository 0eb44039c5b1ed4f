"""A message's `name` reaches the model on every chat format."""

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.tokens import reference_tokenizers
from tests.tokens.chats import (
    create_message,
    create_tool_chat,
    create_tools,
    decode_with_control_tokens,
    encode_with_transformers,
    load_with_named_template,
)
from tests.tokens.real import load_real_tokenizer, load_with_template
from toolkit.tokens import load_tokenizer
from toolkit.tokens.dialect import detect_layout

QUESTION = create_message("user", "Hi")
NAMED_CHAT = [
    create_message("system", "Be brief.", name="rules"),
    create_message("user", "Hi", name="Alice B."),
    create_message("assistant", "Hello.", name="bot"),
    create_message("user", "Bye", name=""),
]
PREFIXED_CHAT = [
    create_message("system", "rules: Be brief."),
    create_message("user", "Alice B.: Hi"),
    create_message("assistant", "bot: Hello."),
    create_message("user", "Bye"),
]
JINJA_FORMATS = [("smollm2", "smollm2"), ("qwen3", "qwen3_v2"), ("llama3", "llama3_1")]


@pytest.mark.parametrize(("name", "template"), JINJA_FORMATS)
def test_name_prefixes_content_if_template_omits_it(name, template):
    expected = encode_with_transformers(name, template, PREFIXED_CHAT)
    assert load_with_named_template(name, template).encode_chat(NAMED_CHAT) == expected


@pytest.mark.parametrize("name", ["tekken", "sentencepiece"])
def test_name_prefixes_content_for_mistral(name):
    expected = reference_tokenizers.encode_with_mistral_common(
        reference_tokenizers.load_mistral_tokenizer(name), PREFIXED_CHAT
    )
    assert load_real_tokenizer(name).encode_chat(NAMED_CHAT) == expected


def test_name_is_unchanged_in_roles_where_template_renders_it():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}({{ m.name }}){% endif %}{{ m.content }};"
        "{% endfor %}"
    )
    tokenizer = load_with_template("smollm2", template)
    prompt = decode_with_control_tokens(tokenizer, tokenizer.encode_chat(NAMED_CHAT))
    assert prompt == "rules: Be brief.;(Alice B.)Hi;bot: Hello.;()Bye;"


def test_names_survive_merging_of_messages():
    template = "{% for m in messages if m.role == 'user' %}({{ m.name }}){{ m.content }}{% endfor %}"
    tokenizer = load_with_template("smollm2", template)
    assert (
        decode_with_control_tokens(tokenizer, tokenizer.encode_chat(NAMED_CHAT[:2]))
        == "()rules: Be brief.\n\nAlice B.: Hi"
    )


@pytest.mark.parametrize(("name", "content"), [("weather", "Sunny"), ("cache", "cache: Sunny")])
def test_tool_message_name_is_added_only_if_it_differs_from_the_call(name, content):
    messages, expected = create_tool_chat({}, "Sunny"), create_tool_chat({}, content)
    messages[2]["name"] = name
    ids = load_real_tokenizer("qwen3").encode_chat(messages, create_tools())
    assert ids == encode_with_transformers("qwen3", "qwen3_v2", expected, tools=create_tools())
    ids = load_real_tokenizer("tekken").encode_chat(messages, create_tools())
    assert ids == reference_tokenizers.encode_with_mistral_common(
        reference_tokenizers.load_mistral_tokenizer("tekken"), expected, create_tools()
    )


@pytest.mark.parametrize(
    "fields",
    [{"content": "<think>\nHm.\n</think>\n\nYes."}, {"content": "Yes.", "reasoning_content": "Hm."}],
)
def test_name_follows_reasoning(fields):
    answer = create_message("assistant", "bot: Yes.", reasoning_content="Hm.")
    ids = load_real_tokenizer("qwen3").encode_chat([QUESTION, {"role": "assistant", "name": "bot", **fields}])
    assert ids == encode_with_transformers("qwen3", "qwen3_v2", [QUESTION, answer])


def test_name_follows_mistral_reasoning(tmp_path):
    path = reference_tokenizers.write_tekken(tmp_path, 13)
    named = create_message("assistant", "[THINK]Hm.[/THINK]Yes.", name="bot")
    prefixed = create_message("assistant", "bot: Yes.", reasoning="Hm.")
    expected = reference_tokenizers.encode_with_mistral_common(
        MistralTokenizer.from_file(path), [QUESTION, prefixed, QUESTION]
    )
    assert load_tokenizer(path).encode_chat([QUESTION, named, QUESTION]) == expected


def test_named_prefill_keeps_reasoning_open(tmp_path):
    tekken = load_tokenizer(reference_tokenizers.write_tekken(tmp_path, 13))
    for tokenizer, tag in ((tekken, "[THINK]"), (load_real_tokenizer("qwen3"), "<think>")):
        prefill = create_message("assistant", f"{tag}Hm", name="bot")
        ids = tokenizer.encode_chat([QUESTION, prefill], continue_final_message=True)
        assert decode_with_control_tokens(tokenizer, ids).endswith(f"{tag}bot: Hm")
        assert detect_layout(tokenizer, ids).thinking.opened
