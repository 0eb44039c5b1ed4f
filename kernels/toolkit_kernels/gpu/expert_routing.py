"""Routes tokens to their experts, and combines the experts' results.

An assignment is a token and one of its selected experts. Its index is token * NUM_SELECTED + rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.experts import Routing
from toolkit_kernels.gpu.activation import BLOCK_SIZE, sigmoid
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel

MIN_LOGIT = tl.constexpr(-3e38)


class Assignments(NamedTuple):
    token_counts: Tensor  # [E]
    indices: Tensor  # [E, T]; each row starts with its expert's assignments, in any order
    weights: Tensor  # fp32 [T, NUM_SELECTED]


@triton.jit
def route_tokens_kernel(
    logits_ptr: tl.tensor,
    shifted_slots_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    token_counts_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_SHARED: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The atomics order an expert's tokens arbitrarily. No result depends on that order."""
    NUM_ROUTED: tl.constexpr = NUM_EXPERTS - NUM_SHARED
    wait_for_previous_kernel(USE_PDL)
    token, experts = tl.program_id(0), tl.arange(0, BLOCK_E)
    logits = tl.load(logits_ptr + token * NUM_EXPERTS + experts, mask=experts < NUM_EXPERTS, other=0.0)
    if tl.load(shifted_slots_ptr + token) == 0:  # padding must not cause an expert to be read
        return
    logits = logits.to(tl.float32)
    # Finite, so that exactly TOP_K experts are selected even if the logits are NaN.
    candidates = tl.where(
        experts < NUM_ROUTED, tl.where(logits > MIN_LOGIT, logits, MIN_LOGIT), -float("inf")
    )
    exponentials = tl.where(experts < NUM_ROUTED, tl.exp(logits - tl.max(candidates)), 0.0)
    is_shared = (experts >= NUM_ROUTED) & (experts < NUM_EXPERTS)
    ranks = tl.where(is_shared, TOP_K + experts - NUM_ROUTED, -1)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(candidates, 0, tie_break_left=True)
        ranks, candidates = tl.where(is_best, rank, ranks), tl.where(is_best, -float("inf"), candidates)
    is_selected = ranks >= 0
    if RENORMALIZE:
        exponentials = tl.where(is_selected, exponentials, 0.0)
    weights = tl.where(is_shared, sigmoid(logits), exponentials / tl.sum(exponentials))
    if expert_scales_ptr is not None:
        weights *= tl.load(expert_scales_ptr + experts, mask=is_selected, other=0.0)
    assignments = token * (TOP_K + NUM_SHARED) + ranks
    rows = tl.atomic_add(token_counts_ptr + experts, 1, mask=is_selected, sem="relaxed")
    tl.store(indices_ptr + experts * tl.num_programs(0) + rows, assignments, mask=is_selected)
    tl.store(weights_ptr + assignments, weights, mask=is_selected)


def route_tokens(
    router_logits: Tensor,
    shifted_slots: Tensor,
    routing: Routing,
    token_counts: Tensor,
    pdl_options: dict[str, bool],
) -> Assignments:
    """`token_counts` must be zero. `combine_experts` resets it."""
    num_tokens, num_experts = router_logits.shape
    assignments = Assignments(
        token_counts,
        token_counts.new_empty(num_experts, num_tokens),
        token_counts.new_empty(num_tokens, routing.top_k + routing.num_shared_experts, dtype=torch.float32),
    )
    route_tokens_kernel[(num_tokens,)](
        router_logits,
        shifted_slots,
        routing.expert_scales,
        *assignments,
        NUM_EXPERTS=num_experts,
        NUM_SHARED=routing.num_shared_experts,
        TOP_K=routing.top_k,
        RENORMALIZE=routing.renormalize,
        BLOCK_E=triton.next_power_of_2(num_experts),
        num_warps=1,  # so that the reductions need no barrier
        enable_fp_fusion=True,
        **pdl_options,
    )
    return assignments


@triton.jit
def combine_experts_kernel(
    results_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shifted_slots_ptr: tl.tensor,
    token_counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    NUM_COLS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Adds a token's results in the order of their ranks."""
    wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    if tl.load(shifted_slots_ptr + token) != 0:
        for rank in tl.static_range(NUM_SELECTED):
            assignment = token * NUM_SELECTED + rank
            result = tl.load(results_ptr + assignment * NUM_COLS + columns, mask=columns < NUM_COLS)
            total += result.to(tl.float32) * tl.load(weights_ptr + assignment)
    tl.store(out_ptr + token * NUM_COLS + columns, total, mask=columns < NUM_COLS)
    if token + tl.program_id(1) == 0:
        experts = tl.arange(0, BLOCK_E)
        tl.store(token_counts_ptr + experts, 0, mask=experts < NUM_EXPERTS)


def combine_experts(
    results: Tensor, shifted_slots: Tensor, assignments: Assignments, pdl_options: dict[str, bool]
) -> Tensor:
    """Maps a row for each assignment to a row for each token."""
    (num_tokens, num_selected), num_experts = assignments.weights.shape, len(assignments.token_counts)
    out = results.new_empty(num_tokens, results.shape[1])
    combine_experts_kernel[num_tokens, triton.cdiv(out.shape[1], BLOCK_SIZE)](
        results,
        assignments.weights,
        shifted_slots,
        assignments.token_counts,
        out,
        NUM_EXPERTS=num_experts,
        NUM_SELECTED=num_selected,
        NUM_COLS=out.shape[1],
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_SIZE=BLOCK_SIZE,
        enable_fp_fusion=True,
        **pdl_options,
    )
    return out
