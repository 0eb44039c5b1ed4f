"""The stages of the forward pass: compares logprobs against a noise floor, and fits a setting to the gap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from toolkit.instruments.compare.fitting import MIN_EXPLAINED_FRACTION, Fit, find_best_fit
from toolkit.instruments.compare.gaps import (
    Floats,
    ObservedSequence,
    compute_gaps,
    compute_residuals,
    keep_top_logprobs,
    score_sequences,
)
from toolkit.instruments.compare.prompt_checks import get_token_names
from toolkit.instruments.compare.results import PositionGap, SettingValue, Stage, StageResult
from toolkit.instruments.compare.target import Target, TopLogprobs
from toolkit.instruments.compare.transformers_target import TransformersTarget
from toolkit.instruments.compare.variants import Setting, list_settings, simulate_bf16
from toolkit.instruments.token_view import format_count

ASSUMED_NOISE = 0.06  # nats; about what SmolLM2 measures. Used if neither side's weights are local
FP32_GAP = 1e-4  # a mean gap below this is the rounding of fp32
# Multiples of the noise floor. bf16 kernels round in more places than the simulation does.
MAX_MEAN_RATIO = 3.0
MAX_WINDOW_RATIO = 6.0
MAX_MARGIN_RATIO = 8.0
WINDOW_LENGTH = 16  # so that a fault of late positions alone is not averaged away
MIN_SEARCHED_POSITIONS = 96


@dataclass
class GapMeasurement:
    """The gap at each observed position. `model` is the reference's weights, or else the candidate's."""

    sequences: Sequence[ObservedSequence]
    reference: Target
    model: TransformersTarget | None
    reference_rows: list[TopLogprobs] = field(init=False)

    def __post_init__(self) -> None:
        self.reference_rows = score_sequences(self.reference, self.sequences)
        self.residuals = compute_residuals(self.sequences, self.reference_rows)
        self.gaps = compute_gaps(self.residuals)
        self.has_logprobs = np.array(
            [bool(row) for item in self.sequences for row in item.rows.values()], bool
        )

    @cached_property
    def model_rows(self) -> list[TopLogprobs]:
        assert self.model is not None
        return (
            self.reference_rows
            if self.model is self.reference
            else score_sequences(self.model, self.sequences)
        )

    @cached_property
    def noise(self) -> Floats:
        """The gap between the model and itself under bf16 rounding, at each position."""
        if self.model is None:
            return np.full(len(self.gaps), ASSUMED_NOISE)
        with simulate_bf16(self.model.model):
            rows = score_sequences(self.model, self.sequences)
        return self._compute_gaps_from_model(rows)

    def _compute_gaps_from_model(self, rows: Sequence[TopLogprobs]) -> Floats:
        top_rows = map(keep_top_logprobs, rows)
        sequences = [
            ObservedSequence(item.ids, dict(zip(item.rows, top_rows, strict=False)))
            for item in self.sequences
        ]
        return compute_gaps(compute_residuals(sequences, self.model_rows))

    @property
    def noise_floor(self) -> float:
        return max(float(self.noise.mean()), FP32_GAP)

    def exceeds_noise(self, gaps: Floats | None = None) -> bool:
        gaps = self.gaps if gaps is None else gaps
        has_logprobs, noise = self.has_logprobs, self.noise.clip(min=self.noise_floor)
        if np.any((gaps > MAX_MARGIN_RATIO * noise)[~has_logprobs]):
            return True
        ratios = (gaps / noise)[has_logprobs]
        if len(ratios) >= WINDOW_LENGTH:
            windows = np.lib.stride_tricks.sliding_window_view(ratios, WINDOW_LENGTH)
            if np.median(windows, axis=1).max() > MAX_WINDOW_RATIO:
                return True
        return bool(len(ratios) and gaps[has_logprobs].mean() > MAX_MEAN_RATIO * self.noise_floor)

    def fit_setting(self) -> Fit | None:
        """The setting that explains the gap, if one does. `model` must be the reference's."""
        model, exceeds_noise = self.model, self.exceeds_noise()
        if model is None or not (exceeds_noise or self.has_logprobs.any()) or self.gaps.mean() <= FP32_GAP:
            return None

        def compute(sequences: Sequence[ObservedSequence], setting: Setting, value: SettingValue) -> Floats:
            with setting.apply(value):
                return compute_residuals(sequences, score_sequences(model, sequences))

        # An engine's files do not represent it if it quantized them, or if its model was edited in memory.
        if self._compute_gaps_from_model(self.reference_rows).mean() > 1.5 * self.noise_floor:
            return None
        base_residuals = compute_residuals(self.sequences, self.model_rows)
        if compute_gaps(base_residuals).mean() <= FP32_GAP:  # the gap is the reference engine's own rounding
            return None
        searched = self._select_searched_indices()
        sequence_indices = np.repeat(
            np.arange(len(self.sequences)), [len(item.rows) for item in self.sequences]
        )
        fit = find_best_fit(
            list_settings(model.model, is_thorough=exceeds_noise),
            base_residuals[np.isin(sequence_indices, searched)],
            partial(compute, [self.sequences[index] for index in searched]),
        )
        if fit and fit.explained_fraction > MIN_EXPLAINED_FRACTION and len(searched) < len(self.sequences):
            fit = Fit(fit.setting, fit.value, compute(self.sequences, fit.setting, fit.value), base_residuals)
        # Greedy text differs at too few positions for the significance test.
        return (
            fit if fit and (fit.is_significant or (exceeds_noise and fit.explained_fraction > 0.5)) else None
        )

    def _select_searched_indices(self) -> list[int]:
        """The search scores only the sequences with the largest gaps. The others then confirm its result."""
        lengths = [len(item.rows) for item in self.sequences]
        totals = np.array([np.sum(gaps**2) for gaps in np.split(self.gaps, np.cumsum(lengths)[:-1])])
        order = np.argsort(-totals)
        count = np.searchsorted(np.cumsum(np.take(lengths, order)), MIN_SEARCHED_POSITIONS) + 1
        return sorted(order[:count].tolist())

    def list_position_gaps(self, fit: Fit | None) -> list[PositionGap]:
        fitted_gaps = iter([] if fit is None else compute_gaps(fit.residuals).tolist())
        values = zip(self.gaps.tolist(), self.noise.tolist(), strict=True)
        return [
            PositionGap(index, position, token, *next(values), next(fitted_gaps, None))
            for index, item in enumerate(self.sequences)
            for position in item.rows
            for token in get_token_names([item.ids[position]], self.reference.tokenizer)
        ]


def check_numerics(measurement: GapMeasurement, fit: Fit | None) -> list[StageResult]:
    """The results of the stages `rope` and `weights`."""
    gaps, floor = measurement.gaps, measurement.noise_floor
    if measurement.has_logprobs.any():
        evidence = f"logprobs differ by {gaps[measurement.has_logprobs].mean():.2g} nats on average"
        evidence += f" at {format_count(int(measurement.has_logprobs.sum()), 'position')}"
    else:
        evidence = f"{np.count_nonzero(gaps)} of {len(gaps)} greedy tokens are not the reference's"
        evidence += f", by up to {gaps.max():.2g} nats" if gaps.any() else ""
    evidence += f" (noise floor {floor:.2g})"
    if fit is None and not measurement.exceeds_noise():
        return [
            StageResult("rope", "same", "within the noise floor"),
            StageResult("weights", "same", evidence),
        ]

    if fit is None:
        unexplained = StageResult("rope", "not tested", "no tested RoPE setting explains the gap")
        return [unexplained, StageResult("weights", "differs", evidence)]
    stage, name = fit.setting.stage, fit.setting.name
    other_stage: Stage = "weights" if stage == "rope" else "rope"
    if measurement.exceeds_noise(compute_gaps(fit.residuals)):
        detail = f"{evidence}; a change of {name} explains {fit.explained_fraction:.0%} of the squared gap"
        other = StageResult(other_stage, "not tested", "the remaining gap is unexplained")
        return [StageResult(stage, "differs", detail), other]
    other = StageResult(other_stage, "same", f"within the noise floor once {name} is fitted")
    return [StageResult(stage, "differs", evidence, {name: fit.value}), other]
