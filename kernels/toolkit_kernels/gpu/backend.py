"""The Triton backend. `interface.KernelBackend` documents each operation."""

from collections.abc import Callable

import torch
from torch import Tensor

from toolkit_kernels.gpu.activation_operations import ActivationOperations
from toolkit_kernels.gpu.attention_operations import AttentionOperations
from toolkit_kernels.gpu.cuda_graph import CUDAGraphRunner, get_capture_sizes
from toolkit_kernels.gpu.device import Device, create_device
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.expert_operations import ExpertOperations
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.linear_operations import LinearOperations
from toolkit_kernels.gpu.recurrent_operations import RecurrentOperations
from toolkit_kernels.gpu.sampling import sample
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.gpu.startup import Startup
from toolkit_kernels.interface import AttentionShape, BatchLimits, DeferredLogits, ForwardBatch, Weight
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata


class TritonKernels(
    LinearOperations, AttentionOperations, ActivationOperations, ExpertOperations, RecurrentOperations
):
    def __init__(
        self, dtype: torch.dtype, runtime: Device | None = None, settings: KernelSettings | None = None
    ) -> None:
        self.dtype = dtype
        self.settings = settings or KernelSettings()
        self.runtime = runtime or create_device()
        self.device = self.runtime.torch_device
        self._attention_shapes: list[AttentionShape] = []

    def compute_logits(self, batch: DeviceBatch, x: Tensor, weight: Weight | Fp8Weight) -> DeferredLogits:
        """The LM head has its own graphs, as num_logits is often far below the token count, or zero."""
        selected = x.index_select(0, batch.logits_indices)
        return lambda num_logits: self.linear(selected[:num_logits], weight)

    def capture_forward(
        self, forward: Callable[[DeviceBatch], DeferredLogits], limits: BatchLimits
    ) -> CUDAGraphRunner:
        def allocate_batch(size: int, buffer: Tensor | None = None) -> DeviceBatch:
            return self._allocate_batch(size, limits, buffer)

        def capture() -> CUDAGraphRunner:
            runner = CUDAGraphRunner(
                forward, allocate_batch, get_capture_sizes(limits.max_num_batched_tokens)
            )
            self.runtime.warm_up(runner.warm_up)
            return runner

        with self.runtime.activate():
            return Startup(self, forward, limits, allocate_batch).capture_graphs(capture)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        with self.runtime.activate():
            return sample(logits, metadata, self.runtime)

    def prepare_batch(self, batch: ForwardBatch) -> DeviceBatch:
        """A batch on the device, for calling operations one at a time. Allocate the KV cache first."""
        num_tokens, (num_groups, num_seqs, table_width) = len(batch.input_ids), batch.block_tables.shape
        limits = BatchLimits(
            num_tokens,
            num_seqs,
            len(batch.logits_indices),
            table_width,
            num_groups,
            has_recurrent_state=batch.recurrent_tasks is not None,
        )
        device_batch = self._allocate_batch(num_tokens, limits)
        device_batch.upload(batch)
        return device_batch

    def run_reference(
        self, function: Callable[..., Tensor], *inputs: Tensor, batch: DeviceBatch | None = None
    ) -> Tensor:
        """Its launches become part of the graph being captured. The Triton kernels need contiguous rows."""
        return function(*inputs).contiguous()

    def view_batch(self, batch: DeviceBatch) -> DeviceBatch:
        return batch

    def view_activations(self, x: Tensor) -> Tensor:
        return x

    def _allocate_batch(self, size: int, limits: BatchLimits, buffer: Tensor | None = None) -> DeviceBatch:
        planners = self.create_attention_planners(size)
        return DeviceBatch(self.runtime, size, limits, planners, buffer)
