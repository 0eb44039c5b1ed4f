"""The second sampling kernel: from a row's group statistics, one program selects a token and its logprobs."""

import triton
import triton.language as tl

from toolkit_kernels.gpu.sampling_inputs import (
    LOGITS_INDICES,
    MIN_P,
    NUM_LOGPROBS,
    NUM_ROWS,
    RNG_KEYS,
    TARGET_TOKEN_IDS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    USE_PROCESSED_LOGPROBS,
    get_floats,
    get_ints,
)
from toolkit_kernels.gpu.sampling_reduce import (
    GROUP_SIZE,
    GUMBEL_ARGMAX,
    GUMBEL_MAX,
    INVALID_ID,
    MAX_LOGIT,
    NEG_INF,
    NUM_STATS,
    RAW_MAX_LOGIT,
    RAW_SUM_EXP,
    SUM_EXP,
)
from toolkit_kernels.gpu.topk_topp import find_threshold, sample_above_threshold, sum_above_pivot


@triton.jit
def _load_group_stat(
    group_stats_ptr: tl.tensor, stat_index: tl.tensor, NUM_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr
) -> tl.tensor:
    offs_group = tl.arange(0, BLOCK_GROUPS)
    return tl.load(
        group_stats_ptr + stat_index * NUM_GROUPS + offs_group, mask=offs_group < NUM_GROUPS, other=NEG_INF
    )


@triton.jit
def _merge_sum_exp(group_max: tl.tensor, group_sum_exp: tl.tensor, max_logit: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(group_max > NEG_INF, group_sum_exp * tl.exp(group_max - max_logit), 0.0))


@triton.jit
def _store_logprobs(
    logits_ptr: tl.tensor,
    group_max: tl.tensor,
    sum_exp: tl.tensor,
    threshold: tl.tensor,
    token_id: tl.tensor,
    num_logprobs: tl.tensor,
    out_logprobs_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Store the logprob of `token_id`, then the top `num_logprobs`, by a k-way merge of the groups."""
    max_logit, log_sum_exp = tl.max(group_max), tl.log(sum_exp)
    token_logit = tl.load(logits_ptr + token_id).to(tl.float32)
    tl.store(
        out_logprobs_ptr, tl.where(token_logit >= threshold, token_logit - max_logit - log_sum_exp, NEG_INF)
    )
    offs_group = tl.arange(0, group_max.shape[0])
    previous_logit, top_id = max_logit, tl.full([], -1, tl.int32)
    for rank in range(1, num_logprobs + 1):
        top_logit = tl.max(group_max)
        group = tl.min(tl.where(group_max == top_logit, offs_group, INVALID_ID))
        token_ids = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
        x = tl.load(logits_ptr + token_ids, mask=token_ids < VOCAB_SIZE, other=NEG_INF).to(tl.float32)
        # Tied logits are reported in ascending order of token id.
        is_next = (x == top_logit) & (token_ids > tl.where(top_logit < previous_logit, -1, top_id))
        top_id = tl.min(tl.where(is_next, token_ids, INVALID_ID))
        previous_logit = top_logit
        is_remaining = (x < top_logit) | ((x == top_logit) & (token_ids > top_id))
        group_max = tl.where(offs_group == group, tl.max(tl.where(is_remaining, x, NEG_INF)), group_max)
        mask = (top_logit >= threshold) & (top_logit > NEG_INF)
        tl.store(out_ids_ptr + rank, top_id + 1, mask=mask)
        tl.store(out_logprobs_ptr + rank, top_logit - max_logit - log_sum_exp, mask=mask)


@triton.jit(do_not_specialize=["first_row", "num_columns"])
def select_token_kernel(
    logits_ptr: tl.tensor,
    processed_logits_ptr: tl.tensor,
    group_stats_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    first_row: tl.tensor,
    num_columns: tl.tensor,
    header_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """An output row holds the token, then the top logprobs. Ids are stored plus one, so zero means none."""
    row = first_row + tl.program_id(0)
    if row >= tl.load(header_ptr + NUM_ROWS):
        return
    x_ptr = processed_logits_ptr + tl.program_id(0).to(tl.int64) * NUM_GROUPS * GROUP_SIZE
    group_stats_ptr += tl.program_id(0) * NUM_STATS * NUM_GROUPS
    candidates_ptr += tl.program_id(0) * NUM_GROUPS
    out_ids_ptr = samples_ptr + row * 2 * num_columns
    out_logprobs_ptr = (out_ids_ptr + num_columns).to(tl.pointer_type(tl.float32))
    group_max = _load_group_stat(group_stats_ptr, MAX_LOGIT, NUM_GROUPS, BLOCK_GROUPS)
    max_logit = tl.max(group_max)
    if tl.abs(max_logit) == -NEG_INF:
        return

    # The Gumbel maximum of the whole vocabulary is also that of every subset that contains it.
    gumbel_max = _load_group_stat(group_stats_ptr, GUMBEL_MAX, NUM_GROUPS, BLOCK_GROUPS)
    gumbel_argmax = _load_group_stat(group_stats_ptr, GUMBEL_ARGMAX, NUM_GROUPS, BLOCK_GROUPS)
    token_id = tl.min(tl.where(gumbel_max == tl.max(gumbel_max), gumbel_argmax, INVALID_ID)).to(tl.int32)
    token_logit = tl.load(x_ptr + token_id)
    target_token_id, num_logprobs = (
        tl.load(get_ints(header_ptr, TARGET_TOKEN_IDS) + row),
        tl.load(get_ints(header_ptr, NUM_LOGPROBS) + row),
    )
    use_processed_logprobs = (num_logprobs >= 0) & (
        tl.load(get_ints(header_ptr, USE_PROCESSED_LOGPROBS) + row) != 0
    )

    sum_exp = _merge_sum_exp(
        group_max, _load_group_stat(group_stats_ptr, SUM_EXP, NUM_GROUPS, BLOCK_GROUPS), max_logit
    )
    threshold = tl.full([], NEG_INF, tl.float32)
    if (tl.load(get_floats(header_ptr, TEMPERATURE) + row) > 0) & (
        use_processed_logprobs | ((target_token_id < 0) & (token_logit < max_logit))
    ):
        top_k, top_p = (
            tl.load(get_ints(header_ptr, TOP_K) + row),
            tl.load(get_floats(header_ptr, TOP_P) + row),
        )
        # Without processed logprobs, the last search only has to determine whether token_id is kept.
        early_exit_logit = tl.where(use_processed_logprobs, NEG_INF, token_logit)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            top_k_exit_logit = tl.where(top_p < 1, NEG_INF, early_exit_logit)
            threshold = find_threshold(
                x_ptr, group_max, candidates_ptr, max_logit, threshold, top_k, top_k_exit_logit, USE_EXP=False
            )
            if top_p < 1:
                sum_exp, _, _ = sum_above_pivot(
                    x_ptr, group_max, candidates_ptr, max_logit, threshold, USE_EXP=True
                )
        if top_p < 1:
            target_sum = top_p * sum_exp
            threshold = find_threshold(
                x_ptr,
                group_max,
                candidates_ptr,
                max_logit,
                threshold,
                target_sum,
                early_exit_logit,
                USE_EXP=True,
            )
        threshold = tl.maximum(threshold, max_logit + tl.log(tl.load(get_floats(header_ptr, MIN_P) + row)))
        if (token_logit < threshold) & (target_token_id < 0):
            token_id = sample_above_threshold(
                x_ptr, group_max, candidates_ptr, threshold, get_ints(header_ptr, RNG_KEYS) + 2 * row
            )
    token_id = tl.where(target_token_id < 0, token_id, target_token_id)
    tl.store(out_ids_ptr, token_id + 1)

    if use_processed_logprobs:
        if threshold > NEG_INF:
            sum_exp, _, _ = sum_above_pivot(
                x_ptr, group_max, candidates_ptr, max_logit, threshold, USE_EXP=True
            )
        _store_logprobs(
            x_ptr,
            group_max,
            sum_exp,
            threshold,
            token_id,
            num_logprobs,
            out_logprobs_ptr,
            out_ids_ptr,
            VOCAB_SIZE,
        )
    elif num_logprobs >= 0:
        raw_ptr = logits_ptr + tl.load(get_ints(header_ptr, LOGITS_INDICES) + row).to(tl.int64) * VOCAB_SIZE
        group_max = _load_group_stat(group_stats_ptr, RAW_MAX_LOGIT, NUM_GROUPS, BLOCK_GROUPS)
        group_sum_exp = _load_group_stat(group_stats_ptr, RAW_SUM_EXP, NUM_GROUPS, BLOCK_GROUPS)
        sum_exp = _merge_sum_exp(group_max, group_sum_exp, tl.max(group_max))
        _store_logprobs(
            raw_ptr,
            group_max,
            sum_exp,
            NEG_INF,
            token_id,
            num_logprobs,
            out_logprobs_ptr,
            out_ids_ptr,
            VOCAB_SIZE,
        )
