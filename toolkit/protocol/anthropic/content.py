"""The messages and content blocks of a request. They include every block that a response has."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field

from toolkit.protocol.errors import ApiError
from toolkit.protocol.history import ChatHistory
from toolkit.protocol.parsing import RequestModel, accept_text_as_parts


class CacheControlFields(RequestModel):
    cache_control: dict[str, Any] | None = None  # no effect: every prefix is cached


class TextBlock(CacheControlFields):
    type: Literal["text"]
    text: str
    # These describe the text of an earlier response; the anthropic client adds `parsed_output`.
    citations: list[Any] = Field(default=[])
    parsed_output: Any = None


TextContent = Annotated[list[TextBlock], accept_text_as_parts(list[TextBlock])]


class ThinkingBlock(RequestModel):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""  # not verified: a client may write any history


class DirectCaller(RequestModel):
    type: Literal["direct"]


class ToolUseBlock(CacheControlFields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: DirectCaller | None = None


class ToolResultBlock(CacheControlFields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextContent = Field(default=[])
    is_error: bool = False

    def add_to_history(self, history: ChatHistory) -> None:
        texts = [block.text for block in self.content] or [""]
        if self.is_error:  # chat templates have no such flag
            texts[0] = f"Error: {texts[0]}"
        history.add_message("tool", texts, tool_call_id=self.tool_use_id)


ContentBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Discriminator("type")]


class Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], accept_text_as_parts(list[ContentBlock])]

    def add_to_history(self, history: ChatHistory) -> None:
        if not self.content:
            history.add_message(self.role, [])
        for block_type, blocks in groupby(self.content, key=lambda block: block.type):
            self._add_blocks(history, block_type, list(blocks))

    def _add_blocks(self, history: ChatHistory, block_type: str, blocks: Sequence[Any]) -> None:
        if block_type == "text":
            history.add_message(self.role, [block.text for block in blocks])
            return
        if self.role != (expected_role := "user" if block_type == "tool_result" else "assistant"):
            message = f"A {block_type} block requires the role {expected_role!r}, not {self.role!r}."
            raise ApiError(400, message, "invalid_value", "messages")
        for block in blocks:
            if block_type == "thinking":
                history.add_reasoning(block.thinking)
            elif block_type == "tool_use":
                history.add_tool_call(block.id, block.name, block.input)
            else:
                block.add_to_history(history)
