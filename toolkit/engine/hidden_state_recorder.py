"""A second forward pass of a native model that also copies hidden states, for the steps that need them."""

from collections.abc import Callable, Mapping, Set
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor

from toolkit.engine.outputs import SchedulerOutput
from toolkit_kernels.interface import BatchLimits, DeferredLogits, ForwardBatch, KernelBackend

# From a batch on the device and a callback for each hidden state's terms, as in `Model.forward`.
TappedForward = Callable[[Any, Callable[..., None]], DeferredLogits]


class HiddenStateRecorder:
    """It uses the same weights and KV caches as the captured forward pass, which it replaces for a step."""

    def __init__(
        self, kernels: KernelBackend, limits: BatchLimits, forward: TappedForward, num_hidden_states: int
    ) -> None:
        self._kernels: Any = kernels
        self._forward, self._num_hidden_states = forward, num_hidden_states
        self._layers: Set[int] = frozenset()
        self._states: dict[int, Tensor] = {}
        # A CUDA graph would not replay the copies, so a backend that can run eagerly does.
        is_eager = hasattr(kernels, "prepare_batch")
        self._run_batch = self._run_eagerly if is_eager else kernels.capture_forward(self._run_layers, limits)

    def run_batch(self, batch: ForwardBatch, layers: Set[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """The logits, and [tokens, hidden] for each of `layers`, which may be negative."""
        self._layers = {index % self._num_hidden_states for index in layers}
        logits = self._run_batch(batch)
        states, self._states = self._states, {}
        return logits, {index: states[index % self._num_hidden_states] for index in layers}

    def _run_eagerly(self, batch: ForwardBatch) -> Tensor:
        runtime = getattr(self._kernels, "runtime", None)
        with nullcontext() if runtime is None else runtime.activate():
            return self._run_layers(self._kernels.prepare_batch(batch))(len(batch.logits_indices))

    def _run_layers(self, device_batch: Any) -> DeferredLogits:
        indices = count()
        return self._forward(
            device_batch,
            lambda *terms: self._kernels.run_reference(partial(self._record, next(indices)), *terms),
        )

    def _record(self, index: int, *terms: Tensor) -> Tensor:
        if index in self._layers:
            self._states[index] = sum((term.float() for term in terms[1:]), terms[0].float().clone())
        return terms[0][:, :1]  # an operation must have a result, but nothing reads it


def deliver_hidden_states(scheduler_output: SchedulerOutput, states_by_layer: Mapping[int, Tensor]) -> None:
    """Each tensor has a row for each of the step's tokens."""
    positions, counts = scheduler_output.num_computed_tokens, scheduler_output.num_scheduled_tokens
    offset = 0
    for sequence, position, length in zip(
        scheduler_output.sequences, positions.tolist(), counts.tolist(), strict=True
    ):
        request = sequence.request
        if request.on_hidden_states:
            states = [
                states_by_layer[i][..., offset : offset + length, :] for i in request.options.hidden_states
            ]
            request.on_hidden_states(position, states)
        offset += length
