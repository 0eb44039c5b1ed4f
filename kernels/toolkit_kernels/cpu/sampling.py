"""Sampling and logprobs for one row of logits, as `interface.KernelBackend.sample` specifies."""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import Float32Ptr, Int32Ptr, inline
from toolkit_kernels.cpu.formats import PANEL_WIDTH, MatrixView, get_row_address
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, as_uint16_ptr
from toolkit_kernels.cpu.logits import (
    LogitsArgs,
    compute_allowed_logits,
    reduce_panels,
    refine_panel,
    refine_panels_at_least,
    refine_top_panels,
)
from toolkit_kernels.cpu.selection import (
    FLOAT32_MIN,
    compute_sum_exp,
    find_first_at_least,
    find_top_k_threshold,
    find_top_p_threshold,
    reduce_max,
)
from toolkit_kernels.cpu.vectors import (
    LANES,
    Vector,
    bitcast_to_uint32,
    bits_to_mask,
    count_trailing_zeros,
    extract_lane,
    horizontal_max,
    iota,
    load,
    load_partial,
    mask_to_bits,
    maximum,
    splat,
    store,
    to_float32,
    where,
)

# What the rows of logits hold: the logits; nothing, so that the sampler computes those that a bitmask allows;
# or upper bounds, which the sampler replaces with logits wherever they could change its result.
EXACT_LOGITS, ALLOWED_LOGITS, BOUNDED_LOGITS = range(3)
_EXTRA_PANELS = 6  # refined at once beyond the top k, since each further round scans the row again
_MAX_GUMBEL_NOISE = 22.2  # -log of the smallest uniform sample


class SampleArgs(NamedTuple):
    """The fields of `SamplingMetadata` and then those of `SamplerOutput`, in their order."""

    logits_indices: Int32Ptr
    target_token_ids: Int32Ptr
    temperature: Float32Ptr
    top_k: Int32Ptr
    top_p: Float32Ptr
    min_p: Float32Ptr
    rng_keys: Int32Ptr
    num_logprobs: Int32Ptr
    use_processed_logprobs: Int32Ptr
    bitmask_indices: Int32Ptr
    grammar_bitmask: int
    penalty_offsets: Int32Ptr
    penalty_token_ids: Int32Ptr
    repetition_penalties: Float32Ptr
    logit_biases: Float32Ptr
    token_ids: Int32Ptr
    logprobs: Float32Ptr
    top_token_ids: Int32Ptr
    top_logprobs: Float32Ptr
    max_num_logprobs: int
    bitmask_stride: int
    logits: MatrixView
    scratch_stride: int  # scratch holds four rows
    mode: int
    lm_head: list[LogitsArgs]  # unless `mode` is EXACT_LOGITS


@inline
def _copy_masked(logits: int, vocab_size: int, bitmask: int, target: int) -> np.float32:
    """Copy a row, with -inf for tokens that `bitmask` disallows. Returns its maximum, propagating NaN."""
    max_vector, nan_bits = splat(-np.inf), 0
    for i in range(0, vocab_size, LANES):
        x = load_partial(logits, i, vocab_size)
        nan_bits |= mask_to_bits(x != x)
        if bitmask or vocab_size - i < LANES:
            in_range_bits = (1 << min(LANES, vocab_size - i)) - 1
            allowed_bits = (as_uint16_ptr(bitmask)[i // LANES] if bitmask else 0xFFFF) & in_range_bits
            x = where(bits_to_mask(allowed_bits), x, splat(-np.inf))
        store(target, i, x)
        max_vector = maximum(x, max_vector)
    return np.float32(np.nan) if nan_bits else horizontal_max(max_vector)


@inline
def _mix_bits(x: Vector) -> Vector:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@inline
def _sample_gumbel_max(
    x: int, vocab_size: int, max_logit: float, threshold: float, key: int, second_key: int
) -> int:
    """Gumbel-max sampling. The noise, -log(-log(1 - u)), is computed only for tokens that could win."""
    best_token_id, best_score = -1, np.float32(max_logit - 3)  # the noise is at least -2.9
    for i in range(0, vocab_size, LANES):
        values = load(x, i)
        candidate_bits = mask_to_bits(values >= max(threshold, best_score - _MAX_GUMBEL_NOISE))
        if not candidate_bits:
            continue
        bits = _mix_bits(_mix_bits(iota(i) ^ key) + second_key)
        uniforms = (to_float32(bits >> 1) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
        # The noise is below -log(u), and a float's bit pattern, read as an integer, bounds its logarithm.
        noise_bounds = (to_float32(bitcast_to_uint32(uniforms)) * 2.0**-23 - 127.01) * -0.693147181
        candidate_bits &= mask_to_bits(values + noise_bounds >= best_score)
        while candidate_bits:
            lane = count_trailing_zeros(candidate_bits)
            candidate_bits &= candidate_bits - 1
            score = extract_lane(values, lane) - np.log(-np.log1p(-extract_lane(uniforms, lane)))
            if score > best_score or best_token_id < 0:
                best_token_id, best_score = i + lane, score
    return best_token_id


@inline
def _sort_top_token_ids(
    x: int, vocab_size: int, threshold: float, token_ids: Int32Ptr, start: int, max_count: int
) -> int:
    """Insertion-sort the top tokens with x >= threshold into token_ids[start:]. Returns their count."""
    values, count = as_float32_ptr(x), 0
    for i in range(0, vocab_size, LANES):
        match_bits = mask_to_bits(load(x, i) >= threshold)
        while match_bits:
            token_id = i + count_trailing_zeros(match_bits)
            match_bits &= match_bits - 1
            index = count
            while index and values[token_ids[start + index - 1]] < values[token_id]:
                if index < max_count:
                    token_ids[start + index] = token_ids[start + index - 1]
                index -= 1
            if index < max_count:
                token_ids[start + index] = token_id
            count = min(max_count, count + 1)
    return count


@inline
def _process_logits(args: SampleArgs, row: int, logits: int, bitmask: int, x: int) -> float:
    """Apply the bitmask, penalties and temperature to a copy at `x`. Returns its maximum, propagating NaN."""
    vocab_size = args.logits.width
    max_logit = _copy_masked(logits, vocab_size, bitmask, x)
    if np.isnan(max_logit):
        return max_logit
    for penalty_index in range(args.penalty_offsets[row], args.penalty_offsets[row + 1]):
        logit = as_float32_ptr(x)[args.penalty_token_ids[penalty_index]]
        penalty = args.repetition_penalties[penalty_index]
        if logit > -np.inf:
            logit = logit / penalty if logit > 0 else logit * penalty
            as_float32_ptr(x)[args.penalty_token_ids[penalty_index]] = (
                logit + args.logit_biases[penalty_index]
            )
    if args.penalty_offsets[row] < args.penalty_offsets[row + 1]:
        max_logit = reduce_max(x, vocab_size)
    temperature = args.temperature[row]
    if temperature > 0 and temperature != 1:
        max_logit /= temperature
        for i in range(0, vocab_size, LANES):
            store(x, i, load(x, i) / temperature)
    return max_logit


@inline
def _select_token(
    args: SampleArgs, row: int, x: int, max_logit: float, threshold: float, values: int, weights: int
) -> tuple[int, float]:
    """`threshold` is that of top-k. Returns the token, and the threshold after top-p and min-p."""
    vocab_size, is_greedy = args.logits.width, args.temperature[row] <= 0
    if not is_greedy and args.top_p[row] < 1:
        threshold = find_top_p_threshold(
            x, vocab_size, max_logit, threshold, np.float64(args.top_p[row]), values, weights
        )
    if not is_greedy and args.min_p[row] > 0:
        threshold = max(threshold, max_logit + np.log(args.min_p[row]))
    if args.target_token_ids[row] >= 0:
        return args.target_token_ids[row], threshold
    if is_greedy:
        return find_first_at_least(x, vocab_size, max_logit), threshold
    key, second_key = args.rng_keys[2 * row], args.rng_keys[2 * row + 1]
    return _sample_gumbel_max(x, vocab_size, max_logit, threshold, key, second_key), threshold


def sample(args_ptr: list[SampleArgs], row_start: int, row_end: int, partition: int, scratch: int) -> None:
    """All processing of a logit is monotonic, so a processed upper bound is still an upper bound.

    A sample from bounds therefore equals the sample from the logits, once the token and the top k are exact.
    """
    args, row = args_ptr[0], row_start
    logits_row = args.logits_indices[row]
    logits, vocab_size = get_row_address(args.logits, logits_row), args.logits.width
    x, values, weights = scratch, scratch + args.scratch_stride, scratch + 2 * args.scratch_stride
    maxima, is_bounded = scratch + 3 * args.scratch_stride, args.mode == BOUNDED_LOGITS
    bitmask = (
        args.grammar_bitmask + args.bitmask_indices[row] * args.bitmask_stride
        if args.bitmask_indices[row] >= 0
        else 0
    )
    if args.mode == ALLOWED_LOGITS:
        compute_allowed_logits(args.lm_head[0], logits_row, bitmask)
    top_k = np.int64(args.top_k[row] if args.temperature[row] > 0 and 0 < args.top_k[row] < vocab_size else 0)
    num_panels = np.int64(0)  # the best ones, which the last round refined
    while True:
        max_logit, threshold = _process_logits(args, row, logits, bitmask, x), FLOAT32_MIN
        if not np.isfinite(max_logit):
            return
        if is_bounded:
            reduce_panels(x, vocab_size, maxima)
        if num_panels or not is_bounded:
            if top_k:
                threshold = find_top_k_threshold(x, vocab_size, max_logit, top_k, values, weights)
            exact_threshold = threshold if top_k else max_logit
            token_id, threshold = _select_token(args, row, x, max_logit, threshold, values, weights)
            if not is_bounded or not (
                refine_panel(args.lm_head[0], logits_row, token_id // PANEL_WIDTH)
                | refine_panels_at_least(args.lm_head[0], logits_row, maxima, exact_threshold)
            ):
                break
        # Doubling bounds the number of rounds, however loose the bounds are.
        num_panels = 2 * num_panels or top_k + top_k // 2 + _EXTRA_PANELS
        refine_top_panels(args.lm_head[0], logits_row, maxima, max_logit, num_panels, values, weights)
    args.token_ids[row] = token_id
    if args.num_logprobs[row] < 0:
        return

    if not args.use_processed_logprobs[row]:
        max_logit, threshold = _copy_masked(logits, vocab_size, np.int64(0), x), FLOAT32_MIN
    log_sum_exp = np.log(compute_sum_exp(x, vocab_size, max_logit, threshold))
    logit = as_float32_ptr(x)[args.token_ids[row]]
    args.logprobs[row] = logit - max_logit - log_sum_exp if logit >= np.float32(threshold) else -np.inf
    if args.num_logprobs[row] > 0:
        threshold = max(
            threshold,
            find_top_k_threshold(x, vocab_size, max_logit, np.int64(args.num_logprobs[row]), values, weights),
        )
        start = row * args.max_num_logprobs
        count = _sort_top_token_ids(
            x, vocab_size, threshold, args.top_token_ids, start, args.num_logprobs[row]
        )
        for index in range(start, start + count):
            args.top_logprobs[index] = as_float32_ptr(x)[args.top_token_ids[index]] - max_logit - log_sum_exp
