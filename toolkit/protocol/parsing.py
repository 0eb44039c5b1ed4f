"""Parses and validates request bodies. A field is applied or rejected, never ignored."""

import codecs
from typing import Annotated, Any, Self

import jiter
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    Strict,
    ValidationError,
    model_validator,
)

from toolkit.protocol.errors import ApiError
from toolkit.protocol.limits import MAX_QUOTED_LENGTH

# Fields that cannot change the output. A generation request reads the first four as its prefix cache scope.
NO_EFFECT_FIELDS = frozenset({
    "cache_salt", "prompt_cache_key", "safety_identifier", "user",
    "metadata", "store", "service_tier", "request_id", "prediction", "prompt_cache_retention",
    "prompt_cache_options",
})  # fmt: skip

# Unsupported features, each with the value that disables it. Many clients send these in every request.
DISABLED_VALUE_BY_FIELD = {
    "best_of": 1, "suffix": "", "echo": False, "modalities": ["text"], "verbosity": "medium", "priority": 0,
    "use_beam_search": False, "length_penalty": 1, "skip_special_tokens": True, "include_obfuscation": False,
    "background": False, "top_logprobs": 0, "defer_loading": False, "speed": "standard",
}  # fmt: skip

TokenIds = list[Annotated[int, Strict(), Field(ge=0)]]


def accept_text_as_parts(parts_type: Any) -> BeforeValidator:
    """For a list of content parts that may also be written as a string."""
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | parts_type,
    )


def parse_json(data: bytes, *, allow_duplicate_keys: bool = False) -> Any:
    """Unlike `json.loads`, rejects duplicate keys, NaN, lone surrogates and nesting deeper than 200."""
    try:
        return jiter.from_json(
            data.removeprefix(codecs.BOM_UTF8),
            allow_inf_nan=False,
            catch_duplicate_keys=not allow_duplicate_keys,
        )
    except ValueError as error:
        cause = str(error)
        if len(cause) > 2 * MAX_QUOTED_LENGTH:  # it quotes a duplicate key in full, then gives the position
            cause = f"{cause[:MAX_QUOTED_LENGTH]}…{cause[-MAX_QUOTED_LENGTH:]}"
        raise ApiError(400, f"The request is not valid JSON in UTF-8: {cause}.") from None


def _enable_fail_fast(schema: Any) -> None:
    """Stop validating a collection at its first invalid item. A million errors would take a gigabyte."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "tuple", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            _enable_fail_fast(child)


class RequestModel(BaseModel):
    """The base class of request bodies and their nested objects."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _enable_fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_no_effect_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        declared_fields, retained_fields = cls.model_fields, {}
        for name, value in fields.items():
            if value is not None and (
                name in declared_fields
                or (name not in NO_EFFECT_FIELDS and value != DISABLED_VALUE_BY_FIELD.get(name))
            ):
                retained_fields[name] = value
                if len(retained_fields) > len(declared_fields):  # at least one will be rejected
                    break
        return retained_fields

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        """Validate a parsed JSON value. Raises an ApiError that names the invalid field."""
        if not isinstance(fields, dict):
            raise ApiError(400, "The request must be a JSON object.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _convert_validation_error(error) from None


def _convert_validation_error(error: ValidationError) -> ApiError:
    # A union reports an error for every member. The deepest location is in the member that the client meant.
    detail = max(error.errors(include_input=False, include_url=False), key=lambda detail: len(detail["loc"]))
    segments = [str(segment) for segment in detail["loc"]]
    if detail["type"] == "extra_forbidden":
        path = ".".join(segments)[:100]
        return ApiError(400, f"The field {path!r} is not supported.", "unsupported_parameter", path)
    # Pydantic inserts a union's member into the location, as in "list[str]".
    path = ".".join(name for name in segments if "[" not in name and name not in ("str", "bool"))[:100]
    if detail["type"] == "missing":
        return ApiError(400, f"The field {path!r} is required.", "missing_required_parameter", path)
    cause = detail["msg"][: 2 * MAX_QUOTED_LENGTH]  # it may quote a `type` in full
    return ApiError(400, f"Invalid value for {path}: {cause}.", "invalid_value", path)
