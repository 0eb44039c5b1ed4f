"""Proves that subschemas are disjoint, so that their `oneOf` is an `anyOf` that a token bitmask can enforce.

The proof uses types, constants and required properties, which are the usual discriminators of a union.
"""

from collections.abc import Callable, Hashable
from itertools import combinations, product
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Node

JSON_TYPES = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_MAX_STEPS = 500_000
_MAX_PROPERTY_DEPTH = 3


def get_json_type(value: Any) -> str:
    """A value's JSON type. Numbers are split into "integer" and "fraction", so that no two types overlap."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    type_names = {
        type(None): "null",
        bool: "boolean",
        int: "integer",
        str: "string",
        list: "array",
        dict: "object",
    }
    return type_names[type(value)]


def get_allowed_types(node: Node) -> frozenset[str]:
    """The types that a subschema's `type` admits."""
    declared = node.get("type", JSON_TYPES)
    names = frozenset([declared] if isinstance(declared, str) else declared)
    return names - {"number"} | {"integer", "fraction"} if "number" in names else names


def to_hashable(value: Any) -> Hashable:
    """A key that is equal for equal JSON values: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, to_hashable(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(to_hashable, value))
    return str(value).encode() if isinstance(value, bool) else value


def get_constants(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


class _StepLimitExceeded(Exception):
    pass


class DisjointnessProver:
    """Works on the subschemas that a backend receives. After `_MAX_STEPS` steps, every proof fails."""

    def __init__(self, resolve: Callable[[str], Node | bool]) -> None:
        self._resolve = resolve
        self._step_count = 0

    def are_exclusive(self, branches: list[Any], context: Node) -> bool:
        """Whether a value that matches `context` matches at most one of `branches`."""
        constant_lists = [get_constants(branch) if isinstance(branch, dict) else None for branch in branches]
        if None not in constant_lists:  # linear, where comparing all pairs of constants would be quadratic
            values = [
                value for constants in constant_lists for value in set(map(to_hashable, constants or ()))
            ]
            return len(set(values)) == len(values)
        try:
            return all(
                self._are_disjoint([a, context], [b, context], 0) for a, b in combinations(branches, 2)
            )
        except (RecursionError, _StepLimitExceeded):
            return False

    def list_cases(self, nodes: list[Any]) -> list[list[Node]]:
        """The conjunction `nodes` as a union of conjunctions, with `$ref`, `allOf` and `anyOf` expanded."""
        try:
            return self._expand_cases(nodes)
        except (RecursionError, _StepLimitExceeded):
            raise GrammarError("The schema's unions expand to too many alternatives.") from None

    def _are_disjoint(self, left: list[Any], right: list[Any], depth: int) -> bool:
        """`left` and `right` are each a conjunction of subschemas."""
        return all(
            self._are_cases_disjoint(a, b, depth)
            for a, b in product(self._expand_cases(left), self._expand_cases(right))
        )

    def _expand_cases(self, nodes: list[Any]) -> list[list[Node]]:
        """The disjunctive normal form of the conjunction `nodes`, with references resolved."""
        cases: list[list[Node]] = [[]]
        for node in nodes:
            if isinstance(node, bool):
                cases = cases if node else []
                continue
            conjunct_cases = self._expand_cases(
                [*node.get("allOf", ()), self._resolve(node["$ref"]) if "$ref" in node else True]
            )
            branch_cases = [
                case for branch in node.get("anyOf", [True]) for case in self._expand_cases([branch])
            ]
            self._count_steps(len(cases) * len(conjunct_cases) * len(branch_cases))
            cases = [[*a, node, *b, *c] for a, b, c in product(cases, conjunct_cases, branch_cases)]
        return cases

    def _are_cases_disjoint(self, left: list[Node], right: list[Node], depth: int) -> bool:
        conjuncts = left + right
        types = JSON_TYPES.intersection(*map(get_allowed_types, conjuncts))
        constant_lists = [values for node in conjuncts if (values := get_constants(node)) is not None]
        self._count_steps(len(conjuncts) + sum(map(len, constant_lists)))
        if constant_lists:
            common_values = set.intersection(
                *({to_hashable(v) for v in values if get_json_type(v) in types} for values in constant_lists)
            )
            types = frozenset(
                get_json_type(value) for value in constant_lists[0] if to_hashable(value) in common_values
            )
        if types != {"object"} or depth == _MAX_PROPERTY_DEPTH:
            return not types
        required = dict.fromkeys(key for node in conjuncts for key in node.get("required", ()))
        return any(
            self._are_disjoint(list_property_schemas(key, left), list_property_schemas(key, right), depth + 1)
            for key in required
        )

    def _count_steps(self, step_count: int) -> None:
        self._step_count += step_count
        if self._step_count > _MAX_STEPS:
            raise _StepLimitExceeded


def list_property_schemas(key: str, nodes: list[Node]) -> list[Any]:
    """The subschemas of `nodes` that are certain to apply to the property `key`."""
    return [
        node.get("properties", {}).get(
            key, "patternProperties" in node or node.get("additionalProperties", True)
        )
        for node in nodes
    ]
