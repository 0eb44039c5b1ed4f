"""One layer's KV cache, and its panels as tensors for the reference operations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from toolkit_kernels.cpu.attention import KVCacheLayout
from toolkit_kernels.cpu.formats import DTYPES, PANEL_WIDTH, VNNI_DTYPES
from toolkit_kernels.cpu.memory import ArenaAllocator, ByteArray, get_address
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape

# The microkernel reads PANEL_WIDTH columns of the last values, even if head_dim is smaller.
_PADDING_BYTES = 4 * PANEL_WIDTH


@dataclass(frozen=True)
class PagedKVCache:
    buffer: ByteArray
    num_blocks: int
    kv_layout: KVCacheLayout

    def view_blocks(self) -> ByteArray:
        """[num_blocks, bytes in a block]."""
        return self.buffer[:-_PADDING_BYTES].reshape(self.num_blocks, -1)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (panels[index].flatten(slots.ndim + 1) for panels, index in self._index_slots(slots))
        return keys, values

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for (panels, index), source in zip(self._index_slots(slots), (keys, values), strict=True):
            panels[index] = source.reshape(len(slots), *panels.shape[len(index) :]).to(panels.dtype)

    def _index_slots(self, slots: Tensor) -> list[tuple[Tensor, tuple[Tensor, ...]]]:
        """For the keys and for the values: a view with the token's dimensions first, and the slots' index."""
        kv_layout = self.kv_layout
        # A VNNI pair is two elements of one key, or one element of two tokens' values.
        vnni_factor = 2 if kv_layout.dtype_code in VNNI_DTYPES else 1
        elements = torch.from_numpy(self.view_blocks()).view(DTYPES[kv_layout.dtype_code])
        keys, values = elements.view(self.num_blocks, kv_layout.num_kv_heads, 2, -1).unbind(2)
        keys = keys.unflatten(2, (-1, BLOCK_SIZE, vnni_factor)).permute(0, 3, 1, 2, 4)
        values = values.unflatten(2, (-1, kv_layout.head_dim, vnni_factor)).permute(0, 2, 4, 1, 3)
        block_ids, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        return [
            (keys, (block_ids, offsets)),
            (values, (block_ids, offsets // vnni_factor, offsets % vnni_factor)),
        ]


def allocate_kv_cache(
    num_blocks: int, shape: AttentionShape, dtype_code: int, allocator: ArenaAllocator
) -> PagedKVCache:
    panel_bytes = BLOCK_SIZE * shape.head_dim * DTYPES[dtype_code].itemsize
    buffer = allocator.allocate(num_blocks * shape.num_kv_heads * 2 * panel_bytes + _PADDING_BYTES)
    kv_layout = KVCacheLayout(
        get_address(buffer), panel_bytes, dtype_code, shape.num_kv_heads, shape.head_dim
    )
    return PagedKVCache(buffer, num_blocks, kv_layout)
