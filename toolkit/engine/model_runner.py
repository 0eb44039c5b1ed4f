"""The model on its device: weights, the KV cache's tensors, and one forward pass for each step."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch

from toolkit.engine.hidden_state_recorder import HiddenStateRecorder, deliver_hidden_states
from toolkit.engine.outputs import ForwardOutput, SchedulerOutput
from toolkit.errors import LoadError
from toolkit.models import Checkpoint, load_model
from toolkit_kernels.errors import KernelCheckError
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, ForwardBatch, KernelBackend
from toolkit_kernels.lazy_logits import LazyForward
from toolkit_kernels.pipelining import PipelinedForward
from toolkit_kernels.sampling import SamplingMetadata


class ModelRunner:
    """Reads only the arrays of a `SchedulerOutput`, and knows no request."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: KernelBackend,
        limits: BatchLimits,
        num_blocks: Sequence[int],
        progress: bool,
        num_state_slots: int = 0,
    ) -> None:
        """`num_blocks` has an entry for each KV cache group."""
        self._kernels = kernels
        try:
            model = load_model(checkpoint, kernels, limits.max_blocks_per_seq * BLOCK_SIZE, progress)
            kv_caches = self._kv_caches = model.allocate_kv_caches(num_blocks)
            self._recurrent_state = model.allocate_recurrent_state(num_state_slots)
            self._forward = kernels.capture_forward(lambda batch: model.forward(batch, kv_caches), limits)
        except (MemoryError, torch.OutOfMemoryError):
            raise LoadError(
                "Out of memory while loading the model; lower gpu_memory_utilization, "
                "kv_cache_tokens or max_step_tokens."
            ) from None
        except KernelCheckError as error:
            raise LoadError(str(error)) from None
        self.supports_overlap = isinstance(self._forward, PipelinedForward)
        self._get_recorder = cache(
            partial(
                HiddenStateRecorder,
                kernels,
                limits,
                lambda batch, on_hidden_states: model.forward(batch, kv_caches, on_hidden_states),
                checkpoint.config.layers + 1,
            )
        )

    def execute_model(
        self, scheduler_output: SchedulerOutput, metadata: SamplingMetadata | None = None
    ) -> ForwardOutput:
        """On a GPU, returns once the forward pass is launched, and uploads `metadata` with its inputs."""
        if scheduler_output.blocks_to_copy:
            groups, sources, targets = np.array(scheduler_output.blocks_to_copy, np.int32).T
            for group, caches in enumerate(self._kv_caches):
                self._kernels.copy_blocks(caches, sources[groups == group], targets[groups == group])
        if self._recurrent_state and scheduler_output.recurrent_step:
            self._recurrent_state.copy_slots(scheduler_output.recurrent_step.slots_to_copy)
        batch = build_forward_batch(scheduler_output)
        pipeline = self._forward if isinstance(self._forward, PipelinedForward) else None
        if scheduler_output.hidden_state_layers:
            logits, states = self._get_recorder().run_batch(batch, scheduler_output.hidden_state_layers)
            deliver_hidden_states(scheduler_output, states)
            return ForwardOutput(logits, pipeline)
        if isinstance(self._forward, LazyForward):
            return ForwardOutput(self._forward.run_layers(batch))
        return ForwardOutput(pipeline(batch, metadata) if pipeline else self._forward(batch), pipeline)

    def unload(self) -> None:
        """Free the weights and the KV cache, even if the closed engine is still referenced."""
        del self._forward, self._recurrent_state, self._kv_caches, self._get_recorder
        torch.cuda.empty_cache()  # PyTorch's allocator would keep the memory from other processes


def build_forward_batch(scheduler_output: SchedulerOutput) -> ForwardBatch:
    query_lengths, block_tables = scheduler_output.num_scheduled_tokens, scheduler_output.block_tables
    query_start_loc = np.zeros(len(query_lengths) + 1, np.int32)
    query_lengths.cumsum(out=query_start_loc[1:])
    sequence_indices = np.arange(len(query_lengths)).repeat(query_lengths)
    position_offsets = scheduler_output.num_computed_tokens - query_start_loc[:-1]
    positions = np.arange(len(sequence_indices), dtype=np.int32) + position_offsets[sequence_indices]
    block_indices, block_offsets = np.divmod(positions, BLOCK_SIZE)
    num_groups, _, width = block_tables.shape
    block_ids = block_tables.reshape(num_groups, -1).take(sequence_indices * width + block_indices, axis=1)
    return ForwardBatch(
        input_ids=scheduler_output.input_ids,
        positions=positions,
        slot_mapping=block_ids * BLOCK_SIZE + block_offsets,
        query_start_loc=query_start_loc,
        block_tables=block_tables,
        logits_indices=scheduler_output.logits_indices,
        recurrent_tasks=step.tasks if (step := scheduler_output.recurrent_step) else None,
    )
