"""Classify what a JSON mask removed at each step: part of a value, structure, or only formatting."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from toolkit.grammar.whitespace import WHITESPACE_BYTES
from toolkit.instruments.grammar.json_path import JsonPathTracker
from toolkit.instruments.grammar.records import Step
from toolkit.tokens.table import TokenTable

OVERRIDE_THRESHOLD = 0.5  # a step is "overridden" if the mask removed more than this probability
_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"?(?P<colon>\s*:)?|[-+.\w]+|\S', re.DOTALL)


@dataclass(frozen=True)
class Lexeme:
    """A key with its colon, a scalar, or one punctuation character."""

    start: int
    end: int
    path: str
    is_value: bool  # a scalar, or the bracket that opens a nested container


@dataclass(frozen=True)
class Override:
    """The masked tokens of one step that would have changed one lexeme."""

    step: int
    lexeme: Lexeme
    probability: float  # their total
    token_id: int  # the most probable of them
    opens_quote: bool  # they would start a string, which may hold the same number or literal


def find_overrides(steps: Sequence[Step], table: TokenTable) -> Iterator[Override]:
    """Skips masked tokens that differ from the text only in whitespace or in their token boundaries."""
    text = b"".join(step.bytes for step in steps)
    lexemes = list(_iter_lexemes(text))
    for index, step in enumerate(steps):
        groups: dict[tuple[Lexeme, bool], list[tuple[int, float]]] = {}
        for token_id, probability in step.blocked:
            if lexeme := _find_changed_lexeme(text, lexemes, step.offset, table.rows[token_id]):
                is_unquoted = (
                    lexeme.is_value and text[lexeme.start] not in b'"[{' and step.offset <= lexeme.start
                )
                opens_quote = is_unquoted and table.rows[token_id].rstrip().endswith(b'"')
                groups.setdefault((lexeme, opens_quote), []).append((token_id, probability))
        for (lexeme, opens_quote), tokens in groups.items():
            yield Override(
                index, lexeme, sum(probability for _, probability in tokens), tokens[0][0], opens_quote
            )


def _iter_lexemes(text: bytes) -> Iterator[Lexeme]:
    tracker = JsonPathTracker()
    for index, match in enumerate(_LEXEME.finditer(text)):
        is_root_container = index == 0 and match[0] in (b"{", b"[")
        is_value = not (match["colon"] or match[0] in (b",", b":", b"}", b"]") or is_root_container)
        yield Lexeme(match.start(), match.end(), tracker.path, is_value)
        tracker.feed(match[0])


def _find_changed_lexeme(text: bytes, lexemes: list[Lexeme], offset: int, token: bytes) -> Lexeme | None:
    """The lexeme at which `token`, placed at `offset`, first differs from `text`."""
    if offset == 0:  # the alternative is a preamble or a code fence, not another document
        return None
    for byte in token:
        if not (index := bisect_right(lexemes, offset, key=attrgetter("start"))):
            return None
        lexeme = lexemes[index - 1]
        if not (lexeme.start < offset < lexeme.end and text[lexeme.start] == ord('"')):
            if byte in WHITESPACE_BYTES:
                continue
            previous = lexemes[index - 2] if offset == lexeme.start and index > 1 else lexeme
            is_after_scalar = previous.end == offset and text[offset - 1 : offset].isalnum()
            if is_after_scalar and previous.is_value and byte not in b",]}":  # it would continue a number
                return previous
            if offset >= lexeme.end:  # whitespace in the text
                if index == len(lexemes):
                    return None
                lexeme = lexemes[index]
                offset = lexeme.start
        if text[offset] != byte:
            return lexeme
        offset += 1
    return None
