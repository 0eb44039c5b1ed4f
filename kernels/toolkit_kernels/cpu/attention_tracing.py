"""Appends the RoPE and attention kernels to a trace."""

import math

import numpy as np
from torch import Tensor

from toolkit_kernels.cpu import attention
from toolkit_kernels.cpu.formats import CACHE_LINE_BYTES, FP32, PANEL_WIDTH, get_row_stride
from toolkit_kernels.cpu.kv_cache import PagedKVCache
from toolkit_kernels.cpu.microkernel import get_microkernel
from toolkit_kernels.cpu.rope import RopeArgs, apply_rope_and_store_kv
from toolkit_kernels.cpu.rowwise_tracing import ROWS_PER_TASK
from toolkit_kernels.cpu.trace import TracedActivations
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape, Rope, SoftmaxOptions

_NO_WINDOW = 1 << 40


def add_rope(
    qkv: TracedActivations,
    shape: AttentionShape,
    rope: Rope,
    norms: tuple[Tensor | None, ...],
    eps: float,
    cache: PagedKVCache | None = None,
    group_index: int = 0,
) -> TracedActivations:
    """`norms` are the weights for Q, K and V heads. Without `cache`, `qkv` holds only the queries."""
    trace, head_dim = qkv.trace, shape.head_dim
    num_pairs, pair_offset = rope.cos_sin.shape[1] // 2, rope.get_pair_offset()
    if not num_pairs <= pair_offset <= head_dim - num_pairs:
        raise ValueError(f"{num_pairs} RoPE pairs at offset {pair_offset} do not fit head_dim={head_dim}.")
    if cache is None:
        num_heads, slot_mapping = shape.num_heads, 0
        kv_layout = attention.KVCacheLayout(0, 0, FP32, shape.num_kv_heads, head_dim)
    else:
        trace.program.keep_alive(cache.buffer)
        num_heads, kv_layout = shape.num_heads + 2 * shape.num_kv_heads, cache.kv_layout
        slot_mapping = trace.get_field_address(
            "slot_mapping", group_index, below=cache.num_blocks * BLOCK_SIZE
        )
    query_norm, key_norm, value_norm = (
        0 if norm is None else trace.get_fp32_address(norm, head_dim) for norm in norms
    )
    out = trace.allocate_activations(trace.num_tokens, shape.num_heads * head_dim, FP32)
    num_positions = len(rope.cos_sin)
    arguments = RopeArgs(
        qkv=qkv.require_fp32(num_heads * head_dim),
        positions=trace.get_field_address("positions", below=num_positions),
        slot_mapping=slot_mapping,
        cos_sin=trace.get_fp32_address(rope.cos_sin, 2 * num_pairs),
        num_pairs=num_pairs,
        pair_offset=pair_offset,
        has_query_scale=rope.query_scale is not None,
        query_scale=0
        if rope.query_scale is None
        else trace.get_fp32_address(rope.query_scale, num_positions),
        query_norm=query_norm,
        key_norm=key_norm,
        value_norm=value_norm,
        eps=float(eps),
        kv_layout=kv_layout,
        out=out.view,
    )
    trace.program.add_operation(
        apply_rope_and_store_kv,
        arguments,
        out.count.current,
        ROWS_PER_TASK,
        shape.num_kv_heads,
        8 * head_dim + CACHE_LINE_BYTES,
        name="rope_write",
    )
    return out


def add_attention(
    isa: str,
    queries: TracedActivations,
    shape: AttentionShape,
    cache: PagedKVCache,
    sliding_window: int | None,
    group_index: int,
    softmax: SoftmaxOptions,
    dtype_code: int,
) -> TracedActivations:
    trace = queries.trace
    out = trace.allocate_activations(trace.num_tokens, shape.num_heads * shape.head_dim, dtype_code)
    queries_per_kv_head = shape.num_heads // shape.num_kv_heads
    head_stride = get_row_stride(shape.head_dim, FP32)
    tokens_per_task = max(1, attention.MAX_QUERY_ROWS // queries_per_kv_head)
    trace.program.keep_alive(cache.buffer)
    arguments = attention.AttentionArgs(
        microkernel=get_microkernel(isa, cache.kv_layout.dtype_code),
        queries=queries.require_fp32(out.view.width),
        positions=trace.get_field_address("positions"),
        query_start_loc=trace.get_field_address("query_start_loc"),
        sequence_indices=trace.get_field_address("sequence_indices"),
        block_table=trace.get_field_address("block_tables", group_index, below=cache.num_blocks),
        block_table_width=trace.program.keep_alive(trace.block_table_width),
        kv_layout=cache.kv_layout,
        sliding_window=sliding_window or _NO_WINDOW,
        scale=1 / math.sqrt(shape.head_dim) if softmax.scale is None else float(softmax.scale),
        soft_cap=float(softmax.soft_cap or 0),
        sinks=0 if softmax.sinks is None else trace.get_fp32_address(softmax.sinks, shape.num_heads),
        tokens_per_task=tokens_per_task,
        head_stride=head_stride,
        zeros=trace.program.keep_alive(np.zeros(PANEL_WIDTH, np.float32)),
        out=out.view,
    )
    scratch_bytes = attention.get_scratch_bytes(tokens_per_task * queries_per_kv_head, head_stride)
    trace.program.add_operation(
        attention.paged_attention,
        arguments,
        out.count.current,
        1,
        shape.num_kv_heads,
        scratch_bytes,
        name="attend",
    )
    return out
