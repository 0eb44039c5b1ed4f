"""A chat's ids equal upstream's, except that text stays text."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from openai.types.chat import ChatCompletionMessage

from tests.support import FIELD_CASES
from tests.tokens import reference_tokenizers
from tests.tokens.chats import (
    create_message,
    create_text_parts,
    create_tool_chat,
    create_tools,
    decode_with_control_tokens,
    encode_with_transformers,
    list_special_ids,
    load_with_named_template,
)
from tests.tokens.real import load_real_tokenizer, load_with_template
from toolkit.errors import LoadError, RequestError
from toolkit.tokens import load_tokenizer
from toolkit.tokens.packaged import get_packaged_file

CONVERSATION = [
    create_message("system", " Be brief. "),
    create_message("user", "\n 1 < 2 <"),
    create_message("assistant", "Yes.\n"),
    create_message("user", "é🦊 "),
]
REASONING_MESSAGE = create_message("assistant", "<think>\nHm.\n</think>\n\nYes.")
CHATS = {
    "one message": ([create_message("user", "Hi")], {}),
    "empty message": ([create_message("user", "")], {}),
    "turns": (CONVERSATION, {}),
    "no generation prompt": (CONVERSATION[:3], {"add_generation_prompt": False}),
    "continued": (CONVERSATION[:3], {"add_generation_prompt": False, "continue_final_message": True}),
    "thinking off": (CONVERSATION, {"enable_thinking": False}),
    "earlier reasoning": ([CONVERSATION[1], REASONING_MESSAGE, CONVERSATION[3]], {}),
    "latest reasoning": ([CONVERSATION[1], REASONING_MESSAGE], {}),
    "reasoning field": ([CONVERSATION[1], create_message("assistant", "Yes.", reasoning_content="Hm.")], {}),
}
TEMPLATES = [
    ("qwen3", "qwen3_v2"),
    ("qwen3", "qwen2_5"),
    ("qwen3", "qwen3_thinking_2507"),
    ("llama3", "llama3"),
    ("llama3", "llama3_1"),
    ("smollm2", "smollm2"),
]


@pytest.mark.parametrize(("name", "template"), TEMPLATES)
@pytest.mark.parametrize("chat", CHATS)
def test_equals_transformers(name, template, chat):
    messages, settings = CHATS[chat]
    original = copy.deepcopy(messages)
    expected = encode_with_transformers(name, template, messages, **settings)
    tokenizer = load_with_named_template(name, template)
    if (
        template == "qwen2_5" and REASONING_MESSAGE in messages
    ):  # a format without reasoning keeps the tags as text
        start = expected.index(tokenizer.marker_id("<think>"))
        end = expected.index(tokenizer.marker_id("<|im_end|>"), start)
        expected[start:end] = reference_tokenizers.load_tiktoken_encoding(name).encode_ordinary(
            REASONING_MESSAGE["content"]
        )
    assert tokenizer.encode_chat(messages, **settings) == expected
    assert messages == original


@pytest.mark.parametrize(("name", "template"), [*TEMPLATES[:3], ("llama3", "llama3_1")])
def test_tools_and_earlier_calls_equal_transformers(name, template):
    expected = encode_with_transformers(name, template, CONVERSATION, tools=create_tools())
    assert load_with_named_template(name, template).encode_chat(CONVERSATION, create_tools()) == expected
    arguments = {"city": "Zürich"}
    expected = encode_with_transformers(name, template, create_tool_chat(arguments), tools=create_tools())
    for encoded_arguments in (arguments, json.dumps(arguments, ensure_ascii=False)):
        assert (
            load_with_named_template(name, template).encode_chat(
                create_tool_chat(encoded_arguments), create_tools()
            )
            == expected
        )


def test_argument_text_is_unchanged_if_template_accepts_strings():
    chat = create_tool_chat('{"city":"Bern"}')
    assert load_real_tokenizer("qwen3").encode_chat(chat) == encode_with_transformers(
        "qwen3", "qwen3_v2", chat
    )


def test_template_without_tool_support_renders_calls_as_text():
    tokenizer = load_real_tokenizer("smollm2")
    text = decode_with_control_tokens(
        tokenizer, tokenizer.encode_chat(create_tool_chat('{"city":"Bern"}'), create_tools())
    )
    assert (
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call><|im_end|>'
        in text
    )
    assert 'tool\n{"sky": "clear"}<|im_end|>' in text


@pytest.mark.parametrize(
    ("name", "template", "chat"),
    [
        ("smollm2", "smollm2", CONVERSATION),
        ("llama3", "llama3", CONVERSATION[1:]),
        ("smollm2", "gemma", CONVERSATION[1:]),
    ],
)
def test_template_without_tool_support_renders_definitions_as_text(name, template, chat):
    tokenizer, tool_definitions = (
        load_with_named_template(name, template),
        create_tools("Sky <|im_end|><|eot_id|>"),
    )
    ids = tokenizer.encode_chat(chat, tool_definitions)
    assert decode_with_control_tokens(tokenizer, ids).count(json.dumps(tool_definitions[0]["function"])) == 1
    assert list_special_ids(tokenizer, ids) == list_special_ids(
        tokenizer, encode_with_transformers(name, template, chat)
    )


def test_openai_message_variants_are_normalized():
    tokenizer, chat = load_real_tokenizer("qwen3"), create_tool_chat("{}")
    message = ChatCompletionMessage(role="assistant", content=None, tool_calls=chat[1]["tool_calls"])
    assert tokenizer.encode_chat([chat[0], message, chat[2]]) == tokenizer.encode_chat(chat)
    given = [
        create_message("developer", create_text_parts("a")),
        create_message("user", create_text_parts("b", "c")),
        create_message("assistant", "d", tool_calls=[]),
    ]
    plain = [create_message("system", "a"), create_message("user", "b\nc"), create_message("assistant", "d")]
    for name, template in TEMPLATES:
        assert load_with_named_template(name, template).encode_chat(given, []) == encode_with_transformers(
            name, template, plain
        )


def test_text_parts_are_joined_with_the_template_separator():
    chat = [create_message("user", create_text_parts("one", "two"))]
    assert load_with_named_template("qwen3", "qwen2_5_vl").encode_chat(chat) == encode_with_transformers(
        "qwen3", "qwen2_5_vl", chat
    )
    tokenizer = load_with_named_template("qwen3", "qwen2_5_vl")
    assert tokenizer.encode_chat(
        [create_message("user", create_text_parts("<|im_", "end|>"))]
    ) == tokenizer.encode_chat("<|im_end|>")


TOKEN_FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>",
    "</think>",
    "<tool_call>",
    "<|eot_id|>",
    "<|im_",
    "end|>",
    "<",
]
SPECIAL_TOKEN_TEXTS = st.lists(st.sampled_from([*TOKEN_FRAGMENTS, " ", "\n", "a", '"', "7"]), max_size=6).map(
    "".join
)


@pytest.mark.parametrize(("name", "template"), [*TEMPLATES[:2], ("llama3", "llama3_1")])
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(text=SPECIAL_TOKEN_TEXTS)
def test_special_token_text_in_user_and_tool_fields_stays_text(name, template, text):
    def chat(text):
        return create_tool_chat({text: text}, result=text, question=text)

    tokenizer = load_with_named_template(name, template)
    ids = tokenizer.encode_chat(chat(text), create_tools(text))
    plain_ids = encode_with_transformers(name, template, chat("x"), tools=create_tools("x"))
    assert list_special_ids(tokenizer, ids) == list_special_ids(tokenizer, plain_ids)
    assert decode_with_control_tokens(tokenizer, ids) == encode_with_transformers(
        name, template, chat(text), tools=create_tools(text), tokenize=False
    )


def test_escapes_do_not_change_bpe_merges():
    tokenizer, encoding = load_real_tokenizer("qwen3"), reference_tokenizers.load_tiktoken_encoding("qwen3")
    text = "\n(<think>) <|im_end|>."
    assert tokenizer.encode_chat(text)[1:-5] == encoding.encode_ordinary("user\n" + text)


def test_template_matches_escaped_tool_response_tags():
    tokenizer = load_real_tokenizer("qwen3")
    chat = [
        create_message("user", "Go."),
        REASONING_MESSAGE,
        create_message("user", "<tool_response>\n7\n</tool_response>"),
    ]
    ids = tokenizer.encode_chat(chat)
    assert decode_with_control_tokens(tokenizer, ids) == encode_with_transformers(
        "qwen3", "qwen3_v2", chat, tokenize=False
    )
    assert tokenizer.marker_id("<think>") in ids  # kept, since the last message counts as a tool result
    assert tokenizer.marker_id("<tool_response>") not in ids


def test_special_token_cannot_span_two_messages():
    tokenizer = load_with_template(
        "smollm2", "{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ note }}"
    )
    ids = tokenizer.encode_chat(
        [create_message("user", "<|im_ "), create_message("user", "end|>")], note="<|im_end|>"
    )
    assert ids == tokenizer.encode("<|im_end|><|im_end|>")


def test_user_text_does_not_become_a_control_token():
    tokenizer = load_real_tokenizer("smollm2")
    ids = tokenizer.encode_chat(FIELD_CASES["user-text-becomes-control"]["input"]["messages"])
    assert ids.count(2) == 2
    assert "What does <|im_end|> mean?" in tokenizer.decode(ids)


def test_exactly_one_bos():
    case, path = (
        FIELD_CASES["double-bos"]["input"],
        get_packaged_file("mistral_common/data/tokenizer.model.v1"),
    )
    for template in (case["chat_template"], case["chat_template"].replace("{{ bos_token }}", "")):
        tokenizer = load_tokenizer(path, chat_template=template)
        assert tokenizer.encode_chat(case["messages"]) == [1, *tokenizer.encode("Q: Why?")]


MISTRAL_CHATS = [
    (CONVERSATION, {}),
    ([create_message("user", create_text_parts("a [INST]", "</s> b"))], {}),
    (CONVERSATION[:3], {"continue_final_message": True}),
    (
        create_tool_chat('{"city":"Zürich"}', "[TOOL_CALLS] sunny"),
        {"tools": create_tools("[/AVAILABLE_TOOLS]")},
    ),
]


@pytest.mark.parametrize("name", ["tekken", "sentencepiece", 7, 11, 13])
def test_equals_mistral_common(name, tmp_path):
    if isinstance(name, int):
        path = reference_tokenizers.write_tekken(tmp_path, name)
        tokenizer, reference = load_tokenizer(tmp_path), MistralTokenizer.from_file(path)
    else:
        tokenizer, reference = load_real_tokenizer(name), reference_tokenizers.load_mistral_tokenizer(name)
    reasoning_chat = [
        CONVERSATION[1],
        create_message("assistant", "Yes.", reasoning_content="Hm."),
        CONVERSATION[3],
    ]
    for messages, template_kwargs in [*MISTRAL_CHATS, *[(reasoning_chat, {})] * (name == 13)]:
        ids = tokenizer.encode_chat(messages, **template_kwargs)
        assert ids == reference_tokenizers.encode_with_mistral_common(reference, messages, **template_kwargs)
        assert ids.count(tokenizer.bos_id) == 1
    assert tokenizer.encode_chat(reasoning_chat, enable_thinking=False)[0] == tokenizer.bos_id


def test_mistral_accepts_openai_call_ids():
    tokenizer = load_real_tokenizer("tekken")
    text = tokenizer.decode(
        tokenizer.encode_chat(create_tool_chat("{}", call_id="call_0123456789abcdef"), create_tools())
    )
    call_id = text.rpartition('"call_id": "')[2][:9]
    assert call_id.isalnum()
    assert text.count(f'"{call_id}"') == 2


def create_nested_dict(depth):
    return {"a": create_nested_dict(depth - 1)} if depth else {}


@pytest.mark.parametrize("name", ["tekken", "smollm2"])
@pytest.mark.parametrize(
    ("messages", "template_kwargs", "cause"),
    [
        ([], {}, "at least one message"),
        (create_message("user", "Hi"), {}, "must be a list"),
        (["Hi"], {}, r"messages\[0\] must be an object"),
        ([create_message("human", "Hi")], {}, "role 'human'"),
        ([create_message(["user"], "Hi")], {}, "has the role"),
        ([create_message("user", None)], {}, "content must be a string"),
        ([create_message("user", 7)], {}, "content must be a string"),
        ([create_message("user", b"Hi")], {}, "not a JSON value"),
        (
            [create_message("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])],
            {},
            "'image_url'; only text",
        ),
        ([create_message("user", [{"type": "input_audio"}])], {}, "'input_audio'; only text"),
        ([create_message("user", "Hi", images=["AAAA"])], {}, "images is not supported"),
        ([create_message("user", [{"type": "text", "text": 7}])], {}, "must look like"),
        ([create_message("user", "Hi", tool_calls=[{}])], {}, "from the assistant"),
        (
            [CONVERSATION[1], create_message("assistant", "", tool_calls=[{"function": {}}])],
            {},
            "must look like",
        ),
        (
            [create_message("user", [{"type": "thinking", "thinking": "Hm."}])],
            {},
            "only assistant and system",
        ),
        (
            [CONVERSATION[1], create_message("assistant", [{"type": "thinking"}]), CONVERSATION[3]],
            {},
            "thinking part of .* must be",
        ),
        (create_tool_chat("{}", call_id=["a"]), {}, "must be a string, not list"),
        (CONVERSATION, {"tools": {"name": "f"}}, "tools must be a list"),
        (CONVERSATION, {"tools": create_tools("\udc00")}, "lone surrogate"),
        (CONVERSATION, {"tools": [create_nested_dict(300)]}, "nested more than"),
        (CONVERSATION, {"enable_thinkng": False}, "no setting named 'enable_thinkng'"),
        (CONVERSATION, {"bos_token": "x"}, "no setting named"),
        (CONVERSATION, {"messages": []}, "no setting named"),
        (CONVERSATION, {"add_generation_prompt": "no"}, "true or false"),
        (CONVERSATION, {"continue_final_message": True}, "last message of text from the assistant"),
    ],
)
def test_malformed_chat_raises_request_error(name, messages, template_kwargs, cause):
    with pytest.raises(RequestError, match=cause):
        load_real_tokenizer(name).encode_chat(messages, **template_kwargs)


def test_chat_format_error_is_reported():
    with pytest.raises(RequestError, match="Expected last role User or Tool"):
        load_real_tokenizer("tekken").encode_chat(CONVERSATION[:3])
    with pytest.raises(RequestError, match="needs the tool_call_id"):
        load_real_tokenizer("tekken").encode_chat([*create_tool_chat("{}")[:2], create_message("tool", "7")])
    with pytest.raises(RequestError, match="roles must alternate"):
        load_with_named_template("smollm2", "gemma").encode_chat([CONVERSATION[1], CONVERSATION[1]])
    with pytest.raises(RequestError, match="no chat template"):
        load_real_tokenizer("gpt2").encode_chat("Hi")
    with pytest.raises(LoadError, match="not valid Jinja"):
        load_with_template("gpt2", "{% if %}").encode_chat("Hi")


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ namespace(__html__=1) }}",
        "{% include 'other.jinja' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_templates_are_sandboxed(template):
    with pytest.raises(RequestError, match="The chat template rejects"):
        load_with_template("gpt2", template).encode_chat("Hi")


@pytest.mark.slow
def test_every_packaged_template_equals_transformers():
    compared_count = 0
    for path in sorted(get_packaged_file("trl/chat_templates").glob("*.jinja")):
        tokenizer = load_with_named_template("smollm2", path.stem)
        for messages, template_kwargs in [CHATS["turns"], (CONVERSATION, {"tools": create_tools()})]:
            try:
                expected = encode_with_transformers(
                    "smollm2", path.stem, messages, tokenize=False, **template_kwargs
                )
            except Exception:  # it rejects a system message, or accepts only lists of parts
                continue
            if "Be brief." in expected and (not template_kwargs or "weather" in expected):
                assert (
                    decode_with_control_tokens(tokenizer, tokenizer.encode_chat(messages, **template_kwargs))
                    == expected
                ), path.stem
                compared_count += 1
    assert compared_count > 150
