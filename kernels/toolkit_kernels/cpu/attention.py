"""The paged KV cache layout, and the attention kernel that reads it.

For each block and KV head, the cache holds a key panel and then a value panel. Tokens are the N dimension of
the key panel and the K dimension of the value panel, so the GEMM microkernel computes both QK^T and PV.
"""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import Int32Ptr, Int64Ptr, inline
from toolkit_kernels.cpu.formats import (
    CACHE_LINE_BYTES,
    PANEL_WIDTH,
    MatrixView,
    get_item_size,
    get_panel_index,
    get_row_address,
    get_strip_stride_bytes,
)
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, call_function_ptr
from toolkit_kernels.cpu.microkernel import GemmMicrokernel
from toolkit_kernels.cpu.rowwise import convert_row
from toolkit_kernels.cpu.vectors import (
    LANES,
    exp,
    extract_lane,
    horizontal_max,
    horizontal_sum,
    iota,
    load,
    maximum,
    splat,
    store,
    store_partial,
    tanh,
    to_float32,
    where,
)
from toolkit_kernels.interface import BLOCK_SIZE

assert BLOCK_SIZE == PANEL_WIDTH

# The online softmax processes the context in chunks aligned to this size, independent of the query positions.
# So a query's reduction order is the same in any batch.
KV_CHUNK_SIZE = 8 * BLOCK_SIZE
SCORE_STRIDE = 4 * KV_CHUNK_SIZE + CACHE_LINE_BYTES
MAX_QUERY_ROWS = 24  # in one task: with their scores they about fill the L1 cache


class KVCacheLayout(NamedTuple):
    address: int
    panel_bytes: int  # one block's keys, or values, for one head
    dtype_code: int
    num_kv_heads: int
    head_dim: int


@inline
def get_keys_address(kv_layout: KVCacheLayout, block: int, head: int) -> int:
    return kv_layout.address + (block * kv_layout.num_kv_heads + head) * 2 * kv_layout.panel_bytes


class AttentionArgs(NamedTuple):
    microkernel: GemmMicrokernel
    queries: MatrixView
    positions: Int32Ptr
    query_start_loc: Int32Ptr
    sequence_indices: Int32Ptr  # for each token
    block_table: Int32Ptr
    block_table_width: Int64Ptr  # a pointer, since it changes with each batch
    kv_layout: KVCacheLayout
    sliding_window: int
    scale: float
    soft_cap: float  # 0 if there is none
    sinks: int  # the address of an fp32 score for each query head, or 0
    tokens_per_task: int  # consecutive query tokens of one sequence
    head_stride: int  # bytes for a query or accumulator row in scratch
    zeros: int  # the address of PANEL_WIDTH zeros
    out: MatrixView


def get_scratch_bytes(num_rows: int, head_stride: int) -> int:
    """Each row has a query, an accumulator, scores, and a cache line for its running max and sum."""
    return num_rows * (2 * head_stride + SCORE_STRIDE + CACHE_LINE_BYTES)


@inline
def _update_online_softmax(
    scores: int,
    num_scores: int,
    visible_start: int,
    visible_end: int,
    scale: float,
    dtype_code: int,
    state: int,
) -> float:
    """Convert a row's scores to unnormalized probabilities in place, and update its running max and sum.

    Returns the accumulator's rescale factor, which is exactly 1 if all the scores are masked.
    """
    stats = as_float32_ptr(state)
    max_vector = splat(stats[0])
    for i in range(0, num_scores, LANES):
        x = load(scores, i) * scale
        if i < visible_start or i + LANES > visible_end:
            indices = to_float32(iota(i))
            x = where((indices >= visible_start) & (indices < visible_end), x, splat(-np.inf))
        store(scores, i, x)
        max_vector = maximum(x, max_vector)
    max_score, sum_exp = horizontal_max(max_vector), splat(0)
    for i in range(0, num_scores, LANES):
        x = exp(load(scores, i) - max_score)
        sum_exp = sum_exp + x
        store_partial(dtype_code, scores, i, i + LANES, x)
    rescale = extract_lane(exp(splat(stats[0] - max_score)), 0)
    stats[0], stats[1] = max_score, stats[1] * rescale + horizontal_sum(sum_exp)
    return rescale


def paged_attention(
    args_ptr: list[AttentionArgs], row_start: int, row_end: int, kv_head: int, scratch: int
) -> None:
    """Up to `tokens_per_task` tokens from `row_start`, for one KV head. Each GEMM row is a query head."""
    args = args_ptr[0]
    kv_layout, sequence = args.kv_layout, args.sequence_indices[row_start]
    if (row_start - args.query_start_loc[sequence]) % args.tokens_per_task:
        return
    num_tokens = min(args.tokens_per_task, args.query_start_loc[sequence + 1] - row_start)
    head_dim = kv_layout.head_dim
    stride = args.head_stride
    strip_stride = get_strip_stride_bytes(kv_layout.dtype_code, args.microkernel.strip_width)
    queries_per_kv_head = args.out.width // head_dim // kv_layout.num_kv_heads
    num_rows = num_tokens * queries_per_kv_head
    queries, accumulators, scores = scratch, scratch + num_rows * stride, scratch + 2 * num_rows * stride
    states = scores + num_rows * SCORE_STRIDE
    for row in range(num_rows):
        head = kv_head * queries_per_kv_head + row % queries_per_kv_head
        query = get_row_address(args.queries, row_start + row // queries_per_kv_head) + 4 * head_dim * head
        convert_row(query, head_dim, args.microkernel.activation_dtype_code, queries + row * stride)
        for i in range(0, (head_dim + PANEL_WIDTH - 1) & -PANEL_WIDTH, LANES):
            store(accumulators + row * stride, i, splat(0))
        stats = as_float32_ptr(states + row * CACHE_LINE_BYTES)
        stats[0], stats[1] = -3e38, 0
        if args.sinks:
            stats[0], stats[1] = as_float32_ptr(args.sinks)[head], 1

    position, table_offset = args.positions[row_start], sequence * args.block_table_width[0]
    # Positions ascend, with gaps where tokens without logits were pruned.
    seq_len = args.positions[row_start + num_tokens - 1] + 1
    scale = args.soft_cap if args.soft_cap else args.scale
    chunk_start = max(0, position + 1 - args.sliding_window) & -BLOCK_SIZE
    while chunk_start < seq_len:
        chunk_end = min(seq_len, (chunk_start & -KV_CHUNK_SIZE) + KV_CHUNK_SIZE)
        # Blocks are not contiguous, so each GEMM prefetches the panel that the next one reads.
        for block_start in range(chunk_start, chunk_end, BLOCK_SIZE):
            table_index = table_offset + block_start // BLOCK_SIZE
            keys = get_keys_address(kv_layout, args.block_table[table_index], kv_head)
            if block_start + BLOCK_SIZE < chunk_end:
                prefetch_address = get_keys_address(kv_layout, args.block_table[table_index + 1], kv_head)
            else:
                first_block = args.block_table[table_offset + chunk_start // BLOCK_SIZE]
                prefetch_address = get_keys_address(kv_layout, first_block, kv_head) + kv_layout.panel_bytes
            call_function_ptr(
                args.microkernel.function, queries, stride, num_rows,
                keys, strip_stride, PANEL_WIDTH, head_dim,
                args.zeros, 0, scores + 4 * (block_start - chunk_start), SCORE_STRIDE, prefetch_address,
            )  # fmt: skip
        for row in range(num_rows):
            if args.soft_cap:
                row_scores, factor = scores + row * SCORE_STRIDE, args.scale / args.soft_cap
                for i in range(0, chunk_end - chunk_start, LANES):
                    store(row_scores, i, tanh(load(row_scores, i) * factor))
            visible_end = args.positions[row_start + row // queries_per_kv_head] + 1 - chunk_start
            rescale = _update_online_softmax(
                scores + row * SCORE_STRIDE, chunk_end - chunk_start, visible_end - args.sliding_window,
                visible_end, scale, args.microkernel.activation_dtype_code, states + row * CACHE_LINE_BYTES,
            )  # fmt: skip
            for i in range(0, head_dim, LANES):
                store(accumulators + row * stride, i, load(accumulators + row * stride, i) * rescale)
        for block_start in range(chunk_start, chunk_end, BLOCK_SIZE):
            block = args.block_table[table_offset + block_start // BLOCK_SIZE]
            values = get_keys_address(kv_layout, block, kv_head) + kv_layout.panel_bytes
            next_position = min(block_start + BLOCK_SIZE, seq_len - 1)
            next_block = args.block_table[table_offset + next_position // BLOCK_SIZE]
            prefetch_address = get_keys_address(kv_layout, next_block, kv_head)
            prefetch_address += kv_layout.panel_bytes if block_start + BLOCK_SIZE < chunk_end else 0
            probs = scores + get_item_size(args.microkernel.activation_dtype_code) * (
                block_start - chunk_start
            )
            num_keys = min(BLOCK_SIZE, chunk_end - block_start)
            for column in range(0, head_dim, PANEL_WIDTH):
                column_index = get_panel_index(kv_layout.dtype_code, 0, column, head_dim)
                panel = values + get_item_size(kv_layout.dtype_code) * column_index
                accumulator = accumulators + 4 * column
                call_function_ptr(
                    args.microkernel.function, probs, SCORE_STRIDE, num_rows, panel, strip_stride, head_dim,
                    num_keys, accumulator, stride, accumulator, stride,
                    prefetch_address + column * BLOCK_SIZE * get_item_size(kv_layout.dtype_code),
                )  # fmt: skip
        chunk_start = chunk_end

    for row in range(num_rows):
        head = kv_head * queries_per_kv_head + row % queries_per_kv_head
        out_row = get_row_address(args.out, row_start + row // queries_per_kv_head)
        out = out_row + get_item_size(args.out.dtype_code) * head_dim * head
        inverse_sum = 1 / as_float32_ptr(states + row * CACHE_LINE_BYTES)[1]
        for i in range(0, head_dim, LANES):
            store_partial(
                args.out.dtype_code, out, i, head_dim, load(accumulators + row * stride, i) * inverse_sum
            )
