"""Rewrites valid tool definitions for the chat templates that would reject them."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from toolkit.tokens.template_probe import TOOL

Json = dict[str, Any]

_OPTIONAL_FIELD_DEFAULTS: Json = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ToolAdapter:
    """`accepts_tool` says whether the template renders a chat with that tool."""

    def __init__(self, accepts_tool: Callable[[Json], bool]) -> None:
        self._accepts_tool = accepts_tool

    def adapt_tool(self, tool: Json) -> Json:
        if not isinstance(function := tool.get("function"), dict):
            return tool
        defaults = {key: value for key, value in self._required_fields.items() if function.get(key) is None}
        function = function | defaults
        match function:
            case {"parameters": {"properties": dict(properties)} as parameters} if (
                self._requires_text_defaults
            ):
                properties = {name: _serialize_default(schema) for name, schema in properties.items()}
                function["parameters"] = parameters | {"properties": properties}
        return tool | {"function": function}

    def _rejects_function(self, function: Json) -> bool:
        return self._accepts_tool(TOOL) and not self._accepts_tool(TOOL | {"function": function})

    @cached_property
    def _required_fields(self) -> Json:
        """The items of _OPTIONAL_FIELD_DEFAULTS without which the template rejects a tool."""
        return {
            key: default
            for key, default in _OPTIONAL_FIELD_DEFAULTS.items()
            if self._rejects_function(
                {name: value for name, value in TOOL["function"].items() if name != key}
            )
        }

    @cached_property
    def _requires_text_defaults(self) -> bool:
        """gpt-oss's template concatenates the `default` of an `enum` or `oneOf` with a string."""
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "enum": [1], "default": 1}}}
        return self._rejects_function(TOOL["function"] | {"parameters": parameters})


def _serialize_default(schema: Any) -> Any:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    if not (schema.get("enum") or schema.get("oneOf")):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
