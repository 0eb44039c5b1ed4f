"""The kernel that normalizes and rotates heads, and writes the KV cache."""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.attention import KVCacheLayout, get_keys_address
from toolkit_kernels.cpu.compiler import Float32Ptr, Int32Ptr, inline
from toolkit_kernels.cpu.formats import (
    BF16,
    CACHE_LINE_BYTES,
    FP16,
    FP32,
    PANEL_WIDTH,
    MatrixView,
    get_item_size,
    get_panel_index,
    get_row_address,
)
from toolkit_kernels.cpu.intrinsics import as_uint16_ptr, as_uint32_ptr
from toolkit_kernels.cpu.rowwise import convert_row, rms_norm
from toolkit_kernels.cpu.vectors import (
    LANES,
    load_partial,
    store_partial,
)
from toolkit_kernels.interface import BLOCK_SIZE


class RopeArgs(NamedTuple):
    qkv: MatrixView
    positions: Int32Ptr
    slot_mapping: Int32Ptr
    cos_sin: int
    num_pairs: int  # rotated in each head
    pair_offset: int
    has_query_scale: int
    query_scale: Float32Ptr
    query_norm: int  # 0 without QK norm
    key_norm: int
    value_norm: int
    eps: float
    kv_layout: KVCacheLayout  # at address 0 if `qkv` holds only queries
    out: MatrixView


@inline
def _store_key(kv_layout: KVCacheLayout, key: int, target: int, block_offset: int) -> None:
    if kv_layout.dtype_code == FP16:
        for i in range(kv_layout.head_dim):
            as_uint16_ptr(target)[i * PANEL_WIDTH + block_offset] = as_uint16_ptr(key)[i]
    else:
        for i in range(kv_layout.head_dim // 2 if kv_layout.dtype_code == BF16 else kv_layout.head_dim):
            as_uint32_ptr(target)[i * PANEL_WIDTH + block_offset] = as_uint32_ptr(key)[i]


def apply_rope_and_store_kv(
    args_ptr: list[RopeArgs], row_start: int, row_end: int, kv_head: int, scratch: int
) -> None:
    """Process one KV head and its query heads. `scratch` holds two heads in fp32."""
    args = args_ptr[0]
    kv_layout = args.kv_layout
    head_dim = kv_layout.head_dim
    num_pairs, pair_offset = args.num_pairs, args.pair_offset
    num_heads = args.out.width // kv_layout.head_dim
    queries_per_kv_head = num_heads // kv_layout.num_kv_heads
    converted = scratch + 4 * head_dim + CACHE_LINE_BYTES
    for token in range(row_start, row_end):
        cos_sin = args.cos_sin + 8 * num_pairs * args.positions[token]
        for index_in_group in range(queries_per_kv_head + (kv_layout.address != 0)):
            is_key = index_in_group == queries_per_kv_head
            head = num_heads + kv_head if is_key else kv_head * queries_per_kv_head + index_in_group
            x = get_row_address(args.qkv, token) + 4 * head_dim * head
            if args.query_norm:
                rms_norm(x, head_dim, args.key_norm if is_key else args.query_norm, args.eps, scratch)
                x = scratch
            dtype_code, target = (
                (kv_layout.dtype_code, converted)
                if is_key
                else (FP32, get_row_address(args.out, token) + 4 * head_dim * head)
            )
            scale = (
                args.query_scale[args.positions[token]]
                if args.has_query_scale and not is_key
                else np.float32(1)
            )
            if 2 * num_pairs < head_dim:  # for the elements that are not rotated
                for i in range(0, head_dim, LANES):
                    store_partial(dtype_code, target, i, head_dim, load_partial(x, i, head_dim) * scale)
            pair_end = pair_offset + num_pairs
            for i in range(0, num_pairs, LANES):
                x1, x2 = load_partial(x, i, num_pairs), load_partial(x, pair_offset + i, pair_end)
                cos = load_partial(cos_sin, i, num_pairs)
                sin = load_partial(cos_sin, num_pairs + i, 2 * num_pairs)
                store_partial(dtype_code, target, i, num_pairs, (x1 * cos - x2 * sin) * scale)
                store_partial(dtype_code, target, pair_offset + i, pair_end, (x2 * cos + x1 * sin) * scale)
        if not kv_layout.address:
            continue
        keys = get_keys_address(kv_layout, args.slot_mapping[token] // BLOCK_SIZE, kv_head)
        block_offset = args.slot_mapping[token] % BLOCK_SIZE
        _store_key(kv_layout, converted, keys, block_offset)
        value_head = num_heads + kv_layout.num_kv_heads + kv_head
        value = get_row_address(args.qkv, token) + 4 * head_dim * value_head
        if args.value_norm:
            rms_norm(value, head_dim, args.value_norm, args.eps, scratch)
            value = scratch
        value_index = get_panel_index(kv_layout.dtype_code, block_offset, 0, head_dim)
        target = keys + kv_layout.panel_bytes + get_item_size(kv_layout.dtype_code) * value_index
        convert_row(
            value, head_dim, kv_layout.dtype_code, converted if kv_layout.dtype_code == BF16 else target
        )
        if kv_layout.dtype_code == BF16:  # the other half of each VNNI pair belongs to another token
            for i in range(head_dim):
                as_uint16_ptr(target)[2 * i] = as_uint16_ptr(converted)[i]
