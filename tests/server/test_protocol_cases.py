"""The group "protocol" of the shared fault cases, and the other fields that vLLM's clients send."""

import json

import pytest

from tests.engine.scripted import create_scripted_engine
from tests.server.agent_support import PARAMETERS, REASONING, TEXT
from tests.server.support import (
    CHAT_URL,
    COMPLETIONS_URL,
    HI_MESSAGES,
    join_deltas,
    read_error_message,
    serve_engine,
)
from tests.tokens.real import load_real_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": PARAMETERS if name == "get-weather" else {}},
    }
    for name in ("get-weather", "get_time")
]


def get_prompt(api, path=CHAT_URL, **body):
    body = ({"messages": HI_MESSAGES} if path == CHAT_URL else {}) | body
    response = api.post_ok(path, **body, max_tokens=1, return_token_ids=True)
    token_ids = response.get("prompt_token_ids") or response["choices"][0]["prompt_token_ids"]
    return "".join(map(api.engine.table.name, token_ids))


def test_bad_words_with_space(real_api):
    (token_id,) = real_api.engine.tokenizer.encode(" exaggerated")
    fields = {"logit_bias": {token_id: 100}, "max_tokens": 3}
    assert "exaggerated" in real_api.chat(**fields)["message"]["content"]
    assert "exaggerated" not in real_api.chat(**fields, bad_words=["exaggerated"])["message"]["content"]


def test_context_overflow_not_recognised(agent_api):
    text = "word " * agent_api.engine.max_model_len
    for path, body in [
        (CHAT_URL, {"messages": [{"role": "user", "content": text}]}),
        (COMPLETIONS_URL, {"prompt": text}),
    ]:
        response = agent_api.post(path, **body)
        assert "This model's maximum context length is" in read_error_message(response, 400)
        assert response.json()["error"]["code"] == "context_length_exceeded"


class TestCommonFieldsRejected:
    def test_reasoning_effort(self, agent_api):
        assert get_prompt(agent_api, reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
        assert (
            agent_api.chat(reasoning_effort="low", tools=TOOLS)["message"]["reasoning"].strip() == REASONING
        )
        conflict = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
        assert "conflicts" in read_error_message(
            agent_api.post(CHAT_URL, messages=HI_MESSAGES, **conflict), 400
        )

    def test_verbosity(self, agent_api):
        prompts = [get_prompt(agent_api, verbosity=level) for level in ("low", "medium", "high")]
        assert prompts[1] == get_prompt(agent_api)
        assert ("brief" in prompts[0], "detailed" in prompts[2]) == (True, True)

    def test_include_reasoning(self, agent_api):
        fields = {"include_reasoning": False, "tools": TOOLS}
        message, deltas = agent_api.chat(**fields)["message"], agent_api.stream_chat(**fields)
        assert message["content"].strip() == join_deltas(deltas).strip() == TEXT
        assert "reasoning" not in json.dumps([message, deltas])

    def test_thinking_token_budget(self, agent_api):
        reasoning = agent_api.chat(thinking_token_budget=3)["message"]["reasoning"]
        assert reasoning == agent_api.chat(thinking_budget=3)["message"]["reasoning"]
        assert 0 < len(reasoning.strip()) < len(REASONING)

    def test_special_token_fields(self):
        tokenizer = load_real_tokenizer("sentencepiece")
        script = [*tokenizer.encode_continuation("a"), tokenizer.bos_id, *tokenizer.encode_continuation("b")]
        with create_scripted_engine(tokenizer, script) as engine, serve_engine(engine) as api:
            assert api.chat(spaces_between_special_tokens=True)["message"]["content"] == "ab"
            fields = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
            assert (
                api.chat(**fields)["message"]["content"] == join_deltas(api.stream_chat(**fields)) == "a<s>b"
            )
            assert api.chat(**fields, stop="<s>")["message"]["content"] == "a"
            completion = api.post_ok(COMPLETIONS_URL, prompt="Hi", **fields, logprobs=0, temperature=0)
            assert completion["choices"][0]["logprobs"]["text_offset"] == [0, 1, 4, 5]

            assert get_prompt(api, add_special_tokens=False) == get_prompt(api)
            assert get_prompt(api, add_special_tokens=True) == "<s>" + get_prompt(api)
            bare_prompt = get_prompt(api, COMPLETIONS_URL, prompt="Hi", add_special_tokens=False)
            assert get_prompt(api, COMPLETIONS_URL, prompt="Hi") == "<s>" + bare_prompt

    @pytest.mark.parametrize(
        ("path", "body"), [(CHAT_URL, {"messages": HI_MESSAGES}), (COMPLETIONS_URL, {"prompt": "Hi"})]
    )
    def test_continuous_usage_stats(self, agent_api, path, body):
        options = {"include_usage": True, "continuous_usage_stats": True}
        *events, last = agent_api.stream_events(
            path, **body, stream_options=options, max_tokens=9, return_token_ids=True
        )
        token_count = 0
        for event in events:
            token_count += len(event["choices"][0]["token_ids"])
            assert event["usage"]["completion_tokens"] == token_count
        assert last["usage"] == events[-1]["usage"]

    def test_allowed_tools(self, agent_api):
        def build_fields(mode, name):
            allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
            return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

        for mode in ("auto", "required"):
            message = agent_api.chat(**build_fields(mode, "get_time"))["message"]
            assert {call["function"]["name"] for call in message["tool_calls"]} == {"get_time"}
            assert bool(message["content"]) == (mode == "auto")
        assert get_prompt(agent_api, **build_fields("auto", "get_time")) == get_prompt(agent_api, tools=TOOLS)
        response = agent_api.post(CHAT_URL, messages=HI_MESSAGES, **build_fields("auto", "other"))
        assert "'other'" in read_error_message(response, 400)

    def test_json_schema_without_schema(self, agent_api):
        response_format = {"type": "json_schema", "json_schema": {"name": "any"}}
        (token_id,) = agent_api.engine.tokenizer.encode("{}")
        fields = {
            "response_format": response_format,
            "reasoning_effort": "none",
            "logit_bias": {token_id: 50},
        }
        assert agent_api.chat(**fields)["message"]["content"] == "{}"

    def test_tool_message_with_empty_content(self, agent_api):
        call = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
        history = [*HI_MESSAGES, {"role": "assistant", "tool_calls": [call]}]
        first, second = (
            get_prompt(
                agent_api, messages=[*history, {"role": "tool", "tool_call_id": "a", "content": content}]
            )
            for content in ([], "")
        )
        assert first == second


def test_allowed_token_ids(agent_api):
    choice = agent_api.chat(allowed_token_ids=[70, 71], max_tokens=4, temperature=1, return_token_ids=True)
    assert len(choice["token_ids"]) == 4
    assert set(choice["token_ids"]) <= {70, 71}


def test_truncate_prompt_tokens_keeps_the_end_and_echoes_it(agent_api):
    fields = {"prompt": "one two three four", "truncate_prompt_tokens": 2, "max_tokens": 0}
    response = agent_api.post_ok(COMPLETIONS_URL, **fields, echo=True)
    assert (response["choices"][0]["text"], response["usage"]["prompt_tokens"]) == (" three four", 2)


def test_structural_tag_in_each_of_its_fields(real_api):
    content = {"type": "json_schema", "json_schema": {"const": 7}}
    tag = {
        "type": "structural_tag",
        "format": {"type": "tag", "begin": "<n>", "content": content, "end": "</n>"},
    }
    for fields in (
        {"response_format": tag},
        {"structured_outputs": {"structural_tag": json.dumps(tag)}},
        {"structural_tag": tag},
    ):
        assert real_api.chat(**fields)["message"]["content"] == "<n>7</n>"
