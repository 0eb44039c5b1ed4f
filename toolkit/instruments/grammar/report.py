"""The result of `trace_grammar`, and its view."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from toolkit.errors import RequestError
from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table, get_hex_color
from toolkit.instruments.grammar.overrides import OVERRIDE_THRESHOLD
from toolkit.instruments.grammar.records import (
    Choice,
    Comparison,
    Difference,
    Ending,
    Flag,
    Nature,
    Outcome,
    Step,
)
from toolkit.instruments.grammar.states import TracedGrammar, get_allowed_ids, iter_states
from toolkit.instruments.grammar.timeline import TimelineItem, TokenTimeline
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import to_saved_dict
from toolkit.instruments.token_view import Inline, TokenLabel, Tone, format_count, quote_token, truncate_text
from toolkit.instruments.trace_common import build_range_note, get_visible_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_VISIBLE_STEPS = 160
MAX_VISIBLE_STEPS_IN_TERMINAL = 48
TONE_BY_CATEGORY: dict[str, Tone] = {
    Choice.SAMPLED: "plain",
    Choice.FORCED: "muted",
    "overridden": "warning",
    Choice.UNMASKED: "good",
    "misread": "bad",
    Choice.REJECTED: "bad",
}
DIFFERENCE_LABELS: dict[Nature, Inline] = {
    Nature.REAL: TokenLabel("real", "bad"),
    Nature.SPELLING: [TokenLabel("harmless", "good"), " optional JSON encoding"],
    Nature.TOKENISATION: [TokenLabel("harmless", "good"), " same bytes, different tokens"],
}


@dataclass(repr=False)
class GrammarTrace(Report):
    """The result of `trace_grammar`.

    Attributes:
        steps: A `Step` for each token, up to and including the first rejected one.
        ending: How the trace ended, as an `Ending`.
        comparison: With `compare=True`, the other `backend`, its `ending`, and the `differences` between the
            masks.
        flags: The problems found, in descending order of severity. Each has a `kind`, a `step` and a
            `message`.
    """

    kind = "grammar-trace"

    traced: TracedGrammar
    steps: list[Step]
    ending: Ending
    comparison: Comparison | None
    flags: list[Flag]
    selected_index: int | None = None

    @property
    def ok(self) -> bool:
        return not self.flags

    @property
    def finding(self) -> str:
        if self.flags:
            return self.flags[0].message
        forced_count = sum(step.choice is Choice.FORCED for step in self.steps)
        sentence = (
            f"The text is accepted: {format_count(len(self.steps), 'token')}, {forced_count:,} of them forced"
        )
        if self.comparison:
            sentence += "; the backends " + (
                "have only harmless differences" if self.comparison.differences else "agree"
            )
        if overridden := self._find_overridden_steps():
            step, table = self.steps[overridden[0]], self.traced.reference_table
            preferred, actual = (
                quote_token(table.rows[id] or table.name(id)) for id in (step.blocked[0][0], step.id)
            )
            sentence += (
                f"; the mask overrode the model most at step {overridden[0]:,}: "
                f"{actual} instead of {preferred}"
            )
        return sentence + "."

    @property
    def text(self) -> str:
        """The traced text, decoded with the tokenizer's table."""
        return b"".join(step.bytes for step in self.steps).decode(errors="replace")

    @property
    def seen(self) -> str:
        """The same ids, decoded with the grammar's table."""
        return b"".join(step.seen for step in self.steps).decode(errors="replace")

    def allowed(self, step: int) -> list[int]:
        """Return every id that the mask allowed at `step`. Masks are not stored, so it is recomputed."""
        previous_ids = [earlier.id for earlier in self.steps[: self._normalize_step_index(step)]]
        return get_allowed_ids(deque(iter_states(self.traced, previous_ids), maxlen=1)[0].mask)

    def at(self, step: int) -> Self:
        """Return a copy of the trace whose view selects `step`."""
        return replace(self, selected_index=self._normalize_step_index(step))

    def _normalize_step_index(self, step: int) -> int:
        if not -len(self.steps) <= step < len(self.steps):
            raise RequestError(f"step {step} is out of range for a trace of length {len(self.steps):,}.")
        return step % len(self.steps)

    def to_records(self) -> list[dict[str, Any]]:
        return [
            {
                "step": i,
                "token": self.traced.reference_table.name(step.id),
                **to_saved_dict(step),
            }
            for i, step in enumerate(self.steps)
        ]

    def to_details(self) -> dict[str, Any]:
        return {
            "backend": self.traced.backend,
            "flags": self.flags,
            "ending": self.ending,
            "unenforced": list(map(str, self.traced.grammar.unenforced)),
            "steps": self.to_records(),
            "comparison": self.comparison,
        }

    def build_blocks(self) -> Iterator[Block]:
        yield from (Line(flag.message, "warning") for flag in self.flags[1:])
        if self.steps:
            yield self._build_timeline()
            yield Plot("Number of allowed tokens at each step", self._draw, height=1.5)
        if overridden := self._find_overridden_steps():
            yield Heading("Steps where the mask overrode the model")
            columns = ["step", "removed", "top masked tokens", "actual token"]
            yield Table(columns, [self._build_overridden_row(i) for i in overridden], limit=6)
        if self.comparison:
            yield from self._build_comparison_blocks(self.comparison)

    def _find_overridden_steps(self) -> list[int]:
        """The indices of overridden steps, in descending order of masked probability."""
        steps = [i for i, step in enumerate(self.steps) if _get_category(step) == "overridden"]
        return sorted(steps, key=lambda i: -(self.steps[i].removed or 0))

    def _get_focus_index(self) -> int:
        if self.selected_index is not None:
            return self.selected_index
        flagged_indices = [flag.step for flag in self.flags if flag.step is not None]
        if flagged_indices:
            return min(flagged_indices[0], len(self.steps) - 1)
        return next(iter(self._find_overridden_steps()), 0)

    def _build_timeline(self) -> TokenTimeline:
        focus_index = self._get_focus_index()
        visible = get_visible_range(len(self.steps), focus_index, MAX_VISIBLE_STEPS)
        items = []
        for i in visible:
            step = self.steps[i]
            grammar_label = (
                TokenLabel(step.seen, "accent", "grammar bytes") if step.has_byte_mismatch else None
            )
            items.append(
                TimelineItem(self._build_label(step), grammar_label, self._build_panel(i), i == focus_index)
            )
        categories = {_get_category(self.steps[i]) for i in visible}
        legend = [(name, tone) for name, tone in TONE_BY_CATEGORY.items() if name in categories]
        legend += [("grammar bytes", "accent")] * any(item.grammar_label for item in items)
        terminal_blocks = build_step_table(
            self.steps, focus_index, lambda i: self._build_label(self.steps[i])
        )
        return TokenTimeline(items, legend, build_range_note(visible, len(self.steps)), terminal_blocks)

    def _build_label(self, step: Step) -> TokenLabel:
        return TokenLabel.from_token_id(self.traced.reference_table, step.id, get_tone(step))

    def _build_labels(self, ids: Sequence[int], total: int) -> Inline:
        rest = f" and {total - len(ids):,} more" if total > len(ids) else ""
        return [[self._build_label_pair(token_id) for token_id in ids], rest]

    def _build_label_pair(self, token_id: int) -> Inline:
        label = TokenLabel.from_token_id(self.traced.reference_table, token_id)
        grammar_bytes = self.traced.vocabulary.token_bytes[token_id]
        if grammar_bytes == self.traced.reference_table.rows[token_id]:
            return label
        return [label, " as ", TokenLabel(grammar_bytes, "accent"), "\u2003"]

    def _format_blocked_tokens(self, step: Step, limit: int | None = None) -> Inline:
        return [
            [
                TokenLabel.from_token_id(self.traced.reference_table, token_id, "warning"),
                f" {_format_percent(probability)}\u2003",
            ]
            for token_id, probability in step.blocked[:limit]
        ]

    def _build_panel(self, i: int) -> list[Block]:
        step = self.steps[i]
        probability = "" if step.probability is None else f", probability {_format_percent(step.probability)}"
        hex_bytes = truncate_text(step.bytes.hex(" "), 60) or "none"
        description = f" id {step.id}, bytes {hex_bytes}, {step.choice}{probability}"
        allowed = (
            f"{step.allowed:,} of {len(self.traced.reference_table):,}, in {step.mask_seconds * 1e6:.0f} µs"
        )
        rows: list[list[Inline]] = [
            ["token", [self._build_label(step), description]],
            [
                "grammar bytes",
                TokenLabel(step.seen, "accent") if step.has_byte_mismatch else "the same bytes",
            ],
            ["mask allowed", allowed],
            ["", self._build_labels(step.examples, step.allowed)],
        ]
        if step.removed is not None:
            rows += [
                ["mask removed", f"{_format_percent(step.removed)} of the probability"],
                ["", self._format_blocked_tokens(step)],
            ]
        location = f"Step {i:,}, at byte {step.offset:,}" + (f", in {step.path}" if step.path else "")
        return [Heading(location), Table(["", ""], rows)]

    def _build_overridden_row(self, i: int) -> list[Inline]:
        step = self.steps[i]
        return [
            i,
            _format_percent(step.removed or 0),
            self._format_blocked_tokens(step, 3),
            TokenLabel.from_token_id(self.traced.reference_table, step.id),
        ]

    def _build_comparison_blocks(self, comparison: Comparison) -> Iterator[Block]:
        seconds = sum(step.mask_seconds for step in self.steps)
        results = [
            (self.traced.backend, self.ending, seconds, list(map(str, self.traced.grammar.unenforced))),
            (comparison.backend, comparison.ending, comparison.mask_seconds, comparison.unenforced),
        ]
        yield Heading("Backend comparison")
        rows: list[list[Inline]] = [
            [name, _format_outcome(ending), f"{total * 1e3:.1f} ms", ", ".join(unenforced) or "nothing"]
            for name, ending, total, unenforced in results
        ]
        yield Table(["backend", "outcome", "mask time", "not enforced"], rows)
        groups: dict[tuple[Nature, str], list[Difference]] = {}
        for difference in comparison.differences:
            groups.setdefault((difference.nature, difference.backend), []).append(difference)
        if groups:
            yield Heading("Mask differences")
            rows = [self._build_difference_row(groups[key]) for key in sorted(groups)]
            yield Table(["difference", "steps", "largest at", "allowed only by", "tokens"], rows)

    def _build_difference_row(self, differences: list[Difference]) -> list[Inline]:
        largest = max(differences, key=lambda difference: difference.count)
        tokens = self._build_labels(largest.examples, largest.count)
        return [
            DIFFERENCE_LABELS[largest.nature],
            len(differences),
            f"step {largest.step:,}",
            largest.backend,
            tokens,
        ]

    def _draw(self, axes: "Axes") -> None:
        # One LineCollection is fast for thousands of steps, unlike one bar per step.
        steps = range(len(self.steps))
        colors = [get_hex_color(get_tone(step)) for step in self.steps]
        width = min(9, max(0.5, 400 / len(steps)))
        axes.vlines(steps, 0.5, [max(step.allowed, 0.5) for step in self.steps], colors, lw=width, alpha=0.7)
        axes.set(
            yscale="log",
            ylim=(0.5, 2 * len(self.traced.reference_table)),
            xlabel="step",
            ylabel="tokens allowed",
        )
        axes.minorticks_off()
        axes.locator_params(axis="x", integer=True)


def build_step_table(
    steps: Sequence[Step], focus_index: int, build_label: Callable[[int], TokenLabel]
) -> list[Block]:
    """A table of the steps around `focus_index`. `build_label` takes a step's index."""
    visible = get_visible_range(len(steps), focus_index, MAX_VISIBLE_STEPS_IN_TERMINAL)
    rows: list[dict[str, Inline]] = [
        {
            "step": i,
            "id": step.id,
            "token": build_label(i),
            "grammar bytes": TokenLabel(step.seen) if step.has_byte_mismatch else None,
            "choice": step.choice,
            "allowed": f"{step.allowed:,}",
            "removed": None if step.removed is None else _format_percent(step.removed),
            "path": step.path,
        }
        for i, step in zip(visible, steps[visible.start :], strict=False)
    ]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    table = Table(columns, [[row[name] for name in columns] for row in rows], limit=len(rows))
    return [table, *build_range_note(visible, len(steps))]


def get_tone(step: Step) -> Tone:
    return TONE_BY_CATEGORY[_get_category(step)]


def _format_outcome(ending: Ending) -> str:
    is_complete = ending.outcome in (Outcome.ACCEPTED, Outcome.INVALID)
    return ending.outcome if is_complete else f"{ending.outcome} at byte {ending.offset:,}"


def _format_percent(fraction: float) -> str:
    """Format `fraction` without rounding it to 0% or 100%."""
    return "<0.1%" if fraction < 0.001 else ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"


def _get_category(step: Step) -> str:
    if step.choice is Choice.REJECTED:
        return step.choice
    if step.has_byte_mismatch:
        return "misread"
    return "overridden" if (step.removed or 0) > OVERRIDE_THRESHOLD else step.choice
