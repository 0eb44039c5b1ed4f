"""Build the blocks that display a diff's vocabulary, text and chat sections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table, get_hex_color
from toolkit.instruments.diff.chats import ChatDiff
from toolkit.instruments.diff.text import (
    Divergence,
    RoundTripFailure,
    TextDiff,
    TokenBytes,
    get_common_prefix_length,
)
from toolkit.instruments.diff.vocabulary import CauseGroup, VocabularyDiff
from toolkit.instruments.token_view import Inline, TokenLabel, Tone, format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS = 10
MAX_MINIMIZED_DIVERGENCES = 60
MAX_LABELS = 12
MAX_SCRIPTS = 24
PLOT_COLUMNS = 400


def build_vocabulary_blocks(diff: VocabularyDiff) -> Iterator[Block]:
    yield Heading(f"Vocabulary: {len(diff):,} of {format_count(len(diff.a), 'id')} differ")
    rows: list[list[Inline]] = [
        [str(group.cause), f"{len(group.ids):,}", group.ids[0], format_examples(diff, group)]
        for group in diff.groups
    ]
    yield Table(["Cause", "Ids", "First", "Examples: id, A → B"], rows)
    yield Plot("The ids that differ, by cause", partial(_draw_ids, diff), 0.7 + 0.25 * len(diff.groups))


def format_examples(diff: VocabularyDiff, group: CauseGroup) -> Inline:
    """A sample of the group's ids, each with its bytes in A and in B."""
    examples: list[Inline] = [
        [
            f"{id} ",
            TokenLabel.from_token_id(diff.a, id),
            "→",
            TokenLabel(diff.b.rows[id] or diff.b.control_names.get(id, ""), "bad"),
        ]
        for id in group.sample_ids()
    ]
    return [[", " if index else "", example] for index, example in enumerate(examples)]


def _draw_ids(diff: VocabularyDiff, axes: "Axes") -> None:
    width = len(diff.a) / PLOT_COLUMNS
    for index, group in enumerate(diff.groups):
        columns = np.unique(np.array(group.ids) // width)
        bars = [(column * width, width) for column in columns]
        axes.broken_barh(
            bars, (index - 0.35, 0.7), color=get_hex_color("bad"), linewidth=0, antialiased=False
        )
    axes.set_yticks(range(len(diff.groups)), [group.cause for group in diff.groups])
    axes.set(xlim=(-2 * width, len(diff.a)), ylim=(len(diff.groups) - 0.5, -0.5), xlabel="id")


def build_text_blocks(diff: TextDiff) -> Iterator[Block]:
    if diff.divergences:
        first = diff.divergences[0]
        texts = format_count(diff.text_count, "text")
        yield Heading(f"Text: {len(diff.divergences):,} of {texts} tokenized differently")
        yield Line(f"The first divergence is at byte {first.offset} of text {first.text_index}:")
        yield _build_alignment_table(first)
        by_minimal_text = {
            divergence.minimal: divergence for divergence in diff.divergences[:MAX_MINIMIZED_DIVERGENCES]
        }
        rows = [
            [
                divergence.text_index,
                TokenLabel(minimal, "muted"),
                *map(_build_labels, divergence.tokenize(minimal)),
            ]
            for minimal, divergence in by_minimal_text.items()
        ]
        yield Table(["Text", "Minimal example", "A", "B"], rows, MAX_ROWS)
    if diff.failed_trips:
        yield Heading(f"Failed round trips: {len(diff.failed_trips):,}")
        yield Table(
            ["Side", "Text", "Byte", "Input", "Decoded"],
            list(map(_build_failure_row, diff.failed_trips[:MAX_ROWS])),
        )
    a, b = diff.tokens_per_byte.values()
    if diff.divergences and (scripts := list(a | b)[:MAX_SCRIPTS]):
        yield Heading("Tokens per byte, by script")
        yield _TokensPerByteChart(scripts, a, b)


def build_table_mismatch_blocks(diff: TextDiff) -> Iterator[Block]:
    if diff.divergences:
        texts = format_count(diff.text_count, "text")
        yield Heading(f"Text: the table decodes {len(diff.divergences):,} of {texts} incorrectly")
        rows: list[list[Inline]] = []
        for divergence in diff.divergences[:3]:
            a, b = (tokens or [] for tokens in divergence.tokenize(divergence.text))
            start = get_common_prefix_length(a, b)
            rows += [
                [divergence.text_index, "A", _build_labels(a[start:])],
                [None, "B", _build_labels(b[start:], "warning")],
            ]
        yield Table(["Text", "Side", "Tokens"], rows)


def _build_labels(tokens: TokenBytes, tone: Tone = "plain") -> Inline:
    if tokens is None:
        return "cannot encode"
    return _truncate_labels([TokenLabel(token, tone) for token in tokens[: MAX_LABELS + 1]])


def _truncate_labels(labels: Sequence[Inline]) -> Inline:
    return [*labels[:MAX_LABELS], "…" if len(labels) > MAX_LABELS else ""]


def _build_alignment_table(divergence: Divergence) -> Table:
    spans = divergence.spans
    first = next((index for index, span in enumerate(spans) if span.a != span.b), 0)
    spans = spans[max(0, first - 2) : first + 4]
    tones: list[Tone] = ["plain" if span.a == span.b else "warning" for span in spans]
    a = [_build_labels(span.a, tone) for span, tone in zip(spans, tones, strict=True)]
    b = [_build_labels(span.b, tone) for span, tone in zip(spans, tones, strict=True)]
    return Table(["Byte", *(str(span.offset) for span in spans)], [["A", *a], ["B", *b]])


def _build_failure_row(failure: RoundTripFailure) -> list[Inline]:
    def get_excerpt(data: bytes) -> bytes:
        start = len(data[: failure.offset].decode(errors="ignore")[:-4].encode())
        return data[start : start + 80].decode(errors="surrogateescape")[:16].encode(errors="surrogateescape")

    decoded = "cannot encode" if failure.back is None else TokenLabel(get_excerpt(failure.back), "bad")
    return [
        failure.side.upper(),
        failure.text_index,
        None if failure.back is None else failure.offset,
        TokenLabel(get_excerpt(failure.text.encode())),
        decoded,
    ]


@dataclass(frozen=True)
class _TokensPerByteChart:
    """A bar chart in HTML, and a table in a terminal."""

    scripts: list[str]
    a: dict[str, float]
    b: dict[str, float]

    def render_text(self) -> str:
        rows: list[list[Inline]] = [[name, self.a.get(name), self.b.get(name)] for name in self.scripts]
        return Table(["Script", "A", "B"], rows).render_text()

    def render_html(self) -> str:
        return Plot("Tokens per byte, by script", self._draw, 2.6).render_html()

    def _draw(self, axes: "Axes") -> None:
        positions = np.arange(len(self.scripts))
        a, b = ([side.get(script, 0) for script in self.scripts] for side in (self.a, self.b))
        axes.bar(positions - 0.2, a, 0.4, label="A", color=get_hex_color("plain"))
        axes.bar(positions + 0.2, b, 0.4, label="B", color=get_hex_color("warning"))
        axes.set_xticks(positions, self.scripts, rotation=40, ha="right")
        axes.set_ylabel("tokens per byte")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def build_chat_blocks(diff: ChatDiff) -> Iterator[Block]:
    yield Heading(f"Chat: {'; '.join(diff.causes)}")
    if error := diff.a.error or diff.b.error:
        yield Line(error, "bad")
        return

    def build_labels(side: int, ids: Sequence[int], is_equal: bool) -> Inline:
        table = (diff.a, diff.b)[side].tokenizer.table
        return _truncate_labels(
            [
                TokenLabel.from_token_id(table, id, None if is_equal else "warning")
                for id in ids[: MAX_LABELS + 1]
            ]
        )

    rows = [
        ["same" if is_equal else "differs", build_labels(0, a, is_equal), build_labels(1, b, is_equal)]
        for is_equal, a, b in diff.align_spans()
    ]
    yield Table(["", "A", "B"], rows, 2 * MAX_ROWS)
