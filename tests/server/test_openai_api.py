"""Responses have OpenAI's shapes, and equal the Python API's results."""

import json

import jsonschema
import pytest

from tests.server.support import (
    ADD_TOOL,
    CHAT_URL,
    COMPLETIONS_URL,
    HI_MESSAGES,
    get_logprob_entries,
    join_deltas,
    scripted,
    serve_engine,
)
from tests.support import SMOLLM2, require_external_dataset

THINK_AND_CALL = '<think>Sum 🦊</think><tool_call>{"name": "add", "arguments": {"a": 12}}\n</tool_call>'


@pytest.fixture(scope="module")
def reasoning_api():
    with serve_engine(scripted(THINK_AND_CALL, "qwen3")) as api:
        yield api


@pytest.fixture(scope="module")
def validate_schema():
    def convert_nullable(node):
        if isinstance(node, list):
            return list(map(convert_nullable, node))
        if not isinstance(node, dict):
            return node
        converted = {key: convert_nullable(value) for key, value in node.items()}
        return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted

    document = convert_nullable(
        json.loads(require_external_dataset("openai/schemas.json").read_text(encoding="utf-8"))
    )
    return lambda name, body: jsonschema.Draft202012Validator(
        document | {"$ref": f"#/components/schemas/{name}"}
    ).validate(body)


def test_responses_validate_against_openai_schemas(reasoning_api, validate_schema):
    usage = {"stream_options": {"include_usage": True}}
    for extra in ({}, {"tools": [ADD_TOOL], "n": 2, "logprobs": True, "top_logprobs": 2}, {"max_tokens": 2}):
        validate_schema(
            "CreateChatCompletionResponse", reasoning_api.post_ok(CHAT_URL, messages=HI_MESSAGES, **extra)
        )
        for event in reasoning_api.stream_events(CHAT_URL, messages=HI_MESSAGES, **extra, **usage):
            validate_schema("CreateChatCompletionStreamResponse", event)
    for extra in ({}, {"logprobs": 2, "n": 2}, {"echo": True}):
        validate_schema(
            "CreateCompletionResponse", reasoning_api.post_ok(COMPLETIONS_URL, prompt="Hi", **extra)
        )
        # OpenAI's one schema for completions does not allow the null finish_reason of its own streams.
        for event in reasoning_api.stream_events(COMPLETIONS_URL, prompt="Hi", **extra, **usage):
            event["choices"] = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in event["choices"]]
            validate_schema("CreateCompletionResponse", event)
    validate_schema("ListModelsResponse", reasoning_api.http.get("/v1/models").json())
    validate_schema("ErrorResponse", reasoning_api.post(CHAT_URL).json())
    validate_schema("ErrorResponse", reasoning_api.http.get("/nowhere").json())


def test_chat_response_equals_python_api(real_api, engine):
    options = {"temperature": 0.8, "top_k": 20, "seed": 5, "n": 2, "max_tokens": 6, "min_tokens": 3}
    replies = engine.chat(HI_MESSAGES, **options, logprobs=2)
    body = real_api.post_ok(
        CHAT_URL, messages=HI_MESSAGES, **options, logprobs=True, top_logprobs=2, return_token_ids=True
    )
    assert body["model"] == SMOLLM2
    assert body["prompt_token_ids"] == replies[0].prompt_ids
    for reply, choice in zip(replies, body["choices"], strict=True):
        assert (choice["index"], choice["message"]["content"]) == (reply.index, reply.text)
        assert choice["token_ids"] == reply.token_ids
        assert [entry["logprob"] for entry in get_logprob_entries([choice])] == [
            token.logprob for token in reply.tokens
        ]
    output_token_count, prompt_token_count = (
        sum(len(reply.tokens) for reply in replies),
        len(replies[0].prompt_ids),
    )
    assert body["usage"] == {
        "prompt_tokens": prompt_token_count,
        "completion_tokens": output_token_count,
        "total_tokens": prompt_token_count + output_token_count,
    }

    *events, last = real_api.stream_events(
        CHAT_URL, messages=HI_MESSAGES, **options, stream_options={"include_usage": True}
    )
    assert (last["choices"], last["usage"]) == ([], body["usage"])
    for reply in replies:
        choice_deltas = [
            choice for event in events for choice in event["choices"] if choice["index"] == reply.index
        ]
        assert join_deltas(choice_deltas) == reply.text
        assert [choice["delta"].get("role") for choice in choice_deltas] == ["assistant"] + [None] * (
            len(choice_deltas) - 1
        )
        assert [choice["finish_reason"] for choice in choice_deltas] == [None] * (len(choice_deltas) - 1) + [
            reply.finish_reason
        ]


def test_openai_stream_helper_separates_choices(isolated_engine):
    a, b = isolated_engine.tokenizer.encode("a") + isolated_engine.tokenizer.encode("b")
    # Text that starts with "a" is held back for the stop string, so a later choice can be sent first.
    options = {"logit_bias": {a: 100, b: 100}, "stop": ["ax"], "n": 4, "max_tokens": 3}
    seed = next(
        seed
        for seed in range(100)
        if [reply.text[0] for reply in isolated_engine.chat(HI_MESSAGES, seed=seed, **options)[:2]]
        == ["a", "b"]
    )
    with (
        serve_engine(isolated_engine) as api,
        api.openai.chat.completions.stream(
            model="", messages=HI_MESSAGES, seed=seed, logprobs=True, **options
        ) as stream,
    ):
        choices = stream.until_done().current_completion_snapshot.choices
    for choice, reply in zip(choices, isolated_engine.chat(HI_MESSAGES, seed=seed, **options), strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", reply.text)
        assert "".join(entry.token for entry in choice.logprobs.content) == reply.text


def test_reasoning_has_both_field_names_and_excludes_tool_calls(reasoning_api):
    choice = reasoning_api.chat(tools=[ADD_TOOL])
    message = choice["message"]
    assert (message["reasoning"], message["reasoning_content"], message["content"]) == (
        "Sum 🦊",
        "Sum 🦊",
        None,
    )
    assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 12}'}
    assert choice["finish_reason"] == "tool_calls"
    deltas = reasoning_api.stream_chat(tools=[ADD_TOOL])
    assert join_deltas(deltas, "reasoning") == join_deltas(deltas, "reasoning_content") == "Sum 🦊"


def test_completion_is_unparsed_and_defaults_to_16_tokens(reasoning_api):
    body = reasoning_api.post_ok(COMPLETIONS_URL, prompt="Hi")
    assert body["choices"][0]["text"].startswith("<think>Sum 🦊</think>")
    assert body["usage"]["completion_tokens"] == 16
    assert reasoning_api.post_ok(CHAT_URL, messages=HI_MESSAGES)["usage"]["completion_tokens"] > 16


def test_each_prompt_has_n_choices(real_api):
    prompts = ["one", "two"]
    ids = [real_api.engine.tokenizer.encode(prompt) for prompt in prompts]
    for prompt_field in (prompts, ids):
        body = real_api.post_ok(COMPLETIONS_URL, prompt=prompt_field, n=2, echo=True, guided_choice=["!"])
        assert [(c["index"], c["text"]) for c in body["choices"]] == list(
            enumerate(["one!", "one!", "two!", "two!"])
        )
        assert body["usage"]["prompt_tokens"] == 2


def test_event_is_one_line_for_any_content(real_api):
    text = "a\n\ndata: [DONE]\u2028\x85\r"
    assert join_deltas(real_api.stream_chat(guided_choice=[text])) == text
