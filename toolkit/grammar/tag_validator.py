"""Validates a finished text against a structural tag."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar.limits import check_time
from toolkit.grammar.patterns import compile_pattern
from toolkit.grammar.structural_tag import (
    Concatenation,
    Constant,
    FreeText,
    JsonValue,
    Regex,
    Repetition,
    TagNode,
    Union,
)


class TagValidator:
    """Matches a text by tracking the set of offsets at which each node can end, without a backend."""

    def __init__(
        self, root: TagNode, create_json_validator: Callable[[str], Callable[[str, None], Any]]
    ) -> None:
        self._root, self._get_json_validator = root, cache(create_json_validator)

    def validate(self, text: str, _: str | None = None) -> str:
        errors: list[GrammarError] = []
        if len(text) not in self._find_ends(self._root, text, {0}, errors):
            raise errors[-1] if errors else GrammarError("The reply does not follow structural_tag.")
        return text

    def _find_ends(self, node: TagNode, text: str, starts: set[int], errors: list[GrammarError]) -> set[int]:
        check_time()
        if not starts:
            return starts
        match node:
            case Constant():
                return {start + len(node.text) for start in starts if text.startswith(node.text, start)}
            case Concatenation():
                for element in node.elements:
                    starts = self._find_ends(element, text, starts, errors)
                return starts
            case Union():
                return set().union(
                    *(self._find_ends(element, text, starts, errors) for element in node.elements)
                )
            case Repetition():
                ends: set[int] = set()
                count = 0
                while starts and (node.max_count is None or count <= node.max_count):
                    if count >= node.min_count:
                        starts = starts - ends
                        ends |= starts
                    starts, count = self._find_ends(node.content, text, starts, errors), count + 1
                return ends
            case FreeText():
                return {end for start in starts for end in _find_free_text_ends(node, text, start)}
            case Regex():
                return {end for start in starts for end in _find_regex_ends(node.pattern, text, start)}
        return {end for start in starts for end in self._find_json_ends(node, text, start, errors)}

    def _find_json_ends(
        self, node: JsonValue, text: str, start: int, errors: list[GrammarError]
    ) -> list[int]:
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
            self._get_json_validator(node.schema_text)(text[start:end], None)
        except GrammarError as error:
            errors.append(error)
        except (ValueError, RecursionError):
            pass
        else:
            return [end]
        return []


def _find_free_text_ends(node: FreeText, text: str, start: int) -> range:
    check_time()
    limit = len(text) + 1  # the end of the first excluded string
    for string in (*node.excludes, *node.stops):
        if (index := text.find(string, start, limit)) >= 0:
            limit = index + len(string)
    if not node.stop:
        return range(start, limit)
    return range(limit, limit + (limit <= len(text) and text.endswith(node.stop, start, limit)))


def _find_regex_ends(pattern: str, text: str, start: int) -> Iterator[int]:
    compiled = compile_pattern(pattern)
    for end in range(start, len(text) + 1):
        if not (match := compiled.fullmatch(text[start:end], partial=True, timeout=check_time())):
            return
        if not match.partial:
            yield end
