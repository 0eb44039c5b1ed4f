"""What a layer needs of the KV cache."""

from dataclasses import dataclass

import torch

from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape


@dataclass(frozen=True)
class KVCacheSpec:
    attention_shape: AttentionShape
    sliding_window: int | None  # None is full attention


@dataclass(frozen=True)
class KVCacheGroup:
    """The layers with one KVCacheSpec. They share a block table and a pool of block ids."""

    spec: KVCacheSpec
    num_layers: int

    def get_block_bytes(self, dtype: torch.dtype) -> int:
        """The size of one block's keys and values, over all the group's layers."""
        shape = self.spec.attention_shape
        return self.num_layers * 2 * BLOCK_SIZE * shape.num_kv_heads * shape.head_dim * dtype.itemsize
