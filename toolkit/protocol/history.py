"""Builds chat messages and tools for the APIs whose history is a sequence of typed items."""

from collections.abc import Iterable
from typing import Any

from toolkit.protocol.errors import Json
from toolkit.tokens.formats.families import CHANNEL_FORMATS
from toolkit.tokens.reasoning import MISTRAL_THINK_TAGS, THINK_TAGS

REASONING_OPEN_TAGS = (THINK_TAGS.open, MISTRAL_THINK_TAGS.open, *(f.tags.open for f in CHANNEL_FORMATS))


class ChatHistory:
    """Consecutive reasoning, text and calls of the assistant form one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_message(self, role: str, texts: Iterable[str], **fields: Any) -> None:
        parts = [{"type": "text", "text": text} for text in texts]
        if role != "assistant":
            self.messages.append({"role": role, "content": parts or "", **fields})
            return
        message = self._get_assistant_message()
        message["content"] += [part for part in parts if part["text"]]
        # These APIs have items for reasoning, so a tag in a text is literal. An empty field says so.
        if parts and parts[0]["text"].lstrip().startswith(REASONING_OPEN_TAGS):
            message["reasoning"] = ""

    def add_reasoning(self, text: str) -> None:
        message = self._get_assistant_message()
        if text:
            message["content"].append({"type": "thinking", "thinking": text})

    def add_tool_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._get_assistant_message().setdefault("tool_calls", []).append(call)

    def _get_assistant_message(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def build_function_tool(**function: Any) -> Json:
    """A tool in the engine's shape, without the fields that are None."""
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
