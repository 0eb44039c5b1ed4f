"""Runs an attention layer on the CPU kernels, if its mask is causal or a sliding window."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from toolkit_kernels.interface import AttentionShape, BatchLimits, KernelBackend, SoftmaxOptions

if TYPE_CHECKING:
    from toolkit_kernels.cpu.eager_attention import EagerAttentionFactory

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key indices


class KernelAttentionLayer:
    """A layer's KV cache in the kernels' layout, and the function that attends over it."""

    def __init__(
        self,
        factory: "EagerAttentionFactory",
        num_blocks: int,
        shape: AttentionShape,
        sliding_window: int,
        softmax: SoftmaxOptions,
    ) -> None:
        self._kernels = factory.kernels
        self._cache = factory.kernels.allocate_kv_cache(num_blocks, shape)
        self.attend = factory.create_attention(shape, self._cache, sliding_window, softmax)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._kernels.copy_blocks([self._cache], np.array(sources), np.array(targets))


def create_kernel_factory(kernels: KernelBackend, limits: BatchLimits) -> "EagerAttentionFactory":
    """Imports Numba, which a GPU host does not need."""
    from toolkit_kernels.cpu import NumbaKernels
    from toolkit_kernels.cpu.eager_attention import EagerAttentionFactory

    assert isinstance(kernels, NumbaKernels)
    return EagerAttentionFactory(kernels, limits)


def find_attention_shape(queries: Tensor, keys: Tensor, values: Tensor) -> AttentionShape | None:
    """Each tensor is [tokens, heads, head dimension]. None if the kernels' cache cannot hold the heads."""
    _, num_kv_heads, head_dim = keys.shape
    is_supported = keys.shape == values.shape and head_dim % 2 == 0
    return AttentionShape(queries.shape[1], num_kv_heads, head_dim) if is_supported else None


def find_sliding_window(is_attended: MaskFunction, num_positions: int) -> int | None:
    """The window's length, which is `num_positions` for a causal mask; None for any other mask."""
    keys = torch.arange(num_positions)[None, None, None, :]
    zero = torch.zeros_like(keys[..., :1])

    def evaluate_mask(queries: Tensor) -> Tensor:
        return is_attended(zero, zero, queries, keys) & (keys <= queries)

    window = int(evaluate_mask(keys[..., -1:]).sum())
    # A chunked mask gives adjacent queries different counts, or restarts at the first query past the window.
    positions = [0, window - 1, window, num_positions // 2, num_positions - 2, num_positions - 1]
    queries = torch.tensor(positions).clamp(0, num_positions - 1)[None, None, :, None]
    expected = (keys <= queries) & (keys > queries - window)
    return window if window and torch.equal(evaluate_mask(queries), expected) else None
