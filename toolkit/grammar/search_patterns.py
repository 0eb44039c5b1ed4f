"""Converts a schema's `pattern`, which searches a text, to a regex that matches all of it."""

import re

_TOKEN = re.compile(
    r"\(\?[\w-]+\)|\((?:\?(?:P?<\w+>|[\w-]*:))?|\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL
)  # inline flags, the start of a group, an escape, a class, or a character
_FLAGS = re.compile(r"\(\?[\w-]+\)")
_START_ANCHORS, _END_ANCHORS = {"^", r"\A"}, {"$", r"\z", r"\Z"}
_QUANTIFIERS = {"*", "+", "?", "{"}

type _Element = list[str]  # one token, or all tokens of a group


def write_search_pattern(pattern: str) -> str | None:
    """A Lark regex for the texts in which `pattern` finds a match; None if an anchor is not at an edge."""
    from llguidance import regex_to_lark

    regex = convert_to_full_match(pattern, "(?s:.*)")
    return None if regex is None else f"/(?:{regex_to_lark(regex, 'dw')})/"


def convert_to_full_match(pattern: str, any_text: str) -> str | None:
    """`pattern` with the regex `any_text` at each edge that has no anchor; None if an anchor is elsewhere."""
    tokens = _remove_anchors(_TOKEN.findall(pattern), any_text, is_start=True, is_end=True)
    return "".join(tokens) if (_START_ANCHORS | _END_ANCHORS).isdisjoint(tokens) else None


def _remove_anchors(tokens: list[str], any_text: str, is_start: bool, is_end: bool) -> list[str]:
    """`is_start` and `is_end` say which edges of the whole pattern `tokens` touch."""
    result: list[str] = []
    for elements in _split_branches(tokens):
        flags = elements.pop(0) if elements and _FLAGS.fullmatch(elements[0][0]) else []
        prefix, suffix = [any_text] * is_start, [any_text] * is_end
        start_group = end_group = None
        if is_start and elements and not _START_ANCHORS.isdisjoint(elements[0]):
            if len(elements[0]) == 1:
                prefix, elements = [], elements[1:]
            elif len(elements) == 1 or elements[1][0] not in _QUANTIFIERS:
                prefix, start_group = [], elements[0]
        if is_end and elements and not _END_ANCHORS.isdisjoint(elements[-1]):
            suffix = []
            if len(elements[-1]) == 1:
                elements = elements[:-1]
            else:
                end_group = elements[-1]
        result += ["|", *flags, *prefix]
        for element in elements:
            if element is start_group or element is end_group:
                body = _remove_anchors(element[1:-1], any_text, element is start_group, element is end_group)
                result += [element[0], *body, ")"]
            else:
                result += element
        result += suffix
    return result[1:]


def _split_branches(tokens: list[str]) -> list[list[_Element]]:
    branches: list[list[_Element]] = [[]]
    depth = 0
    for token in tokens:
        if depth:
            branches[-1][-1].append(token)
        elif token == "|":
            branches.append([])
        else:
            branches[-1].append([token])
        if token.startswith("(") and not _FLAGS.fullmatch(token):
            depth += 1
        depth -= token == ")"
    return branches
