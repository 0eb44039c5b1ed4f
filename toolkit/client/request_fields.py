"""Builders for the fields of a chat completion request."""

from typing import Any

RequestFields = dict[str, Any]

NO_THINKING: RequestFields = {"chat_template_kwargs": {"enable_thinking": False}}


def build_object_schema(**properties: Any) -> dict[str, Any]:
    """Build the JSON Schema of an object that has exactly `properties`, all required.

    >>> build_object_schema(ok={"type": "boolean"})["required"]
    ['ok']
    """
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def build_response_format(schema: dict[str, Any]) -> RequestFields:
    """Build the request field that constrains the output to `schema`.

    >>> build_response_format({"type": "string"})["response_format"]["type"]
    'json_schema'
    """
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": schema}}}
