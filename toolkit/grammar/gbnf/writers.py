"""Writes a parsed grammar in each library's own syntax, with one generated rule for each inner node."""

from collections.abc import Callable, Set

from toolkit.errors import GrammarError
from toolkit.grammar.backend import lark_literal
from toolkit.grammar.gbnf.nodes import (
    Alternation,
    CharacterClass,
    Node,
    Repetition,
    TokenReference,
    list_reachable,
)


def write_ebnf(root: Node) -> str:
    """The grammar in xgrammar's EBNF syntax."""
    names = {node: f"r{index}" for index, node in enumerate(list_reachable(root))} | {root: "root"}

    def write_reference(node: Node) -> str:
        if isinstance(node, TokenReference):
            return f"Token({', '.join(map(str, _list_token_ids(node)))})"
        if (text := _get_literal_text(node)) is not None:
            return '"' + "".join(_escape_code_point(ord(character)) for character in text) + '"'
        return _write_class(node) if isinstance(node, CharacterClass) else names[node]

    rules = [node for node in names if node.children and _get_literal_text(node) is None]
    return "".join(f"{names[node]} ::= {_write_body(node, write_reference)}\n" for node in rules)


def write_lark(root: Node, parser_nodes: Set[Node]) -> str:
    """The grammar in llguidance's Lark syntax: lowercase names are parser rules, uppercase ones terminals."""
    indexes = {node: index for index, node in enumerate(list_reachable(root))}

    def write_terminal(node: Node) -> str:
        if (text := _get_literal_text(node)) is not None:
            return lark_literal(text)
        return f"/{_write_class(node)}/" if isinstance(node, CharacterClass) else f"T{indexes[node]}"

    def write_symbol(node: Node) -> str:
        return f"r{indexes[node]}" if node in parser_nodes else write_terminal(node)

    lines = [f"start: {write_symbol(root)}"]
    for node, index in indexes.items():
        if isinstance(node, TokenReference):
            lines.append(f"r{index}: " + " | ".join(f"<[{token_id}]>" for token_id in _list_token_ids(node)))
        elif node in parser_nodes:
            lines.append(f"r{index}: {_write_body(node, write_symbol)}")
    # A parser node can also be part of a lexeme, where it needs a terminal of its own.
    symbols = [root, *(child for node in indexes if node in parser_nodes for child in node.children)]
    for node in list_reachable(*dict.fromkeys(node for node in symbols if node not in parser_nodes)):
        if node.children and _get_literal_text(node) is None:
            lines.append(f"T{indexes[node]}: {_write_body(node, write_terminal)}")
    return "\n".join(lines)


def _write_body(node: Node, write_child: Callable[[Node], str]) -> str:
    children = [write_child(child) for child in node.children]
    if isinstance(node, Repetition):
        counts = (node.min_count, node.max_count)
        quantifiers: dict[tuple[int, int | None], str] = {(0, None): "*", (1, None): "+", (0, 1): "?"}
        return children[0] + quantifiers.get(counts, f"{{{node.min_count},{node.max_count or ''}}}")
    return (" | " if isinstance(node, Alternation) else " ").join(children)


def _get_literal_text(node: Node) -> str | None:
    """The text of a single character or of a concatenation of single characters; otherwise None."""
    if isinstance(node, Alternation | Repetition | TokenReference):
        return None
    characters = []
    for part in [node] if isinstance(node, CharacterClass) else node.children:
        if not isinstance(part, CharacterClass) or part.ranges[0][0] != part.ranges[-1][1]:
            return None
        characters.append(chr(part.ranges[0][0]))
    return "".join(characters)


def _list_token_ids(node: TokenReference) -> list[int]:
    """`resolve_token_references` has rewritten each reference as a list of placeholder ids."""
    if node.name or node.is_negated or any(low != high for low, high in node.ranges):
        raise GrammarError("A GBNF token reference was not resolved against a vocabulary.")
    return [token_id for token_id, _ in node.ranges]


def _write_class(node: CharacterClass) -> str:
    ranges = (f"{_escape_code_point(low)}-{_escape_code_point(high)}" for low, high in node.ranges)
    return f"[{''.join(ranges)}]"


def _escape_code_point(code_point: int) -> str:
    return f"\\U{code_point:08x}"
