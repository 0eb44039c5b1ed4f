"""Parses OpenAI's `tools` and `tool_choice`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar.limits import MAX_TOOLS, check_size, truncate_message
from toolkit.grammar.schema_text import serialize_schema

_NAME_PATTERN = re.compile(r"[\w.:/-]{1,128}")
_EXPECTED_FORMAT = '{"type": "function", "function": {"name": ...}}'
_EMPTY_OBJECT_SCHEMA = {"type": "object", "additionalProperties": False}
_COMPOSITION_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}
_OPENING_KEYWORDS = (
    "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "if",
    "dependencies", "dependentSchemas", "dependentRequired",
)  # fmt: skip


@dataclass(frozen=True)
class Tool:
    name: str
    schema_text: str
    strict: bool
    is_closed: bool  # only listed parameters are allowed


def parse_tools(tools: Sequence[Any] | None, tool_choice: Any, strict: bool) -> tuple[Tool, ...]:
    """The tools that the request may call."""
    if len(tools or ()) > MAX_TOOLS:
        raise GrammarError(f"There are more than {MAX_TOOLS} tools.")
    tools_by_name: dict[str, Tool] = {}
    for index, definition in enumerate(tools or ()):
        tool = _parse_tool(definition, index, strict)
        if tools_by_name.setdefault(tool.name, tool) is not tool:
            raise GrammarError(f"Two tools are named {tool.name!r}.")
    check_size("list of tools", sum(len(tool.schema_text) for tool in tools_by_name.values()))
    if tool_choice == "required" and not tools_by_name:
        raise GrammarError('tool_choice is "required", but there are no tools.')
    if tool_choice in ("none", "auto", "required"):
        return () if tool_choice == "none" else tuple(tools_by_name.values())
    name = _get_function(tool_choice).get("name")
    if not isinstance(name, str):
        raise GrammarError(f'tool_choice must be "none", "auto", "required" or {_EXPECTED_FORMAT}.')
    if name not in tools_by_name:
        raise GrammarError(f"tool_choice names {truncate_message(name, 80)!r}, which is not among the tools.")
    return (tools_by_name[name],)


def _get_function(definition: Any) -> dict[str, Any]:
    is_function = isinstance(definition, dict) and definition.get("type", "function") == "function"
    return definition["function"] if is_function and isinstance(definition.get("function"), dict) else {}


def _parse_tool(definition: Any, index: int, strict: bool) -> Tool:
    function = _get_function(definition)
    name, parameters = function.get("name"), function.get("parameters") or _EMPTY_OBJECT_SCHEMA
    if not isinstance(name, str):
        raise GrammarError(f"Tool {index} must be {_EXPECTED_FORMAT}.")
    if not _NAME_PATTERN.fullmatch(name):
        raise GrammarError(
            f"The tool name {truncate_message(name, 80)!r} must be 1 to 128 letters, digits or _ - . : /."
        )
    schema_type = parameters.get("type", "object") if isinstance(parameters, dict) else None
    if "object" not in (schema_type if isinstance(schema_type, list) else [schema_type]):
        raise GrammarError(f"The parameters of the tool {name!r} must be the schema of an object.")
    parameters, is_closed = parameters | {"type": "object"}, not _mentions_other_properties(parameters)
    if is_closed and _is_plain_object(parameters):  # so the validator also rejects an unlisted parameter
        parameters["additionalProperties"] = False
    return Tool(name, serialize_schema(parameters), strict or bool(function.get("strict")), is_closed)


def _mentions_other_properties(schema: dict[str, Any]) -> bool:
    """Whether a keyword that the bitmask may not see can introduce properties."""
    return any(schema.get(keyword, False) is not False for keyword in _OPENING_KEYWORDS)


def _is_plain_object(schema: dict[str, Any]) -> bool:
    """Whether `properties` alone lists all of an object's parameters."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        not (isinstance(properties, dict) and isinstance(required, list))
        or schema.keys() & _COMPOSITION_KEYWORDS
    ):
        return False
    return all(isinstance(key, str) and key in properties for key in required)
