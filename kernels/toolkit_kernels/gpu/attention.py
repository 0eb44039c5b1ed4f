"""Paged attention for any mix of prefill and decode. `attention_plan.py` partitions the work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.gpu.attention_merge import (
    LOG2_E,
    MIN_SCORE,
    merge_kv_splits_kernel,
    merge_partials,
    normalize_output,
)
from toolkit_kernels.gpu.attention_plan import NUM_TASK_FIELDS
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.dot import dot
from toolkit_kernels.gpu.e4m3 import MIN_NATIVE_FP8_CAPABILITY, decode_fp8
from toolkit_kernels.gpu.kv_cache import KV_BLOCK_SIZE, get_kv_cache_offset, view_storage
from toolkit_kernels.gpu.pdl import get_pdl_options, wait_for_previous_kernel
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import AttentionShape, SoftmaxOptions

TASK_STRIDE = tl.constexpr(NUM_TASK_FIELDS)
NO_SLIDING_WINDOW = 2**30


@triton.jit
def _attend_to_keys(
    q: tl.tensor,
    q_positions: tl.tensor,
    first_position: tl.tensor,
    last_position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    kv_head_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    sliding_window: tl.tensor,
    NUM_KV_CACHE_GROUPS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_NATIVE_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax's state over the keys from `start` to `end`, in tiles at multiples of BLOCK_N."""
    BLOCK_M: tl.constexpr = q.shape[0]
    offs_d = tl.arange(0, q.shape[1])[None, :]
    m_i, l_i = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    for tile_index in range(start // BLOCK_N, tl.cdiv(end, BLOCK_N)):
        start_n = tile_index * BLOCK_N
        offs_n = start_n + tl.arange(0, BLOCK_N)
        # Without the division of each key's position, the compiler sees that only the block ids vary.
        block_offsets = tl.arange(0, BLOCK_N) + (start_n % KV_BLOCK_SIZE if BLOCK_N < KV_BLOCK_SIZE else 0)
        entries = start_n // KV_BLOCK_SIZE + tl.arange(0, BLOCK_N) // KV_BLOCK_SIZE
        block_ids = tl.load(block_table_ptr + entries * NUM_KV_CACHE_GROUPS, mask=offs_n < end, other=0)
        k_offsets = get_kv_cache_offset(block_ids, 0, block_offsets, NUM_KV_HEADS, HEAD_DIM)
        k_ptrs = kv_head_ptr + k_offsets[:, None] + offs_d
        # Slots outside the range may hold NaN, which a probability of zero would not cancel.
        kv_mask = ((offs_n >= start) & (offs_n < end))[:, None] & (offs_d < HEAD_DIM)
        k = tl.load(k_ptrs, mask=kv_mask, other=0)
        v = tl.load(k_ptrs + NUM_KV_HEADS * KV_BLOCK_SIZE * HEAD_DIM, mask=kv_mask, other=0)
        if k.dtype == tl.int8:
            k, v = decode_fp8(k, HAS_NATIVE_FP8).to(q.dtype), decode_fp8(v, HAS_NATIVE_FP8).to(q.dtype)

        qk = dot(q, tl.trans(k), tl.zeros([BLOCK_M, BLOCK_N], tl.float32))
        if soft_cap is None:
            qk_scale = scale * LOG2_E
        else:  # tanh(x) = 1 - 2 / (exp(2x) + 1)
            qk = 1 - 2 / (tl.exp2(qk * (2 * LOG2_E * scale / soft_cap)) + 1)
            qk_scale = soft_cap * LOG2_E
        # Only tiles on the diagonal or on the window's edge need a mask. A branch keeps them in this loop,
        # whose prefetching a separate loop would have to restart.
        if (start_n + BLOCK_N - 1 > first_position) | (start_n <= last_position - sliding_window):
            # A future key's negative distance wraps around, so one comparison is also the causal mask.
            distance = (q_positions[:, None] - offs_n[None, :]).to(tl.uint32)
            qk = tl.where(distance < sliding_window.to(tl.uint32), qk, -float("inf"))
        m_new = tl.maximum(m_i, tl.max(qk, 1) * qk_scale)
        p, alpha = tl.exp2(tl.fma(qk, qk_scale, -m_new[:, None])), tl.exp2(m_i - m_new)
        l_i = tl.fma(l_i, alpha, tl.sum(p, 1))
        acc = dot(p.to(v.dtype), v, acc * alpha[:, None])
        m_i = m_new
    return acc, m_i, l_i


@triton.jit
def _store_partial(
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    acc: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    offs_d = tl.arange(0, acc.shape[1])[None, :]
    tl.store(out_ptr + rows[:, None] * HEAD_DIM + offs_d, acc, mask=row_mask[:, None] & (offs_d < HEAD_DIM))
    tl.store(stats_ptr + 2 * rows, m_i, mask=row_mask)
    tl.store(stats_ptr + 2 * rows + 1, l_i, mask=row_mask)


@triton.jit(do_not_specialize=["sliding_window", "group_index"])
def paged_attention_kernel(
    q_ptr: tl.tensor,
    kv_cache_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_out_ptr: tl.tensor,
    partial_stats_ptr: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    sliding_window: tl.tensor,
    group_index: tl.tensor,
    NUM_KV_CACHE_GROUPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    HAS_NATIVE_FP8: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One program for each task and KV head. Its query heads share one tile, so each key is read once."""
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    wait_for_previous_kernel(USE_PDL)
    task_index, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    task_ptr = tasks_ptr + task_index * TASK_STRIDE
    num_tokens, first_token, first_position = tl.load(task_ptr), tl.load(task_ptr + 1), tl.load(task_ptr + 2)
    block_table_ptr = block_tables_ptr + tl.load(task_ptr + 3) * NUM_KV_CACHE_GROUPS + group_index
    split_index, num_splits, first_row = tl.load(task_ptr + 4), tl.load(task_ptr + 5), tl.load(task_ptr + 6)
    if num_tokens == 0:
        return

    offs_token = tl.arange(0, BLOCK_M) // QUERIES_PER_KV
    offs_head = kv_head * QUERIES_PER_KV + tl.arange(0, BLOCK_M) % QUERIES_PER_KV
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    q_mask = (offs_token < num_tokens)[:, None] & (offs_d < HEAD_DIM)
    tile_offset = first_token.to(tl.int64) * (NUM_HEADS * HEAD_DIM)
    q_offsets = (offs_token * NUM_HEADS + offs_head)[:, None] * HEAD_DIM + offs_d
    q = tl.load(q_ptr + tile_offset + q_offsets, mask=q_mask, other=0.0)
    if kv_cache_ptr.dtype.element_ty == tl.int8 and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # FP8 converts to fp16 in one instruction, and to bf16 in three

    # The splits divide units of keys: segments if there are any, and otherwise tiles.
    UNIT_SIZE: tl.constexpr = BLOCK_N if SEGMENT_SIZE is None else SEGMENT_SIZE
    kv_start, kv_end = tl.maximum(first_position - sliding_window + 1, 0), first_position + num_tokens
    num_units = tl.cdiv(kv_end, UNIT_SIZE) - kv_start // UNIT_SIZE
    first_unit = kv_start // UNIT_SIZE + num_units * split_index // num_splits
    end_unit = kv_start // UNIT_SIZE + num_units * (split_index + 1) // num_splits
    queries = q, first_position + offs_token, first_position, kv_end - 1
    keys = kv_cache_ptr + kv_head * KV_BLOCK_SIZE * HEAD_DIM, block_table_ptr
    rows, row_mask = (first_row + offs_token) * NUM_HEADS + offs_head, offs_token < num_tokens

    if SEGMENT_SIZE is None:
        end = tl.minimum(end_unit * UNIT_SIZE, kv_end)
        start = tl.where(first_unit < end_unit, tl.maximum(first_unit * UNIT_SIZE, kv_start), end)
        acc, m_i, l_i = _attend_to_keys(
            *queries, start, end, *keys, scale, soft_cap, sliding_window,
            NUM_KV_CACHE_GROUPS, NUM_KV_HEADS, HEAD_DIM, BLOCK_N, HAS_NATIVE_FP8,
        )  # fmt: skip
        if num_splits > 1:
            split_rows = rows + split_index * num_tokens * NUM_HEADS
            _store_partial(partial_out_ptr, partial_stats_ptr, split_rows, row_mask, acc, m_i, l_i, HEAD_DIM)
    else:
        m_i, l_i = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for segment in range(first_unit, end_unit):
            start = tl.maximum(segment * UNIT_SIZE, kv_start)
            end = tl.minimum((segment + 1) * UNIT_SIZE, kv_end)
            partial = _attend_to_keys(
                *queries, start, end, *keys, scale, soft_cap, sliding_window,
                NUM_KV_CACHE_GROUPS, NUM_KV_HEADS, HEAD_DIM, BLOCK_N, HAS_NATIVE_FP8,
            )  # fmt: skip
            acc, m_i, l_i = merge_partials(acc, m_i, l_i, *partial)
            if num_splits > 1:  # storing `partial` itself would keep two accumulators in registers
                split_rows = rows + segment * num_tokens * NUM_HEADS
                _store_partial(
                    partial_out_ptr, partial_stats_ptr, split_rows, row_mask, acc, m_i, l_i, HEAD_DIM
                )
                m_i, l_i, acc = (
                    tl.full([BLOCK_M], MIN_SCORE, tl.float32),
                    tl.zeros_like(l_i),
                    tl.zeros_like(acc),
                )
    if num_splits == 1:
        out = normalize_output(acc, m_i, l_i, sinks_ptr, offs_head)
        tl.store(out_ptr + tile_offset + q_offsets, out, mask=q_mask)


def paged_attention(
    batch: DeviceBatch,
    queries: Tensor,
    shape: AttentionShape,
    cache: Tensor,
    sliding_window: int | None,
    group_index: int,
    settings: KernelSettings,
    softmax: SoftmaxOptions,
) -> Tensor:
    """`queries` and the result are [num_tokens, num_heads * head_dim]."""
    batch.check_group_index(group_index)
    plan = batch.attention_plans[shape]
    planner, config = plan.planner, plan.planner.config
    window = min(sliding_window or NO_SLIDING_WINDOW, NO_SLIDING_WINDOW)
    options = {
        "NUM_HEADS": shape.num_heads,
        "HEAD_DIM": shape.head_dim,
        "BLOCK_D": config.block_d,
        "SEGMENT_SIZE": planner.segment_size,
        "maxnreg": 255,  # without a limit, ptxas rounds the register count down, and spills or delays loads
        "enable_fp_fusion": False,  # see attention_merge.py
        **get_pdl_options(batch.device, settings),
    }
    out = torch.empty_like(queries)
    partial_out = queries.new_empty(
        planner.max_partial_rows, shape.num_heads, shape.head_dim, dtype=torch.float32
    )
    partial_stats = partial_out.new_empty(planner.max_partial_rows, shape.num_heads, 2)
    paged_attention_kernel[(len(plan.tasks) // NUM_TASK_FIELDS * shape.num_kv_heads,)](
        queries,
        view_storage(cache),
        batch.block_tables,
        plan.tasks,
        softmax.sinks,
        out,
        partial_out,
        partial_stats,
        float(shape.head_dim**-0.5 if softmax.scale is None else softmax.scale),
        float(softmax.soft_cap) if softmax.soft_cap else None,
        window,
        group_index,
        NUM_KV_CACHE_GROUPS=batch.num_groups,
        NUM_KV_HEADS=shape.num_kv_heads,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        HAS_NATIVE_FP8=batch.device.capability >= MIN_NATIVE_FP8_CAPABILITY,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **options,
    )
    merge_kv_splits_kernel[min(batch.num_padded_tokens, 2 * planner.max_extra_splits), shape.num_heads](
        plan.merges,
        plan.num_merges,
        partial_out,
        partial_stats,
        softmax.sinks,
        out,
        window,
        num_warps=1,
        **options,
    )
    return out
