"""The Numba backend. An operation computes nothing: it appends an entry to the trace's operation table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.arrays import Ints
from toolkit_kernels.cpu import (
    attention_tracing,
    delta_net,
    expert_tracing,
    host,
    lm_head,
    matrix,
    packing,
    rowwise_tracing,
    sketch,
)
from toolkit_kernels.cpu.expert_tracing import PackedExpertWeights
from toolkit_kernels.cpu.formats import (
    BF16,
    DTYPES,
    FP32,
    INT8,
    INT12,
    INT16,
    MXFP4_FLOAT,
    MXFP4_INTEGER,
    MatrixView,
)
from toolkit_kernels.cpu.isa import MICROKERNEL_CONFIGS, get_activation_dtype_code
from toolkit_kernels.cpu.kv_cache import PagedKVCache, allocate_kv_cache
from toolkit_kernels.cpu.matrix import PackedMatrix
from toolkit_kernels.cpu.memory import ArenaAllocator
from toolkit_kernels.cpu.pool import ThreadPool
from toolkit_kernels.cpu.program import Span
from toolkit_kernels.cpu.sampler import Sampler
from toolkit_kernels.cpu.trace import ForwardTrace, TracedActivations
from toolkit_kernels.experts import ExpertWeights, Routing
from toolkit_kernels.interface import (
    AttentionShape,
    BatchLimits,
    DeferredLogits,
    ForwardBatch,
    ResidualStream,
    Rope,
    SoftmaxOptions,
    Weight,
)
from toolkit_kernels.recurrent import DeltaNetShape, DeltaNetWeights, RecurrentCache
from toolkit_kernels.reference.batch import EagerBatch
from toolkit_kernels.reference.fallback import ReferenceFallback
from toolkit_kernels.sampling import SamplerOutput, SamplingMetadata

# A smaller matrix gains little from fewer bytes, and its decoding slows a batch. Results are the same.
MIN_INT12_WEIGHTS = 1 << 21


class NumbaKernels(ReferenceFallback[TracedActivations, PackedMatrix, PagedKVCache, ForwardTrace]):
    """`threads` and `tile` (the ISA) default to TOKENGLASS_THREADS and TOKENGLASS_TILE, then to detection."""

    device = torch.device("cpu")

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int | None = None,
        *,
        quantization: str | None = None,
        tile: str | None = None,
    ) -> None:
        if dtype not in DTYPES[:INT8]:
            raise ValueError(f"The CPU kernels take bfloat16, float16 or float32, not {dtype}.")
        if quantization not in (None, "int8"):
            raise ValueError(f'The CPU kernels can quantize to "int8" only, not {quantization!r}.')
        self.dtype, self.quantization = dtype, quantization
        self.tile, self.threads = host.select_isa(tile), host.resolve_num_threads(threads)
        self.pool, self.allocator = ThreadPool(self.threads), ArenaAllocator()
        self.num_packing_threads = min(self.threads, 2)  # each adds one matrix's copies to the peak memory
        self._kv_dtype_code = DTYPES.index(dtype)
        use_int16 = self._kv_dtype_code == BF16 and MICROKERNEL_CONFIGS[self.tile].use_int16_weights
        self._weight_dtype_code = INT8 if quantization else INT16 if use_int16 else self._kv_dtype_code
        use_int12 = self._weight_dtype_code == INT16 and "avx2" in host.get_cpu_features()  # for VPMADDUBSW
        self._compact_dtype_code = INT12 if use_int12 else self._weight_dtype_code
        self.activation_dtype_code = get_activation_dtype_code(self.tile, self._weight_dtype_code)
        self._strip_width = MICROKERNEL_CONFIGS[self.tile].strip_width
        self._samplers: dict[int, Sampler] = {}
        self._spans: list[Span] | None = None

    def pack_weight(self, weight: Weight) -> PackedMatrix:
        return packing.pack_weight(
            weight, self._get_matrix_dtype_code(weight), self._strip_width, self.allocator
        )

    def get_packed_bytes(self, weight: Weight) -> int:
        return packing.get_packed_bytes(weight, self._get_matrix_dtype_code(weight), self._strip_width)

    def get_sketch_bytes(self, vocab_size: int, hidden_size: int) -> int:
        if not lm_head.uses_sketch(vocab_size, hidden_size, self._weight_dtype_code):
            return 0
        return sketch.get_sketch_bytes(vocab_size, hidden_size, self._strip_width)

    def pack_experts(self, experts: ExpertWeights) -> PackedExpertWeights:
        dtype_code = self._get_expert_dtype_code(experts)
        return expert_tracing.pack_experts(experts, dtype_code, self._strip_width, self.allocator)

    def get_packed_expert_bytes(self, experts: ExpertWeights) -> int:
        return expert_tracing.get_packed_bytes(
            experts, self._get_expert_dtype_code(experts), self._strip_width
        )

    def allocate_kv_cache(self, num_blocks: int, shape: AttentionShape) -> PagedKVCache:
        return allocate_kv_cache(num_blocks, shape, self._kv_dtype_code, self.allocator)

    def copy_blocks(self, caches: Sequence[PagedKVCache], sources: Ints, targets: Ints) -> None:
        for cache in caches:
            blocks = cache.view_blocks()
            blocks[targets] = blocks[sources]

    def embed(self, batch: ForwardTrace, weight: PackedMatrix) -> TracedActivations:
        out = batch.allocate_activations(batch.num_tokens, weight.layout.in_features, FP32)
        batch.program.keep_alive(weight.streams)
        arguments = matrix.EmbedArgs(
            batch.get_field_address("input_ids", below=weight.out_features), weight.layout, out.view
        )
        batch.program.add_operation(matrix.embed, arguments, out.count.current, rowwise_tracing.ROWS_PER_TASK)
        return out

    def fused_add_rms_norm(
        self, update: TracedActivations | None, residual: TracedActivations, weight: Tensor, eps: float
    ) -> TracedActivations:
        return rowwise_tracing.add_fused_add_rms_norm(
            update, residual, weight, eps, self.activation_dtype_code
        )

    def linear(self, x: TracedActivations, weight: PackedMatrix) -> TracedActivations:
        if x.view.dtype_code != self.activation_dtype_code:
            row_indices = x.trace.program.keep_alive(np.arange(x.count.max_count, dtype=np.int32))
            x = rowwise_tracing.add_gather(x, row_indices, x.count, self.activation_dtype_code)
        out = x.trace.allocate_activations(x.count, weight.out_features, FP32)
        program = x.trace.program
        program.keep_alive(weight.streams)
        program.keep_alive(weight.bias)
        arguments = matrix.build_linear_args(self.tile, x.view, weight, out.view)
        rows_per_task = matrix.get_rows_per_task(self.tile, weight.layout, x.view)
        name = f"linear {weight.layout.in_features}x{weight.out_features}"
        program.add_operation(
            matrix.linear, arguments, x.count.current, rows_per_task, len(weight.bias), name=name
        )
        return out

    def apply_rope_and_store_kv(
        self,
        batch: ForwardTrace,
        qkv: TracedActivations,
        shape: AttentionShape,
        rope: Rope,
        qk_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: PagedKVCache,
        group_index: int = 0,
        normalize_values: bool = False,
    ) -> TracedActivations:
        norms = *(qk_norms or (None, None)), torch.ones(shape.head_dim) if normalize_values else None
        queries = attention_tracing.add_rope(qkv, shape, rope, norms, eps, cache, group_index)
        batch.mark_cache_write()
        return queries

    def apply_rope_to_queries(
        self,
        batch: ForwardTrace,
        queries: TracedActivations,
        shape: AttentionShape,
        rope: Rope,
        query_norm: Tensor,
        eps: float,
    ) -> TracedActivations:
        return attention_tracing.add_rope(queries, shape, rope, (query_norm, None, None), eps)

    def paged_attention(
        self,
        batch: ForwardTrace,
        queries: TracedActivations,
        shape: AttentionShape,
        cache: PagedKVCache,
        sliding_window: int | None,
        group_index: int = 0,
        softmax: SoftmaxOptions | None = None,
    ) -> TracedActivations:
        # An int16 row's scales span several heads, so `linear` quantizes it after all heads are computed.
        dtype_code = FP32 if self.activation_dtype_code == INT16 else self.activation_dtype_code
        return attention_tracing.add_attention(
            self.tile,
            queries,
            shape,
            cache,
            sliding_window,
            group_index,
            softmax or SoftmaxOptions(),
            dtype_code,
        )

    def silu_and_mul(self, gate_up: TracedActivations) -> TracedActivations:
        return rowwise_tracing.add_silu_and_mul(gate_up, self.activation_dtype_code)

    def gated_activation(
        self,
        gate: TracedActivations,
        up: TracedActivations,
        activation: GatedActivation,
        width: int,
        up_offset: int = 0,
    ) -> TracedActivations:
        return rowwise_tracing.add_gated_activation(
            gate, up, activation, width, up_offset, self.activation_dtype_code
        )

    def multiply(self, x: TracedActivations, factor: float) -> TracedActivations:
        return rowwise_tracing.add_rms_norm_add(x, factor=factor)

    def rms_norm_add(
        self,
        x: TracedActivations,
        weight: Tensor,
        eps: float,
        addend: TracedActivations | None,
        factor: float = 1.0,
    ) -> TracedActivations:
        return rowwise_tracing.add_rms_norm_add(x, weight, eps, addend, factor)

    def add_residual(
        self, update: TracedActivations, residual_stream: ResidualStream[TracedActivations]
    ) -> None:
        if residual_stream.pending_update is not None:
            update = rowwise_tracing.add_rms_norm_add(update, addend=residual_stream.pending_update)
        residual_stream.pending_update = update

    def mixture_of_experts(
        self,
        batch: ForwardTrace,
        x: TracedActivations,
        router_logits: TracedActivations,
        experts: PackedExpertWeights,
        routing: Routing,
        activation: GatedActivation,
    ) -> TracedActivations:
        return expert_tracing.add_mixture_of_experts(
            self.tile, x, router_logits, experts, routing, activation
        )

    def gated_delta_net(
        self,
        batch: ForwardTrace,
        qkvz: TracedActivations,
        beta_decay: TracedActivations,
        shape: DeltaNetShape,
        weights: DeltaNetWeights,
        cache: RecurrentCache,
    ) -> TracedActivations:
        out = delta_net.add_gated_delta_net(qkvz, beta_decay, shape, weights, cache)
        batch.mark_cache_write()
        return out

    def compute_logits(
        self, batch: ForwardTrace, x: TracedActivations, weight: PackedMatrix
    ) -> DeferredLogits:
        return self.compute_soft_capped_logits(batch, x, weight, 0)

    def compute_soft_capped_logits(
        self, batch: ForwardTrace, x: TracedActivations, weight: PackedMatrix, soft_cap: float
    ) -> DeferredLogits:
        batch.enable_row_pruning()
        row_indices = batch.get_field_address("logits_indices")
        selected = rowwise_tracing.add_gather(x, row_indices, batch.num_logits, self.activation_dtype_code)
        sampler = self._get_sampler(weight.out_features)
        return lm_head.LMHead(self.tile, selected, weight, soft_cap, sampler, self._get_spans)

    def capture_forward(
        self, forward: Callable[[ForwardTrace], DeferredLogits], limits: BatchLimits
    ) -> Callable[[ForwardBatch], Tensor]:
        trace = ForwardTrace(self.pool, self.allocator, limits)
        get_logits = forward(trace)
        if isinstance(get_logits, lm_head.LMHead):
            return lm_head.TracedForward(trace, get_logits, self._get_spans)

        def replay(batch: ForwardBatch) -> Tensor:
            trace.load(batch)
            trace.run(self._spans)
            return get_logits(len(batch.logits_indices))

        return replay

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        if logits.dtype != torch.float32 or logits.stride(1) != 1:
            logits = logits.float().contiguous()
        view = MatrixView(logits.data_ptr(), 4 * logits.stride(0), logits.shape[1], FP32)
        return self._get_sampler(view.width).run(view, len(logits), metadata, self._spans)

    def run_reference(
        self,
        function: Callable[..., Tensor],
        *inputs: TracedActivations,
        batch: ForwardTrace | None = None,
    ) -> TracedActivations:
        return (batch or inputs[0].trace).add_reference(function, inputs)

    def view_batch(self, batch: ForwardTrace) -> EagerBatch:
        return EagerBatch(batch.batch, self.device)

    def view_activations(self, x: TracedActivations) -> Tensor:
        return x.read_rows()

    def unpack_weight(self, weight: PackedMatrix) -> Weight:
        return packing.unpack_weight(weight)

    def read_kv_cache(self, cache: PagedKVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
        return cache.read(slots)

    def write_kv_cache(self, cache: PagedKVCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        cache.write(slots, keys, values)

    @contextmanager
    def profile(self) -> Iterator[list[Span]]:
        """Yields a list that receives a Span for each operation that any thread runs inside the context."""
        self._spans = []
        try:
            yield self._spans
        finally:
            self._spans = None

    def _get_spans(self) -> list[Span] | None:
        return self._spans

    def _get_sampler(self, vocab_size: int) -> Sampler:
        if vocab_size not in self._samplers:
            self._samplers[vocab_size] = Sampler(self.pool, self.allocator, vocab_size)
        return self._samplers[vocab_size]

    def _get_matrix_dtype_code(self, weight: Weight) -> int:
        is_large = weight.values.numel() >= MIN_INT12_WEIGHTS
        return self._compact_dtype_code if is_large else self._weight_dtype_code

    def _get_expert_dtype_code(self, experts: ExpertWeights) -> int:
        if experts.gate_up.format != "mxfp4":  # an expert gets few of a step's rows, whatever its size
            return self._compact_dtype_code
        return MXFP4_FLOAT if self.activation_dtype_code == FP32 else MXFP4_INTEGER
