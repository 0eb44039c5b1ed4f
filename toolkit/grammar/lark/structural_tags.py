"""Writes a structural tag as a Lark grammar for llguidance."""

from collections.abc import Mapping

from toolkit.errors import GrammarError
from toolkit.grammar.backend import Backend, Node, Source, lark_literal
from toolkit.grammar.lark.builder import ANY_TEXT, LarkBuilder
from toolkit.grammar.lark.tool_calls import write_json_value
from toolkit.grammar.structural_tag import (
    Concatenation,
    Constant,
    FreeText,
    Regex,
    Repetition,
    TagNode,
    Union,
)
from toolkit.grammar.whitespace import Whitespace


def write_structural_tag(
    backend: Backend, root: TagNode, schemas: Mapping[str, Node], whitespace: Whitespace
) -> Source:
    """`schemas` has the enforceable subset of each schema, by its text."""
    writer = _TagWriter(LarkBuilder(backend), schemas, whitespace)
    if not writer.builder.has_extensions:
        raise GrammarError(f"structural_tag needs the llguidance backend, not {backend.name}.")
    _check_free_text(root, is_last=True, checked=set())
    return writer.builder.build_source(writer.write_node(root), whitespace)


def _check_free_text(node: TagNode, is_last: bool, checked: set[tuple[int, bool]]) -> None:
    """The lexer is greedy, so free text must end at a known string or at the end of the reply."""
    if (id(node), is_last) in checked:
        return
    checked.add((id(node), is_last))
    if isinstance(node, FreeText) and not (node.stop or is_last):
        raise GrammarError(
            "In structural_tag, free text must end its tag or the reply, or precede a const_string or tag."
        )
    if isinstance(node, Repetition):
        _check_free_text(node.content, is_last and node.max_count == 1, checked)
    elif isinstance(node, Concatenation | Union):
        for index, element in enumerate(node.elements, 1):
            _check_free_text(
                element, is_last and (isinstance(node, Union) or index == len(node.elements)), checked
            )


class _TagWriter:
    def __init__(self, builder: LarkBuilder, schemas: Mapping[str, Node], whitespace: Whitespace) -> None:
        self.builder = builder
        self._json_rules = {
            text: write_json_value(builder, node, whitespace) for text, node in schemas.items()
        }
        self._rule_names: dict[int, str] = {}

    def write_node(self, node: TagNode) -> str:
        from llguidance import regex_to_lark

        match node:
            case Constant():
                # A longer literal would shadow a shorter one that begins it, as "<a>" and "<a>b" do.
                return " ".join(map(lark_literal, node.text)) or '""'
            case Regex():
                return self.builder.add_terminal(f"/{regex_to_lark(node.pattern, 'd')}/")
            case FreeText():
                return self.builder.add_terminal(_write_free_text(node))
            case Concatenation() | Union() | Repetition():
                if id(node) not in self._rule_names:
                    name = self._rule_names[id(node)] = self.builder.create_name()
                    self.builder.define_rule(name, self._write_composition(node))
                return self._rule_names[id(node)]
        return self._json_rules[node.schema_text].source

    def _write_composition(self, node: Concatenation | Union | Repetition) -> str:
        if not isinstance(node, Repetition):
            return (" | " if isinstance(node, Union) else " ").join(map(self.write_node, node.elements))
        if node.max_count == 0:
            return '""'
        return f"({self.write_node(node.content)}){{{node.min_count},{node.max_count or ''}}}"


def _write_free_text(node: FreeText) -> str:
    if not (strings := " | ".join(map(lark_literal, (*node.excludes, *node.stops)))):
        return ANY_TEXT
    if not node.stop:
        return f"{ANY_TEXT} & ~({ANY_TEXT} ({strings}) {ANY_TEXT})"
    # The stop is the first of the strings to end: none ends before the last character.
    return f"({ANY_TEXT} {lark_literal(node.stop)}) & ~({ANY_TEXT} ({strings}) /(?s:.+)/)"
