"""Loads a JSON schema: validates it, checks its size, and resolves its references without network access."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Node
from toolkit.grammar.jsonschema_import import (
    Draft4Validator,
    Draft6Validator,
    Draft7Validator,
    Draft201909Validator,
    Draft202012Validator,
    best_match,
)
from toolkit.grammar.limits import (
    MAX_DEPTH,
    MAX_REFERENCE_DEPTH,
    MAX_SUBSCHEMAS,
    check_time,
    truncate_message,
)
from toolkit.grammar.metaschema import is_valid_2020_schema
from toolkit.grammar.patterns import compile_pattern
from toolkit.grammar.schema_lookalikes import reject_lookalike, reject_nested_lookalike
from toolkit.json_objects import DuplicateKeyError, build_json_object

# Many schemas have no `$schema` and use an older JSON Schema draft's forms, such as a list under `items`.
_FALLBACK_DRAFTS = (Draft202012Validator, Draft7Validator, Draft4Validator)
_DRAFTS = (*_FALLBACK_DRAFTS, Draft201909Validator, Draft6Validator)

_SUBSCHEMA_KEYWORDS = (
    "additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items", "not",
    "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_SUBSCHEMA_MAP_KEYWORDS = ("dependencies", "dependentSchemas", "patternProperties", "properties")
# An unterminated string matches too, which keeps the scan linear.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}


class Schema:
    """A schema that is valid against its metaschema. Subschemas are keyed by object identity."""

    def __init__(self, text: str) -> None:
        self.root = _parse_schema(text)
        self._paths: dict[int, str] = {}
        self._record_paths(self.root, "#")
        self.draft = _detect_draft(self.root)
        self._is_2019_or_later = self.draft in (Draft201909Validator, Draft202012Validator)
        self._specification = specification_with(self.draft.ID_OF(self.draft.META_SCHEMA))
        self._targets: dict[int, Node | bool] = {}
        self._visited_ids: set[int] = set()
        self.has_dynamic_references = False  # whether a reference's target can depend on the dynamic scope
        resource = self._specification.create_resource(self.root)
        self._visit_subschema(self.root, Registry().resolver_with_root(resource), 1)

    def get_path(self, node: Node) -> str:
        """The JSON pointer of `node`."""
        return self._paths[id(node)]

    def get_reference_target(self, node: Node) -> Node | bool:
        """The subschema that the `$ref` of `node` resolves to."""
        return self._targets[id(node)]

    def get_effective_keywords(self, node: Node) -> Node:
        """`node` without the siblings of `$ref`, which JSON Schema drafts before 2019-09 ignore."""
        if "$ref" in node and not self._is_2019_or_later:
            return {"$ref": node["$ref"]}
        return node

    def _record_paths(self, value: Any, path: str) -> None:
        self._paths[id(value)] = path
        if len(self._paths) > 4 * MAX_SUBSCHEMAS:  # rejected before the slower checks
            raise GrammarError(f"The schema has more than {MAX_SUBSCHEMAS:,} subschemas.")
        members = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        )
        for key, member in members:
            if isinstance(member, dict | list):
                segment = str(key).replace("~", "~0").replace("/", "~1")
                self._record_paths(member, f"{path}/{segment}")

    def _visit_subschema(self, node: Node | bool, resolver: Any, depth: int) -> None:
        """Checks the patterns and references of every reachable subschema."""
        if isinstance(node, bool) or id(node) in self._visited_ids:
            return
        self._visited_ids.add(id(node))
        if len(self._visited_ids) > MAX_SUBSCHEMAS:
            raise GrammarError(f"The schema has more than {MAX_SUBSCHEMAS:,} subschemas.")
        if depth > MAX_REFERENCE_DEPTH:
            raise GrammarError(f"The schema's $ref chain is more than {MAX_REFERENCE_DEPTH} levels deep.")
        check_time()
        if node is not self.root:
            reject_nested_lookalike(node, self.get_path(node))
        node.pop("$schema", None)  # otherwise jsonschema would switch to a validator without timeouts
        effective = self.get_effective_keywords(node)
        for pattern in [*effective.get("patternProperties", ()), effective.get("pattern", "")]:
            compile_pattern(pattern)
        for child in _iterate_children(effective, self.draft):
            if isinstance(child, dict):
                child_resolver = resolver.in_subresource(self._specification.create_resource(child))
                self._visit_subschema(child, child_resolver, depth + 1)
        for keyword in ("$dynamicRef", "$recursiveRef", "$ref"):
            if keyword in node and keyword in self.draft.VALIDATORS:
                resolved = self._resolve_reference(node, keyword, resolver)
                self._targets[id(node)] = resolved.contents
                self.has_dynamic_references |= keyword != "$ref"
                self._visit_subschema(resolved.contents, resolved.resolver, depth + 1)

    def _resolve_reference(self, node: Node, keyword: str, resolver: Any) -> Any:
        reference = f"{keyword} {truncate_message(node[keyword], 80)!r} at {self.get_path(node)}"
        try:
            resolved = resolver.lookup(node[keyword])
        except (Unresolvable, ValueError, TypeError, AttributeError):
            raise GrammarError(
                f"The {reference} does not resolve within the schema; remote references are not fetched."
            ) from None
        if not isinstance(resolved.contents, dict | bool):
            raise GrammarError(f"The {reference} does not point to a schema.")
        if isinstance(resolved.contents, dict) and id(resolved.contents) not in self._visited_ids:
            path = self.get_path(resolved.contents)
            # The metaschema has validated the definitions, but not other locations such as #/components.
            parent_path = path.rpartition("/")[0]
            is_validated = parent_path == "#/definitions" or (
                parent_path == "#/$defs" and self._is_2019_or_later
            )
            if not is_validated and (message := _find_metaschema_error(self.draft, resolved.contents, path)):
                raise GrammarError(message)
        return resolved


def _iterate_children(node: Node, draft: Any) -> Iterator[Any]:
    for keyword, value in node.items():
        if keyword in _SUBSCHEMA_MAP_KEYWORDS and _is_validated(keyword, draft):
            yield from value.values()
        elif keyword in _SUBSCHEMA_KEYWORDS and _is_validated(keyword, draft):
            yield from value if isinstance(value, list) else [value]


def _is_validated(keyword: str, draft: Any) -> bool:
    return keyword == "dependencies" or ("if" if keyword in ("then", "else") else keyword) in draft.VALIDATORS


def _check_depth(text: str) -> None:
    """Runs before parsing: the depth at which `json` raises RecursionError depends on the thread's stack."""
    changes = (_DEPTH_CHANGES.get(match[0], 0) for match in _STRING_OR_BRACKET.finditer(text))
    if any(depth > MAX_DEPTH for depth in accumulate(changes)):
        raise GrammarError(f"The schema is nested more than {MAX_DEPTH} levels deep.")


def _parse_schema(text: str) -> Node | bool:
    _check_depth(text)
    try:
        root = parse_strict_json(text.removeprefix("\ufeff"), build_json_object)
        json.dumps(root, ensure_ascii=False, allow_nan=False).encode()  # finds 1e999 and lone surrogates
    except DuplicateKeyError as error:
        raise GrammarError(
            f"The schema repeats the key {truncate_message(error.key, 80)!r} in one object."
        ) from None
    except ValueError as error:
        raise GrammarError(f"The schema is not JSON: {truncate_message(error)}.") from None
    if not isinstance(root, dict | bool):
        raise GrammarError(f"A schema is a JSON object, not {truncate_message(json.dumps(root), 40)}.")
    if isinstance(root, dict):
        reject_lookalike(root)
    return root


def parse_strict_json(text: str, object_pairs_hook: Callable[[list[Any]], Any] | None = None) -> Any:
    """Like `json.loads`, but rejects NaN and Infinity, which are not JSON."""

    def reject_constant(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    return json.loads(text, parse_constant=reject_constant, object_pairs_hook=object_pairs_hook)


def _detect_draft(root: Node | bool) -> Any:
    uri = str(root.get("$schema")) if isinstance(root, dict) else ""
    declared_drafts = [draft for draft in _DRAFTS if uri.rstrip("#").endswith(_get_metaschema_uri(draft))]
    messages = []
    for draft in dict.fromkeys([*declared_drafts, *_FALLBACK_DRAFTS]):
        messages.append(_find_metaschema_error(draft, root, "#"))
        if messages[-1] is None:
            return draft
    raise GrammarError(messages[0])


def _get_metaschema_uri(draft: Any) -> str:
    """The metaschema URI without its scheme, since schemas use both http and https."""
    return draft.ID_OF(draft.META_SCHEMA).rstrip("#").partition("//")[2]


def _find_metaschema_error(draft: Any, node: Node | bool, path: str) -> str | None:
    """The error message if `node` is invalid against the metaschema of `draft`; otherwise None."""
    check_time()
    if draft is Draft202012Validator and is_valid_2020_schema(node):
        return None
    first_error = next(draft(draft.META_SCHEMA).iter_errors(node), None)
    if first_error is None:
        return None
    error = best_match([first_error])
    error_path = "/".join([path, *map(str, error.absolute_path)])
    return f"The schema is invalid at {error_path}: {truncate_message(error.message)}."
