"""The fields of a request that determine what a correct response contains."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, Field, ValidationError, field_validator

from toolkit.client.responses import ResponseModel, parse_json
from toolkit.errors import RequestError


def _build_constraint_field(name: str) -> Any:
    return Field(None, validation_alias=AliasChoices(AliasPath("structured_outputs", name), f"guided_{name}"))


class CapturedRequest(ResponseModel):
    messages: list[dict[str, Any]] = Field(default_factory=list)
    prompt: Any = None
    stop: list[str] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    logprobs: bool | int = False
    logit_bias: Any = None
    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    response_format: dict[str, Any] = Field(default_factory=dict)
    guided_json: Any = _build_constraint_field("json")
    choices: list[str] | None = _build_constraint_field("choice")
    regex: str | None = _build_constraint_field("regex")

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [item for item in stops if item != ""] if isinstance(stops, list) else stops

    @property
    def json_schema(self) -> Any:
        """The schema that the content must satisfy, or None."""
        if self.response_format.get("type") in ("json_schema", "json_object"):
            definition = self.response_format.get("json_schema", self.response_format)
            schema = definition.get("schema") if isinstance(definition, dict) else None
            return {} if schema is None else schema
        return parse_json(self.guided_json) if isinstance(self.guided_json, str) else self.guided_json

    @property
    def tool_schemas(self) -> dict[str, Any]:
        functions = (tool.get("function") for tool in self.tools)
        return {
            str(function.get("name")): function.get("parameters") or {}
            for function in functions
            if isinstance(function, dict)
        }

    @property
    def allows_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


def parse_request(body: Any) -> CapturedRequest:
    if not isinstance(body, Mapping) or not body.keys() & {"messages", "prompt"}:
        raise RequestError("request must be a JSON object with `messages` or `prompt`.")
    try:
        return CapturedRequest.model_validate(dict(body))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise RequestError(f"request has an invalid {first_error['loc'][0]}: {first_error['msg']}.") from None
