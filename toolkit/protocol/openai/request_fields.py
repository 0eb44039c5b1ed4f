"""The request fields that chat completions and completions share, and the engine options that they set."""

from typing import Any, Literal, NotRequired, TypedDict

from pydantic import ConfigDict, Field, field_validator, with_config

from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import CacheScopeFields, GenerationBody
from toolkit.protocol.option_fields import ANY_JSON_OBJECT, OPTION_BY_FIELD, OptionFields, read_options
from toolkit.protocol.parsing import RequestModel


class JsonSchemaResponseFormat(RequestModel):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] | bool = Field(ANY_JSON_OBJECT, alias="schema")
    strict: bool = False


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaResponseFormat | None = None
    # A structural tag has `format`, or in its older form the other two.
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def build_structural_tag(self) -> Json | None:
        fields = self.model_dump(include={"format", "structures", "triggers"}, exclude_none=True)
        if self.type == "structural_tag":
            return {"type": self.type, **fields}
        if fields:
            message = f"response_format.{min(fields)} requires the type 'structural_tag'."
            raise ApiError(400, message, "invalid_value", "response_format")
        return None


class StructuredOutputs(RequestModel):
    json_: dict[str, Any] | str | bool | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(GenerationBody, CacheScopeFields, OptionFields):
    """Every engine option under its own name, and the aliases that OpenAI's and vLLM's clients use."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    spaces_between_special_tokens: bool = False

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | bool | None = None
    guided_choice: list[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def build_options(self) -> Json:
        options = read_options(self, OPTION_BY_FIELD)
        if self.spaces_between_special_tokens and options.get("skip_special_tokens") is False:
            message = "With skip_special_tokens=false, spaces_between_special_tokens must be false."
            raise ApiError(400, message, "invalid_value", "spaces_between_special_tokens")
        return options | self._build_constraint_options()

    def _build_constraint_options(self) -> Json:
        format_type, format_schema = self.response_format.type, self.response_format.json_schema
        if (format_type == "json_schema") != (format_schema is not None):
            message = "response_format.json_schema must be set if and only if its type is 'json_schema'."
            raise ApiError(400, message, "invalid_value", "response_format")
        outputs, any_object = self.structured_outputs, ANY_JSON_OBJECT
        aliases = [  # the HTTP field, the engine option and its value
            ("response_format", "json_schema", format_schema and format_schema.schema_),
            ("response_format", "json_schema", any_object if format_type == "json_object" else None),
            ("response_format", "structural_tag", self.response_format.build_structural_tag()),
            ("structured_outputs.json", "json_schema", outputs.json_),
            ("structured_outputs.json_object", "json_schema", any_object if outputs.json_object else None),
            ("structured_outputs.choice", "choices", outputs.choice),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("structured_outputs.structural_tag", "structural_tag", outputs.structural_tag),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json_schema", self.json_schema),
            ("choices", "choices", self.choices),
            ("regex", "regex", self.regex),
            ("grammar", "grammar", self.grammar),
            ("structural_tag", "structural_tag", self.structural_tag),
        ]
        constraints = [(field, {option: value}) for field, option, value in aliases if value is not None]
        if not constraints:
            return {}
        first_field, first_constraint = constraints[0]
        for field, constraint in constraints:
            if constraint != first_constraint:
                message = f"A request takes one constraint, but this has both {first_field} and {field}."
                raise ApiError(400, message, "invalid_value", field)
        return first_constraint | ({"strict": True} if format_schema and format_schema.strict else {})


@with_config(ConfigDict(extra="allow"))
class ChatMessage(TypedDict):
    """The tokenizer validates the other keys: content parts, tool calls and reasoning."""

    role: str
    content: NotRequired[str | list[dict[str, Any]] | None]


class ChatTemplateFields(RequestModel):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def build_template_kwargs(self) -> Json:
        flags = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        for name, value in flags.items():
            if self.chat_template_kwargs.get(name, value) != value:
                raise ApiError(400, f"{name} conflicts with chat_template_kwargs.", "invalid_value", name)
        return self.chat_template_kwargs | flags
