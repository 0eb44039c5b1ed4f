"""Sort-free top-k and top-p thresholds. Rows of logits are padded to a multiple of LANES with -inf."""

import numpy as np

from toolkit_kernels.cpu.compiler import inline
from toolkit_kernels.cpu.intrinsics import as_float32_ptr
from toolkit_kernels.cpu.vectors import (
    LANES,
    count_trailing_zeros,
    exp,
    horizontal_max,
    horizontal_sum,
    load,
    mask_to_bits,
    maximum,
    popcount,
    splat,
    store,
    where,
)

FLOAT32_MIN = float(np.finfo(np.float32).min)  # as a threshold, it excludes only -inf


@inline
def reduce_max(x: int, vocab_size: int) -> float:
    max_vector = splat(-np.inf)
    for i in range(0, vocab_size, LANES):
        max_vector = maximum(load(x, i), max_vector)
    return horizontal_max(max_vector)


@inline
def find_first_at_least(x: int, vocab_size: int, threshold: float) -> int:
    for i in range(0, vocab_size, LANES):
        match_bits = mask_to_bits(load(x, i) >= threshold)
        if match_bits:
            return i + count_trailing_zeros(match_bits)
    return -1


@inline
def compute_sum_exp(x: int, vocab_size: int, max_logit: float, threshold: float) -> float:
    """The sum of exp(x - max_logit) over x >= threshold."""
    sum_exp = 0.0
    for start in range(0, vocab_size, 32 * LANES):  # Short fp32 partial sums avoid losing small terms.
        partial_sum = splat(0)
        for i in range(start, min(vocab_size, start + 32 * LANES), LANES):
            values = load(x, i)
            partial_sum = partial_sum + where(values >= threshold, exp(values - max_logit), splat(0))
        sum_exp += horizontal_sum(partial_sum)
    return sum_exp


@inline
def _compact_at_least(x: int, vocab_size: int, threshold: float, target: int) -> int:
    count = 0
    for i in range(0, vocab_size, LANES):
        match_bits = mask_to_bits(load(x, i) >= threshold)
        while match_bits:
            as_float32_ptr(target)[count] = as_float32_ptr(x)[i + count_trailing_zeros(match_bits)]
            count += 1
            match_bits &= match_bits - 1
    return count


@inline
def _weighted_quickselect(
    values_address: int, weights_address: int, count: int, target_weight: float
) -> np.float32:
    """The largest v for which the weights of values >= v sum to `target_weight`, or else the minimum."""
    values, weights = as_float32_ptr(values_address), as_float32_ptr(weights_address)
    pivot, rng_state = np.float32(FLOAT32_MIN), 1
    while count:
        # pseudo-random pivots: logits often decrease with token id
        rng_state = rng_state * 48271 % 0x7FFFFFFF
        pivot, weight_above, weight_equal = values[rng_state % count], 0.0, 0.0
        for i in range(count):
            weight_above += weights[i] * (values[i] > pivot)
            weight_equal += weights[i] * (values[i] == pivot)
        search_above = weight_above >= target_weight
        if not search_above:
            target_weight -= weight_above + weight_equal
            if target_weight <= 0:
                break
        num_kept = 0
        for i in range(count):  # branchless, since the comparison is unpredictable
            value = values[i]
            values[num_kept], weights[num_kept] = value, weights[i]
            num_kept += (value > pivot) if search_above else (value < pivot)
        count = num_kept
    return pivot


@inline
def find_top_k_threshold(
    x: int, vocab_size: int, max_logit: float, k: int, values: int, weights: int
) -> float:
    """The k-th largest x, or the smallest finite one. `values` and `weights` are scratch rows."""
    threshold = FLOAT32_MIN
    for margin in (2.0, 4.0, 6.0, 9.0, 13.0, 20.0, 40.0):
        count = 0
        for i in range(0, vocab_size, LANES):
            count += popcount(mask_to_bits(load(x, i) >= max_logit - margin))
        if count >= k:
            threshold = max_logit - margin
            break
    count = _compact_at_least(x, vocab_size, threshold, values)
    for i in range(0, count, LANES):
        store(weights, i, splat(1))
    return _weighted_quickselect(values, weights, count, np.float64(k))


@inline
def find_top_p_threshold(
    x: int, vocab_size: int, max_logit: float, threshold: float, p: float, values: int, weights: int
) -> float:
    """The minimum of the smallest set that holds a fraction `p` of the probability of x >= threshold."""
    sum_exp = compute_sum_exp(x, vocab_size, max_logit, threshold)
    # The tokens below this bound have a total probability under 1 - p, so none is in the set.
    lower_bound = max_logit + np.log((1 - p) * sum_exp / vocab_size)
    count = _compact_at_least(x, vocab_size, min(max_logit, max(threshold, lower_bound)), values)
    for i in range(0, count, LANES):
        store(weights, i, exp(load(values, i) - max_logit))
    return _weighted_quickselect(values, weights, count, p * sum_exp)
