"""A view that aligns tokens, their bytes and stream chunks in three rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from toolkit.instruments.display_width import get_display_width, pad_to_width
from toolkit.instruments.rendering import render_macro
from toolkit.instruments.token_view import TokenLabel, Tone, truncate_text
from toolkit.output.utf8 import decode_utf8_prefix

ROW_NAMES = ("tokens", "bytes", "chunks")
TERMINAL_WIDTH = 100
MAX_HEX_CHARACTERS = 48


@dataclass(frozen=True)
class _Column:
    """A byte range that contains no token boundary and no chunk boundary."""

    cells: tuple[str, str, str]  # one for each of ROW_NAMES
    ends_token: bool
    ends_chunk: bool
    token_tone: Tone
    chunk_tone: Tone
    tooltip: str


@dataclass(frozen=True)
class AlignmentView:
    tokens: Sequence[tuple[bytes, str, str]]  # bytes, name and tooltip
    chunk_ends: Sequence[int]  # ascending byte offsets; bytes after the last offset were never sent

    def _iter_columns(self) -> Iterator[_Column]:
        ends, start, incomplete_bytes = self.chunk_ends, 0, b""
        for data, name, tooltip in self.tokens:
            if not data:
                yield _Column(
                    (TokenLabel(name).format_label(), "", ""), True, False, "muted", "muted", tooltip
                )
                continue
            end = start + len(data)
            split_offsets = ends[bisect_right(ends, start) : bisect_left(ends, end)]
            token_tone: Tone = "bad" if any(offset < ends[-1] for offset in split_offsets) else "plain"
            for left, right in pairwise([start, *split_offsets, end]):
                segment = data[left - start : right - start]
                characters, incomplete_bytes = decode_utf8_prefix(incomplete_bytes + segment)
                is_sent = right <= ends[-1]
                chunk_text = TokenLabel(characters).format_label() if is_sent and characters else ""
                cells = (
                    TokenLabel(segment).format_label(),
                    truncate_text(segment.hex(" "), MAX_HEX_CHARACTERS),
                    chunk_text,
                )
                ends_chunk = is_sent and ends[bisect_left(ends, right)] == right
                chunk_tone: Tone = "good" if is_sent else "muted"
                yield _Column(cells, right == end, ends_chunk, token_tone, chunk_tone, tooltip)
            start = end

    def render_text(self) -> str:
        row_groups: list[list[str]] = []  # the three rows wrap together
        for column in self._iter_columns():
            width = max(map(get_display_width, column.cells))
            if not row_groups or get_display_width(row_groups[-1][0]) + width >= TERMINAL_WIDTH:
                row_groups.append([f"  {name:7}" for name in ROW_NAMES])
            boundaries = (column.ends_token, column.ends_token, column.ends_chunk)
            for index, (cell, is_boundary) in enumerate(zip(column.cells, boundaries, strict=True)):
                row_groups[-1][index] += pad_to_width(cell, width) + ("│" if is_boundary else " ")
        return "\n".join("\n" + "\n".join(map(str.rstrip, rows)) for rows in row_groups)

    def render_html(self) -> str:
        return render_macro("alignment.html", "alignment", ROW_NAMES, self._iter_columns())
