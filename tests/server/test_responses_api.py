"""/v1/responses, through the openai client and validated against its types."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.agent_support import ARGUMENTS, PARAMETERS, REASONING, TEXT, read_named_events
from tests.server.support import CHAT_URL, read_error_message

URL = "/v1/responses"
TOOL = {"type": "function", "name": "get-weather", "description": "Forecast.", "parameters": PARAMETERS}
OTHER_TOOL = {"type": "function", "name": "get_time", "parameters": None, "strict": None}
BODY = {"input": "Weather?", "tools": [TOOL], "temperature": 0}
EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)


class Answer(BaseModel):
    ok: bool


def create_response(api, **fields):
    return Response.model_validate(api.post_ok(URL, **BODY | fields))


def stream_response(api, **fields):
    events = read_named_events(api.post(URL, **BODY | fields, stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return list(map(EVENT_ADAPTER.validate_python, events))


def describe_items(response):
    return [
        (item.type, item.status, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_output_has_reasoning_text_and_calls(agent_api):
    response = create_response(agent_api, instructions="Be kind.", metadata={"a": "b"})
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text.strip(), message.content[0].text.strip()) == (REASONING, TEXT)
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("get-weather", a) for a in ARGUMENTS
    ]
    assert len({item.id for item in response.output} | {call.call_id for call in calls}) == 6
    assert (response.status, response.instructions, response.metadata) == (
        "completed",
        "Be kind.",
        {"a": "b"},
    )
    tokenizer = agent_api.engine.tokenizer
    expected_count = len(tokenizer.encode_prompt(f"<think>\n{REASONING}\n"))
    assert response.usage.output_tokens_details.reasoning_tokens == expected_count


def test_stream_events_build_the_unstreamed_response(agent_api):
    events = stream_response(agent_api)
    call_events = ["function_call_arguments.delta", "function_call_arguments.done"]
    item_events = [
        ["content_part.added", f"{kind}_text.delta", f"{kind}_text.done", "content_part.done"]
        for kind in ("reasoning", "output")
    ] + [call_events, call_events]
    assert [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)] == [
        "created",
        "in_progress",
        *(name for names in item_events for name in ["output_item.added", *names, "output_item.done"]),
        "completed",
    ]
    final, unstreamed = events[-1].response, create_response(agent_api)
    assert describe_items(final) == describe_items(unstreamed)
    assert final.usage.output_tokens_details == unstreamed.usage.output_tokens_details
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for item, (_, _, text) in zip(final.output, describe_items(final), strict=True):
        assert "".join(e.delta for e in events if hasattr(e, "delta") and e.item_id == item.id) == text


def test_history_has_the_prompt_of_the_equivalent_chat(agent_api):
    client = agent_api.openai
    with client.responses.stream(model="agent", **BODY) as stream:
        output = stream.get_final_response().output
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in output[2:]]
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}, *output, *results]
    usage = client.responses.create(model="agent", **BODY | {"input": history}, max_output_tokens=1).usage

    tools = [{"type": "function", "function": {k: v for k, v in TOOL.items() if k != "type"}}]
    messages = [{"role": "user", "content": "Weather?"}]
    messages.append(message := agent_api.chat(messages=messages, tools=tools)["message"])
    messages += [{"role": "tool", "tool_call_id": c["id"], "content": "Sun"} for c in message["tool_calls"]]
    chat = agent_api.post_ok(CHAT_URL, messages=messages, tools=tools, max_tokens=1)
    assert usage.input_tokens == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("removed_count", [5, 30, 1000])
def test_truncated_response_is_incomplete_and_accepted_as_history(agent_api, removed_count):
    limit = max(create_response(agent_api).usage.output_tokens - removed_count, 1)
    response = create_response(agent_api, max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[-1].status == "incomplete"
    last_event = stream_response(agent_api, max_output_tokens=limit)[-1]
    assert (last_event.type, describe_items(last_event.response)) == (
        "response.incomplete",
        describe_items(response),
    )
    items = [item.model_dump() for item in response.output]
    history = [{"role": "user", "content": "Weather?"}, *items, {"role": "user", "content": "Go on."}]
    assert create_response(agent_api, input=history, max_output_tokens=1).usage.output_tokens == 1


def test_parsed_format_is_applied_and_accepted_as_history(agent_api):
    create = agent_api.openai.responses.parse
    fields = {"model": "agent", "text_format": Answer, "reasoning": {"effort": "none"}, "temperature": 0}
    response = create(input="Ok?", **fields)
    assert isinstance(response.output_parsed, Answer)
    assert [item.type for item in response.output] == ["message"]
    history = [{"role": "user", "content": "Ok?"}, *response.output, {"role": "user", "content": "Sure?"}]
    assert isinstance(create(input=history, **fields).output_parsed, Answer)


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "name": "get_time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get_time"}]},
    ],
)
def test_tool_choice_selects_the_tool(agent_api, tool_choice):
    fields = {"tools": [TOOL, OTHER_TOOL], "tool_choice": tool_choice, "parallel_tool_calls": False}
    response = create_response(agent_api, **fields)
    assert [item.name for item in response.output if item.type == "function_call"] == ["get_time"]
    assert response.tool_choice.model_dump(exclude_none=True) == tool_choice


def test_invalid_output_fails_the_stream(agent_api):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": 1, "not": {"const": 1}}}}
    *_, error, failed = stream_response(agent_api, tools=[], text=text)
    assert (error.code, failed.type, failed.response.status) == ("invalid_reply", "response.failed", "failed")
    with pytest.raises(openai.APIError, match="should not be valid"):
        list(agent_api.openai.responses.create(model="agent", input="Hi", text=text, stream=True))


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"previous_response_id": "resp_1"}, "send the history as input"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"n": 2}, "'n'"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "function_call_output"),
        ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "encrypted_content"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
    ],
)
def test_unsupported_field_is_rejected_by_name(agent_api, fields, expected_message):
    assert expected_message in read_error_message(agent_api.post(URL, **BODY | fields), 400)
