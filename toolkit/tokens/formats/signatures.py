"""The JSON types of each tool's parameters. A format with raw strings needs them to tell 5 from "5"."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

ALL_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
}
_MAX_DEPTH = 200


class ToolSignatures:
    """`load_schemas` has a function for each tool's name, since most tools are never called."""

    def __init__(self, load_schemas: Mapping[str, Callable[[], Any]]) -> None:
        self._load_schemas = load_schemas
        self._resolvers: dict[str, _TypeResolver] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._load_schemas

    def get_types(self, name: str, key: str) -> frozenset[str]:
        """The types that the tool's schema allows for the parameter `key`; all of them if it does not say."""
        if name not in self._load_schemas:
            return ALL_TYPES
        if name not in self._resolvers:
            self._resolvers[name] = _TypeResolver(self._load_schemas[name]())
        return self._resolvers[name].get_parameter_types(key)


class _TypeResolver:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._parameter_types: dict[str, frozenset[str]] = {}

    def get_parameter_types(self, key: str) -> frozenset[str]:
        if (types := self._parameter_types.get(key)) is None:
            types = self._find_types(self._root, key, {}, 0) or ALL_TYPES
            if types != ALL_TYPES and len(self._parameter_types) < 1024:  # the model can invent keys
                self._parameter_types[key] = types
        return types

    def _find_types(
        self, node: Any, key: str | None, memo: dict[tuple[int, bool], frozenset[str]], depth: int
    ) -> frozenset[str]:
        """The types of the property `key` of `node`, or with no key those of `node` itself."""
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return frozenset() if node is False else ALL_TYPES
        memo_key = (id(node), key is None)
        if memo_key in memo:
            return memo[memo_key]
        memo[memo_key] = ALL_TYPES  # for a reference cycle

        def find_types(child: Any) -> frozenset[str]:
            return self._find_types(child, key, memo, depth + 1)

        if key is None:
            types = _get_own_types(node)
        else:
            types = self._find_types(_get_property_schema(node, key), None, memo, depth + 1)
        for child in [*_get_list(node, "allOf"), self._resolve_reference(node.get("$ref"))]:
            types &= find_types(child)
        for keyword in ("anyOf", "oneOf"):
            branch_types = list(map(find_types, _get_list(node, keyword)))
            if key is not None:  # a branch that does not list the parameter is not the one that has it
                branch_types = [branch for branch in branch_types if branch != ALL_TYPES]
            if branch_types:
                types &= frozenset().union(*branch_types)
        memo[memo_key] = types
        return types

    def _resolve_reference(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return True
        node = self._root
        for segment in reference.split("/")[1:]:
            segment = unquote(segment).replace("~1", "/").replace("~0", "~")
            members = (
                {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            )
            node = members.get(segment) if isinstance(members, dict) else None
        return node


def _get_list(node: dict[str, Any], keyword: str) -> list[Any]:
    return node[keyword] if isinstance(node.get(keyword), list) else []


def _get_property_schema(node: dict[str, Any], key: str) -> Any:
    properties = node.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return "patternProperties" in node or node.get("additionalProperties") or True


def _get_own_types(node: dict[str, Any]) -> frozenset[str]:
    names = [node["type"]] if isinstance(node.get("type"), str) else _get_list(node, "type")
    types = frozenset("number" if name == "integer" else str(name) for name in names) or ALL_TYPES
    constants = [node["const"]] if "const" in node else _get_list(node, "enum")
    return types & ({_TYPE_NAMES.get(type(value), "object") for value in constants} or ALL_TYPES)
