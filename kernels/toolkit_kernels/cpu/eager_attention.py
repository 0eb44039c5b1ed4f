"""Paged attention as a function of tensors, for models that PyTorch runs one operation at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from toolkit_kernels.cpu.attention_tracing import add_attention, add_rope
from toolkit_kernels.cpu.backend import NumbaKernels
from toolkit_kernels.cpu.formats import FP32
from toolkit_kernels.cpu.kv_cache import PagedKVCache
from toolkit_kernels.cpu.program import Program
from toolkit_kernels.cpu.trace import ForwardTrace
from toolkit_kernels.interface import (
    BLOCK_SIZE,
    AttentionShape,
    BatchLimits,
    ForwardBatch,
    Rope,
    SoftmaxOptions,
)


class EagerAttentionFactory:
    """All its functions share their buffers and the loaded batch, so only one thread may call them."""

    def __init__(self, kernels: NumbaKernels, limits: BatchLimits) -> None:
        self.kernels = kernels
        self.max_positions = limits.max_blocks_per_seq * BLOCK_SIZE
        self._trace = ForwardTrace(kernels.pool, kernels.allocator, limits)

    def load_batch(self, batch: ForwardBatch) -> None:
        self._trace.load(batch)

    def create_attention(
        self, shape: AttentionShape, cache: PagedKVCache, sliding_window: int | None, softmax: SoftmaxOptions
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From the loaded batch's queries, keys and values to its outputs, each [tokens, heads, head_dim].

        The function first stores the keys and values in `cache`.
        """
        kernels, trace = self.kernels, self._trace
        program = trace.program = Program(kernels.pool, kernels.allocator)
        num_heads = shape.num_heads + 2 * shape.num_kv_heads
        qkv = trace.allocate_activations(trace.num_tokens, num_heads * shape.head_dim, FP32)
        no_rope = Rope(torch.empty(self.max_positions, 0))  # the model has applied its own
        queries = add_rope(qkv, shape, no_rope, (None, None, None), 0, cache)
        outputs = add_attention(kernels.tile, queries, shape, cache, sliding_window, 0, softmax, FP32)
        # Views only: once the activations are dropped, the next layer reuses their buffers.
        input_heads, output_heads = (
            x.view_rows(trace.num_tokens.max_count).unflatten(1, (-1, shape.head_dim)) for x in (qkv, outputs)
        )
        inputs = input_heads.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            num_tokens = len(queries)
            for buffer, heads in zip(inputs, (queries, keys, values), strict=True):
                buffer[:num_tokens].copy_(heads)
            program.run()
            return output_heads[:num_tokens].to(
                queries.dtype, copy=True, memory_format=torch.contiguous_format
            )

        return attend
