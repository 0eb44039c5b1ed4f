"""The base class of every backend: an operation that it does not override runs the PyTorch reference."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.arrays import Ints
from toolkit_kernels.experts import ExpertMatrices, ExpertWeights, Routing
from toolkit_kernels.interface import (
    BLOCK_SIZE,
    AttentionShape,
    DeferredLogits,
    KernelBackend,
    PackedExperts,
    Rope,
    SoftmaxOptions,
    Weight,
)
from toolkit_kernels.recurrent import DeltaNetShape, DeltaNetWeights, RecurrentCache
from toolkit_kernels.reference import attention, delta_net, operations, sampling
from toolkit_kernels.reference.batch import BatchTensors
from toolkit_kernels.reference.experts import mixture_of_experts
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata


class ReferenceFallback[Activations, PackedWeight, KVCache, DeviceBatch](
    KernelBackend[Activations, PackedWeight, KVCache, DeviceBatch]
):
    """The abstract methods convert a backend's own layouts to tensors.

    `view_batch` and `view_activations` give the current step's values, so they are called only inside the
    functions that run at each step.
    """

    @abstractmethod
    def view_batch(self, batch: DeviceBatch) -> BatchTensors: ...

    @abstractmethod
    def view_activations(self, x: Activations) -> Tensor:
        """[T, width]. The view of a residual shares its memory."""

    @abstractmethod
    def unpack_weight(self, weight: PackedWeight) -> Weight:
        """Dense values and bias, in the dtype of `view_activations`."""

    @abstractmethod
    def read_kv_cache(self, cache: KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [*slots.shape, G, D]."""

    @abstractmethod
    def write_kv_cache(self, cache: KVCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store keys and values [T, G, D] at `BatchTensors.get_slot_mapping`'s slots."""

    def pack_experts(self, experts: ExpertWeights) -> PackedExperts:
        def move_to_device(matrices: ExpertMatrices) -> ExpertMatrices:
            bias = None if matrices.bias is None else matrices.bias.to(self.device, self.dtype)
            if matrices.scales is None:
                return ExpertMatrices(matrices.values.to(self.device, self.dtype), bias)
            return ExpertMatrices(matrices.values.to(self.device), bias, matrices.scales.to(self.device))

        return ExpertWeights(move_to_device(experts.gate_up), move_to_device(experts.down))

    def get_packed_expert_bytes(self, experts: ExpertWeights) -> int:
        return sum(
            matrices.values.numel() * self.dtype.itemsize
            if matrices.scales is None
            else matrices.values.nbytes + matrices.scales.nbytes
            for matrices in (experts.gate_up, experts.down)
        )

    def copy_blocks(self, caches: Sequence[KVCache], sources: Ints, targets: Ints) -> None:
        offsets = torch.arange(BLOCK_SIZE, device=self.device)
        source_slots, target_slots = (
            (torch.tensor(block_ids, device=self.device)[:, None] * BLOCK_SIZE + offsets).flatten()
            for block_ids in (sources, targets)
        )
        for cache in caches:
            self.write_kv_cache(cache, target_slots, *self.read_kv_cache(cache, source_slots))

    def embed(self, batch: DeviceBatch, weight: PackedWeight) -> Activations:
        table = self.unpack_weight(weight).values

        def embed() -> Tensor:
            return table[self.view_batch(batch).input_ids]

        return self.run_reference(embed, batch=batch)

    def fused_add_rms_norm(
        self, update: Activations | None, residual: Activations, weight: Tensor, eps: float
    ) -> Activations:
        inputs = (residual,) if update is None else (residual, update)
        return self.run_reference(partial(operations.fused_add_rms_norm, weight=weight, eps=eps), *inputs)

    def linear(self, x: Activations, weight: PackedWeight) -> Activations:
        return self.run_reference(partial(operations.linear, weight=self.unpack_weight(weight)), x)

    def apply_rope_and_store_kv(
        self,
        batch: DeviceBatch,
        qkv: Activations,
        shape: AttentionShape,
        rope: Rope,
        qk_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: KVCache,
        group_index: int = 0,
        normalize_values: bool = False,
    ) -> Activations:
        def apply_rope_and_store_kv(x: Tensor) -> Tensor:
            tensors = self.view_batch(batch)
            queries, keys, values = operations.apply_rope(
                x, tensors.positions, shape, rope, qk_norms, eps, normalize_values
            )
            self.write_kv_cache(cache, tensors.get_slot_mapping(group_index), keys, values)
            return queries

        return self.run_reference(apply_rope_and_store_kv, qkv)

    def apply_rope_to_queries(
        self,
        batch: DeviceBatch,
        queries: Activations,
        shape: AttentionShape,
        rope: Rope,
        query_norm: Tensor,
        eps: float,
    ) -> Activations:
        def apply_rope_to_queries(x: Tensor) -> Tensor:
            positions = self.view_batch(batch).positions
            return operations.apply_rope_to_queries(x, positions, shape, rope, query_norm, eps)

        return self.run_reference(apply_rope_to_queries, queries)

    def paged_attention(
        self,
        batch: DeviceBatch,
        queries: Activations,
        shape: AttentionShape,
        cache: KVCache,
        sliding_window: int | None,
        group_index: int = 0,
        softmax: SoftmaxOptions | None = None,
    ) -> Activations:
        def paged_attention(x: Tensor) -> Tensor:
            tensors, read_kv = self.view_batch(batch), partial(self.read_kv_cache, cache)
            return attention.paged_attention(tensors, x, shape, read_kv, sliding_window, group_index, softmax)

        return self.run_reference(paged_attention, queries)

    def silu_and_mul(self, gate_up: Activations) -> Activations:
        return self.run_reference(operations.silu_and_mul, gate_up)

    def gated_activation(
        self, gate: Activations, up: Activations, activation: GatedActivation, width: int, up_offset: int = 0
    ) -> Activations:
        def gated_activation(gate_rows: Tensor, up_rows: Tensor) -> Tensor:
            up_columns = up_rows[:, up_offset : up_offset + width]
            return operations.gated_activation(gate_rows[:, :width], up_columns, activation)

        return self.run_reference(gated_activation, gate, up)

    def multiply(self, x: Activations, factor: float) -> Activations:
        return self.run_reference(partial(torch.mul, other=factor), x)

    def rms_norm_add(
        self, x: Activations, weight: Tensor, eps: float, addend: Activations | None, factor: float = 1.0
    ) -> Activations:
        function = partial(operations.rms_norm_add, weight=weight, eps=eps, factor=factor)
        return self.run_reference(function, *((x,) if addend is None else (x, addend)))

    def mixture_of_experts(
        self,
        batch: DeviceBatch,
        x: Activations,
        router_logits: Activations,
        experts: PackedExperts,
        routing: Routing,
        activation: GatedActivation,
    ) -> Activations:
        def apply_experts(rows: Tensor, logits: Tensor) -> Tensor:
            use_static_shapes = self.view_batch(batch).query_ranges is None
            return mixture_of_experts(rows, logits, experts, routing, activation, use_static_shapes)

        return self.run_reference(apply_experts, x, router_logits)

    def gated_delta_net(
        self,
        batch: DeviceBatch,
        qkvz: Activations,
        beta_decay: Activations,
        shape: DeltaNetShape,
        weights: DeltaNetWeights,
        cache: RecurrentCache,
    ) -> Activations:
        def gated_delta_net(qkvz_rows: Tensor, beta_decay_rows: Tensor) -> Tensor:
            tensors = self.view_batch(batch)
            tasks, use_static_shapes = tensors.get_recurrent_tasks(), tensors.query_ranges is None
            return delta_net.gated_delta_net(
                qkvz_rows, beta_decay_rows, tasks, shape, weights, cache, use_static_shapes
            )

        return self.run_reference(gated_delta_net, qkvz, beta_decay)

    def compute_logits(self, batch: DeviceBatch, x: Activations, weight: PackedWeight) -> DeferredLogits:
        lm_head = self.unpack_weight(weight)

        def get_logits(num_logits: int) -> Tensor:
            logits_indices = self.view_batch(batch).logits_indices[:num_logits]
            return operations.linear(self.view_activations(x)[logits_indices], lm_head)

        return get_logits

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        return sampling.sample(logits, metadata)
