"""The result of `compare_engines`."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import fmean
from typing import TYPE_CHECKING, Any

from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table, get_hex_color
from toolkit.instruments.compare.results import (
    PositionGap,
    SettingValue,
    Stage,
    StageResult,
    Verdict,
    format_setting,
)
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.token_view import Inline, TokenLabel, Tone

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TONE_BY_VERDICT: dict[Verdict, Tone] = {"same": "good", "differs": "bad", "not tested": "muted"}
MIN_PLOTTED_GAP = 1e-6  # a logarithmic axis has no zero


@saved_keys(
    candidate="candidate",
    reference="reference",
    stages="stages",
    noise_floor="noise_floor",
    is_noise_measured="noise_measured",
    gaps="gaps",
)
@dataclass(frozen=True, repr=False)
class EngineComparison(Report):
    """The result of `compare_engines`.

    Attributes:
        candidate: The candidate's name.
        reference: The reference's name.
        stages: The result of each `stage`, in processing order, with its `verdict` ("same", "differs" or "not
            tested"), `detail` and `setting`.
        noise_floor: The mean gap that bf16 rounding causes, in nats. None if no position was compared.
        is_noise_measured: Whether `noise_floor` was measured on local weights, rather than assumed.
        gaps: The difference between the two engines' logprobs at each compared position.
    """

    kind = "engine-comparison"

    candidate: str
    reference: str
    stages: list[StageResult]
    noise_floor: float | None
    is_noise_measured: bool
    gaps: list[PositionGap]

    @property
    def differences(self) -> list[StageResult]:
        """The results of the stages that differ."""
        return [result for result in self.stages if result.verdict == "differs"]

    @property
    def cause(self) -> Stage | None:
        """The first stage that differs, or None."""
        return self.differences[0].stage if self.differences else None

    @property
    def setting(self) -> dict[str, SettingValue]:
        """The value that reproduces the first difference, such as `{"rope_theta": 10000.0}`; often empty."""
        return self.differences[0].setting if self.differences else {}

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def finding(self) -> str:
        if not self.differences:
            untested = [result.stage for result in self.stages if result.verdict == "not tested"]
            tested_count = len(self.stages) - len(untested)
            return f"No difference in {tested_count} stages" + (
                f"; not tested: {', '.join(untested)}." if untested else "."
            )
        first, *others = self.differences
        finding = f"The first difference is in `{first.stage}`: {_describe_result(first)}."
        return finding + (
            f" Also different: {', '.join(result.stage for result in others)}." if others else ""
        )

    def build_blocks(self) -> Iterator[Block]:
        yield Line(f"Candidate: {self.candidate}. Reference: {self.reference}.")
        rows: list[list[Inline]] = [
            [
                result.stage,
                TokenLabel(result.verdict.replace(" ", "-"), TONE_BY_VERDICT[result.verdict]),
                _describe_result(result),
            ]
            for result in self.stages
        ]
        yield Table(["stage", "verdict", "evidence"], rows)
        for result in self.differences:
            if result.reference_tokens or result.candidate_tokens:
                yield Heading(f"The first difference in {result.stage}")
                sides = [("reference", result.reference_tokens), ("candidate", result.candidate_tokens)]
                yield Table(["", ""], [[name, _label_tokens(tokens, result)] for name, tokens in sides])
        if self.gaps:
            yield Heading("Gap by position, in nats")
            yield Plot("The gap between the two sides at each token position", self._draw_gaps, height=2.4)
            yield self._build_gap_table()
            if not self.is_noise_measured:
                yield Line("The noise floor is assumed, because neither side's weights are local.", "warning")

    def to_records(self) -> list[dict[str, Any]]:
        return [to_saved_dict(gap) for gap in self.gaps]

    def to_details(self) -> dict[str, Any]:
        return {"cause": self.cause, **to_saved_dict(self)}

    def _get_fitted_label(self) -> str | None:
        if all(gap.fitted_gap is None for gap in self.gaps):
            return None
        settings = (result.setting for result in self.differences if result.stage in ("rope", "weights"))
        return f"with {format_setting(next(settings, {})) or 'the closest setting'}"

    def _build_gap_table(self) -> Table:
        """The mean gap in ranges of positions that double in length."""
        groups: dict[int, list[PositionGap]] = {}
        for gap in self.gaps:
            groups.setdefault(max(gap.position.bit_length(), 4), []).append(gap)
        fitted_label = self._get_fitted_label()
        rows: list[list[Inline]] = []
        for _, gaps in sorted(groups.items()):
            positions = [gap.position for gap in gaps]
            rows.append(
                [
                    f"{min(positions)}–{max(positions)}",
                    fmean(gap.gap for gap in gaps),
                    fmean(gap.noise for gap in gaps),
                ]
            )
            if fitted_label:
                fitted_gaps = [gap.fitted_gap for gap in gaps if gap.fitted_gap is not None]
                rows[-1].append(fmean(fitted_gaps) if fitted_gaps else None)
        return Table(["positions", "mean gap", "bf16 noise", *filter(None, [fitted_label])], rows)

    def _draw_gaps(self, axes: "Axes") -> None:
        has_numeric_fault = any(result.stage in ("rope", "weights") for result in self.differences)
        series: list[tuple[str | None, Tone, list[float | None]]] = [
            ("candidate", "bad" if has_numeric_fault else "plain", [gap.gap for gap in self.gaps]),
            (self._get_fitted_label(), "good", [gap.fitted_gap for gap in self.gaps]),
        ]
        for label, tone, values in series:
            points = [
                (gap.position, value)
                for gap, value in zip(self.gaps, values, strict=True)
                if value is not None
            ]
            if label:
                heights = [max(value, MIN_PLOTTED_GAP) for _, value in points]
                axes.scatter(
                    [position for position, _ in points],
                    heights,
                    s=7,
                    color=get_hex_color(tone),
                    linewidths=0,
                    label=label,
                )
        if self.noise_floor:
            axes.axhline(
                self.noise_floor,
                color=get_hex_color("muted"),
                linestyle="--",
                linewidth=1,
                label="noise floor",
            )
        axes.set(xlabel="token position", ylabel="gap (nats)", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default labels need math text, which is disabled
        axes.minorticks_off()
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, markerscale=2, borderaxespad=0)


def _describe_result(result: StageResult) -> str:
    return result.detail + (f"; it matches {format_setting(result.setting)}" if result.setting else "")


def _label_tokens(tokens: list[str], result: StageResult) -> Inline:
    """Highlights the tokens that the other side lacks."""
    matcher = SequenceMatcher(None, result.reference_tokens, result.candidate_tokens, autojunk=False)
    is_reference = tokens is result.reference_tokens
    shared = {
        (block.a if is_reference else block.b) + offset
        for block in matcher.get_matching_blocks()
        for offset in range(block.size)
    }
    tone: Tone = "good" if is_reference else "bad"
    return [
        TokenLabel(token, "muted" if index in shared else tone) for index, token in enumerate(tokens)
    ] or TokenLabel("", tone)
