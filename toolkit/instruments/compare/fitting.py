"""Searches for the one setting that makes the reference reproduce the candidate's logprobs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.instruments.compare.gaps import Floats
from toolkit.instruments.compare.results import SettingValue
from toolkit.instruments.compare.variants import Setting

MAX_REFINEMENTS = 6  # each costs a forward pass
MAX_STEP_RATIO = 30
MIN_EXPLAINED_FRACTION = 0.2
MIN_Z_SCORE = 4.0
CONCLUSIVE_FRACTION = 0.9  # ends the search before the remaining settings are tested
MIN_CONCLUSIVE_POSITIONS = 16

ComputeResiduals = Callable[[Setting, SettingValue], Floats]


@dataclass(frozen=True)
class Fit:
    setting: Setting
    value: SettingValue
    residuals: Floats  # with the value applied to the reference
    base_residuals: Floats  # without it

    @property
    def explained_fraction(self) -> float:
        """The fraction of the squared gap that the value removes."""
        return 1 - float(np.sum(self.residuals**2) / np.sum(self.base_residuals**2))

    @property
    def z_score(self) -> float:
        """How consistently, across positions, the value moves the reference toward the candidate.

        Rounding noise is independent of the move, so this can identify a change that is smaller than it.
        """
        products = np.sum(self.base_residuals * (self.base_residuals - self.residuals), axis=1)
        return float(products.sum() / max(float(np.linalg.norm(products)), 1e-300))

    @property
    def correlation(self) -> float:
        change = self.base_residuals - self.residuals
        norms = float(np.linalg.norm(self.base_residuals) * np.linalg.norm(change))
        return float(np.sum(self.base_residuals * change)) / max(norms, 1e-300)

    @property
    def is_significant(self) -> bool:
        # A few large gaps keep the z-score low, even if the value removes every gap.
        position_count = np.count_nonzero(self.base_residuals.any(axis=1))
        if self.explained_fraction > CONCLUSIVE_FRACTION and position_count >= MIN_CONCLUSIVE_POSITIONS:
            return True
        return self.explained_fraction > MIN_EXPLAINED_FRACTION and self.z_score > MIN_Z_SCORE


def find_best_fit(
    settings: Sequence[Setting], base_residuals: Floats, compute: ComputeResiduals
) -> Fit | None:
    """Test each setting's initial values, and refine only those that correlate with the gap."""
    fits_by_setting: list[list[Fit]] = []
    for setting in settings:
        fits_by_setting.append([])
        for value in setting.initial_values:
            fits_by_setting[-1].append(Fit(setting, value, compute(setting, value), base_residuals))
            if fits_by_setting[-1][-1].explained_fraction > CONCLUSIVE_FRACTION:
                return _refine_value(fits_by_setting[-1], compute)
    fits_by_setting.sort(key=_get_max_correlation, reverse=True)
    best_fits = []
    for fits in fits_by_setting[:2]:
        if _get_max_correlation(fits) ** 2 > MIN_EXPLAINED_FRACTION / 2:
            best_fits.append(_refine_value(fits, compute))
            if best_fits[-1].explained_fraction > CONCLUSIVE_FRACTION:
                break
    return max(best_fits, key=lambda fit: fit.explained_fraction, default=None)


def _get_max_correlation(fits: Sequence[Fit]) -> float:
    """A numeric setting may have changed in the direction opposite to the tested one."""
    is_numeric = fits[0].setting.reference_value is not None
    return max(abs(fit.correlation) if is_numeric else max(fit.correlation, 0) for fit in fits)


def _refine_value(initial_fits: Sequence[Fit], compute: ComputeResiduals) -> Fit:
    """The secant method on the residuals, over values with two significant digits."""
    setting, base_residuals = initial_fits[0].setting, initial_fits[0].base_residuals
    fits = {fit.value: fit for fit in initial_fits}

    def get_best_fit() -> Fit:
        return max(fits.values(), key=lambda fit: fit.explained_fraction)

    def test_value(value: float) -> None:
        if value not in fits:
            fits[value] = Fit(setting, value, compute(setting, value), base_residuals)

    if setting.reference_value is None:
        return get_best_fit()
    fits[setting.reference_value] = Fit(setting, setting.reference_value, base_residuals, base_residuals)
    for _ in range(MAX_REFINEMENTS):
        estimate = _estimate_value(get_best_fit(), list(fits.values()))
        # Configs hold round numbers, so the nearest one is tested first.
        untested = [value for digits in (1, 2) if (value := _round_to_digits(estimate, digits)) not in fits]
        if not untested:
            break
        test_value(untested[0])
    best = get_best_fit()
    test_value(round_value := _round_to_digits(float(best.value), 1))
    # The constant covers fp32 rounding, where the remaining gap is too small for a ratio.
    is_as_good = 1 - fits[round_value].explained_fraction <= 1.1 * (1 - best.explained_fraction) + 2e-4
    return fits[round_value] if is_as_good else best


def _estimate_value(best: Fit, fits: Sequence[Fit]) -> float:
    """Where the line through the residuals of `best` and of its nearest neighbor is closest to zero."""
    value = float(best.value)
    other = min(
        (fit for fit in fits if fit is not best), key=lambda fit: abs(math.log(float(fit.value) / value))
    )
    direction = other.residuals - best.residuals
    step = -float(np.sum(best.residuals * direction)) / max(float(np.sum(direction**2)), 1e-300)
    max_log_ratio = math.log(MAX_STEP_RATIO)
    if best.setting.is_logarithmic:
        log_ratio = step * math.log(float(other.value) / value)
    else:
        log_ratio = math.log(max(1 + step * (float(other.value) / value - 1), 1 / MAX_STEP_RATIO))
    return value * math.exp(min(max(log_ratio, -max_log_ratio), max_log_ratio))


def _round_to_digits(value: float, digit_count: int) -> float:
    return float(f"{value:.{digit_count}g}")
