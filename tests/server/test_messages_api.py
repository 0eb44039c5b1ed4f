"""/v1/messages, through the anthropic client and validated against its types."""

from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.agent_support import (
    ARGUMENTS,
    PARAMETERS,
    REASONING,
    TEXT,
    create_anthropic_client,
    read_named_events,
)

URL, COUNT_URL = "/v1/messages", "/v1/messages/count_tokens"
TOOL = {"name": "get-weather", "description": "Forecast.", "input_schema": PARAMETERS}
QUESTION = {"role": "user", "content": "Weather?"}
PROMPT = {"model": "agent", "messages": [QUESTION], "tools": [TOOL]}
BODY = PROMPT | {"max_tokens": 200}


class Answer(BaseModel):
    ok: bool


@pytest.fixture(scope="module")
def client(agent_api):
    with create_anthropic_client(agent_api) as client:
        yield client


def create_message(api, **fields):
    return Message.model_validate(api.post_ok(URL, **BODY | {"temperature": 0} | fields))


def stream_message(client, **fields):
    with client.messages.stream(**BODY | fields, extra_body={"temperature": 0}) as stream:
        return stream.get_final_message()


def describe_message(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage


def test_message_has_thinking_text_and_tool_use(agent_api, client):
    message = create_message(agent_api)
    thinking, text, *calls = message.content
    assert (thinking.thinking.strip(), text.text.strip(), message.stop_reason) == (
        REASONING,
        TEXT,
        "tool_use",
    )
    assert [(call.name, call.input) for call in calls] == [("get-weather", a) for a in ARGUMENTS]
    assert describe_message(stream_message(client)) == describe_message(message)
    assert client.messages.count_tokens(**PROMPT).input_tokens == message.usage.input_tokens


def test_stream_events_have_the_documented_types_and_order(agent_api):
    events = read_named_events(agent_api.post(URL, **BODY, temperature=0, stream=True))
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    block_events = ["content_block_start", "content_block_delta", "content_block_stop"]
    names = [name for name, _ in groupby(event.type for event in events)]
    assert names == ["message_start", *block_events * 4, "message_delta", "message_stop"]
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2, 3]


def test_history_has_the_prompt_of_the_equivalent_chat(agent_api, client):
    content = stream_message(client).content
    results = [
        {"type": "tool_result", "tool_use_id": content[2].id, "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": content[3].id, "content": "No data", "is_error": True},
    ]
    history = [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    system = [{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}]
    count = client.messages.count_tokens(**PROMPT | {"messages": history}, system=system)

    function = {"name": "get-weather", "description": "Forecast.", "parameters": PARAMETERS}
    tools = [{"type": "function", "function": function}]
    message = agent_api.chat(messages=[QUESTION], tools=tools)["message"]
    messages = [{"role": "system", "content": "Be kind."}, QUESTION, message]
    for call, text in zip(message["tool_calls"], ["Sun", "Error: No data"], strict=True):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    assert count.input_tokens == agent_api.post_ok("/tokenize", messages=messages, tools=tools)["count"]


@pytest.mark.parametrize("removed_count", [5, 30, 1000])
def test_truncated_message_is_accepted_as_history(agent_api, client, removed_count):
    limit = max(create_message(agent_api).usage.output_tokens - removed_count, 1)
    for message in (create_message(agent_api, max_tokens=limit), stream_message(client, max_tokens=limit)):
        assert message.stop_reason == "max_tokens"
        history = [QUESTION, {"role": "assistant", "content": message.content}, QUESTION]
        assert (
            client.messages.create(**BODY | {"messages": history, "max_tokens": 1}).usage.output_tokens == 1
        )


def test_stop_sequence_is_reported(client):
    message = stream_message(client, stop_sequences=["🦊"])
    assert (message.content[-1].text, message.stop_reason, message.stop_sequence) == (
        "Checking ",
        "stop_sequence",
        "🦊",
    )


def test_thinking_settings_are_applied(agent_api, client):
    short = create_message(agent_api, thinking={"type": "enabled", "budget_tokens": 3}).content[0].thinking
    assert REASONING.startswith(short.strip())
    assert 0 < len(short.strip()) < len(REASONING)
    omitted = stream_message(client, thinking={"type": "adaptive", "display": "omitted"}).content
    assert (omitted[0].thinking, omitted[1].text.strip()) == ("", TEXT)
    disabled = {"thinking": {"type": "disabled"}}
    template_kwargs = {"enable_thinking": False}
    expected = agent_api.post_ok("/tokenize", messages=[QUESTION], chat_template_kwargs=template_kwargs)
    assert agent_api.post_ok(COUNT_URL, messages=[QUESTION], **disabled) == {
        "input_tokens": expected["count"]
    }


def test_tool_choice_is_applied(agent_api):
    def list_called_names(**tool_choice):
        tools = [TOOL, {"name": "get_time", "input_schema": {"type": "object"}}]
        content = create_message(agent_api, tools=tools, tool_choice=tool_choice).content
        return [block.name for block in content if block.type == "tool_use"]

    assert list_called_names(type="auto", disable_parallel_tool_use=True) == ["get-weather"]
    assert list_called_names(type="tool", name="get_time") == ["get_time"]
    assert list_called_names(type="none") == []


def test_output_format_is_applied_and_continues_a_prefill(agent_api, client):
    fields = {"model": "agent", "max_tokens": 100, "thinking": {"type": "disabled"}}
    assert isinstance(
        client.messages.parse(**fields, messages=[QUESTION], output_format=Answer).parsed_output, Answer
    )
    output_config = {"format": {"type": "json_schema", "schema": {"const": "yes"}}}
    messages = [QUESTION, {"role": "assistant", "content": '"y'}]
    assert (
        create_message(agent_api, messages=messages, tools=[], output_config=output_config).content[0].text
        == 'es"'
    )


def test_invalid_output_fails_the_stream(client):
    output_config = {"format": {"type": "json_schema", "schema": {"const": 1, "not": {"const": 1}}}}
    with pytest.raises(anthropic.APIStatusError, match="should not be valid"):
        stream_message(client, tools=[], output_config=output_config)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"container": "a"}, "container"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": "a"}]}]}, "role"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}, "thinking_budget": 2}, "conflicts"),
    ],
)
@pytest.mark.parametrize("url", [URL, COUNT_URL])
def test_unsupported_field_is_rejected_by_name(agent_api, url, fields, expected_message):
    response = agent_api.post(url, **BODY | fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert expected_message in error.message
