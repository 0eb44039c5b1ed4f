"""The Triton backend's attention and KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from toolkit_kernels.arrays import Ints
from toolkit_kernels.gpu.attention import paged_attention
from toolkit_kernels.gpu.attention_plan import SplitKVPlanner
from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.kv_cache import (
    FP8_DTYPE,
    allocate_kv_cache,
    read_kv_cache,
    view_storage,
    write_kv_cache,
)
from toolkit_kernels.gpu.rope import apply_rope_and_store_kv
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import AttentionShape, Rope, SoftmaxOptions, Weight
from toolkit_kernels.reference.fallback import ReferenceFallback


class AttentionOperations(ReferenceFallback[Tensor, Weight | Fp8Weight, Tensor, DeviceBatch]):
    runtime: Device
    settings: KernelSettings
    _attention_shapes: list[AttentionShape]

    read_kv_cache = staticmethod(read_kv_cache)
    write_kv_cache = staticmethod(write_kv_cache)

    @property
    def kv_cache_dtype(self) -> torch.dtype:
        return FP8_DTYPE if self.settings.kv_cache_dtype == "fp8" else self.dtype

    def allocate_kv_cache(self, num_blocks: int, shape: AttentionShape) -> Tensor:
        # Attention is planned on the host before the forward pass, so its shapes must be known in advance.
        if shape not in self._attention_shapes:
            self._attention_shapes.append(shape)
        return allocate_kv_cache(num_blocks, shape, self.kv_cache_dtype, self.device)

    def create_attention_planners(self, num_tokens: int) -> dict[AttentionShape, SplitKVPlanner]:
        num_sms, capability = self.runtime.num_sms, self.runtime.capability
        return {
            shape: SplitKVPlanner.create(num_tokens, shape, self.dtype, num_sms, capability, self.settings)
            for shape in self._attention_shapes
        }

    def copy_blocks(self, caches: Sequence[Tensor], sources: Ints, targets: Ints) -> None:
        if not len(sources):
            return
        with self.runtime.activate():
            # A copy from pageable memory would wait for the step in flight.
            host_ids = self.runtime.allocate_pinned_buffer(2 * len(sources))
            host_ids.numpy()[:] = [*sources, *targets]
            source_ids, target_ids = host_ids.to(self.device, non_blocking=True).long().chunk(2)
            for cache in map(view_storage, caches):
                cache.index_copy_(0, target_ids, cache.index_select(0, source_ids))

    def apply_rope_and_store_kv(
        self,
        batch: DeviceBatch,
        qkv: Tensor,
        shape: AttentionShape,
        rope: Rope,
        qk_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: Tensor,
        group_index: int = 0,
        normalize_values: bool = False,
    ) -> Tensor:
        return apply_rope_and_store_kv(
            batch, qkv, shape, rope, qk_norms, eps, cache, group_index, normalize_values, self.settings
        )

    def apply_rope_to_queries(
        self,
        batch: DeviceBatch,
        queries: Tensor,
        shape: AttentionShape,
        rope: Rope,
        query_norm: Tensor,
        eps: float,
    ) -> Tensor:
        query_shape, norms = replace(shape, num_kv_heads=0), (query_norm, query_norm)
        return apply_rope_and_store_kv(
            batch, queries, query_shape, rope, norms, eps, None, 0, False, self.settings
        )

    def paged_attention(
        self,
        batch: DeviceBatch,
        queries: Tensor,
        shape: AttentionShape,
        cache: Tensor,
        sliding_window: int | None,
        group_index: int = 0,
        softmax: SoftmaxOptions | None = None,
    ) -> Tensor:
        return paged_attention(
            batch,
            queries,
            shape,
            cache,
            sliding_window,
            group_index,
            self.settings,
            softmax or SoftmaxOptions(),
        )
