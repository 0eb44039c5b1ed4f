"""Runs each operation of a forward pass beside its PyTorch reference, on the same inputs.

Rounding differences grow from layer to layer, so final logits allow no tight tolerance, and name no kernel.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit_kernels.gpu.comparison import ReferenceView, compute_error
from toolkit_kernels.gpu.expert_weights import PackedExperts
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.linear_operations import LinearOperations
from toolkit_kernels.gpu.matmul import get_weight_values
from toolkit_kernels.interface import AttentionShape, ForwardBatch, KernelBackend, ResidualStream, Weight
from toolkit_kernels.recurrent import RecurrentCache

OPERATIONS = (
    "fused_add_rms_norm",
    "linear",
    "rms_norm_linear",
    "rms_norm_linear_silu_and_mul",
    "linear_add_residual",
    "apply_rope_and_store_kv",
    "apply_rope_to_queries",
    "paged_attention",
    "silu_and_mul",
    "gated_activation",
    "multiply",
    "rms_norm_add",
    "mixture_of_experts",
    "gated_delta_net",
)
MAX_CHECKS_PER_SIGNATURE = 4  # further layers repeat the same launches

Arguments = dict[str, Any]
Interceptor = Callable[[str, Callable[[], Any], Arguments], Any]


@contextmanager
def intercept_operations(kernels: KernelBackend, interceptor: Interceptor) -> Iterator[None]:
    """Replace each call by `interceptor(name, original_call, arguments)`, with the interface's names."""

    def intercept(name: str, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(getattr(KernelBackend, name)).bind(kernels, *args, **kwargs).arguments
        del arguments["self"]
        return interceptor(name, partial(operation, *args, **kwargs), arguments)

    for name in OPERATIONS:
        setattr(kernels, name, partial(intercept, name, getattr(kernels, name)))
    try:
        yield
    finally:
        for name in OPERATIONS:
            delattr(kernels, name)


class OperationChecker:
    """An interceptor for one batch without padding. `mismatch` describes the first wrong operation."""

    def __init__(self, kernels: LinearOperations, batch: ForwardBatch, tolerance: float) -> None:
        self._reference, self._tolerance = ReferenceView(kernels), tolerance
        self._batch = self._reference.prepare_batch(batch)
        self._num_blocks, self._num_seqs = int(batch.block_tables.max()) + 1, batch.block_tables.shape[1]
        self._call_counts: Counter[tuple[object, ...]] = Counter()
        self.mismatch: str | None = None

    def __call__(self, name: str, call: Callable[[], Any], arguments: Arguments) -> Any:
        signature = name, *map(_get_signature, arguments.values())
        self._call_counts[signature] += 1
        if self.mismatch or self._call_counts[signature] > MAX_CHECKS_PER_SIGNATURE:
            return call()
        copies = {key: self._copy_argument(key, value) for key, value in arguments.items()}
        # An update may cancel most of the residual, so errors are relative to the residual before it too.
        previous_residuals = [residual.clone() for residual in _get_residuals(arguments)]
        result, expected_result = call(), getattr(self._reference, name)(**copies)
        pairs = [] if result is None else [(result, expected_result)]
        for previous, actual, expected in zip(
            previous_residuals, _get_residuals(arguments), _get_residuals(copies), strict=True
        ):
            pairs.append((torch.cat([previous, actual], dim=1), torch.cat([previous, expected], dim=1)))
        if "cache" in arguments:
            pairs += zip(self._read_cache(arguments["cache"]), self._read_cache(copies["cache"]), strict=True)
        error = max(compute_error(*pair) for pair in pairs)
        if error > self._tolerance and not self.mismatch:  # a nested operation is the more precise cause
            self.mismatch = (
                f"The kernel of {name} differs from the PyTorch reference at {len(self._batch.input_ids)} "
                f"tokens: its relative error is {error:.2g}, and the tolerance is {self._tolerance}."
            )
        return result

    def _copy_argument(self, key: str, value: Any) -> Any:
        """The reference gets its own copy of whatever an operation may modify."""
        match key, value:
            case "batch", _:
                return self._batch
            case _, PackedExperts():
                return value.unpack()
            case "residual", _:
                return value.clone()
            case "cache", Tensor():
                return value[: self._num_blocks].clone()
            case _, RecurrentCache(states, inputs):
                return RecurrentCache(states[: self._num_seqs].clone(), inputs[: self._num_seqs].clone())
            case _, ResidualStream(residual, pending_update):
                return ResidualStream(residual.clone(), pending_update)
        return value

    def _read_cache(self, cache: Tensor | RecurrentCache) -> tuple[Tensor, Tensor]:
        if isinstance(cache, RecurrentCache):
            # Only the rows of the batch's tokens: those of negative positions are undefined.
            lengths = torch.tensor([end - start for start, end, _ in self._batch.query_ranges])
            slots, positions = torch.repeat_interleave(lengths), self._batch.positions
            return cache.states[: self._num_seqs], cache.inputs[slots, positions % cache.inputs.shape[1]]
        return self._reference.read_kv_cache(cache, self._batch.get_slot_mapping(0))


def _get_residuals(arguments: Arguments) -> list[Tensor]:
    if stream := arguments.get("residual_stream"):
        return [stream.residual if stream.pending_update is None else stream.residual + stream.pending_update]
    return [arguments["residual"]] if "residual" in arguments else []


def _get_signature(value: object) -> object:
    """What selects a kernel's variant."""
    if isinstance(value, Weight | Fp8Weight):
        return type(value), get_weight_values(value).shape
    if isinstance(value, Tensor):
        return value.shape
    return value if isinstance(value, int | AttentionShape) else type(value)
