"""Merges the partial outputs of split-KV attention.

A partial output is the state of an online softmax: the maximum score `m` in base 2, the sum `l` of
exp2(score - m), and the sum `acc` of the values weighted by those terms.

Batch invariance needs both attention kernels to round alike. So they are compiled without
`enable_fp_fusion`, and each fused multiply-add is explicit.
"""

import math

import triton
import triton.language as tl

from toolkit_kernels.gpu.attention_plan import NUM_MERGE_FIELDS
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel

MERGE_STRIDE = tl.constexpr(NUM_MERGE_FIELDS)
LOG2_E = tl.constexpr(math.log2(math.e))
MIN_SCORE = tl.constexpr(-1e30)  # finite, because a row may attend to no key of a split
PARTIALS_PER_ITERATION = tl.constexpr(8)  # unrolled, so that their loads overlap


@triton.jit
def merge_partials(
    acc1: tl.tensor, m1: tl.tensor, l1: tl.tensor, acc2: tl.tensor, m2: tl.tensor, l2: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`acc` is [rows, D], and `m` and `l` are [rows]. Merging with an empty state changes no bit."""
    m = tl.maximum(m1, m2)
    weight1, weight2 = tl.exp2(m1 - m), tl.exp2(m2 - m)
    return tl.fma(acc2, weight2[:, None], acc1 * weight1[:, None]), m, tl.fma(l2, weight2, l1 * weight1)


@triton.jit
def normalize_output(
    acc: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, sinks_ptr: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """A head's sink is one more logit of the softmax, with no value."""
    if sinks_ptr is not None:
        l_i += tl.exp2(tl.load(sinks_ptr + heads) * LOG2_E - m_i)
    return acc * (1 / l_i)[:, None]


@triton.jit(do_not_specialize=["sliding_window"])
def merge_kv_splits_kernel(
    merges_ptr: tl.tensor,
    num_merges_ptr: tl.tensor,
    partial_out_ptr: tl.tensor,
    partial_stats_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sliding_window: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program merges one head of several tokens, each in the order of its keys."""
    wait_for_previous_kernel(USE_PDL)
    head, offs_d = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, BLOCK_D)[None, :]
    for merge_index in range(tl.program_id(0), tl.load(num_merges_ptr), tl.num_programs(0)):
        merge_ptr = merges_ptr + merge_index * MERGE_STRIDE
        token, first_row = tl.load(merge_ptr), tl.load(merge_ptr + 2)
        row_stride, num_partials = tl.load(merge_ptr + 3), tl.load(merge_ptr + 4)
        first_partial = 0
        if SEGMENT_SIZE is not None:  # segments before the window were not computed
            first_partial = tl.maximum(tl.load(merge_ptr + 1) - sliding_window + 1, 0) // SEGMENT_SIZE
        acc = tl.zeros([1, BLOCK_D], tl.float32)
        m_i, l_i = tl.full([1], MIN_SCORE, tl.float32), tl.zeros([1], tl.float32)
        for start in range(first_partial, num_partials, PARTIALS_PER_ITERATION):
            partials = ()  # type: tuple
            for offset in tl.static_range(PARTIALS_PER_ITERATION):
                index = start + offset + tl.arange(0, 1)
                row, is_valid = (first_row + index * row_stride) * NUM_HEADS + head, index < num_partials
                partial_ptrs = partial_out_ptr + row[:, None] * HEAD_DIM + offs_d
                partials += (
                    (
                        tl.load(partial_ptrs, mask=is_valid[:, None] & (offs_d < HEAD_DIM), other=0.0),
                        tl.load(partial_stats_ptr + 2 * row, mask=is_valid, other=MIN_SCORE),
                        tl.load(partial_stats_ptr + 2 * row + 1, mask=is_valid, other=0.0),
                    ),
                )
            for offset in tl.static_range(PARTIALS_PER_ITERATION):
                acc, m_i, l_i = merge_partials(acc, m_i, l_i, *partials[offset])
        out_ptrs = out_ptr + (token.to(tl.int64) * NUM_HEADS + head[:, None]) * HEAD_DIM + offs_d
        tl.store(out_ptrs, normalize_output(acc, m_i, l_i, sinks_ptr, head), mask=offs_d < HEAD_DIM)
