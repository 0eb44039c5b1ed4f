"""Parses GBNF text into a graph of nodes.

A grammar that llama.cpp accepts has the same meaning here. These common forms are accepted too: `_` in rule
names, a rule that continues on the next line, left recursion, C's escapes and escaped punctuation.
"""

import re
import string
import sys
from collections.abc import Iterable
from typing import NoReturn

from toolkit.errors import GrammarError
from toolkit.grammar.gbnf.nodes import (
    Alternation,
    CharacterClass,
    Concatenation,
    Node,
    Ranges,
    Repetition,
    TokenReference,
    list_reachable,
)
from toolkit.grammar.limits import MAX_GROUP_DEPTH, MAX_REPEATS, truncate_message

_SPACE = r"(?:[ \t\r\n]|#[^\r\n]*+)*+"
_WHITESPACE = re.compile(_SPACE)
_NAME = re.compile(r"[\w-]+")
_RULE_HEAD = re.compile(rf"([\w-]++){_SPACE}::=")
_COUNTS = re.compile(rf"\{{{_SPACE}([0-9]{{1,20}}){_SPACE}(?:(,){_SPACE}([0-9]{{0,20}}){_SPACE})?\}}")
_HEX_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_TOKEN_NAME = re.compile(r"<(?!\[)[^>]*>")
_TOKEN_IDS = re.compile(r"<\[((?:[0-9]{1,10}(?:-[0-9]{1,10})?(?:,(?!\])|(?=\])))+)\]>")
_ESCAPES = dict(zip("tnrabfv0", "\t\n\r\a\b\f\v\0", strict=True)) | {c: c for c in string.punctuation}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = (0xD800, 0xDFFF)


def parse_gbnf(text: str) -> Node:
    """The node of the `root` rule."""
    return _Parser(text).parse_rules()["root"]


def list_token_references(text: str) -> list[TokenReference]:
    """Includes those of unused rules, since in llama.cpp they too exclude a token from character rules."""
    nodes = list_reachable(*_Parser(text).parse_rules().values())
    return [node for node in nodes if isinstance(node, TokenReference)]


def _complement_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The code points outside `ranges`, without surrogates. As in llama.cpp, a reversed range is empty."""
    gaps, start = [], 0
    for low, high in sorted([*ranges, _SURROGATES, (sys.maxunicode + 1, sys.maxunicode + 1)]):
        if low <= high:
            if start < low:
                gaps.append((start, low - 1))
            start = max(start, high + 1)
    return tuple(gaps)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._offset = 0
        self._rules: dict[str, Alternation] = {}  # one without children is referenced but not yet defined

    def parse_rules(self) -> dict[str, Alternation]:
        while self._peek_symbol():
            head = self._match(_RULE_HEAD) or self._raise_error("expected a rule, as in name ::= ...")
            # As in llama.cpp, a later definition replaces an earlier one.
            self._get_rule(head[1]).children = self._parse_alternatives(depth=0)
        self._get_rule("root")
        for name, rule in self._rules.items():
            if not rule.children:
                raise GrammarError(
                    f"The GBNF grammar does not define the rule {truncate_message(name, 80)!r}."
                )
        return self._rules

    def _get_rule(self, name: str) -> Alternation:
        return self._rules.setdefault(name, Alternation())

    def _parse_alternatives(self, depth: int) -> list[Node]:
        alternatives = [self._parse_sequence(depth)]
        while self._accept("|"):
            alternatives.append(self._parse_sequence(depth))
        return alternatives

    def _parse_sequence(self, depth: int) -> Node:
        items: list[Node] = []
        while self._peek_symbol() not in ("", "|", ")") and not _RULE_HEAD.match(self._text, self._offset):
            item = self._parse_item(depth)
            while self._peek_symbol() in (*_QUANTIFIERS, "{"):
                item = self._parse_repetition(item)
            items.append(item)
        return _concatenate(items)

    def _parse_item(self, depth: int) -> Node:
        if self._accept('"'):
            return self._parse_literal()
        if self._accept("["):
            return self._parse_class()
        if self._accept("."):
            return CharacterClass(ranges=_complement_ranges(()))
        if self._accept("("):
            if depth == MAX_GROUP_DEPTH:
                self._raise_error(f"parentheses are nested more than {MAX_GROUP_DEPTH} levels deep")
            group = Alternation(self._parse_alternatives(depth + 1))
            return group if self._accept(")") else self._raise_error("expected )")
        if self._text.startswith(("<", "!<"), self._offset):
            return self._parse_token_reference()
        name = self._match(_NAME) or self._raise_error("expected a string, a character class or a rule name")
        return self._get_rule(name[0])

    def _parse_token_reference(self) -> Node:
        start, is_negated = self._offset, self._accept("!")
        name, ranges = None, []
        if match := self._match(_TOKEN_NAME):
            name = match[0]
        else:
            match = self._match(_TOKEN_IDS) or self._raise_error("expected <token>, <[id]> or <[id,id-id]>")
            for item in match[1].split(","):
                low, _, high = item.partition("-")
                if high and int(high) < int(low):
                    self._raise_error(f"the token id range {item} is reversed")
                ranges.append((int(low), int(high or low)))
        span = (start, self._offset)
        return TokenReference(name=name, ranges=tuple(ranges), is_negated=is_negated, span=span)

    def _parse_repetition(self, item: Node) -> Node:
        if (symbol := self._peek_symbol()) in _QUANTIFIERS:
            self._offset += 1
            min_count, max_count = _QUANTIFIERS[symbol]
        else:
            counts = self._match(_COUNTS) or self._raise_error("expected {m}, {m,} or {m,n}")
            min_count = int(counts[1])
            max_count = int(counts[3]) if counts[3] else None if counts[2] else min_count
        if max_count is not None and max_count < min_count:
            self._raise_error(f"the minimum count {min_count} exceeds the maximum count {max_count}")
        if (max_count or min_count) > MAX_REPEATS:
            self._raise_error(f"a repetition count exceeds the limit of {MAX_REPEATS:,}")
        if max_count == 0:
            return Concatenation()
        return Repetition([item], min_count=min_count, max_count=max_count)

    def _parse_literal(self) -> Node:
        characters: list[Node] = []
        while not self._accept('"'):
            code_point = self._parse_code_point()
            if _SURROGATES[0] <= code_point <= _SURROGATES[1] or code_point > sys.maxunicode:
                self._raise_error(f"U+{code_point:04X} is not a Unicode character")
            characters.append(CharacterClass(ranges=((code_point, code_point),)))
        return _concatenate(characters)

    def _parse_class(self) -> Node:
        is_negated, listed_ranges = self._accept("^"), []
        while not self._accept("]"):
            low = self._parse_code_point()
            is_range = not self._text.startswith("-]", self._offset) and self._accept("-")
            listed_ranges.append((low, min(self._parse_code_point() if is_range else low, sys.maxunicode)))
        excluded = _complement_ranges(listed_ranges)
        ranges = excluded if is_negated else _complement_ranges(excluded)
        if not (listed_ranges and ranges):
            self._raise_error("the character class is empty")
        return CharacterClass(ranges=ranges)

    def _parse_code_point(self) -> int:
        if escape := self._match(_HEX_ESCAPE):
            return int(escape[1][1:], 16)
        is_escaped = self._accept("\\")
        character = self._text[self._offset : self._offset + 1]
        if not character:
            self._raise_error("a string or character class is not closed")
        if is_escaped and character not in _ESCAPES:
            self._raise_error(f"\\{character} does not start a valid escape sequence")
        self._offset += 1
        return ord(_ESCAPES[character] if is_escaped else character)

    def _peek_symbol(self) -> str:
        """Skips whitespace and comments, and returns the next character, or "" at the end."""
        self._match(_WHITESPACE)
        return self._text[self._offset : self._offset + 1]

    def _accept(self, character: str) -> bool:
        is_next = self._text.startswith(character, self._offset)
        self._offset += is_next
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._offset):
            self._offset = match.end()
        return match

    def _raise_error(self, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, self._offset) + 1
        column = self._offset - self._text.rfind("\n", 0, self._offset)
        raise GrammarError(
            f"The GBNF grammar is invalid at line {line}, column {column}: {truncate_message(reason)}."
        )


def _concatenate(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Concatenation(items)
