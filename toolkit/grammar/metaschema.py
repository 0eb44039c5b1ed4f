"""A fast equivalent of the 2020-12 metaschema, which takes seven `$ref` lookups for each subschema."""

from functools import cache
from typing import Any
from urllib.parse import urljoin

from jsonschema_specifications import REGISTRY

from toolkit.grammar.backend import Node
from toolkit.grammar.jsonschema_import import Draft202012Validator


def is_valid_2020_schema(schema: Node | bool) -> bool:
    return Draft202012Validator(_flatten_metaschema()).is_valid(schema)


@cache
def _flatten_metaschema() -> Node:
    """One object with the properties of all vocabularies. Each reference is replaced with its target."""
    metaschema = Draft202012Validator.META_SCHEMA
    uris = (urljoin(metaschema["$id"], member["$ref"]) for member in metaschema["allOf"])
    documents = [metaschema, *map(REGISTRY.contents, uris)]
    definitions = {name: node for document in documents for name, node in document.get("$defs", {}).items()}
    root: Node = {"type": metaschema["type"]}

    def inline_references(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inline_references, value))
        if not isinstance(value, dict):
            return value
        if "$dynamicRef" in value:
            return root
        node = {key: inline_references(member) for key, member in value.items()}
        if reference := node.pop("$ref", None):
            return inline_references(definitions[reference.rpartition("/")[2]]) | node
        return node

    root["properties"] = {
        name: inline_references(node)
        for document in documents
        for name, node in document["properties"].items()
    }
    return root
