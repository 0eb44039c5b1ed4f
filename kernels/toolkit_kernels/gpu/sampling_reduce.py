"""The first sampling kernel: the only pass over a whole row of logits, divided among many programs.

It applies the penalties, the grammar bitmask and the temperature, and reduces each group of 128 token ids to
a few statistics.
"""

import triton
import triton.language as tl

from toolkit_kernels.gpu.gumbel import compute_gumbel_noise
from toolkit_kernels.gpu.sampling_inputs import (
    BITMASK_INDICES,
    GRAMMAR_BITMASK,
    LOGIT_BIASES,
    LOGITS_INDICES,
    NUM_ROWS,
    PENALTY_OFFSETS,
    PENALTY_TOKEN_IDS,
    REPETITION_PENALTIES,
    RNG_KEYS,
    TEMPERATURE,
    get_floats,
    get_ints,
)

GROUP_SIZE = tl.constexpr(128)
GROUPS_PER_PROGRAM = tl.constexpr(16)
BLOCK_PENALTIES = tl.constexpr(512)

# The indices of a row's group_stats, which are [NUM_STATS, NUM_GROUPS]. SUM_EXP is sum(exp(x - MAX_LOGIT)).
MAX_LOGIT, SUM_EXP = tl.constexpr(0), tl.constexpr(1)
RAW_MAX_LOGIT, RAW_SUM_EXP = tl.constexpr(2), tl.constexpr(3)
GUMBEL_MAX, GUMBEL_ARGMAX = tl.constexpr(4), tl.constexpr(5)  # fp32 represents every token id exactly
NUM_STATS = tl.constexpr(6)

NEG_INF = tl.constexpr(-float("inf"))
INVALID_ID = tl.constexpr(2**24)


@triton.jit
def _store_softmax_stats(x: tl.tensor, max_ptrs: tl.tensor, sum_exp_ptrs: tl.tensor) -> None:
    group_max = tl.max(x, 1)
    tl.store(max_ptrs, group_max)
    tl.store(sum_exp_ptrs, tl.sum(tl.where(x > NEG_INF, tl.exp(x - group_max[:, None]), 0.0), 1))


@triton.jit(do_not_specialize=["first_row"])
def reduce_logits_kernel(
    logits_ptr: tl.tensor,
    processed_logits_ptr: tl.tensor,
    group_stats_ptr: tl.tensor,
    first_row: tl.tensor,
    header_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
) -> None:
    """The processed logits are [rows, NUM_GROUPS * GROUP_SIZE], before top-k, top-p and min-p."""
    chunk_index, row = tl.program_id(0), first_row + tl.program_id(1)
    if row >= tl.load(header_ptr + NUM_ROWS):
        return
    logits_ptr += tl.load(get_ints(header_ptr, LOGITS_INDICES) + row).to(tl.int64) * VOCAB_SIZE
    processed_logits_ptr += tl.program_id(1).to(tl.int64) * NUM_GROUPS * GROUP_SIZE
    offs_group = chunk_index * GROUPS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)
    stats_ptrs = group_stats_ptr + (tl.program_id(1) * NUM_STATS * NUM_GROUPS + offs_group)
    token_ids = offs_group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    raw_logits = tl.load(logits_ptr + token_ids, mask=token_ids < VOCAB_SIZE, other=NEG_INF).to(tl.float32)
    _store_softmax_stats(
        raw_logits, stats_ptrs + RAW_MAX_LOGIT * NUM_GROUPS, stats_ptrs + RAW_SUM_EXP * NUM_GROUPS
    )

    x = raw_logits
    offsets_ptr = get_ints(header_ptr, PENALTY_OFFSETS) + row
    penalty_start, penalty_end = tl.load(offsets_ptr), tl.load(offsets_ptr + 1)
    if penalty_start < penalty_end:
        # Registers cannot be indexed, so the penalties are scattered through global memory.
        tl.store(processed_logits_ptr + token_ids, raw_logits)
        tl.debug_barrier()
        for start in range(penalty_start, penalty_end, BLOCK_PENALTIES):
            offsets = start + tl.arange(0, BLOCK_PENALTIES)
            penalized_ids = tl.load(
                get_ints(header_ptr, PENALTY_TOKEN_IDS) + offsets,
                mask=offsets < penalty_end,
                other=INVALID_ID,
            )
            mask = penalized_ids // (GROUPS_PER_PROGRAM * GROUP_SIZE) == chunk_index
            logits = tl.load(logits_ptr + penalized_ids, mask=mask, other=0.0).to(tl.float32)
            penalties = tl.load(get_floats(header_ptr, REPETITION_PENALTIES) + offsets, mask=mask, other=1.0)
            logits = tl.where(logits > 0, logits / penalties, logits * penalties)
            out_ptrs = processed_logits_ptr + penalized_ids
            tl.store(
                out_ptrs,
                logits + tl.load(get_floats(header_ptr, LOGIT_BIASES) + offsets, mask=mask, other=0.0),
                mask=mask,
            )
        tl.debug_barrier()
        x = tl.load(processed_logits_ptr + token_ids)
        tl.debug_barrier()

    bitmask_index = tl.load(get_ints(header_ptr, BITMASK_INDICES) + row)
    if bitmask_index >= 0:
        bitmask_ptr = get_ints(header_ptr, GRAMMAR_BITMASK) + bitmask_index * ((VOCAB_SIZE + 31) // 32)
        words = tl.load(bitmask_ptr + token_ids // 32, mask=token_ids < VOCAB_SIZE, other=0)
        x = tl.where((words >> (token_ids % 32)) & 1 == 1, x, NEG_INF)

    temperature = tl.load(get_floats(header_ptr, TEMPERATURE) + row)
    perturbed_logits = x
    if temperature > 0:
        x /= temperature
        perturbed_logits = x + compute_gumbel_noise(get_ints(header_ptr, RNG_KEYS) + 2 * row, token_ids)
    x = tl.where((raw_logits != raw_logits) | (x != x), -NEG_INF, x)  # tl.max drops NaN, but propagates +inf
    tl.store(processed_logits_ptr + token_ids, x)
    _store_softmax_stats(x, stats_ptrs + MAX_LOGIT * NUM_GROUPS, stats_ptrs + SUM_EXP * NUM_GROUPS)
    gumbel_max = tl.max(perturbed_logits, 1)
    tl.store(stats_ptrs + GUMBEL_MAX * NUM_GROUPS, gumbel_max)
    tl.store(
        stats_ptrs + GUMBEL_ARGMAX * NUM_GROUPS,
        tl.min(tl.where(perturbed_logits == gumbel_max[:, None], token_ids, INVALID_ID), 1),
    )
