"""POST /v1/messages and /v1/messages/count_tokens"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Discriminator, Field

from toolkit.engine.options import StopString
from toolkit.protocol.anthropic.builder import MessageBuilder
from toolkit.protocol.anthropic.content import CacheControlFields, Message, TextContent
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import (
    CacheScopeFields,
    GenerationBody,
    GenerationRequest,
    ReasoningEffort,
    ScopeName,
)
from toolkit.protocol.history import ChatHistory, build_function_tool
from toolkit.protocol.model_names import resolve_model_name
from toolkit.protocol.option_fields import SAMPLING_FIELDS, SamplingFields, read_options
from toolkit.protocol.parsing import RequestModel
from toolkit.protocol.reasoning import apply_reasoning_settings

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine


class Tool(CacheControlFields):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    eager_input_streaming: bool | None = None  # no effect: arguments always stream as they are generated


class ToolChoiceMode(RequestModel):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedToolChoice(RequestModel):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ThinkingMode(RequestModel):
    type: Literal["adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class ThinkingBudget(RequestModel):
    type: Literal["enabled"]
    budget_tokens: int = Field(ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class Metadata(RequestModel):
    user_id: ScopeName = None


class MessagesRequest(GenerationBody, CacheControlFields, CacheScopeFields, SamplingFields):
    model: str | None = None
    messages: list[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    system: TextContent = Field(default=[])
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[StopString] = Field(default=[], max_length=64)
    tools: list[Tool] = Field(default=[])
    tool_choice: Annotated[ToolChoiceMode | NamedToolChoice, Discriminator("type")] = ToolChoiceMode(
        type="auto"
    )
    thinking: Annotated[ThinkingMode | ThinkingBudget, Discriminator("type")] | None = None
    output_config: OutputConfig = OutputConfig()
    stream: bool = False
    metadata: Metadata = Metadata()

    @property
    def cache_scope_names(self) -> tuple[ScopeName, ...]:
        user = self.metadata.user_id if self.user is None else self.user
        if self.metadata.user_id not in (None, user):
            raise ApiError(400, "user conflicts with metadata.user_id.", "invalid_value", "user")
        return self.cache_salt, self.prompt_cache_key, self.safety_identifier, user

    def to_generation_request(self) -> GenerationRequest:
        history = ChatHistory()
        if system_texts := [block.text for block in self.system if block.text]:
            history.add_message("system", system_texts)
        for message in self.messages:
            message.add_to_history(history)
        omits_thinking = self.thinking is not None and self.thinking.display == "omitted"
        return GenerationRequest(
            model=self.model,
            messages=history.messages,
            options=self._build_options(),
            reasoning_effort=self.output_config.effort,
            enable_reasoning=None if self.thinking is None else self.thinking.type != "disabled",
            # Clients must send max_tokens, and often send more than a small model's context.
            clamp_max_tokens=True,
            stream=self.stream,
            cache_scope_names=self.cache_scope_names,
            create_response_builder=partial(MessageBuilder, self.max_tokens, omits_thinking),
        )

    def _build_options(self) -> Json:
        tools = [
            build_function_tool(
                name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict
            )
            for tool in self.tools
        ]
        options: Json = {
            "max_tokens": self.max_tokens,
            "tools": tools,
            "tool_choice": self._build_tool_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
        }
        options |= read_options(self, SAMPLING_FIELDS)
        if self.stop_sequences:
            options["stop"] = self.stop_sequences
        if self.output_config.format:
            options["json_schema"] = self.output_config.format.schema_
        if isinstance(self.thinking, ThinkingBudget):
            budget = self.thinking.budget_tokens
            if options.setdefault("thinking_budget", budget) != budget:
                raise ApiError(400, "thinking_budget conflicts with thinking.budget_tokens.")
        if self.messages[-1].role == "assistant":  # a prefill
            options["chat_template_kwargs"] = {"continue_final_message": True} | self.chat_template_kwargs
        return options

    def _build_tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, NamedToolChoice):
            return build_function_tool(name=self.tool_choice.name)
        return "required" if self.tool_choice.type == "any" else self.tool_choice.type


def count_tokens(engine: "Engine", fields: Any, served_names: Sequence[str]) -> Json:
    """The length of a message request's prompt, even if it exceeds max_model_len."""
    request = MessagesRequest.from_fields(fields).to_generation_request()
    resolve_model_name(request.model, served_names)
    options = apply_reasoning_settings(request, engine.tokenizer).options
    if "truncate_prompt_tokens" in options:
        raise ApiError(400, "count_tokens counts the whole prompt; omit truncate_prompt_tokens.")
    template_kwargs = options.get("chat_template_kwargs", {})
    if "tools" in template_kwargs:
        raise ApiError(400, "chat_template_kwargs cannot set tools.")
    token_ids = engine.tokenizer.encode_chat(request.messages or (), options["tools"], **template_kwargs)
    return {"input_tokens": len(token_ids)}
