"""Tile sizes of the attention kernel: the largest that the compiler fits in registers and shared memory."""

from typing import NamedTuple

import torch
import triton

from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import AttentionShape

MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts
# Smaller batches are mostly decode, which fills few rows of a tile and needs two programs on each SM.
MIN_PREFILL_TOKENS = 513
MAX_HEAD_DIM = 512

type Tile = tuple[int, int, int, int]  # the maximum block_m, then block_n, num_warps and num_stages
DECODE, PREFILL, INVARIANT = range(3)  # batch invariance needs registers for a second accumulator
# By block_d, and then by mode. Hopper's `wgmma` takes 64 rows, and multiplies keys from shared memory.
HOPPER_TILES: dict[int, tuple[Tile, Tile, Tile]] = {
    64: ((64, 64, 4, 5), (128, 128, 8, 5), (64, 64, 4, 5)),
    128: ((64, 64, 4, 5), (128, 128, 8, 5), (64, 32, 4, 7)),
    256: ((32, 32, 4, 5), (128, 32, 8, 5), (32, 32, 8, 5)),
    512: ((16, 16, 4, 5), (64, 32, 8, 3), (16, 16, 8, 5)),
}
# Other GPUs hold the queries and a key tile in registers, and may have only 99 KiB of shared memory.
OTHER_TILES: dict[int, tuple[Tile, Tile, Tile]] = {
    64: ((64, 64, 4, 5), (128, 64, 8, 5), (64, 32, 4, 7)),
    128: ((64, 32, 4, 5), (128, 32, 8, 5), (64, 16, 4, 7)),
    256: ((16, 16, 4, 5), (64, 16, 4, 5), (16, 16, 4, 5)),
    512: ((16, 16, 4, 5), (32, 16, 4, 5), (16, 16, 8, 5)),
}


class AttentionConfig(NamedTuple):
    """A tile has a row for each query token and each query head of one KV head."""

    query_tile_size: int  # tokens
    block_m: int  # rows
    block_n: int  # keys
    block_d: int
    num_warps: int
    num_stages: int  # the block table's loads take half of the stages, so 5 prefetches two key tiles


def select_attention_config(
    num_tokens: int, shape: AttentionShape, dtype: torch.dtype, capability: int, settings: KernelSettings
) -> AttentionConfig:
    """With `batch_invariant`, only query_tile_size depends on num_tokens, so one kernel runs every batch."""
    if shape.head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"head_dim is {shape.head_dim}, but the Triton kernels support at most {MAX_HEAD_DIM}."
        )
    block_d = max(MIN_DOT_SIZE, triton.next_power_of_2(shape.head_dim))
    is_prefill = num_tokens >= MIN_PREFILL_TOKENS and not settings.plain_kernels
    # An FP8 cache is converted in registers, which Hopper's prefill tiles for large heads cannot spare.
    is_prefill &= not (settings.kv_cache_dtype == "fp8" and capability == 90 and block_d >= 256)
    mode = INVARIANT if settings.batch_invariant else PREFILL if is_prefill else DECODE
    block_m, block_n, num_warps, num_stages = _select_tile(block_d, dtype, capability, mode)
    queries_per_kv = shape.num_heads // shape.num_kv_heads
    query_tile_size = max(1, min(num_tokens, block_m // queries_per_kv))
    if not settings.batch_invariant:
        block_m = MIN_DOT_SIZE
    block_m = max(block_m, triton.next_power_of_2(query_tile_size * queries_per_kv))
    return AttentionConfig(query_tile_size, block_m, block_n, block_d, num_warps, num_stages)


def _select_tile(block_d: int, dtype: torch.dtype, capability: int, mode: int) -> Tile:
    if dtype == torch.float32:  # multiplied without tensor cores, which takes many registers
        return 16, max(MIN_DOT_SIZE, min(64, 2048 // block_d)), 4, 5 if block_d <= 128 else 1
    return (HOPPER_TILES if capability == 90 else OTHER_TILES)[max(64, block_d)][mode]
