"""Converts Pydantic models, and the other types that Pydantic supports, to JSON schemas."""

import json
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from toolkit.errors import GrammarError
from toolkit.grammar.limits import truncate_message

_DECIMAL_PATTERN = r"^-?[0-9]+(\.[0-9]+)?$"
_KEY_PATTERNS = {
    "int": "^-?[0-9]+$",
    "float": _DECIMAL_PATTERN,
    "decimal": _DECIMAL_PATTERN,
    "bool": "^(true|false)$",
}


class _StrictSchemaGenerator(GenerateJsonSchema):
    """Tightens Pydantic's default schemas, which allow JSON that its models reject."""

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        root = super().generate(schema, mode)
        _require_discriminators(root, root.get("$defs", {}))
        return root

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().decimal_schema(schema)
        for branch in generated.get("anyOf", ()):
            if branch["type"] == "string":
                branch["pattern"] = _DECIMAL_PATTERN
        return generated

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().dict_schema(schema)
        key_schema = generated.get("propertyNames", {})
        enum_keys = self._resolve_reference(key_schema).get("enum")
        value_schema = generated.get("additionalProperties", True)
        if pattern := _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type")):
            generated["patternProperties"] = {pattern: value_schema}
        elif enum_keys and all(isinstance(name, str) for name in enum_keys):
            generated["properties"] = dict.fromkeys(enum_keys, value_schema)
        if generated.keys() & {"properties", "patternProperties"}:
            generated["additionalProperties"] = False
            if pattern or enum_keys:
                generated.pop("propertyNames", None)
        return generated

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """A model discards unknown keys, so the schema disallows them."""
        generated = super().generate_inner(schema)
        node = self._resolve_reference(generated)
        if schema["type"] in ("model", "dataclass", "typed-dict") and "properties" in node:
            node.setdefault("additionalProperties", False)
        return generated

    def _resolve_reference(self, node: JsonSchemaValue) -> JsonSchemaValue:
        """The target of `node`'s `$ref` if that is already defined; otherwise `node`."""
        is_defined = self.json_to_defs_refs.get(node.get("$ref", "")) in self.definitions
        return self.resolve_ref_schema(node) if is_defined else node


def _require_discriminators(node: Any, definitions: dict[str, Any]) -> None:
    """Makes a union's discriminator required, even where a member has a default for it."""

    def require_property(branch: dict[str, Any], tag_key: str) -> None:
        branch = definitions.get(branch.get("$ref", "").removeprefix("#/$defs/"), branch)
        for member in [*branch.get("oneOf", ()), *branch.get("anyOf", ())]:
            require_property(member, tag_key)
        if tag_key in branch.get("properties", ()) and tag_key not in branch.setdefault("required", []):
            branch["required"].append(tag_key)

    match node:
        case {"discriminator": {"propertyName": str(tag_key)}, "oneOf": list()}:
            require_property(node, tag_key)
    for child in [*node.values()] if isinstance(node, dict) else node if isinstance(node, list) else ():
        _require_discriminators(child, definitions)


class ModelAdapter:
    """A type's JSON schema and its parser."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema_text = json.dumps(self._adapter.json_schema(schema_generator=_StrictSchemaGenerator))
        except PydanticUserError as error:
            reason = truncate_message(error.message.splitlines()[0])
            raise GrammarError(f"{truncate_message(annotation, 80)} has no JSON schema: {reason}.") from None

    def parse(self, text: str) -> Any:
        """The instance for the JSON `text`. Runs the model's own validators."""
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            first_error = error.errors()[0]
            path = ".".join(["$", *map(str, first_error["loc"])])
            raise GrammarError(
                f"The reply fails model validation at {path}: {truncate_message(first_error['msg'])}."
            ) from None
        except Exception as error:  # from a user-defined validator; it must fail only this request
            raise GrammarError(f"The model's validator raised {truncate_message(repr(error))}.") from error


get_model_adapter = lru_cache(maxsize=256)(ModelAdapter)
