"""Rejects JSON mistaken for a schema. Unknown keywords are annotations, so it would allow anything."""

from collections.abc import Callable
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar.jsonschema_import import Draft4Validator, Draft201909Validator, Draft202012Validator
from toolkit.grammar.limits import truncate_message

_WRAPPED_SCHEMA_KEYS = (
    "schema", "json_schema", "parameters", "input_schema", "inputSchema", "function", "response_format",
    "structured_outputs", "guided_json",
)  # fmt: skip
_WRAPPER_KEYS = {*_WRAPPED_SCHEMA_KEYS, "name", "description", "strict", "type"}
_ASSERTION_KEYWORDS = {
    *Draft4Validator.VALIDATORS, *Draft201909Validator.VALIDATORS, *Draft202012Validator.VALIDATORS
}  # fmt: skip
# Includes the keywords that assert nothing alone, and the annotations of OpenAPI and of editors.
_ANNOTATION_KEYWORDS = {
    "$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment", "$defs",
    "definitions", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "contentEncoding", "contentMediaType", "contentSchema", "then", "else", "minContains", "maxContains",
    "example", "nullable", "discriminator", "externalDocs", "xml", "markdownDescription",
}  # fmt: skip
_FIELD_KEYWORDS = {
    "properties", "patternProperties", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf",
    "if", "enum", "const",
}  # fmt: skip
_TYPE_NAMES = ("string", "integer", "number", "boolean", "array", "object", "str", "int", "float", "bool")


def reject_lookalike(root: dict[str, Any]) -> None:
    """Raises GrammarError for a wrapper, an example value, or fields that are listed outside `properties`."""
    if root.keys() <= _WRAPPER_KEYS:
        for key in _WRAPPED_SCHEMA_KEYS:
            if isinstance(root.get(key), dict):
                raise GrammarError(f"This is a wrapper around a schema: give what is under {key!r}.")
    _reject_misplaced_fields(root, "This", _describes_fields)
    unknown_keys = _list_unknown_keys(root)
    if root.get("type") == "array" and root.keys() & _ASSERTION_KEYWORDS == {"type"}:
        for key in unknown_keys:
            if isinstance(root[key], dict) and _describes_fields(root[key]):
                raise GrammarError(
                    f"This is not a JSON Schema: {truncate_message(key, 40)!r} is not a keyword. An "
                    "array's element "
                    'schema belongs under "items".'
                )
    if unknown_keys and not root.keys() & _ASSERTION_KEYWORDS:
        raise GrammarError(
            f"This is not a JSON Schema: {truncate_message(unknown_keys[0], 40)!r} is not a "
            "keyword, and nothing "
            'beside it constrains the value. A schema has a keyword such as "type" or "properties".'
        )


def reject_nested_lookalike(node: dict[str, Any], path: str) -> None:
    """Raises GrammarError if the subschema at `path` lists fields outside `properties`."""
    # Published schemas have untyped subschemas such as {"street": {"type": "string"}}, which must compile.
    is_field = _describes_fields if "type" in node else _is_type_name
    _reject_misplaced_fields(node, f"The subschema at {truncate_message(path, 80)}", is_field)


def _reject_misplaced_fields(node: dict[str, Any], subject: str, is_field: Callable[[Any], bool]) -> None:
    if not _lacks_fields(node):
        return
    for key in _list_unknown_keys(node):
        if is_field(node[key]):
            raise GrammarError(
                f"{subject} is not a JSON Schema: {truncate_message(key, 40)!r} is not a keyword. "
                "List the fields as in "
                '{"type": "object", "properties": {"name": {"type": "string"}}}.'
            )


def _lacks_fields(node: dict[str, Any]) -> bool:
    """Whether `node` allows an object and has no keyword that can define the object's fields."""
    types = node.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        return False
    return not node.keys() & _FIELD_KEYWORDS and not isinstance(node.get("additionalProperties"), dict)


def _list_unknown_keys(node: dict[str, Any]) -> list[str]:
    return [key for key in node if key not in _ASSERTION_KEYWORDS and not _is_annotation(key, node[key])]


def _is_annotation(key: str, value: Any) -> bool:
    is_draft4_id = key == "id" and isinstance(value, str) and value not in _TYPE_NAMES
    return key in _ANNOTATION_KEYWORDS or key.startswith("x-") or is_draft4_id


def _is_type_name(value: Any) -> bool:
    return value in _TYPE_NAMES


def _describes_fields(value: Any) -> bool:
    """Whether `value` is a type name or a typed schema, or a mapping or list that contains one."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(
        _is_type_name(member.get("type") if isinstance(member, dict) else member)
        for member in (value, *members)
    )
