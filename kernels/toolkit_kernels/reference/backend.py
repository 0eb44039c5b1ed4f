"""The backend that overrides no operation, so that each runs its PyTorch reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from toolkit_kernels.interface import (
    BLOCK_SIZE,
    AttentionShape,
    BatchLimits,
    DeferredLogits,
    ForwardBatch,
    Weight,
)
from toolkit_kernels.reference.batch import EagerBatch
from toolkit_kernels.reference.fallback import ReferenceFallback
from toolkit_kernels.reference.operations import dequantize


class TorchKernels(ReferenceFallback[Tensor, Weight, Tensor, EagerBatch]):
    """A KV cache is [2, slots, G, D]: the keys, then the values."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def pack_weight(self, weight: Weight) -> Weight:
        bias = None if weight.bias is None else weight.bias.to(self.device, self.dtype)
        return Weight(dequantize(weight).to(self.device, self.dtype), bias)

    def get_packed_bytes(self, weight: Weight) -> int:
        return weight.values.numel() * self.dtype.itemsize

    def allocate_kv_cache(self, num_blocks: int, shape: AttentionShape) -> Tensor:
        size = 2, num_blocks * BLOCK_SIZE, shape.num_kv_heads, shape.head_dim
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def capture_forward(
        self, forward: Callable[[EagerBatch], DeferredLogits], limits: BatchLimits
    ) -> Callable[[ForwardBatch], Tensor]:
        return lambda batch: forward(self.prepare_batch(batch))(len(batch.logits_indices))

    def prepare_batch(self, batch: ForwardBatch) -> EagerBatch:
        """A batch on the device, for calling operations one at a time."""
        return EagerBatch(batch, self.device)

    def run_reference(
        self, function: Callable[..., Tensor], *inputs: Tensor, batch: EagerBatch | None = None
    ) -> Tensor:
        return function(*inputs)

    def view_batch(self, batch: EagerBatch) -> EagerBatch:
        return batch

    def view_activations(self, x: Tensor) -> Tensor:
        return x

    def unpack_weight(self, weight: Weight) -> Weight:
        return weight

    def read_kv_cache(self, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return cache[0, slots], cache[1, slots]

    def write_kv_cache(self, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        cache[0, slots], cache[1, slots] = keys, values
