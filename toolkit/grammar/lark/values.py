"""Writes a value's schema in a ValueSyntax. JSON values and all numbers are left to the backend."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from toolkit.grammar.backend import Node
from toolkit.grammar.disjoint import (
    JSON_TYPES,
    DisjointnessProver,
    get_allowed_types,
    get_constants,
    get_json_type,
    to_hashable,
)
from toolkit.grammar.lark.builder import Alternative, LarkBuilder, Pattern, Piece, Rule, attach_definitions
from toolkit.grammar.lark.keys import PYTHON_STRING, list_key_spellings
from toolkit.grammar.lark.raw_strings import STRING_KEYWORDS, write_raw_string
from toolkit.grammar.whitespace import Whitespace
from toolkit.tokens.formats.catalog import GEMMA4
from toolkit.tokens.layout import GEMMA_QUOTE, ValueSyntax

Case = list[Node]  # a conjunction, whose `$ref`, `allOf` and `anyOf` have been expanded

_SCALAR_CONSTANTS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_MAX_RECURSION_DEPTH = 30  # of values; each takes up to 7 of Python's stack frames
_EXPANDED_KEYWORDS = ("$ref", "allOf", "anyOf", "type")
_MAY_BE_UNSATISFIABLE = re.compile(
    r'"(?:allOf|patternProperties|pattern|multipleOf|const|enum|\$ref|max\w+|exclusiveMaximum)"|false'
)


class ValueWriter(ABC):
    def __init__(
        self, builder: LarkBuilder, schema: Node, syntax: ValueSyntax, whitespace: Whitespace
    ) -> None:
        """`whitespace` applies only to JSON."""
        self.builder = builder
        self.root = {key: value for key, value in schema.items() if key != "$defs"}
        self.unenforced: set[str] = set()
        self._syntax = syntax
        self._whitespace = whitespace
        self._has_flexible_whitespace = syntax == ValueSyntax.JSON and whitespace.longest_run != 0
        self._definitions = {f"#/$defs/{name}": node for name, node in schema.get("$defs", {}).items()}
        self._prover = DisjointnessProver(self._definitions.__getitem__)
        self._ordered_ids: set[int] = set()  # of the subschemas that are known not to need any order
        self._reused_keys: set[tuple[int, ...]] = set()
        self._rules: dict[tuple[int, ...], Rule | None] = {}
        self._unsatisfiable_keys: set[tuple[int, ...]] = set()  # whose rules were referenced in advance
        self._deferred: list[tuple[tuple[int, ...], list[Node], Rule]] = []
        self._depth = 0

    @abstractmethod
    def write_object(self, case: Case) -> Rule | None: ...

    def expand_cases(self, nodes: Sequence[Node | bool]) -> list[Case]:
        return self._prover.list_cases(list(nodes))

    def get_types(self, case: Case) -> frozenset[str]:
        return JSON_TYPES.intersection(*map(get_allowed_types, case))

    def write_all_rules(self, write_root: Callable[[], Rule | None]) -> Rule | None:
        """The result of `write_root`, with every rule defined that it references.

        A recursive or deferred value is referenced before it is known to be satisfiable. If it is not, the
        rules are written again without it.
        """
        checkpoint = self.builder.get_checkpoint()
        while True:
            self._rules = dict.fromkeys(self._unsatisfiable_keys)
            num_unsatisfiable = len(self._unsatisfiable_keys)
            rule = write_root()
            while self._deferred:
                self._define_value(*self._deferred.pop())
            if len(self._unsatisfiable_keys) == num_unsatisfiable:
                return rule
            self.builder.restore_checkpoint(checkpoint)

    def write_value(self, nodes: Sequence[Node | bool]) -> Rule | None:
        """A value that satisfies all of `nodes`, or None if there is none."""
        if False in nodes:
            return None
        schemas = [node for node in nodes if isinstance(node, dict) and node]
        # Subschemas outlive the writer, so their identities are stable.
        key = tuple(dict.fromkeys(map(id, schemas)))
        if key in self._rules:
            self._reused_keys.add(key)
            return self._rules[key]
        if self._is_delegated(schemas):
            self._rules[key] = self._add_json(schemas)
            return self._rules[key]
        rule = self._rules[key] = Rule(self.builder.create_name())  # first, for a recursive schema
        if self._depth < _MAX_RECURSION_DEPTH:
            self._define_value(key, schemas, rule)
        else:
            self._reused_keys.add(key)
            self._deferred.append((key, schemas, rule))
        return self._rules[key]

    def _define_value(self, key: tuple[int, ...], schemas: list[Node], rule: Rule) -> None:
        self._depth += 1
        cases = self.expand_cases(schemas)
        alternatives = [pieces for case in cases for pieces in self._write_case(case, self.get_types(case))]
        self._depth -= 1
        if alternatives:
            self.builder.add_rule(alternatives, rule.source)
            return
        self._rules[key] = None
        if key in self._reused_keys:
            self._unsatisfiable_keys.add(key)

    def needs_any_order(self, schemas: Sequence[Node]) -> bool:
        """Whether an object at any depth has an optional key, which the backend's fixed order could lose."""
        pending: list[Any] = list(schemas)
        seen: set[int] = set()
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in seen or id(node) in self._ordered_ids:
                continue
            # xgrammar's own rules for `patternProperties` allow no additional key.
            if has_optional_keys([node]) or ("patternProperties" in node and not self.builder.has_extensions):
                return True
            seen.add(id(node))
            pending += [*node.get("properties", {}).values(), self._definitions.get(node.get("$ref", ""))]
            pending += [node.get("items"), node.get("additionalProperties")]
            pending += node.get("patternProperties", {}).values()
            pending += [
                child for keyword in ("prefixItems", "allOf", "anyOf") for child in node.get(keyword, ())
            ]
        self._ordered_ids |= seen
        return False

    def _is_delegated(self, schemas: Sequence[Node]) -> bool:
        """Whether the backend writes this value as a whole."""
        return self._syntax == ValueSyntax.JSON and not self.needs_any_order(schemas)

    def write_raw_values(
        self, nodes: Sequence[Node | bool], close: str, padding: str, is_ambiguous: bool
    ) -> tuple[list[Alternative], list[Alternative]]:
        """The strings and the other values of a format with raw strings, each with its closing markup.

        `is_ambiguous` means that no markup tells the two apart.
        """
        terminator, strings, others = self.builder.convert_text(padding + close), [], []
        any_text: list[Alternative] = []
        has_constrained_others = False
        for case in self.expand_cases(nodes):
            types, constants = self.get_types(case), _find_constants(case)
            if "string" in types and constants is not None:
                texts = [
                    value for value in constants if isinstance(value, str) and padding + close not in value
                ]
                strings += [(text, *terminator) for text in texts]
            elif "string" in types:
                alternatives = write_raw_string(self.builder, case, close, padding, self.unenforced)
                strings += alternatives
                any_text = any_text if _has_keywords(case, STRING_KEYWORDS) else alternatives
            if alternatives := self._write_case(case, types - {"string"}, has_python_constants=True):
                others += [(*pieces, *terminator) for pieces in alternatives]
                has_constrained_others |= any(
                    node.keys() - {*_EXPANDED_KEYWORDS, *STRING_KEYWORDS} for node in case
                )
        strings = any_text or strings  # the greedy lexer would prefer another string's longer lexeme
        if is_ambiguous and any_text:  # any other value is then also the text of a string
            self.unenforced.update(["anyOf"] * has_constrained_others)
            return strings, []
        return strings, others

    def _write_case(
        self, case: Case, types: frozenset[str], has_python_constants: bool = False
    ) -> list[Alternative]:
        constants = _find_constants(case)
        if self._syntax == ValueSyntax.JSON and not has_python_constants and constants is not None:
            parts = [
                {key: node[key] for key in node if key not in ("$ref", "allOf", "anyOf")} for node in case
            ]
            return [(rule,) for rule in [self._add_json(list(filter(None, parts)))] if rule]
        values = [value for name, group in _SCALAR_CONSTANTS.items() if name in types for value in group]
        if constants is not None:
            values = [value for value in constants if get_json_type(value) in types]
        alternatives = [self._write_constant(value, self._syntax) for value in values]
        if self._syntax == ValueSyntax.PYTHON:
            alternatives += [self._write_constant(value, ValueSyntax.JSON) for value in values]
        elif self._syntax == ValueSyntax.GEMMA or has_python_constants:  # templates print these with `str`
            alternatives += [(str(value),) for value in values if value is None or isinstance(value, bool)]
        if constants is not None:
            return alternatives
        rules = []
        if "integer" in types:
            rules.append(self._add_json_of_type(case, "number" if "fraction" in types else "integer"))
        alternatives += self._write_quoted_string(case) if "string" in types else []
        is_delegated = self._is_delegated(case)
        if "array" in types:
            rules.append(self._add_json_of_type(case, "array") if is_delegated else self._write_array(case))
        if "object" in types:
            rules.append(self._add_json_of_type(case, "object") if is_delegated else self.write_object(case))
        return alternatives + [(rule,) for rule in rules if rule]

    def _write_quoted_string(self, case: Case) -> list[Alternative]:
        if self._syntax == ValueSyntax.GEMMA:
            quote = Rule(self.builder.write_alternatives([self.builder.convert_text(GEMMA_QUOTE)]))
            return [
                (quote, *rest)
                for rest in write_raw_string(self.builder, case, GEMMA_QUOTE, "", self.unenforced)
            ]
        rule = self._add_json_of_type(case, "string")
        is_json = self._syntax == ValueSyntax.JSON or _has_keywords(case, STRING_KEYWORDS)
        single_quoted: list[Alternative] = [] if is_json else [(Pattern(PYTHON_STRING),)]
        return [(rule,), *single_quoted] if rule else []

    def _write_array(self, case: Case) -> Rule | None:
        min_items = max((node.get("minItems", 0) for node in case), default=0)
        max_items = min((node["maxItems"] for node in case if "maxItems" in node), default=None)

        def write_item(index: int) -> Rule | None:
            if max_items is not None and index >= max_items:
                return None
            return self.write_value(
                [[*node.get("prefixItems", ())[index:], node.get("items", True)][0] for node in case]
            )

        # The first item, and each of `prefixItems`, has a rule of its own; the rest are a repetition.
        num_leading = max([1, *(len(node.get("prefixItems", ())) for node in case)])
        separator, space = '","' if self._syntax == ValueSyntax.GEMMA else '", "', ""
        if self._has_flexible_whitespace:
            space = self.builder.write_space(self._whitespace.longest_run)
            separator = f'"," {space}'
        tail = '""' if min_items <= num_leading else None
        if item := write_item(num_leading):
            bounds = max(min_items - num_leading, 0), "" if max_items is None else max_items - num_leading
            tail = f"({separator} {item.source} {space}){{{bounds[0]},{bounds[1]}}}"
        for index in reversed(range(num_leading)):
            if tail is not None and (item := write_item(index)):
                name = self.builder.create_name()  # the backends limit the nesting of groups within a rule
                self.builder.define_rule(name, f"{separator * bool(index)} {item.source} {space} {tail}")
                tail = name + "?" * (index >= min_items)
            else:
                tail = '""' if index >= min_items else None
        if tail is None or (max_items is not None and min_items > max_items):
            return None
        return self.builder.add_rule([("[", Rule(f"{space} {tail}"), "]")])

    def _write_constant(self, value: Any, syntax: ValueSyntax) -> Alternative:
        if syntax == ValueSyntax.PYTHON:
            return (repr(value),)
        if syntax == ValueSyntax.JSON or not isinstance(value, str | list | dict):
            return (json.dumps(value, ensure_ascii=False),)
        if isinstance(value, str):
            quote = Rule(self.builder.write_alternatives([self.builder.convert_text(GEMMA_QUOTE)]))
            return (quote, value, *self.builder.convert_text(GEMMA_QUOTE))
        pieces: list[Piece] = []
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            header = () if key is None else (*list_key_spellings(self.builder, key, GEMMA4.arguments)[0], ":")
            pieces += [",", *header, *self._write_constant(item, syntax)]
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        return (opening, *pieces[1:], closing)

    def _add_json_of_type(self, case: Case, type_name: str) -> Rule | None:
        parts = [
            {key: value for key, value in node.items() if key not in _EXPANDED_KEYWORDS} for node in case
        ]
        return self._add_json([part | {"type": type_name} for part in parts if part] or [{"type": type_name}])

    def _add_json(self, schemas: Sequence[Node]) -> Rule | None:
        schema = schemas[0] if len(schemas) == 1 else {"allOf": list(schemas)} if schemas else {}
        # A backend omits an optional property that has no value, but rejects the same schema on its own.
        if _MAY_BE_UNSATISFIABLE.search(json.dumps(schema)) and not self.builder.backend.is_satisfiable(
            attach_definitions(schema, self._definitions)
        ):
            return None
        return self.builder.add_schema(schema, self._definitions)


def has_optional_keys(case: Case) -> bool:
    """Whether an object has an optional key, and can have another key after it."""
    keys = {key for node in case for key in node.get("properties", ())}
    required = {key for node in case for key in node.get("required", ())}
    is_closed = any(
        node.get("additionalProperties") is False and "patternProperties" not in node for node in case
    )
    return bool(keys - required) and (len(keys) > 1 or not is_closed)


def _has_keywords(case: Case, keywords: Iterable[str]) -> bool:
    return any(keyword in node for node in case for keyword in keywords)


def _find_constants(case: Case) -> list[Any] | None:
    """The values that every `const` and `enum` of `case` allows, or None if it has neither."""
    lists = [values for node in case if (values := get_constants(node)) is not None]
    if not lists:
        return None
    common = set.intersection(*(set(map(to_hashable, values)) for values in lists))
    return [value for value in lists[0] if to_hashable(value) in common]
