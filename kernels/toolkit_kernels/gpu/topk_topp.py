"""Top-k and top-p without a sort: a pivot search for the threshold, which is the lowest logit that is kept.

Evaluating a pivot reads only the candidate groups, whose maximum logit reaches it. For a trained model those
are a few dozen of a thousand. `group_max` holds every group's maximum, and `candidates_ptr` points to scratch
memory of the same length.
"""

import triton
import triton.language as tl

from toolkit_kernels.gpu.gumbel import compute_gumbel_noise
from toolkit_kernels.gpu.sampling_reduce import GROUP_SIZE, INVALID_ID, NEG_INF

GROUPS_PER_ITERATION = tl.constexpr(64)


@triton.jit
def _store_candidate_groups(group_max: tl.tensor, pivot: tl.tensor, candidates_ptr: tl.tensor) -> tl.tensor:
    """Store the indices of the groups that reach `pivot`, in ascending order, and return their count."""
    mask = (group_max >= pivot) & (group_max > NEG_INF)
    tl.debug_barrier()  # other threads may still be reading the previous candidates
    tl.store(
        candidates_ptr + tl.cumsum(mask.to(tl.int32), 0) - 1, tl.arange(0, group_max.shape[0]), mask=mask
    )
    tl.debug_barrier()
    return tl.sum(mask.to(tl.int32))


@triton.jit
def _load_candidate_logits(
    logits_ptr: tl.tensor, candidates_ptr: tl.tensor, start: tl.tensor, num_candidates: tl.tensor
) -> tuple:
    offsets = start + tl.arange(0, GROUPS_PER_ITERATION)[:, None]
    groups = tl.load(candidates_ptr + offsets, mask=offsets < num_candidates, other=0)
    token_ids = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return token_ids, tl.load(logits_ptr + token_ids, mask=offsets < num_candidates, other=NEG_INF)


@triton.jit
def sum_above_pivot(
    logits_ptr: tl.tensor,
    group_max: tl.tensor,
    candidates_ptr: tl.tensor,
    max_logit: tl.tensor,
    pivot: tl.tensor,
    USE_EXP: tl.constexpr,
) -> tuple:
    """Returns the sum over the logits >= `pivot`, their minimum, and the maximum of the other logits.

    With USE_EXP the sum is of exp(logit - max_logit), for top-p. Otherwise it is a count, for top-k.
    """
    num_candidates = _store_candidate_groups(group_max, pivot, candidates_ptr)
    acc = tl.zeros([GROUPS_PER_ITERATION], tl.float32)
    min_above = tl.full([GROUPS_PER_ITERATION], -NEG_INF, tl.float32)
    max_below = tl.full([GROUPS_PER_ITERATION], NEG_INF, tl.float32)
    for start in range(0, num_candidates, GROUPS_PER_ITERATION):
        _, x = _load_candidate_logits(logits_ptr, candidates_ptr, start, num_candidates)
        acc += tl.sum(tl.where(x >= pivot, tl.exp(x - max_logit) if USE_EXP else 1.0, 0.0), 1)
        min_above = tl.minimum(min_above, tl.min(tl.where(x >= pivot, x, -NEG_INF), 1))
        max_below = tl.maximum(max_below, tl.max(tl.where(x < pivot, x, NEG_INF), 1))
    max_skipped = tl.max(tl.where(group_max < pivot, group_max, NEG_INF))
    return tl.sum(acc), tl.min(min_above), tl.maximum(tl.max(max_below), max_skipped)


@triton.jit
def find_threshold(
    logits_ptr: tl.tensor,
    group_max: tl.tensor,
    candidates_ptr: tl.tensor,
    max_logit: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    early_exit_logit: tl.tensor,
    USE_EXP: tl.constexpr,
) -> tl.tensor:
    """The highest logit >= `low` at which `sum_above_pivot` reaches `target`.

    Both bounds of the search move to actual logits, so it is exact and keeps ties. It returns a lower bound
    as soon as the threshold is known to be at most `early_exit_logit`.
    """
    high = max_logit
    max_step = tl.full([], 1.0, tl.float32)
    while (low < high) & (early_exit_logit < high):
        pivot = tl.maximum(low / 2 + high / 2, high - max_step)  # high pivots first: they read few groups
        pivot = tl.where(pivot > low, tl.minimum(pivot, high), high)
        total, min_above, max_below = sum_above_pivot(
            logits_ptr, group_max, candidates_ptr, max_logit, pivot, USE_EXP
        )
        low = tl.where(total >= target, min_above, low)
        high = tl.where(total >= target, high, max_below)
        max_step *= 2
    return low


@triton.jit
def sample_above_threshold(
    logits_ptr: tl.tensor,
    group_max: tl.tensor,
    candidates_ptr: tl.tensor,
    threshold: tl.tensor,
    rng_key_ptr: tl.tensor,
) -> tl.tensor:
    """The token id that the Gumbel-max trick samples from the logits >= `threshold`."""
    num_candidates = _store_candidate_groups(group_max, threshold, candidates_ptr)
    gumbel_max, token_id = tl.full([], NEG_INF, tl.float32), tl.full([], 0, tl.int32)
    for start in range(0, num_candidates, GROUPS_PER_ITERATION):
        token_ids, x = _load_candidate_logits(logits_ptr, candidates_ptr, start, num_candidates)
        perturbed = tl.where(x >= threshold, x + compute_gumbel_noise(rng_key_ptr, token_ids), NEG_INF)
        block_max = tl.max(perturbed)
        token_id = tl.where(
            block_max > gumbel_max, tl.min(tl.where(perturbed == block_max, token_ids, INVALID_ID)), token_id
        )
        gumbel_max = tl.maximum(gumbel_max, block_max)
    return token_id
