"""Reads a structural tag, in either of xgrammar's shapes.

Each format is reduced to the few node types below. `lark/structural_tags.py` writes those for a backend.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar.limits import MAX_DEPTH, check_time, truncate_message

MAX_REPETITIONS = 10_000


@dataclass(frozen=True)
class Constant:
    text: str


@dataclass(frozen=True)
class JsonValue:
    schema_text: str


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class FreeText:
    """Text that contains none of `excludes` and `stops`. If `stop` is set, it follows the text."""

    excludes: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    stop: str = ""


@dataclass(frozen=True)
class Concatenation:
    elements: tuple["TagNode", ...]


@dataclass(frozen=True)
class Union:
    elements: tuple["TagNode", ...]


@dataclass(frozen=True)
class Repetition:
    content: "TagNode"
    min_count: int
    max_count: int | None


type TagNode = Constant | JsonValue | Regex | FreeText | Concatenation | Union | Repetition

# For each type of format, its required fields, and its optional ones with their defaults.
_TAG_LIST_DEFAULTS = {"at_least_one": False, "stop_after_first": False}
_FIELDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "const_string": ({"value": str}, {}),
    "json_schema": ({"json_schema": dict | bool}, {}),
    "regex": ({"pattern": str}, {}),
    "any_text": ({}, {"excludes": []}),
    "sequence": ({"elements": list}, {}),
    "or": ({"elements": list}, {}),
    "optional": ({"content": dict}, {}),
    "plus": ({"content": dict}, {}),
    "star": ({"content": dict}, {}),
    "repeat": ({"content": dict, "min": int, "max": int}, {}),
    "tag": ({"begin": str, "content": dict, "end": str | list}, {}),
    "triggered_tags": ({"triggers": list, "tags": list}, _TAG_LIST_DEFAULTS | {"excludes": []}),
    "tags_with_separator": ({"tags": list, "separator": str}, _TAG_LIST_DEFAULTS),
}
# xgrammar's models serialize these fields with their defaults, which request nothing.
_NO_OP_FIELDS = {"style": "json", "any_order": False, "excludes": []}


def parse_structural_tag(text: str) -> TagNode:
    try:
        value = json.loads(text.removeprefix("\ufeff"))
        json.dumps(value, ensure_ascii=False).encode()  # finds lone surrogates
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"structural_tag is not JSON: {truncate_message(error)}.") from None
    is_object = isinstance(value, dict) and value.pop("type", "structural_tag") == "structural_tag"
    if is_object and value.keys() == {"format"}:
        return _read_format(value["format"], "structural_tag.format", ())
    if not (
        is_object and value.keys() == {"structures", "triggers"} and isinstance(value["structures"], list)
    ):
        raise GrammarError(
            'structural_tag must be an object with "format", or with "structures" and "triggers".'
        )
    tags = []
    for index, structure in enumerate(value["structures"]):
        if not (isinstance(structure, dict) and structure.keys() == {"begin", "schema", "end"}):
            raise GrammarError(f'structural_tag.structures[{index}] must have "begin", "schema" and "end".')
        tags.append({"content": {"type": "json_schema", "json_schema": structure.pop("schema")}, **structure})
    return _read_format(
        {"type": "triggered_tags", "triggers": value["triggers"], "tags": tags}, "structural_tag", ()
    )


def _read_fields(value: Any, path: str) -> dict[str, Any]:
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise GrammarError(
            f"{path} has the type {truncate_message(kind, 40)}; the types are {', '.join(_FIELDS)}."
        )
    if path.count(".") > MAX_DEPTH // 2:
        raise GrammarError(f"structural_tag is nested more than {MAX_DEPTH // 2} formats deep.")
    required, defaults = _FIELDS[kind]
    fields = defaults | {key: item for key, item in value.items() if item is not None}
    for key, expected_type in (required | {key: type(item) for key, item in defaults.items()}).items():
        if not isinstance(fields.get(key), expected_type):
            raise GrammarError(f"{path}.{key} is missing or has the wrong type for {kind}.")
    for key in fields.keys() - {"type", *required, *defaults}:
        if fields[key] != _NO_OP_FIELDS.get(key):
            raise GrammarError(f"{path}.{truncate_message(key, 40)} is not supported with this value.")
    return fields


def _read_strings(value: Any, path: str, allow_empty: bool = False) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not all(isinstance(item, str) and (item or allow_empty) for item in strings):
        raise GrammarError(f"{path} must list only non-empty strings.")
    return tuple(dict.fromkeys(strings))


def _read_format(value: Any, path: str, ends: tuple[str, ...]) -> TagNode:
    """The format, followed by one of `ends` if there are any. As in xgrammar, those end its free text."""
    check_time()
    fields = _read_fields(value, path)
    kind = fields["type"]
    node: TagNode
    if kind == "any_text":
        return _end_free_text(_read_strings(fields["excludes"], f"{path}.excludes"), (), ends)
    if kind == "triggered_tags":
        return _read_triggered_tags(fields, path, ends)
    if kind in ("sequence", "or"):
        if not (count := len(fields["elements"])):
            raise GrammarError(f"{path}.elements is empty.")
        paths = [f"{path}.elements[{index}]" for index in range(count)]
        if kind == "sequence":
            return _read_sequence(fields["elements"], paths, ends)
        return Union(
            tuple(_read_format(item, p, ends) for item, p in zip(fields["elements"], paths, strict=True))
        )
    if kind == "const_string":
        node = Constant(fields["value"])
    elif kind == "json_schema":
        node = JsonValue(json.dumps(fields["json_schema"], ensure_ascii=False))
    elif kind == "regex":
        node = Regex(fields["pattern"])
    elif kind == "tag":
        node = _join_tag(*_read_tag(fields, path))
    elif kind == "tags_with_separator":
        tag = Union(tuple(_join_tag(*tag) for tag in _read_tags(fields, path)))
        others = Repetition(Concatenation((Constant(fields["separator"]), tag)), 0, None)
        node = tag if fields["stop_after_first"] else Concatenation((tag, others))
        node = node if fields["at_least_one"] else Repetition(node, 0, 1)
    else:
        bounds = {"optional": (0, 1), "plus": (1, -1), "star": (0, -1)}.get(kind) or (
            fields["min"],
            fields["max"],
        )
        if not (
            0 <= bounds[0] <= MAX_REPETITIONS
            and (bounds[1] == -1 or bounds[0] <= bounds[1] <= MAX_REPETITIONS)
        ):
            raise GrammarError(f"{path} needs 0 <= min <= max <= {MAX_REPETITIONS:,}, or max = -1.")
        content = _read_format(fields["content"], f"{path}.content", ())
        node = Repetition(content, bounds[0], None if bounds[1] == -1 else bounds[1])
    return _append_ends(node, ends)


def _read_sequence(elements: list[Any], paths: list[str], ends: tuple[str, ...]) -> TagNode:
    """The text with which an element begins is moved into the previous one, where it ends any free text."""
    nodes = []
    for index in reversed(range(len(elements))):
        element, begin = elements[index], ""
        fields = _read_fields(element, paths[index])
        if index and (key := {"const_string": "value", "tag": "begin"}.get(fields["type"])):
            element, begin = element | {key: ""}, fields[key]
        nodes.append(_read_format(element, paths[index], ends))
        ends = (begin,) if begin else ()
    return Concatenation(tuple(reversed(nodes)))


def _append_ends(node: TagNode, ends: tuple[str, ...]) -> TagNode:
    return Concatenation((node, Union(tuple(map(Constant, ends))))) if ends else node


def _end_free_text(excludes: tuple[str, ...], triggers: tuple[str, ...], ends: tuple[str, ...]) -> TagNode:
    stops = tuple(filter(None, (*triggers, *ends)))
    excludes = tuple(text for text in excludes if text not in stops)
    return Union(tuple(FreeText(excludes, stops, end) for end in ends or ("",)))


def _read_tag(fields: dict[str, Any], path: str) -> tuple[str, TagNode]:
    ends = _read_strings(fields["end"], f"{path}.end", allow_empty=True)
    return fields["begin"], _read_format(fields["content"], f"{path}.content", ends)


def _read_tags(fields: dict[str, Any], path: str) -> list[tuple[str, TagNode]]:
    if not fields["tags"] or not all(
        isinstance(tag, dict) and tag.get("type", "tag") == "tag" for tag in fields["tags"]
    ):
        raise GrammarError(f"{path}.tags must be a list of one or more tags.")
    paths = [f"{path}.tags[{index}]" for index in range(len(fields["tags"]))]
    return [
        _read_tag(_read_fields(tag | {"type": "tag"}, p), p)
        for tag, p in zip(fields["tags"], paths, strict=True)
    ]


def _join_tag(begin: str, rest: TagNode) -> TagNode:
    return Concatenation((Constant(begin), rest))


def _read_triggered_tags(fields: dict[str, Any], path: str, ends: tuple[str, ...]) -> TagNode:
    triggers, tags = _read_strings(fields["triggers"], f"{path}.triggers"), _read_tags(fields, path)
    excludes = _read_strings(fields["excludes"], f"{path}.excludes")
    tags_by_trigger: dict[str, list[TagNode]] = {trigger: [] for trigger in triggers}
    for begin, rest in tags:
        if len(matches := list(filter(begin.startswith, triggers))) != 1:
            raise GrammarError(
                f"In {path}, exactly one trigger must be a prefix of {truncate_message(begin, 80)!r}."
            )
        tags_by_trigger[matches[0]].append(_join_tag(begin.removeprefix(matches[0]), rest))
    if unused := [trigger for trigger, nodes in tags_by_trigger.items() if not nodes]:
        raise GrammarError(f"In {path}, no tag begins with the trigger {truncate_message(unused[0], 80)!r}.")
    stops = tuple(filter(None, (*triggers, *ends)))
    excludes = tuple(text for text in excludes if text not in stops)
    triggered = Union(
        tuple(
            Concatenation((FreeText(excludes, stops, trigger), Union(tuple(nodes))))
            for trigger, nodes in tags_by_trigger.items()
        )
    )
    final_text = _end_free_text(excludes, triggers, ends)
    first = Union(tuple(_join_tag(*tag) for tag in tags))
    if fields["stop_after_first"]:
        return (
            _append_ends(first, ends)
            if fields["at_least_one"]
            else Union((_append_ends(triggered, ends), final_text))
        )
    rest = Concatenation((Repetition(triggered, 0, None), final_text))
    return Concatenation((first, rest)) if fields["at_least_one"] else rest


def iterate_nodes(node: TagNode) -> Iterator[TagNode]:
    """Each distinct node once. `at_least_one` repeats a tag, so a plain traversal is exponential."""
    pending, seen = [node], set()
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            yield node
            pending += [node.content] if isinstance(node, Repetition) else getattr(node, "elements", ())
