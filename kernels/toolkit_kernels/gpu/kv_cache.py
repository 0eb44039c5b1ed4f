"""The KV cache layout: [num_blocks, 2 * num_kv_heads, BLOCK_SIZE, head_dim], with the key heads first.

An FP8 cache holds e4m3 values with no scale, so magnitudes above 448 saturate.
"""

import torch
import triton
import triton.language as tl

from toolkit_kernels.gpu.e4m3 import FP8_DTYPE, FP8_MAX
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape

KV_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


def allocate_kv_cache(
    num_blocks: int, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.empty(
        num_blocks, 2 * shape.num_kv_heads, BLOCK_SIZE, shape.head_dim, dtype=dtype, device=device
    )


def view_storage(cache: torch.Tensor) -> torch.Tensor:
    """FP8 as int8: Triton has no e4m3 type before sm_89, and few of PyTorch's operations accept one."""
    return cache.view(torch.int8) if cache.dtype == FP8_DTYPE else cache


def read_kv_cache(cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    heads = view_storage(cache)[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE]
    keys, values = heads.view(cache.dtype).chunk(2, dim=-2)
    return keys, values


def write_kv_cache(
    cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> None:
    """A graph cannot drop padding tokens, whose slot is -1, so they repeat the first token's write.

    If that is padding too, as in a warm-up run, slot 0 is rewritten with its own contents.
    """
    token_indices = torch.arange(len(slots), device=slots.device) * (slots >= 0)
    slots, heads = slots[token_indices], torch.cat([keys, values], dim=1)[token_indices]
    if cache.dtype == FP8_DTYPE:
        cache, heads = (
            view_storage(cache),
            view_storage(heads.clamp(-FP8_MAX.value, FP8_MAX.value).to(FP8_DTYPE)),
        )
    block_ids, offsets = slots.clamp(min=0) // BLOCK_SIZE, slots.clamp(min=0) % BLOCK_SIZE
    cache[block_ids, :, offsets] = torch.where(slots[:, None, None] >= 0, heads, cache[block_ids, :, offsets])


@triton.jit
def get_kv_cache_offset(
    block_id: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """The int64 offset of a head's first element. `position` may be a slot, which has the same remainder."""
    return (
        block_id.to(tl.int64) * (2 * NUM_KV_HEADS * KV_BLOCK_SIZE * HEAD_DIM)
        + (head * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE) * HEAD_DIM
    )
