"""POST /v1/responses, without stored state: each request carries its whole history."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, model_validator

from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import CacheScopeFields, GenerationBody, GenerationRequest, ReasoningEffort
from toolkit.protocol.history import ChatHistory, build_function_tool
from toolkit.protocol.openai.response_items import InputItem
from toolkit.protocol.openai.responses_builder import ResponsesBuilder
from toolkit.protocol.openai.verbosity import Verbosity, add_verbosity_instruction
from toolkit.protocol.option_fields import ANY_JSON_OBJECT, SAMPLING_FIELDS, SamplingFields, read_options
from toolkit.protocol.parsing import RequestModel


class FunctionReference(RequestModel):
    type: Literal["function"]
    name: str


class FunctionTool(FunctionReference):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class AllowedTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[FunctionReference]


class SchemalessFormat(RequestModel):
    type: Literal["text", "json_object"]


class JsonSchemaFormat(RequestModel):
    type: Literal["json_schema"]
    name: str = ""
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class TextConfig(RequestModel):
    format: Annotated[SchemalessFormat | JsonSchemaFormat, Discriminator("type")] = SchemalessFormat(
        type="text"
    )
    verbosity: Verbosity = "medium"


class ReasoningConfig(RequestModel):
    effort: ReasoningEffort | None = None
    # The full reasoning is returned in place of a summary.
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None


class ResponsesStreamOptions(RequestModel):
    """Only disabled options are accepted."""


def _wrap_text_input(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(GenerationBody, CacheScopeFields, SamplingFields):
    model: str | None = None
    input: Annotated[
        list[InputItem], BeforeValidator(_wrap_text_input, json_schema_input_type=str | list[InputItem])
    ] = Field(default=[], examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[FunctionTool] = Field(default=[])
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[FunctionReference | AllowedTools, Discriminator("type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    stream: bool = False
    stream_options: ResponsesStreamOptions = ResponsesStreamOptions()
    # Stateless clients request this to get reasoning that they can send back, which the plain text is.
    include: list[Literal["reasoning.encrypted_content"]] = Field(default=[])
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = Field(default={})

    @model_validator(mode="before")
    @classmethod
    def _reject_stored_state(cls, fields: Any) -> Any:
        for name in ("previous_response_id", "conversation"):
            if isinstance(fields, dict) and fields.get(name) is not None:
                message = f"{name} is not supported: no response is stored, so send the history as input."
                raise ApiError(400, message, "unsupported_parameter", name)
        return fields

    def to_generation_request(self) -> GenerationRequest:
        history = ChatHistory()
        if self.instructions:
            history.add_message("system", [self.instructions])
        for item in self.input:
            item.add_to_history(history)
        if not history.messages:
            raise ApiError(400, "Set input or instructions.", "missing_required_parameter", "input")
        return GenerationRequest(
            model=self.model,
            messages=add_verbosity_instruction(history.messages, self.text.verbosity),
            options=self._build_options(),
            reasoning_effort=self.reasoning.effort,
            stream=self.stream,
            cache_scope_names=self.cache_scope_names,
            create_response_builder=partial(ResponsesBuilder, self._describe_settings()),
        )

    def _build_options(self) -> Json:
        options = read_options(self, SAMPLING_FIELDS) | {
            "max_tokens": self.max_output_tokens,
            "tools": [build_function_tool(**tool.model_dump(exclude={"type"})) for tool in self.tools],
            "tool_choice": self._build_tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        text_format = self.text.format
        if isinstance(text_format, JsonSchemaFormat):
            options |= {"json_schema": text_format.schema_, "strict": text_format.strict}
        elif text_format.type == "json_object":
            options["json_schema"] = ANY_JSON_OBJECT
        return options

    def _build_tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            tools = [build_function_tool(name=tool.name) for tool in choice.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        return choice if isinstance(choice, str) else build_function_tool(name=choice.name)

    def _describe_settings(self) -> Json:
        """The request fields that a response repeats."""
        names = {
            "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning",
            "temperature", "text", "tool_choice", "tools", "top_p", "truncation",
        }  # fmt: skip
        return self.model_dump(include=names, by_alias=True)
