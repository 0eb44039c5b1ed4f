"""One chat request and its response in each chat API of our server, so that a load can use any of them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolkit.client.request_fields import NO_THINKING, RequestFields, build_response_format
from toolkit.client.responses import ServerResponse
from toolkit.client.sse import iter_event_data, iter_lines

Json = dict[str, Any]


class IncompleteResponseError(Exception):
    """A response has an error event, or lacks its last event."""


class ChatOutput(NamedTuple):
    text: str
    tool_arguments: str


class ChatApi(ABC):
    name: str
    path: str
    max_tokens_field: str

    def build_body(
        self,
        messages: str | Sequence[Json],
        *,
        max_tokens: int | None = 96,
        schema: Json | None = None,
        functions: Sequence[Json] = (),
        **fields: Any,
    ) -> RequestFields:
        """One call of `functions` is required, if any. Each has a `name` and `parameters`."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return (
            self._build_input_fields(turns)
            | {self.max_tokens_field: max_tokens}
            | ({} if schema is None else self._build_schema_fields(schema))
            | (self._build_tool_fields(functions) if functions else {})
            | NO_THINKING
            | fields
        )

    def _build_input_fields(self, messages: list[Json]) -> RequestFields:
        return {"messages": messages}

    @abstractmethod
    def _build_schema_fields(self, schema: Json) -> RequestFields: ...

    @abstractmethod
    def _build_tool_fields(self, functions: Sequence[Json]) -> RequestFields: ...

    @abstractmethod
    def parse_output(self, body: str) -> ChatOutput:
        """Parse a streamed or unstreamed response with status 200."""


class ChatCompletionsApi(ChatApi):
    name, path, max_tokens_field = "Chat Completions", "/v1/chat/completions", "max_tokens"

    def _build_schema_fields(self, schema: Json) -> RequestFields:
        return build_response_format(schema)

    def _build_tool_fields(self, functions: Sequence[Json]) -> RequestFields:
        tools = [{"type": "function", "function": function} for function in functions]
        return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}

    def parse_output(self, body: str) -> ChatOutput:
        response = ServerResponse.parse_body(200, body)
        if response.error or not response.finish_reason:
            raise IncompleteResponseError(f"the stream ended early: {response.error:.200}")
        return ChatOutput(response.text, response.tool_arguments)


class ResponsesApi(ChatApi):
    name, path, max_tokens_field = "Responses", "/v1/responses", "max_output_tokens"

    def _build_input_fields(self, messages: list[Json]) -> RequestFields:
        return {"input": messages}

    def _build_schema_fields(self, schema: Json) -> RequestFields:
        return {"text": {"format": {"type": "json_schema", "name": "t", "schema": schema}}}

    def _build_tool_fields(self, functions: Sequence[Json]) -> RequestFields:
        tools = [{"type": "function"} | function for function in functions]
        return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}

    def parse_output(self, body: str) -> ChatOutput:
        if events := _parse_events(body, ("response.completed", "response.incomplete")):
            return ChatOutput(
                "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta"),
                "".join(e["delta"] for e in events if e["type"] == "response.function_call_arguments.delta"),
            )
        items = json.loads(body)["output"]
        return ChatOutput(
            "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"]),
            "".join(item.get("arguments", "") for item in items),
        )


class MessagesApi(ChatApi):
    name, path, max_tokens_field = "Messages", "/v1/messages", "max_tokens"

    def _build_schema_fields(self, schema: Json) -> RequestFields:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def _build_tool_fields(self, functions: Sequence[Json]) -> RequestFields:
        tools = [
            {"input_schema" if key == "parameters" else key: value for key, value in function.items()}
            for function in functions
        ]
        return {"tools": tools, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}

    def parse_output(self, body: str) -> ChatOutput:
        if events := _parse_events(body, ("message_stop",)):
            deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
            return ChatOutput(
                "".join(delta.get("text", "") for delta in deltas),
                "".join(delta.get("partial_json", "") for delta in deltas),
            )
        blocks = json.loads(body)["content"]
        return ChatOutput(
            "".join(block.get("text", "") for block in blocks),
            "".join(json.dumps(block["input"]) for block in blocks if block["type"] == "tool_use"),
        )


CHAT_COMPLETIONS, RESPONSES, MESSAGES = CHAT_APIS = ChatCompletionsApi(), ResponsesApi(), MessagesApi()


def _parse_events(body: str, final_event_types: Sequence[str]) -> list[Json]:
    """The events of a stream that ends in one of `final_event_types`; empty if `body` is not a stream."""
    events = [json.loads(data) for data in iter_event_data(iter_lines([body]))]
    if events and events[-1]["type"] not in final_event_types:
        last_event = events[-1].get("response", events[-1])
        raise IncompleteResponseError(f"the stream ended early: {last_event.get('error', '')!s:.200}")
    return events
