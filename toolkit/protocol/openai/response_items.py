"""The input items of the Responses API. They include every item that a response's output has."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from toolkit.protocol.history import ChatHistory
from toolkit.protocol.parsing import RequestModel, accept_text_as_parts


class TextPart(RequestModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    # These describe the text of an earlier response; the openai client adds `parsed`.
    annotations: list[Any] = Field(default=[])
    logprobs: list[Any] = Field(default=[])
    parsed: Any = None


class RefusalPart(RequestModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Part = Annotated[TextPart | RefusalPart, Discriminator("type")]
Content = Annotated[list[Part], accept_text_as_parts(list[Part])]


class BaseItem(RequestModel):
    id: str | None = None
    status: str | None = None


class MessageItem(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: str | None = None

    def add_to_history(self, history: ChatHistory) -> None:
        history.add_message(self.role, [part.text for part in self.content])


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    content: list[TextPart] = Field(default=[])
    summary: list[TextPart] = Field(default=[])

    def add_to_history(self, history: ChatHistory) -> None:
        for part in self.content or self.summary:
            history.add_reasoning(part.text)


class FunctionCallItem(BaseItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai client adds it

    def add_to_history(self, history: ChatHistory) -> None:
        history.add_tool_call(self.call_id, self.name, self.arguments)


class FunctionCallOutputItem(BaseItem):
    type: Literal["function_call_output"]
    call_id: str
    output: Content
    name: str | None = None

    def add_to_history(self, history: ChatHistory) -> None:
        texts = [part.text for part in self.output]
        history.add_message("tool", texts, tool_call_id=self.call_id, name=self.name)


def _get_item_type(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")],
    Discriminator(
        _get_item_type,
        custom_error_type="unsupported_item",
        custom_error_message="the type must be message, reasoning, function_call or function_call_output",
    ),
]
