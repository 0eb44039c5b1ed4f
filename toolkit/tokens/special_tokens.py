"""Splits rendered text at the literal text of special tokens: control tokens and markers.

Text that must stay text carries escapes through the chat template (see `escaping.py`). An escape is a random
run of digits, which survives JSON encoding and case conversion, and which a request cannot guess.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from itertools import groupby

from toolkit.tokens.codec import Segment

_NONCE = str(10**30 + secrets.randbelow(10**30))
ESCAPE_NEXT = _NONCE + "3"  # the special token that follows is text
ESCAPE_PREVIOUS = _NONCE + "4"  # the special token that precedes is text
SEPARATOR = _NONCE + "5"  # no special token can span this position
_ESCAPE = re.compile(f"{_NONCE}[345]")


def remove_escapes(text: str) -> str:
    return _ESCAPE.sub("", text)


class SpecialTokenSplitter:
    """`token_ids` maps the literal text of each special token to its id."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids
        self.pattern = re.compile(build_trie_pattern(token_ids) if token_ids else "(?!)")

    def split(self, text: str) -> list[Segment]:
        """`text` without its escapes, and with an id in place of each special token that is not escaped."""
        segments: list[Segment] = []
        offset = 0
        for match in self.pattern.finditer(text):
            start, end = match.span()
            if not (text.endswith(ESCAPE_NEXT, 0, start) or text.startswith(ESCAPE_PREVIOUS, end)):
                segments += [remove_escapes(text[offset:start]), self.token_ids[match[0]]]
                offset = end
        segments.append(remove_escapes(text[offset:]))
        return [segment for segment in segments if segment != ""]


def build_trie_pattern(strings: Iterable[str]) -> str:
    """A regex for the longest of `strings`. As a flat alternation, `re` would try them all at every `<`."""
    ordered = sorted(strings)
    branches = [
        re.escape(first) + build_trie_pattern(string[1:] for string in group)
        for first, group in groupby(ordered, key=lambda string: string[:1])
        if first
    ]
    if ordered[0] == "":
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
