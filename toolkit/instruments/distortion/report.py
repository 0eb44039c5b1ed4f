"""The result of `measure_distortion`, and its view."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table, get_hex_color
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.token_view import (
    Inline,
    TokenLabel,
    format_count,
    format_inline_text,
    quote_token,
    truncate_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_VISIBLE_PATHS = 12
MAX_VISIBLE_EXAMPLES = 4
MIN_VISIBLE_PROBABILITY = 0.005


@saved_keys(
    prompt="prompt",
    path="path",
    category="category",
    removed="removed",
    actual="actual",
    preferred="preferred",
    suggestion="suggestion",
)
@dataclass(frozen=True)
class Occurrence:
    """One value, key or delimiter of one reply, at which the mask removed some probability."""

    prompt: int  # its index
    path: str  # with [*] for any array index
    category: str  # "value", or "structure" for keys and delimiters
    removed: float  # the probability that the model would have written something else that the mask forbids
    actual: str
    preferred: str | None  # the model's unconstrained continuation, if `removed` is above one half
    suggestion: str | None


@dataclass(frozen=True)
class PathSummary:
    """What the mask removed at one JSON path, over all prompts.

    Attributes:
        path: The JSON path, with `[*]` for any array index.
        category: "value", or "structure" for keys and delimiters.
        removed: The largest removed probability in each reply, averaged over the prompts.
        overridden_count: The number of replies in which the mask overrode the model.
        examples: Pairs of the model's preferred value and the actual value, the most frequent first.
        suggestion: A change to the schema that allows the preferred value, or None.
    """

    path: str
    category: str
    removed: float
    overridden_count: int
    examples: list[tuple[str, str]]
    suggestion: str | None


@saved_keys(texts="texts", occurrences="occurrences", unfinished="unfinished")
@dataclass(frozen=True, repr=False)
class Distortion(Report):
    """The result of `measure_distortion`. It is not `ok` if a value was overridden or a reply is unfinished.

    Attributes:
        texts: The constrained reply to each prompt.
        occurrences: Each value, key or delimiter at which the mask removed any probability. These are the
            rows of `to_frame`.
        unfinished: The indices of the replies that reached `max_tokens` or failed validation.
    """

    kind = "distortion"

    texts: list[str]
    occurrences: list[Occurrence]
    unfinished: list[int]

    @cached_property
    def paths(self) -> list[PathSummary]:
        """A `PathSummary` for each path and category: overridden values first, then by `removed`."""
        groups: dict[tuple[str, str], list[Occurrence]] = {}
        for occurrence in self.occurrences:
            groups.setdefault((occurrence.path, occurrence.category), []).append(occurrence)
        summaries = [self._summarize_path(group) for group in groups.values()]
        return sorted(
            summaries, key=lambda item: (not (item.category == "value" and item.examples), -item.removed)
        )

    def _summarize_path(self, group: list[Occurrence]) -> PathSummary:
        removed_by_prompt: dict[int, float] = {}
        for item in group:
            removed_by_prompt[item.prompt] = max(item.removed, removed_by_prompt.get(item.prompt, 0))
        examples = Counter((item.preferred, item.actual) for item in group if item.preferred is not None)
        suggestions = Counter(item.suggestion for item in group if item.suggestion)
        return PathSummary(
            group[0].path,
            group[0].category,
            sum(removed_by_prompt.values()) / len(self.texts),
            len({item.prompt for item in group if item.preferred is not None}),
            [example for example, _ in examples.most_common()],
            suggestions.most_common(1)[0][0] if suggestions else None,
        )

    @property
    def _overridden_values(self) -> list[PathSummary]:
        return [summary for summary in self.paths if summary.category == "value" and summary.examples]

    @property
    def ok(self) -> bool:
        return not (self._overridden_values or self.unfinished)

    @property
    def finding(self) -> str:
        prompts = format_count(len(self.texts), "prompt")
        for summary in self._overridden_values:
            preferred, actual = (quote_token(truncate_text(text, 40)) for text in summary.examples[0])
            return (
                f"The mask overrode {summary.path} for {summary.overridden_count:,} of {prompts}, "
                f"such as {actual} instead of {preferred}: {summary.suggestion}."
            )
        if self.unfinished:
            return f"For {len(self.unfinished):,} of {prompts}, the reply is truncated or invalid."
        return f"The mask overrode no value for {prompts}."

    def _get_visible_paths(self) -> list[PathSummary]:
        return [item for item in self.paths if item.examples or item.removed >= MIN_VISIBLE_PROBABILITY]

    def build_blocks(self) -> Iterator[Block]:
        if self.unfinished and self._overridden_values:
            yield Line(
                f"Replies that reached max_tokens or failed validation: {len(self.unfinished):,}.", "warning"
            )
        if not (paths := self._get_visible_paths()):
            return
        rows: list[list[Inline]] = [
            [
                item.path,
                item.category,
                f"{item.removed:.0%}",
                f"{item.overridden_count:,} of {len(self.texts):,}",
            ]
            for item in paths
        ]
        yield Table(["path", "category", "mean removed", "overridden"], rows, MAX_VISIBLE_PATHS)
        height = 0.7 + 0.25 * min(len(paths), MAX_VISIBLE_PATHS)
        yield Plot("Mean probability that the mask removed, by JSON path", self._draw, height)
        for summary in paths[:MAX_VISIBLE_PATHS]:
            if summary.examples:
                yield Heading(f"{summary.path}: {summary.suggestion}")
                examples = [
                    [TokenLabel(preferred, "warning"), TokenLabel(actual)]
                    for preferred, actual in summary.examples
                ]
                yield Table(["the model preferred", "the reply has"], examples, MAX_VISIBLE_EXAMPLES)

    def _draw(self, axes: "Axes") -> None:
        paths = self._get_visible_paths()[:MAX_VISIBLE_PATHS]
        labels = [
            truncate_text(format_inline_text(item.path), 40) + " (structure)" * (item.category == "structure")
            for item in paths
        ]
        colors = [get_hex_color("warning" if item.category == "value" else "muted") for item in paths]
        axes.barh(range(len(paths)), [item.removed for item in paths], color=colors, tick_label=labels)
        axes.set(xlim=(0, 1), xlabel="mean probability removed")
        axes.invert_yaxis()

    def to_records(self) -> list[dict[str, Any]]:
        return list(map(to_saved_dict, self.occurrences))

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)
