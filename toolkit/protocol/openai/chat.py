"""POST /v1/chat/completions"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from toolkit.engine.options import MAX_LOGPROBS
from toolkit.output.records import Chunk, ToolCall
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import GenerationRequest, ReasoningEffort, ResponseContext
from toolkit.protocol.history import REASONING_OPEN_TAGS
from toolkit.protocol.openai.logprobs import build_chat_logprobs
from toolkit.protocol.openai.request_fields import ChatMessage, ChatTemplateFields, OpenAIRequest
from toolkit.protocol.openai.response_builder import ChoiceBuilder, OpenAIResponseBuilder
from toolkit.protocol.openai.verbosity import Verbosity, add_verbosity_instruction

if TYPE_CHECKING:
    from toolkit.engine.request import Request


class ChatCompletionRequest(OpenAIRequest, ChatTemplateFields):
    messages: list[ChatMessage] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    max_completion_tokens: int | None = Field(None, ge=0)
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    include_reasoning: bool = True
    verbosity: Verbosity = "medium"

    def build_options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs requires logprobs=true.", "invalid_value", "top_logprobs")
        options = super().build_options()
        for field, alias in (
            ("max_tokens", "max_completion_tokens"),
            ("thinking_budget", "thinking_token_budget"),
        ):
            if (value := getattr(self, alias)) is not None and options.setdefault(field, value) != value:
                raise ApiError(400, f"{field} conflicts with {alias}.", "invalid_value", field)
        return options | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": self.build_template_kwargs(),
        }

    def to_generation_request(self) -> GenerationRequest:
        return GenerationRequest(
            model=self.model,
            messages=add_verbosity_instruction(self.messages, self.verbosity),
            options=self.build_options(),
            reasoning_effort=self.reasoning_effort,
            stream=self.stream,
            cache_scope_names=self.cache_scope_names,
            create_response_builder=partial(ChatResponseBuilder, self),
        )


class ChatResponseBuilder(OpenAIResponseBuilder):
    def __init__(self, body: ChatCompletionRequest, context: ResponseContext) -> None:
        super().__init__(
            body,
            [ChatChoiceBuilder(body, context.engine_requests[0]) for _ in range(body.n)],
            id_prefix="chatcmpl",
            object_type="chat.completion.chunk" if body.stream else "chat.completion",
            model_name=context.model_name,
        )

    def encode_stream_start(self) -> bytes:
        """Each choice's role, in index order. OpenAI's client assigns choices by their first appearance."""
        if self.body.n == 1:
            return b""
        return b"".join(self.encode_chunk(Chunk(index=index)) for index in range(self.body.n))

    def build_payload(self, chunks: Sequence[Chunk]) -> Json:
        payload = super().build_payload(chunks)
        # A chat has one prompt, so vLLM's clients read these at the top level.
        for choice in payload["choices"]:
            for key in ("prompt_token_ids", "prompt_logprobs"):
                if key in choice:
                    payload[key] = choice.pop(key)
        if self.body.stream and self.body.stream_options.include_usage:
            payload["usage"] = None
        return payload


class ChatChoiceBuilder(ChoiceBuilder):
    def __init__(self, body: ChatCompletionRequest, request: "Request") -> None:
        super().__init__(body, request.prompt_ids)
        self._includes_reasoning = body.include_reasoning
        # The text so far, until it is known whether it starts with a reasoning tag.
        self._text_prefix = None if request.options.reasoning_parser == "none" else ""

    def build_content(self, chunk: Chunk) -> Json:
        message: Json = {"role": "assistant"} if self.is_first_chunk else {}
        if not self.body.stream:
            message |= {"content": chunk.text or (None if chunk.tool_calls else ""), "refusal": None}
        elif chunk.text or self.is_first_chunk:
            message["content"] = chunk.text
        # An empty reasoning field keeps a literal tag as text when the client sends the message back.
        reasoning = chunk.reasoning if self._includes_reasoning else ""
        if self._completes_literal_tag(chunk.text, reasoning) or reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if chunk.tool_calls:
            message["tool_calls"] = [self._build_tool_call(call) for call in chunk.tool_calls]
        logprobs = build_chat_logprobs(chunk.tokens, self.format_token) if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _completes_literal_tag(self, new_text: str, reasoning: str) -> bool:
        """True for the one chunk that completes an opening reasoning tag at the start of the text."""
        if self._text_prefix is None:
            return False
        text, tags = (self._text_prefix + new_text).lstrip(), REASONING_OPEN_TAGS
        is_partial_tag = not reasoning and any(tag.startswith(text) and tag != text for tag in tags)
        self._text_prefix = text if is_partial_tag else None
        return text.startswith(tags)

    def _build_tool_call(self, call: ToolCall) -> Json:
        # Clients concatenate every string of a streamed call, so its id and name must be sent only once.
        fields: Json = {"index": call.index} if self.body.stream else {}
        function = {"arguments": call.arguments}
        if call.id:
            fields |= {"id": call.id, "type": "function"}
        if call.name or not self.body.stream:
            function["name"] = call.name
        return fields | {"function": function}
