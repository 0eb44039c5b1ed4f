"""Splits a schema into the subset that a backend's token bitmask enforces, and the unenforced keywords.

The subset is normalized to JSON Schema draft 2020-12: annotations are removed (including `x-guidance`),
the forms of older drafts are converted, and each reference points into one `$defs`.
"""

import math
from dataclasses import dataclass
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Backend, Node
from toolkit.grammar.disjoint import DisjointnessProver, get_allowed_types
from toolkit.grammar.limits import check_time
from toolkit.grammar.schema import Schema
from toolkit.grammar.validator import FORMATS, get_keyword_checks

_NUMERIC_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_FORWARDED_KEYWORDS = {
    "$ref", "allOf", "anyOf", "oneOf", "type", "const", "enum", *_NUMERIC_KEYWORDS,
    "minLength", "maxLength", "pattern", "format", "items", "prefixItems", "minItems", "maxItems",
    "properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties",
}  # fmt: skip
# Keywords that apply to one type, and have no effect where `type` excludes it.
_KEYWORD_TYPES = {
    **dict.fromkeys(_NUMERIC_KEYWORDS, "integer"),
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), "string"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "required"), "object"),
    **dict.fromkeys(("minProperties", "maxProperties", "propertyNames", "dependencies"), "object"),
}
_NORMALIZED_KEYWORDS = ("prefixItems", "exclusiveMinimum", "exclusiveMaximum")
_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_MAX_COUNT = 2**31 - 1  # the backends parse a count as int32, and no context holds a longer value
_OUTWARD_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_INTEGER_ROUNDING = {
    "minimum": math.ceil, "exclusiveMinimum": math.floor, "maximum": math.floor, "exclusiveMaximum": math.ceil
}  # fmt: skip
# Values with which a keyword has no effect.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "minProperties": (0,),
    "required": ([],),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas", "patternProperties"), ({},)),
    **dict.fromkeys(("propertyNames", "unevaluatedItems", "unevaluatedProperties"), (True, {})),
}


@dataclass(frozen=True)
class UnenforcedKeyword:
    """A keyword that only the validator checks, and the JSON pointer of the subschema that contains it."""

    keyword: str
    path: str

    def __str__(self) -> str:
        return f"{self.keyword} at {self.path}"


def extract_enforceable_subset(
    schema: Schema, backend: Backend, strict: bool
) -> tuple[Node, tuple[UnenforcedKeyword, ...]]:
    """The enforceable subset of `schema` and the unenforced keywords, which are an error with `strict`."""
    splitter = _SchemaSplitter(schema, backend, conservative=False)
    subset = splitter.split_schema()
    if splitter.has_unmergeable_keywords and not backend.supports_schema(subset):
        splitter = _SchemaSplitter(schema, backend, conservative=True)
        subset = splitter.split_schema()
    unenforced = tuple(splitter.unenforced)
    if strict and unenforced:
        suffix = f" and {len(unenforced) - 5} more" if len(unenforced) > 5 else ""
        keyword_list = ", ".join(map(str, unenforced[:5])) + suffix
        raise GrammarError(
            f"The schema is strict, but {backend.name}'s token bitmask cannot enforce {keyword_list}."
        )
    return subset, unenforced


class _SchemaSplitter:
    """With `conservative`, it also drops the keywords that a backend supports alone but may fail to merge."""

    def __init__(self, schema: Schema, backend: Backend, conservative: bool) -> None:
        self.has_unmergeable_keywords = False  # whether `conservative` affects the result
        self._conservative = conservative
        self.unenforced: dict[UnenforcedKeyword, None] = {}
        self._schema = schema
        self._backend = backend
        self._validated_keywords = get_keyword_checks(schema.draft)
        self._references: dict[int, str] = {}
        self._active_targets: set[int] = set()
        self._definitions: dict[str, Node | bool] = {}
        self._unions: list[tuple[Node, list[Any], str]] = []  # each `oneOf`: its parent, branches and path

    def split_schema(self) -> Node:
        root = self._convert_subschema(self._schema.root)
        prover = DisjointnessProver(self._definitions.__getitem__)
        for parent, branches, path in self._unions:
            context = {key: value for key, value in parent.items() if key not in ("anyOf", "allOf")}
            if not prover.are_exclusive(branches, context):
                self.unenforced[UnenforcedKeyword("oneOf", path)] = None
        self._check_satisfiable(root)
        definitions = {reference.rpartition("/")[2]: node for reference, node in self._definitions.items()}
        return (root if isinstance(root, dict) else {}) | ({"$defs": definitions} if definitions else {})

    def _convert_subschema(self, original: Node | bool) -> Node | bool:
        if isinstance(original, bool):
            return original and {}
        check_time()
        path = self._schema.get_path(original)
        node = self._drop_no_op_keywords(
            _normalize_keywords(self._schema.get_effective_keywords(original), self._schema.draft)
        )
        dropped = (
            node.keys() - _FORWARDED_KEYWORDS
            | self._backend.get_unsupported_keywords(node)
            | self._find_unmergeable_keywords(node, original)
        )
        if "patternProperties" in dropped:  # otherwise the matching keys would count as additional
            dropped |= node.keys() & {"additionalProperties"}
        converted = {
            key: self._convert_value(key, value, original)
            for key, value in node.items()
            if key not in dropped
        }
        unenforced_keywords = dropped | self._backend.get_unenforced_keywords(converted)
        self.unenforced |= dict.fromkeys(
            UnenforcedKeyword(key, path) for key in node if key in unenforced_keywords
        )
        if "oneOf" not in converted:
            return converted
        self._unions.append((converted, converted["oneOf"], path))
        # A backend generates properties in the order in which it visits them, so the union keeps its index.
        if "anyOf" not in converted:
            return {"anyOf" if key == "oneOf" else key: value for key, value in converted.items()}
        siblings = {key: value for key, value in converted.items() if key != "oneOf"}
        return siblings | {"allOf": [*converted.get("allOf", ()), {"anyOf": converted["oneOf"]}]}

    def _find_unmergeable_keywords(self, node: Node, original: Node) -> set[str]:
        keywords = node.keys() & {"patternProperties", "minProperties", "maxProperties"}
        if "$ref" in node and id(self._schema.get_reference_target(original)) in self._active_targets:
            keywords.add("$ref")  # a cycle
        self.has_unmergeable_keywords |= bool(keywords)
        return keywords if self._conservative else set()

    def _drop_no_op_keywords(self, node: Node) -> Node:
        types = get_allowed_types(node)
        return {
            key: value
            for key, value in node.items()
            if (key in self._validated_keywords or key in _NORMALIZED_KEYWORDS)
            and (key not in _KEYWORD_TYPES or _KEYWORD_TYPES[key] in types)
            and value not in _NO_OP_VALUES.get(key, ())
            and (key != "format" or value in FORMATS)
            and (key != "if" or "then" in node or "else" in node)
        }

    def _convert_value(self, keyword: str, value: Any, parent: Node) -> Any:
        if keyword == "$ref":
            return self._define_reference(self._schema.get_reference_target(parent))
        if keyword in ("properties", "patternProperties"):
            return {key: self._convert_subschema(child) for key, child in value.items()}
        if keyword in ("anyOf", "oneOf"):
            return [self._convert_subschema(branch) for branch in value if branch is not False]
        if keyword in ("allOf", "prefixItems"):
            return [self._convert_subschema(child) for child in value]
        return self._convert_subschema(value) if keyword in ("items", "additionalProperties") else value

    def _define_reference(self, target: Node | bool) -> str:
        if id(target) not in self._references:
            reference = self._references[id(target)] = f"#/$defs/d{len(self._references)}"
            self._active_targets.add(id(target))
            self._definitions[reference] = self._convert_subschema(target)
            self._active_targets.remove(id(target))
        return self._references[id(target)]

    def _check_satisfiable(self, root: Node | bool) -> None:
        """Both backends compile a schema that must contain itself, and then never allow the output to end."""
        finite_references: set[str] = set()
        pending = list(self._definitions)
        while ready := [
            reference
            for reference in pending
            if _has_finite_instance(self._definitions[reference], finite_references)
        ]:
            check_time()
            finite_references.update(ready)
            pending = [reference for reference in pending if reference not in finite_references]
        if not _has_finite_instance(root, finite_references):
            raise GrammarError(
                "No JSON value satisfies the schema: a required subschema is false, empty or infinite."
            )


def _has_finite_instance(node: Node | bool, finite_references: set[str]) -> bool:
    """Whether a subschema may have a finite value, given the references that are known to have one."""
    if isinstance(node, bool):
        return node
    if node.get("enum") == [] or ("$ref" in node and node["$ref"] not in finite_references):
        return False
    required_children = list(node.get("allOf", ()))
    if get_allowed_types(node) == {"object"}:
        required_children += [node.get("properties", {}).get(key, True) for key in node.get("required", ())]
    if get_allowed_types(node) == {"array"} and node.get("minItems"):
        required_children.append([*node.get("prefixItems", ()), node.get("items", True)][0])
    return all(_has_finite_instance(child, finite_references) for child in required_children) and any(
        _has_finite_instance(branch, finite_references) for branch in node.get("anyOf", [True])
    )


def _normalize_keywords(node: Node, draft: Any) -> Node:
    """A copy of `node` with tuples and exclusive bounds in the form of JSON Schema draft 2020-12."""
    node = dict(node)
    if "prefixItems" not in draft.VALIDATORS:
        node.pop("prefixItems", None)
    additional_items = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], additional_items
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    # 2.0 is a valid count.
    node |= {key: min(int(node[key]), _MAX_COUNT) for key in _COUNT_KEYWORDS if key in node}
    if "fraction" not in get_allowed_types(node):  # xgrammar rejects a fractional bound on an integer
        node |= {
            key: round_bound(node[key])
            for key, round_bound in _INTEGER_ROUNDING.items()
            if node.get(key, 0) % 1
        }
    # The backends parse doubles, in which a bound such as the largest int64 would round outward.
    large_bounds = {
        key: node[key] for key in _OUTWARD_SIGNS if key in node and 2**53 < abs(node[key]) < 2**64
    }
    if all(bound * _OUTWARD_SIGNS[key] > 0 for key, bound in large_bounds.items()):
        node |= {key: math.nextafter(math.nextafter(bound, 0), 0) for key, bound in large_bounds.items()}
    return node
