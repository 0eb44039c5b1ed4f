"""The LM head of a trace. It runs after the trace, and only as far as a sample or a caller needs."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property

import numpy as np
from torch import Tensor

from toolkit_kernels.cpu import logits, matrix, sketch
from toolkit_kernels.cpu.formats import FP32, INT8, INT16, MatrixView, get_row_stride
from toolkit_kernels.cpu.isa import MICROKERNEL_CONFIGS
from toolkit_kernels.cpu.matrix import PackedMatrix
from toolkit_kernels.cpu.memory import get_address
from toolkit_kernels.cpu.program import Program, Span
from toolkit_kernels.cpu.sampler import Sampler
from toolkit_kernels.cpu.sampling import ALLOWED_LOGITS, BOUNDED_LOGITS, EXACT_LOGITS
from toolkit_kernels.cpu.trace import ForwardTrace, TracedActivations
from toolkit_kernels.interface import ForwardBatch
from toolkit_kernels.lazy_logits import LazyForward, LazyLogits
from toolkit_kernels.sampling import SamplerOutput, SamplingMetadata

# The sampler scans each row again for a sketch, which a small or narrow LM head does not repay.
MIN_SKETCH_WEIGHTS, MIN_SKETCH_FEATURES = 1 << 22, 256
NUM_SAMPLES_BEFORE_SKETCH = 8  # so that building it delays neither the first token nor a one-word reply
MAX_LAZY_ROWS = 8  # with more, the LM head is bound by arithmetic and not by bytes
# Of the panels, for all rows together. Each row reads its own, and on one thread.
MAX_LAZY_FRACTION = 0.25
PANELS_PER_TOP_TOKEN = 2  # that a top-k row refines, about


def uses_sketch(out_features: int, in_features: int, dtype_code: int) -> bool:
    is_large = out_features * in_features >= MIN_SKETCH_WEIGHTS and in_features >= MIN_SKETCH_FEATURES
    return is_large and dtype_code != INT8


class _Contents(Enum):
    """Of the buffer of logits."""

    UNDEFINED = auto()
    BOUNDS = auto()  # upper bounds, and the logits of the panels that the sampler has refined
    LOGITS = auto()


class LMHead(LazyLogits):
    def __init__(
        self,
        isa: str,
        x: TracedActivations,
        weight: PackedMatrix,
        soft_cap: float,
        sampler: Sampler,
        get_spans: Callable[[], list[Span] | None],
    ) -> None:
        """`x` has a row for each row of logits. A `soft_cap` of 0 is none."""
        self._isa, self._x, self._weight, self._sampler, self._get_spans = isa, x, weight, sampler, get_spans
        trace, num_panels = x.trace, len(weight.bias)
        self._out = trace.allocate_activations(x.count, weight.out_features, FP32)
        self.reset_logits(0)
        self._has_sketch = not weight.bias.any() and uses_sketch(
            weight.out_features, weight.layout.in_features, weight.layout.dtype_code
        )
        self._num_eligible_samples = 0
        self._program = Program(trace.pool, trace.allocator)
        is_exact = self._program.keep_alive(trace.allocator.allocate(x.count.max_count * num_panels))
        self._args = logits.LogitsArgs(
            matrix.build_linear_args(isa, x.view, weight, self._out.view),
            float(soft_cap),
            MatrixView(is_exact, num_panels, num_panels, INT8),
        )
        rows_per_task = matrix.get_rows_per_task(isa, weight.layout, x.view)
        packed_args = self._program.add_operation(
            logits.compute_logits, self._args, x.count.current, rows_per_task, num_panels, name="logits"
        )
        self._args_address = get_address(packed_args)

    def __call__(self, num_logits: int) -> Tensor:
        """As `DeferredLogits`."""
        self.reset_logits(num_logits)
        return self.compute_all()

    def reset_logits(self, num_logits: int) -> None:
        self._contents, self._num_logits = _Contents.UNDEFINED, num_logits

    def compute_all(self) -> Tensor:
        self._fill_buffer(_Contents.LOGITS)
        return self._out.view_rows(self._num_logits)

    def sample(self, metadata: SamplingMetadata) -> SamplerOutput:
        mode = self._select_mode(metadata)
        if mode != ALLOWED_LOGITS:
            self._fill_buffer(_Contents.BOUNDS if mode == BOUNDED_LOGITS else _Contents.LOGITS)
        return self._sampler.run(
            self._out.view, self._num_logits, metadata, self._get_spans(), mode, self._args_address
        )

    def _fill_buffer(self, contents: _Contents) -> None:
        if self._contents is not contents:
            program = self._program if contents is _Contents.LOGITS else self._bounds_program
            program.run(self._get_spans())
            self._contents = contents

    def _select_mode(self, metadata: SamplingMetadata) -> int:
        if self._contents is _Contents.LOGITS or not self._allows_partial_logits(metadata):
            return EXACT_LOGITS
        if self._contents is _Contents.UNDEFINED and self._has_narrow_bitmasks(metadata):
            return ALLOWED_LOGITS
        if not (self._has_sketch and self._depends_on_few_logits(metadata)):
            return EXACT_LOGITS
        self._num_eligible_samples += 1
        return BOUNDED_LOGITS if self._num_eligible_samples > NUM_SAMPLES_BEFORE_SKETCH else EXACT_LOGITS

    def _allows_partial_logits(self, metadata: SamplingMetadata) -> bool:
        """Logprobs need the whole row's normalizer, and two threads must not write one row."""
        rows = metadata.logits_indices.tolist()
        return (
            self._num_logits <= MAX_LAZY_ROWS
            and len(set(rows)) == len(rows)
            and max(metadata.num_logprobs.tolist(), default=0) < 0
        )

    def _has_narrow_bitmasks(self, metadata: SamplingMetadata) -> bool:
        bitmask, indices = metadata.grammar_bitmask, metadata.bitmask_indices.tolist()
        return all(0 <= index < len(bitmask) for index in indices) and self._is_small_part(
            [int(np.count_nonzero(bitmask[index])) for index in indices]
        )

    def _depends_on_few_logits(self, metadata: SamplingMetadata) -> bool:
        panel_counts = []
        for temperature, top_k, top_p in zip(
            metadata.temperature.tolist(), metadata.top_k.tolist(), metadata.top_p.tolist(), strict=True
        ):
            top_k = top_k if temperature > 0 and top_k < self._weight.out_features else 0
            if temperature > 0 and top_p < 1 and top_k <= 0:  # the nucleus needs the row's normalizer
                return False
            panel_counts.append(PANELS_PER_TOP_TOKEN * top_k)
        return self._is_small_part(panel_counts)

    def _is_small_part(self, panel_counts: list[int]) -> bool:
        """Whether computing this many panels for each row is much faster than computing all of them."""
        cost = max(sum(panel_counts), max(panel_counts) * self._x.trace.pool.num_threads)
        return cost <= MAX_LAZY_FRACTION * len(self._weight.bias)

    @cached_property
    def _bounds_program(self) -> Program:
        """Built on first use, so that an engine that always reports logprobs keeps no sketch."""
        x, trace = self._x, self._x.trace
        strip_width = MICROKERNEL_CONFIGS[self._isa].strip_width
        self._sketch = built = sketch.build_sketch(self._weight, strip_width, trace.pool, trace.allocator)
        program = Program(trace.pool, trace.allocator)

        def allocate_rows(width: int, dtype_code: int) -> MatrixView:
            stride = get_row_stride(width, dtype_code)
            address = program.keep_alive(trace.allocator.allocate(MAX_LAZY_ROWS * stride))
            return MatrixView(address, stride, width, dtype_code)

        means, deviations = map(program.keep_alive, built.statistics)
        arguments = sketch.BoundArgs(
            x.view,
            matrix.build_linear_args(
                self._isa, allocate_rows(x.view.width, INT16), built.weight, self._out.view
            ),
            allocate_rows(2, FP32),
            means,
            deviations,
            program.keep_alive(built.errors),
            built.rounding_error,
            self._args.soft_cap,
            self._args.is_exact,
        )
        count, scratch_bytes = x.count.current, get_row_stride(x.view.width, FP32)
        program.add_operation(
            sketch.prepare_rows, arguments, count, MAX_LAZY_ROWS, 1, scratch_bytes, "sketch_input"
        )
        program.add_operation(
            sketch.compute_bounds, arguments, count, MAX_LAZY_ROWS, len(built.weight.bias), name="sketch"
        )
        return program


class TracedForward(LazyForward):
    def __init__(
        self, trace: ForwardTrace, lm_head: LMHead, get_spans: Callable[[], list[Span] | None]
    ) -> None:
        self._trace, self._lm_head, self._get_spans = trace, lm_head, get_spans

    def run_layers(self, batch: ForwardBatch) -> LMHead:
        self._trace.load(batch)
        self._lm_head.reset_logits(len(batch.logits_indices))
        self._trace.run(self._get_spans())
        return self._lm_head
