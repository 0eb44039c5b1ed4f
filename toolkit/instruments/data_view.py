"""Generic tables for a saved report whose own view cannot be rebuilt from the file."""

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from itertools import chain, islice
from typing import Any

from toolkit.instruments.blocks import Block, Heading, Line, Table
from toolkit.instruments.saved_keys import to_saved_dict
from toolkit.instruments.token_view import Inline, TokenLabel, truncate_text

MAX_SECTIONS = 20
MAX_ROWS = 30
MAX_COLUMNS = 20
MAX_CELL_ITEMS = 12
MAX_CELL_DEPTH = 2
MAX_CELL_CHARACTERS = 200


def is_table(value: Any) -> bool:
    """Whether `value` is a non-empty list of objects."""
    return bool(value) and isinstance(value, list) and all(map(_is_object, value))


def build_data_blocks(data: dict[str, Any]) -> Iterator[Block]:
    """A table for each object and each list of objects, under its key path."""
    sections = _find_sections("", data)
    for path, value in islice(sections, MAX_SECTIONS):
        if path:
            yield Heading(path)
        if isinstance(value, dict):
            yield Table(["", ""], [[key, _format_cell(item)] for key, item in value.items()], MAX_ROWS)
        else:
            yield from _build_table(value)
    if next(sections, None):
        yield Line("The other sections are in the report's `data`.", "muted")


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) or is_dataclass(value)


def _to_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else to_saved_dict(value)


def _find_sections(path: str, data: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    nested = {key: value for key, value in data.items() if _is_object(value) or is_table(value)}
    if scalars := {
        key: value for key, value in data.items() if key not in nested and value not in (None, [])
    }:
        yield path, scalars
    for key, value in nested.items():
        child_path = f"{path}.{key}" if path else key
        if isinstance(value, list):
            yield child_path, value
        else:
            yield from _find_sections(child_path, _to_dict(value))


def _build_table(objects: Sequence[Any]) -> Iterator[Block]:
    rows = list(map(_to_dict, objects[:MAX_ROWS]))
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    visible_columns = columns[:MAX_COLUMNS]
    yield Table(
        visible_columns,
        [[_format_cell(row.get(column)) for column in visible_columns] for row in rows],
        MAX_ROWS,
    )
    if len(objects) > len(rows) or len(columns) > len(visible_columns):
        row_counts = f"{len(rows)} of {len(objects):,} rows"
        yield Line(f"Showing {row_counts}, {len(visible_columns)} of {len(columns):,} columns.")


def _format_cell(value: Any, depth: int = 0) -> Inline:
    if isinstance(value, bytes):
        return TokenLabel(value)
    if isinstance(value, str):
        return truncate_text(value, MAX_CELL_CHARACTERS)
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, dict | list | tuple):
        return value
    if depth == MAX_CELL_DEPTH:
        return "…"
    items = list(islice(value.items() if isinstance(value, dict) else value, MAX_CELL_ITEMS))
    if isinstance(value, dict):
        cells: list[Inline] = [
            [_format_cell(key), ": ", _format_cell(item, depth + 1)] for key, item in items
        ]
    else:
        cells = [_format_cell(item, depth + 1) for item in items]
    cells += ["…"] * (len(value) > len(items))
    joined = [[", " if index else "", cell] for index, cell in enumerate(cells)]
    return ["(", joined, ")"] if depth else joined
