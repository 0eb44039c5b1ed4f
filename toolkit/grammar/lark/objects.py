"""Writes an object's schema in an ArgumentFormat, with its keys in any order."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Node
from toolkit.grammar.lark.any_order import Member, join_members, write_any_order
from toolkit.grammar.lark.builder import Alternative, LarkBuilder, Pattern, Rule
from toolkit.grammar.lark.keys import (
    ESCAPED_CHARACTERS,
    exclude_keys,
    list_key_spellings,
    write_any_key,
    write_unescaped_json_key,
    write_unlisted_json_key,
)
from toolkit.grammar.lark.values import Case, ValueWriter, has_optional_keys
from toolkit.grammar.limits import check_time
from toolkit.grammar.patterns import compile_pattern
from toolkit.grammar.whitespace import Whitespace
from toolkit.tokens.formats.catalog import JSON_ARGUMENTS
from toolkit.tokens.formats.markup import KEY, SPACE, Markup
from toolkit.tokens.layout import ArgumentFormat, ValueSyntax

_CONSTANT_KEYWORDS = {"const", "enum"}
# Whitespace follows the punctuation and values that it is beside, so no two runs are adjacent.
_FLEXIBLE_JSON = ArgumentFormat(("{", SPACE), (KEY, SPACE, ":", SPACE), (",", SPACE), "}")


class ObjectWriter(ValueWriter):
    """`schema` is an enforceable subset. `unenforced` collects the keywords that these rules leave out."""

    def __init__(
        self, builder: LarkBuilder, schema: Node, arguments: ArgumentFormat, whitespace: Whitespace
    ) -> None:
        super().__init__(builder, schema, arguments.syntax, whitespace)
        self._nested_format = replace(JSON_ARGUMENTS, syntax=arguments.syntax)
        if self._has_flexible_whitespace:
            self._nested_format = _FLEXIBLE_JSON
        elif arguments.syntax == ValueSyntax.GEMMA:
            self._nested_format = arguments
        self._arguments = self._nested_format if arguments.is_json else arguments

    def write_parameters(self, is_closed: bool) -> Rule:
        """With `is_closed`, an object that lists properties has no others unless its schema mentions them."""

        def write_case(case: Case) -> Rule | None:
            if self._arguments.is_json and any(node.keys() & _CONSTANT_KEYWORDS for node in case):
                return self._add_json_of_type(case, "object")
            return self._write_members(case, self._arguments, is_closed, False)

        def write_root() -> Rule | None:
            alternatives = [(rule,) for case in self.expand_cases([self.root]) if (rule := write_case(case))]
            return self.builder.add_rule(alternatives) if alternatives else None

        if rule := self.write_all_rules(write_root):
            return rule
        raise GrammarError("No JSON value satisfies the schema: a required property has no valid value.")

    def write_object(self, case: Case) -> Rule | None:
        """A JSON object without optional keys can lose none, so it keeps its order and its forced tokens."""
        keep_order = self._nested_format.is_json and not has_optional_keys(case)
        return self._write_members(case, self._nested_format, False, keep_order)

    def _write_members(
        self, case: Case, object_format: ArgumentFormat, is_closed: bool, keep_order: bool
    ) -> Rule | None:
        if "object" not in self.get_types(case):
            return None
        self.unenforced.update(key for node in case for key in node.keys() & _CONSTANT_KEYWORDS)
        required = dict.fromkeys(key for node in case for key in node.get("required", ()))
        keys = list(dict.fromkeys(key for node in case for key in node.get("properties", ())) | required)
        spellings = {key: list_key_spellings(self.builder, key, object_format) for key in keys}
        members = []
        for key in keys:
            if member := self._write_member(spellings[key], _list_key_schemas(key, case), object_format):
                members.append(replace(member, is_required=key in required))
            elif key in required:
                return None
        mentioned = {key for node in case for key in node} & {
            "properties",
            "additionalProperties",
            "patternProperties",
        }
        additional = None
        if not (is_closed and mentioned == {"properties"}):
            listed = [spelling for key in keys for spelling in spellings[key]]
            additional = self._write_unlisted_member(case, keys, listed, object_format)
        first, subsequent = (
            self.builder.write_alternatives(
                self._convert_markup((prefix, object_format.close), object_format),
                bool(object_format.key_delimiters),
            )
            for prefix in (object_format.open, ())
        )
        count_range = (
            max((node.get("minProperties", 0) for node in case), default=0),
            min((node["maxProperties"] for node in case if "maxProperties" in node), default=None),
        )
        keep_order &= all(member.is_required for member in members)
        return write_any_order(
            self.builder, members, additional, Member(first, subsequent), keep_order, count_range
        )

    def _write_unlisted_member(
        self, case: Case, keys: Collection[str], listed: Sequence[Alternative], object_format: ArgumentFormat
    ) -> Member | None:
        """Only JSON keys are matched against `patternProperties`. On llguidance, no two patterns overlap."""
        members, pattern_terminals = [], []
        patterns = dict.fromkeys(pattern for node in case for pattern in node.get("patternProperties", ()))
        for pattern in patterns:
            spellings: list[Alternative] = []
            if object_format.is_json:
                key_schemas = [{"type": "string", "pattern": pattern}]
                if terminal := self.builder.has_extensions and write_unescaped_json_key(pattern):
                    pattern_terminals.append(terminal)
                    spellings.append((exclude_keys(terminal, listed),))
                    key_schemas.append({"pattern": f"[{ESCAPED_CHARACTERS}]"})
                spellings += [(rule,) for rule in [self._add_json(key_schemas)] if rule]
            else:
                self.unenforced.add("patternProperties")
                spellings.append(self._write_unlisted_key(keys, listed, (), object_format))
            nodes = [
                node.get("patternProperties", {}).get(pattern, node.get("additionalProperties", True))
                for node in case
            ]
            members.append(self._write_member(spellings, nodes, object_format) if spellings else None)
        nodes = [node.get("additionalProperties", True) for node in case]
        if False not in nodes:
            spelling = self._write_unlisted_key(keys, listed, pattern_terminals, object_format)
            members.append(self._write_member([spelling], nodes, object_format))
        return join_members([member for member in members if member])

    def _write_unlisted_key(
        self,
        keys: Collection[str],
        listed: Sequence[Alternative],
        pattern_terminals: Sequence[str],
        object_format: ArgumentFormat,
    ) -> Alternative:
        if self.builder.has_extensions or not keys:
            return (exclude_keys(write_any_key(object_format), listed, pattern_terminals),)
        if object_format.is_json:
            return write_unlisted_json_key(self.builder, keys)
        self.unenforced.add("additionalProperties")  # a listed key also passes as an additional one
        return (Pattern(write_any_key(object_format)),)

    def _convert_markup(
        self, markup: Markup, object_format: ArgumentFormat, key: Alternative = ()
    ) -> list[Alternative]:
        if object_format is _FLEXIBLE_JSON:
            return self.builder.convert_markup(markup, key=key, max_space_length=self._whitespace.longest_run)
        return self.builder.convert_markup(markup, key=key)

    def _write_member(
        self,
        key_spellings: Sequence[Alternative],
        nodes: Sequence[Node | bool],
        object_format: ArgumentFormat,
    ) -> Member | None:
        builder = self.builder
        values: list[tuple[Markup, Rule | None]]
        if not object_format.value_close:
            values = [(object_format.parameter_open, self.write_value(nodes))]
        else:
            close, padding = object_format.value_close, object_format.value_padding
            strings, others = self.write_raw_values(nodes, close, padding, object_format.string_open is None)
            values = [
                ((markup, padding), builder.add_rule(alternatives) if alternatives else None)
                for markup, alternatives in (
                    (object_format.string_open or object_format.parameter_open, strings),
                    (object_format.parameter_open, others),
                )
            ]
        if not any(value for _, value in values):
            return None
        (trailer,) = self._convert_markup(SPACE if object_format is _FLEXIBLE_JSON else (), object_format)
        first, subsequent = (
            builder.write_alternatives(
                [
                    (*header, value, *trailer)
                    for markup, value in values
                    if value
                    for key in key_spellings
                    for header in self._convert_markup((prefix, markup), object_format, key)
                ],
                merge=bool(object_format.key_delimiters),
            )
            for prefix in (object_format.open, object_format.separator)
        )
        return Member(first, subsequent)


def _list_key_schemas(key: str, case: Case) -> list[Node | bool]:
    """The subschemas of `case` that apply to the property `key`."""
    schemas = []
    for node in case:
        matches = [node["properties"][key]] if key in node.get("properties", ()) else []
        matches += [
            child
            for pattern, child in node.get("patternProperties", {}).items()
            if compile_pattern(pattern).search(key, timeout=check_time())
        ]
        schemas += matches or [node.get("additionalProperties", True)]
    return schemas
