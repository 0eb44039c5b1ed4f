"""Strings that are written without quotes or escapes, up to a terminator. No backend compiles those."""

from collections.abc import Sequence

from toolkit.grammar.backend import Node
from toolkit.grammar.lark.builder import (
    ANY_TEXT,
    Alternative,
    LarkBuilder,
    Pattern,
    Rule,
    convert_markers,
    escape_regex,
    write_text_without,
)
from toolkit.grammar.search_patterns import write_search_pattern

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "email": r"[^@\s]+@[^@\s]+",
}


def write_raw_string(
    builder: LarkBuilder, case: Sequence[Node], close: str, padding: str, unenforced: set[str]
) -> list[Alternative]:
    """A string that satisfies `case`, then `padding` and `close`. `padding` also precedes it."""
    terminator = builder.bind_text(padding + close)
    token = next((marker for marker in terminator if marker.id is not None), None)
    is_unconstrained = not any(keyword in node for node in case for keyword in STRING_KEYWORDS)
    if token is None and padding == "\n" and is_unconstrained and builder.has_extensions:
        return [(Rule(_write_lines(builder, close)), close)]
    if token is None:
        text = write_text_without(padding + close, follows_first_character=bool(padding))
    elif builder.has_extensions or not builder.backend.vocabulary.token_bytes[token.id or 0]:
        text = ANY_TEXT  # llguidance prefers a token reference to the same token's bytes
    else:
        text = write_text_without(token.text)
    constraints = [
        _write_constraint(keyword, node[keyword]) if builder.has_extensions else None
        for node in case
        for keyword in STRING_KEYWORDS
        if keyword in node
    ]
    keywords = [keyword for node in case for keyword in STRING_KEYWORDS if keyword in node]
    unenforced.update(
        keyword for keyword, source in zip(keywords, constraints, strict=True) if source is None
    )
    pattern = Pattern(f"({' & '.join([text, *filter(None, constraints)])})")
    alternatives = [(pattern, *convert_markers(terminator))]
    if padding and not constraints:  # models also write an empty string with only one padding
        alternatives.append(builder.convert_text(close))
    return alternatives


def _write_lines(builder: LarkBuilder, close: str) -> str:
    """Any number of lines that do not start with `close`.

    The second terminal adds no text. From its form, llguidance can prove at the start of a line that whole
    slices of the vocabulary are allowed, instead of walking the token trie.
    """
    line = builder.add_terminal(rf"/[^\n]*\n/ & ~(/{escape_regex(close)}/ {ANY_TEXT})")
    plain_line = builder.add_terminal(rf"/[^\n{escape_regex(close[0])}]*\n/")
    return f"({line} | {plain_line})*"


def _write_constraint(keyword: str, value: int | str) -> str | None:
    if isinstance(value, int):
        return f"/(?s:.){{{value},}}/" if keyword == "minLength" else f"/(?s:.){{0,{value}}}/"
    if keyword == "format":
        return f"/{_FORMAT_PATTERNS[value]}/" if value in _FORMAT_PATTERNS else None
    return write_search_pattern(value)
