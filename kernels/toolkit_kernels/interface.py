"""The operations of a kernel backend, and the data that they take.

Shapes: T tokens in the batch, S sequences, L rows of logits, C KV cache groups, W blocks in a block table,
H query heads, G KV heads, D the head dimension.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit_kernels.activation import SWIGLU, GatedActivation
from toolkit_kernels.arrays import Ints
from toolkit_kernels.experts import ExpertWeights, Routing
from toolkit_kernels.recurrent import DeltaNetShape, DeltaNetWeights, RecurrentCache
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata

BLOCK_SIZE = 32  # tokens in a block of the KV cache

# Maps L to the logits [L, vocabulary] after a forward pass. L is unknown when the pass is captured.
DeferredLogits = Callable[[int], Tensor]
# Opaque to layers. A backend overrides `pack_experts` and `mixture_of_experts` together.
type PackedExperts = Any


@dataclass(slots=True)
class ForwardBatch:
    """The input of one forward pass, on the host. Arrays are C-contiguous, and backends never write them.

    A layer stores all its keys and values before it attends, so a sequence may read blocks that another
    sequence fills in the same batch.

    Each KV cache group has its own pool of blocks. In a sliding-window group, a block that lies wholly
    before the window of the sequence's first token in the batch may be freed. Its entry is then 0, and the
    contents of block 0 do not affect the result.
    """

    input_ids: Ints  # [T]
    positions: Ints  # [T], consecutive within a sequence
    slot_mapping: Ints  # [C, T], block * BLOCK_SIZE + offset: where each token's key and value are stored
    query_start_loc: Ints  # [S + 1]; sequence s owns the tokens from entry s to entry s + 1
    block_tables: Ints  # [C, S, W], each sequence's blocks in order, then zeros; W varies between batches
    logits_indices: Ints  # [L], ascending: the tokens that need logits; it may be empty
    recurrent_tasks: Ints | None = None  # [S, fields of RecurrentTask], if the model has recurrent layers


@dataclass(frozen=True)
class BatchLimits:
    """The largest ForwardBatch that a captured forward pass accepts."""

    max_num_batched_tokens: int
    max_num_seqs: int
    max_num_logits: int
    max_blocks_per_seq: int
    num_kv_cache_groups: int = 1
    has_recurrent_state: bool = False


@dataclass
class Weight:
    """A linear layer as a checkpoint stores it, on the host."""

    values: Tensor  # [out, in], floats or float8_e4m3fn
    bias: Tensor | None = None  # [out]
    # FP8 only, in fp32; true values are `values * scales`. Per-tensor scales come as [out, 1], and block
    # scales as [out, ceil(in / 128)], so that fused layers are a plain concatenation of rows.
    scales: Tensor | None = None
    input_scale: float | None = None  # FP8 only: a static scale, which divides the input; None is dynamic


@dataclass(frozen=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int


@dataclass
class Rope:
    """Rotary embedding of R <= D elements of each head. Tensors are fp32.

    For i < R / 2, element i pairs with element i + `get_pair_offset()`. The other elements are unchanged.
    """

    cos_sin: Tensor  # [positions, R], the cosines and then the sines
    query_scale: Tensor | None = None  # [positions], multiplies the rotated queries
    pair_offset: int | None = None  # D / 2 for proportional RoPE

    def get_pair_offset(self) -> int:
        return self.pair_offset or self.cos_sin.shape[1] // 2


@dataclass
class SoftmaxOptions:
    """How attention turns the products of queries and keys into weights."""

    scale: float | None = None  # None is D ** -0.5
    soft_cap: float | None = None  # a scaled score s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # fp32 [H], the unscaled score of one more key, whose value is zero


@dataclass
class ResidualStream[Activations]:
    """The hidden states between layers: `residual + pending_update`.

    Deferring the addition lets the next RMSNorm perform it, which saves a kernel launch.
    """

    residual: Activations
    pending_update: Activations | None = None


class KernelBackend[Activations, PackedWeight, KVCache, DeviceBatch](ABC):
    """The operations that layers call. `dtype` is that of the weights and the KV cache.

    Each backend has its own types for activations (one row for each token), a packed weight, one layer's KV
    cache, and a ForwardBatch on the device. Layers pass these between operations and never inspect them.

    Backends derive from `reference.fallback.ReferenceFallback`, which implements every primitive operation.
    """

    device: torch.device
    dtype: torch.dtype
    num_packing_threads = 1  # how many threads may call `pack_weight` at once

    @property
    def kv_cache_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def recurrent_input_dtype(self) -> torch.dtype:
        """It holds the result of `linear` exactly, so that a replayed token gives the same state."""
        return torch.float32 if self.device.type == "cpu" else self.dtype

    # Memory

    @abstractmethod
    def pack_experts(self, experts: ExpertWeights) -> PackedExperts:
        """Move a layer's experts to the device. MXFP4 values stay 4-bit."""

    @abstractmethod
    def get_packed_expert_bytes(self, experts: ExpertWeights) -> int:
        """The memory that `pack_experts` would keep; the tensors may be on the meta device."""

    @abstractmethod
    def pack_weight(self, weight: Weight) -> PackedWeight:
        """Move a weight to the device, in the layout that `linear` and `embed` read."""

    @abstractmethod
    def get_packed_bytes(self, weight: Weight) -> int:
        """The memory that `pack_weight` would keep; the weight may be on the meta device."""

    def get_sketch_bytes(self, vocab_size: int, hidden_size: int) -> int:
        """The memory of a smaller copy of the LM head, which most steps read instead; 0 if there is none."""
        return 0

    @abstractmethod
    def allocate_kv_cache(self, num_blocks: int, shape: AttentionShape) -> KVCache:
        """One layer's num_blocks * BLOCK_SIZE * 2 * G * D values. Stale values never affect results."""

    @abstractmethod
    def copy_blocks(self, caches: Sequence[KVCache], sources: Ints, targets: Ints) -> None:
        """Copy blocks in the caches of one group. All sources are read before a target is written."""

    # Primitive operations

    @abstractmethod
    def embed(self, batch: DeviceBatch, weight: PackedWeight) -> Activations:
        """The weight's row for each token. With tied embeddings the LM head uses the same PackedWeight."""

    @abstractmethod
    def fused_add_rms_norm(
        self, update: Activations | None, residual: Activations, weight: Tensor, eps: float
    ) -> Activations:
        """Add `update` to `residual` in place, and return its RMSNorm. Norm weights are fp32 tensors."""

    @abstractmethod
    def linear(self, x: Activations, weight: PackedWeight) -> Activations:
        """x @ weight.T + bias."""

    @abstractmethod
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
        """From [T, (H + 2G) * D]: normalize Q and K heads if asked, rotate them, store K and V, return Q.

        `normalize_values` applies an RMSNorm without weights to each V head.
        """

    @abstractmethod
    def apply_rope_to_queries(
        self,
        batch: DeviceBatch,
        queries: Activations,
        shape: AttentionShape,
        rope: Rope,
        query_norm: Tensor,
        eps: float,
    ) -> Activations:
        """Normalize and rotate the heads of [T, H * D], for a layer that reads another layer's KV cache."""

    @abstractmethod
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
        """Causal. A token attends to `sliding_window` tokens, itself included."""

    @abstractmethod
    def silu_and_mul(self, gate_up: Activations) -> Activations:
        """silu(first half) * second half."""

    @abstractmethod
    def gated_activation(
        self, gate: Activations, up: Activations, activation: GatedActivation, width: int, up_offset: int = 0
    ) -> Activations:
        """activation(gate[:, :width], up[:, up_offset : up_offset + width]), as the input of `linear`.

        `gate` and `up` may be the same activations. `up` may be the result of `paged_attention`.
        """

    @abstractmethod
    def multiply(self, x: Activations, factor: float) -> Activations:
        """x * factor, which can serve as a residual."""

    @abstractmethod
    def rms_norm_add(
        self, x: Activations, weight: Tensor, eps: float, addend: Activations | None, factor: float = 1.0
    ) -> Activations:
        """(rms_norm(x) + addend) * factor, as new activations that can serve as a residual.

        Each run of len(weight) columns is normalized separately.
        """

    @abstractmethod
    def mixture_of_experts(
        self,
        batch: DeviceBatch,
        x: Activations,
        router_logits: Activations,
        experts: PackedExperts,
        routing: Routing,
        activation: GatedActivation,
    ) -> Activations:
        """The weighted sum of each token's selected experts. `x` is an RMSNorm's result."""

    @abstractmethod
    def gated_delta_net(
        self,
        batch: DeviceBatch,
        qkvz: Activations,
        beta_decay: Activations,
        shape: DeltaNetShape,
        weights: DeltaNetWeights,
        cache: RecurrentCache,
    ) -> Activations:
        """From [T, C + Hv * Dv] and [T, 2 * Hv] to [T, Hv * Dv], the input of a `linear`.

        Each of the batch's `recurrent_tasks` runs from its `state_position` to its last token. Inputs before
        `position` come from the ring buffer, and are zero before position 0. For each value head, in fp32:

            q, k, v = silu(causal_conv(qkv)), with q and k L2-normalized, and q scaled by Dk ** -0.5
            state *= exp(decay_rate * softplus(a + dt_bias)), where b, a = the halves of beta_decay
            state += outer(k, sigmoid(b) * (v - k @ state))
            output = rms_norm(q @ state) * silu(z)

        The state at `commit_position` is stored. After all reads, the task's last `ring_length` tokens in the
        batch, or all if it has fewer, are stored in the ring buffer.
        """

    @abstractmethod
    def compute_logits(self, batch: DeviceBatch, x: Activations, weight: PackedWeight) -> DeferredLogits:
        """The LM head, for the batch's `logits_indices` only."""

    @abstractmethod
    def run_reference(
        self, function: Callable[..., Tensor], *inputs: Activations, batch: DeviceBatch | None = None
    ) -> Activations:
        """Make a PyTorch function part of the forward pass, such as `run_reference(F.gelu, x)`.

        It gets a tensor [T, width] for each input and returns one. It must compute each row independently,
        accept T = 0, and read no tensor on the host. Without inputs, `batch` gives T.
        """

    # Fusible operations. A backend overrides those for which it has a fused kernel.

    def rms_norm(
        self, residual_stream: ResidualStream[Activations], norm_weight: Tensor, eps: float
    ) -> Activations:
        """Apply the stream's pending update, and return its RMSNorm."""
        update, residual_stream.pending_update = residual_stream.pending_update, None
        return self.fused_add_rms_norm(update, residual_stream.residual, norm_weight, eps)

    def rms_norm_linear(
        self,
        residual_stream: ResidualStream[Activations],
        norm_weight: Tensor,
        eps: float,
        weight: PackedWeight,
    ) -> Activations:
        """linear(rms_norm(residual_stream))."""
        return self.linear(self.rms_norm(residual_stream, norm_weight, eps), weight)

    def rms_norm_linear_silu_and_mul(
        self,
        residual_stream: ResidualStream[Activations],
        norm_weight: Tensor,
        eps: float,
        weight: PackedWeight,
    ) -> Activations:
        """silu_and_mul(linear(rms_norm(residual_stream)))."""
        return self.silu_and_mul(self.rms_norm_linear(residual_stream, norm_weight, eps, weight))

    def linear_add_residual(
        self, x: Activations, weight: PackedWeight, residual_stream: ResidualStream[Activations]
    ) -> None:
        """residual_stream += linear(x)."""
        self.add_residual(self.linear(x, weight), residual_stream)

    def add_residual(self, update: Activations, residual_stream: ResidualStream[Activations]) -> None:
        """residual_stream += update."""
        # Parallel branches have no norm between their additions.
        if residual_stream.pending_update is not None:
            update = self.run_reference(torch.add, residual_stream.pending_update, update)
        residual_stream.pending_update = update

    def rms_norm_linear_gated_activation(
        self,
        residual_stream: ResidualStream[Activations],
        norm_weight: Tensor,
        eps: float,
        weight: PackedWeight,
        activation: GatedActivation,
        width: int,
    ) -> Activations:
        """The activation of linear(rms_norm(residual_stream)), whose halves have `width` columns."""
        if activation == SWIGLU:
            return self.rms_norm_linear_silu_and_mul(residual_stream, norm_weight, eps, weight)
        gate_up = self.rms_norm_linear(residual_stream, norm_weight, eps, weight)
        return self.gated_activation(gate_up, gate_up, activation, width, up_offset=width)

    def compute_soft_capped_logits(
        self, batch: DeviceBatch, x: Activations, weight: PackedWeight, soft_cap: float
    ) -> DeferredLogits:
        """soft_cap * tanh(compute_logits(x) / soft_cap)."""
        get_logits = self.compute_logits(batch, x, weight)
        return lambda num_logits: (get_logits(num_logits).float() / soft_cap).tanh_().mul_(soft_cap)

    # Execution

    @abstractmethod
    def capture_forward(
        self, forward: Callable[[DeviceBatch], DeferredLogits], limits: BatchLimits
    ) -> Callable[[ForwardBatch], Tensor]:
        """Turn a sequence of the operations above into a function from a batch to logits [L, vocabulary].

        Allocate the KV caches first. The function may return before the device is done, and its result is
        valid until the next call.
        """

    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        """Apply penalties, the bitmask, temperature, top-k, top-p and min-p, then take the Gumbel maximum.

        Each threshold keeps all ties, and a greedy tie goes to the lower id. Greedy rows have no threshold,
        and their processed logprobs are taken at temperature 1. The logits stay unchanged.

        On a GPU this does not wait for the device. The metadata's arrays may be reused once it returns.
        """
