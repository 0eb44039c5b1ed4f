"""A scripted output with reasoning, text and two calls, and readers for the APIs with named events."""

import json

import anthropic
from httpx_sse import EventSource

REASONING, TEXT = "Two cities, so two calls.", "Checking 🦊."
ARGUMENTS = [{"city": "Zürich"}, {"city": "  Oslo\n"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
AGENT_OUTPUT = f"<think>\n{REASONING}\n</think>\n\n{TEXT}" + "".join(
    "\n<tool_call>\n"
    + json.dumps({"name": "get-weather", "arguments": arguments}, ensure_ascii=False)
    + "\n</tool_call>"
    for arguments in ARGUMENTS
)


def read_named_events(response):
    assert response.status_code == 200, response.text
    events = [(event.event, event.json()) for event in EventSource(response).iter_sse()]
    assert all(name == data["type"] for name, data in events)
    return [data for _, data in events]


def create_anthropic_client(api, **settings):
    return anthropic.Anthropic(base_url=api.url, max_retries=0, timeout=120, **settings or {"api_key": "-"})
