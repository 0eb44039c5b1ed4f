"""Collects the rules of a Lark grammar.

llguidance's lexer is greedy and never backtracks: of the lexemes "," and ",a:", it drops the first on ",ab".
So adjacent text is merged, which makes alternatives single lexemes up to where they differ.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from toolkit.grammar.backend import Backend, Node, Source, lark_literal
from toolkit.grammar.limits import check_time
from toolkit.grammar.whitespace import MAX_MARKUP_WHITESPACE, Whitespace
from toolkit.tokens.formats.markup import KEY, NAME, SPACE, Ignored, Markup, expand_choices
from toolkit.tokens.layout import Marker, bind_marker

ANY_TEXT = r"/[\x00-\U0010ffff]*/"
_REFERENCE = re.compile(r'"\$ref": "(#/\$defs/d\d+)"')


@dataclass(frozen=True)
class Rule:
    """Lark source that cannot be part of a terminal: a rule, a schema or a token id."""

    source: str


@dataclass(frozen=True)
class Pattern:
    """The Lark source of a terminal, which is merged with the text beside it."""

    source: str


type Piece = str | Rule | Pattern  # a string is literal text
type Alternative = tuple[Piece, ...]


class LarkBuilder:
    def __init__(self, backend: Backend, markers: Iterable[Marker] = ()) -> None:
        self.backend = backend
        # Parametric rules, lazy lexemes, and the operators & and ~.
        self.has_extensions = backend.name == "llguidance"
        self._markers = tuple(markers)
        self._lines: list[str] = []
        self._num_names = 0
        self.num_enumerated_states = 0  # of the objects whose keys come in any order, on xgrammar
        self._terminals: dict[str, str] = {}
        self._shared_symbols: dict[str, str] = {}
        self._schemas: dict[str, Any] = {}
        self._schema_names: dict[str, str] = {}

    def build_source(self, start: str, whitespace: Whitespace) -> Source:
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        symbols = [f"{name}: {source}" for source, name in self._shared_symbols.items()]
        text = "\n".join([f"start: {start}", *self._lines, *symbols, *terminals])
        return Source("lark", text, self._schemas, whitespace)

    def get_checkpoint(self) -> int:
        return len(self._lines)

    def restore_checkpoint(self, checkpoint: int) -> None:
        """Removes the rules that were defined after `get_checkpoint`."""
        del self._lines[checkpoint:]

    def create_name(self) -> str:
        check_time()
        self._num_names += 1
        return f"rule{self._num_names}"

    def define_rule(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def add_rule(self, alternatives: Sequence[Alternative], name: str | None = None) -> Rule:
        name = name or self.create_name()
        self.define_rule(name, self.write_alternatives(alternatives))
        return Rule(name)

    def add_terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"TERMINAL{len(self._terminals)}")

    def add_schema(self, schema: Node, definitions: Mapping[str, Any]) -> Rule:
        """A JSON value. `definitions` has the target of each `$ref`, by its value."""
        schema = attach_definitions(schema, definitions)
        name = self._schema_names.setdefault(json.dumps(schema), f"schema{len(self._schema_names)}")
        self._schemas[name] = schema
        return Rule(self._share_symbol(f"@{name}"))

    def _share_symbol(self, source: str) -> str:
        """llguidance has 65,535 symbols, and spends some on each occurrence of a lexeme or a schema."""
        if not self.has_extensions:
            return source
        return self._shared_symbols.setdefault(source, f"symbol{len(self._shared_symbols)}")

    def bind_text(self, text: str) -> tuple[Marker, ...]:
        return bind_marker(text, self._markers).atoms if text else ()

    def convert_text(self, text: str) -> Alternative:
        """Markup text, in which a marker is its token."""
        return convert_markers(self.bind_text(text))

    def write_space(self, max_length: int | None) -> str:
        """Optional whitespace of up to `max_length` characters."""
        return self._share_symbol(self.add_terminal(rf"/[ \t\r\n]{{1,{max_length or ''}}}/") + "?")

    def convert_markup(
        self,
        markup: Markup,
        name: str = "",
        key: Alternative = (),
        max_space_length: int | None = MAX_MARKUP_WHITESPACE,
    ) -> list[Alternative]:
        alternatives = []
        for atoms in expand_choices(markup):
            pieces: list[Piece] = []
            for atom in atoms:
                if isinstance(atom, str):
                    pieces += self.convert_text(atom)
                elif isinstance(atom, Ignored):
                    pieces.append(Rule(self.add_terminal(f"/{atom.regex}/")))
                elif atom is SPACE:
                    pieces.append(Rule(self.write_space(max_space_length)))
                elif atom in (NAME, KEY):
                    pieces += (name,) if atom is NAME else key
            alternatives.append(tuple(pieces))
        return alternatives

    def write_alternatives(self, alternatives: Iterable[Alternative], merge: bool = True) -> str:
        """One Lark expression. Common prefixes are factored out, which keeps the parser's rows short.

        Without `merge`, each piece is a lexeme. JSON then has the same lexemes as a backend's schema.
        """
        if not merge:
            return _write_trie([[self._write_piece(p) for p in pieces if p] for pieces in alternatives])
        return _write_trie([self._merge_pieces(pieces) for pieces in alternatives])

    def _write_piece(self, piece: Piece) -> str:
        (symbol,) = self._merge_pieces((piece,))
        return symbol if isinstance(piece, Rule) else self._share_symbol(symbol)

    def _merge_pieces(self, pieces: Alternative) -> list[str]:
        symbols = []
        for is_rule, group in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, Rule)):
            run = list(group)
            sources = [lark_literal(piece) if isinstance(piece, str) else piece.source for piece in run]
            if is_rule:
                symbols += sources
            elif all(isinstance(piece, str) for piece in run):
                symbols.append(lark_literal("".join(map(str, run))))
            else:
                symbols.append(self.add_terminal(" ".join(sources)))
        return symbols


def convert_markers(markers: Iterable[Marker]) -> Alternative:
    return tuple(marker.text if marker.id is None else Rule(f"<[{marker.id}]>") for marker in markers)


def _write_trie(sequences: list[list[str]]) -> str:
    if len(sequences) == 1:
        return " ".join(sequences[0]) or '""'
    tails: dict[str, list[list[str]]] = {}
    for first, *rest in filter(None, sequences):
        tails.setdefault(first, []).append(rest)
    branches = [f"{first} {_write_trie(rests)}" if any(rests) else first for first, rests in tails.items()]
    return f"({' | '.join(branches)}){'' if all(sequences) else '?'}" if branches else '""'


def attach_definitions(schema: Node, definitions: Mapping[str, Any]) -> Node:
    """`schema` with a `$defs` of only the definitions that it reaches."""
    reached: dict[str, Any] = {}
    pending = [schema] if definitions else []
    while pending:
        check_time()
        for reference in _REFERENCE.findall(json.dumps(pending.pop())):
            if reference in definitions and (name := reference.rpartition("/")[2]) not in reached:
                reached[name] = definitions[reference]
                pending.append(reached[name])
    return schema | {"$defs": reached} if reached else schema


def escape_regex(text: str) -> str:
    """`text` for use in a Lark regex. Letters are escaped too: xgrammar reads `\\x3ca` as one escape."""
    return "".join(f"\\x{ord(c):02x}" if c.isascii() else c for c in text)


def write_text_without(terminator: str, follows_first_character: bool = False) -> str:
    """A Lark regex for any text that does not contain `terminator`. Neither backend needs `~` for it.

    With `follows_first_character`, the text comes after the terminator's first character. If that character
    recurs in `terminator`, the part before it is excluded.
    """
    first = escape_regex(terminator[0])
    others, segment = f"[^{first}]*", ""
    for character in map(escape_regex, reversed(terminator[1:].partition(terminator[0])[0])):
        segment = f"([^{first}{character}]{others}{f'|{character}{segment}' if segment else ''})?"
    return f"/{segment if follows_first_character else others}({first}{segment})*/"
