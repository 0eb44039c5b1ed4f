"""Q/K norm, rotary embedding and the KV cache write, in one pass over the fused QKV rows."""

import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.e4m3 import encode_fp8
from toolkit_kernels.gpu.kv_cache import KV_BLOCK_SIZE, get_kv_cache_offset, view_storage
from toolkit_kernels.gpu.pdl import get_pdl_options, wait_for_previous_kernel
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import AttentionShape, Rope

ELEMENTS_PER_PROGRAM = 2048  # 16 for each thread, so that stores to an FP8 cache are 16 bytes wide too


@triton.jit
def _load_paired(
    ptrs: tl.tensor, is_first: tl.tensor, is_second: tl.tensor, PAIR_OFFSET: tl.constexpr
) -> tl.tensor:
    """The other element of each rotated pair, or 0. Unlike a gather, two shifted loads are vectorized."""
    second = tl.load(ptrs + PAIR_OFFSET, mask=is_first, other=0.0).to(tl.float32)
    return second + tl.load(ptrs - PAIR_OFFSET, mask=is_second, other=0.0).to(tl.float32)


@triton.jit
def rope_and_store_kv_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    shifted_slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    kv_cache_ptr: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    PAIR_OFFSET: tl.constexpr,
    NORMALIZE_VALUES: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    NUM_QKV_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    wait_for_previous_kernel(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(shifted_slots_ptr + token) - 1
    position = tl.load(positions_ptr + token).to(tl.int64)
    offs_head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    d_mask, head_mask = offs_d < HEAD_DIM, offs_head < NUM_QKV_HEADS
    is_query, is_value = offs_head < NUM_HEADS, offs_head >= NUM_HEADS + NUM_KV_HEADS
    is_first, is_second = offs_d < NUM_PAIRS, (offs_d >= PAIR_OFFSET) & (offs_d < PAIR_OFFSET + NUM_PAIRS)

    x_ptrs = qkv_ptr + (token * NUM_QKV_HEADS + offs_head) * HEAD_DIM + offs_d
    x = tl.load(x_ptrs, mask=head_mask & d_mask, other=0.0).to(tl.float32)
    paired = _load_paired(x_ptrs, head_mask & is_first, head_mask & is_second, PAIR_OFFSET)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    values = x * rstd if NORMALIZE_VALUES else x
    if q_norm_ptr is not None:
        q_norm_ptrs, k_norm_ptrs = q_norm_ptr + offs_d, k_norm_ptr + offs_d
        x *= rstd * tl.where(is_query, tl.load(q_norm_ptrs, mask=d_mask), tl.load(k_norm_ptrs, mask=d_mask))
        paired *= rstd * tl.where(
            is_query,
            _load_paired(q_norm_ptrs, is_first, is_second, PAIR_OFFSET),
            _load_paired(k_norm_ptrs, is_first, is_second, PAIR_OFFSET),
        )
    cos_ptrs = cos_sin_ptr + position * 2 * NUM_PAIRS + offs_d
    cos = tl.load(cos_ptrs, mask=is_first, other=1.0) * tl.load(
        cos_ptrs - PAIR_OFFSET, mask=is_second, other=1.0
    )
    sin = tl.load(cos_ptrs + NUM_PAIRS - PAIR_OFFSET, mask=is_second, other=0.0)
    sin -= tl.load(cos_ptrs + NUM_PAIRS, mask=is_first, other=0.0)
    x = tl.where(is_value, values, x * cos + paired * sin)

    if kv_cache_ptr is not None:
        offsets = get_kv_cache_offset(
            slot // KV_BLOCK_SIZE, offs_head - NUM_HEADS, slot, NUM_KV_HEADS, HEAD_DIM
        )
        kv_mask = head_mask & d_mask & (tl.where(is_query, -1, slot) >= 0)  # a padding token's slot is -1
        IS_FP8: tl.constexpr = kv_cache_ptr.dtype.element_ty == tl.int8
        tl.store(kv_cache_ptr + offsets + offs_d, encode_fp8(x) if IS_FP8 else x, mask=kv_mask)
    if q_scale_ptr is not None:
        x *= tl.load(q_scale_ptr + position)
    tl.store(q_out_ptr + (token * NUM_HEADS + offs_head) * HEAD_DIM + offs_d, x, mask=is_query & d_mask)


def apply_rope_and_store_kv(
    batch: DeviceBatch,
    qkv: Tensor,
    shape: AttentionShape,
    rope: Rope,
    qk_norms: tuple[Tensor, Tensor] | None,
    eps: float,
    cache: Tensor | None,
    group_index: int,
    normalize_values: bool,
    settings: KernelSettings,
) -> Tensor:
    """Maps [num_tokens, (num_heads + 2 * num_kv_heads) * head_dim] to [num_tokens, num_heads * head_dim].

    With `num_kv_heads` of 0, there is no `cache`.
    """
    batch.check_group_index(group_index)
    queries = qkv.new_empty(len(qkv), shape.num_heads * shape.head_dim)
    block_d = triton.next_power_of_2(shape.head_dim)
    block_heads = max(1, min(16, ELEMENTS_PER_PROGRAM // block_d))
    rope_and_store_kv_kernel[len(qkv), triton.cdiv(shape.num_heads + 2 * shape.num_kv_heads, block_heads)](
        qkv,
        batch.positions,
        batch.shifted_slots[group_index],
        rope.cos_sin,
        rope.query_scale,
        *(qk_norms or (None, None)),
        queries,
        None if cache is None else view_storage(cache),
        eps,
        NUM_HEADS=shape.num_heads,
        NUM_KV_HEADS=shape.num_kv_heads,
        HEAD_DIM=shape.head_dim,
        NUM_PAIRS=rope.cos_sin.shape[1] // 2,
        PAIR_OFFSET=rope.get_pair_offset(),
        NORMALIZE_VALUES=normalize_values,
        BLOCK_D=block_d,
        BLOCK_HEADS=block_heads,
        enable_fp_fusion=True,
        maxnreg=128,  # without a limit, ptxas rounds the register count down and spills
        **get_pdl_options(batch.device, settings),
    )
    return queries
