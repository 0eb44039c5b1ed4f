"""The Triton backend with its kernels replaced by a clock, so that the host's work can be timed anywhere.

Scheduling, attention planning, packing and bitmasks are the real ones. Only CUDA's own calls are missing.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.engine.request import Request
from toolkit.engine.sampler import compute_rng_keys
from toolkit.engine.sequence import SequenceState
from toolkit_kernels.arrays import Ints
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.cuda_graph import CUDAGraphRunner, get_capture_sizes
from toolkit_kernels.gpu.device import InterpreterDevice
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.interface import BatchLimits, DeferredLogits, ForwardBatch
from toolkit_kernels.pipelining import MAX_NUM_LOGPROBS
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata

H100_NUM_SMS = 132
RANK_BY_COLUMN = np.array([0, *range(MAX_NUM_LOGPROBS)])


class Script(NamedTuple):
    """A request's recorded tokens, by position from the start of the prompt."""

    token_ids: list[int]
    ranks: list[int]  # how many tokens the model preferred that the grammar disallows


class ForwardPass(NamedTuple):
    start_time: float
    num_seqs: int


class StandInDevice(InterpreterDevice):
    """A forward pass occupies it for `step_seconds`, after the work that is already queued."""

    def __init__(self) -> None:
        super().__init__(num_sms=H100_NUM_SMS)
        self.step_seconds = self._idle_time = 0.0
        self.forward_passes: list[ForwardPass] = []
        self.num_bitmasks = 0
        self.set_scripts({})

    def set_scripts(self, scripts: Mapping[Request, Script]) -> None:
        """The sampler identifies a row by its RNG key, so each request needs a seed of its own."""
        self._disallowed_id = next((request.eos_id for request in scripts), 0)  # before the end
        keys, token_ids = [np.zeros(0, np.uint64)], [np.zeros((0, 2), np.int32)]
        for request, script in scripts.items():
            positions = np.arange(len(request.prompt_ids), len(script.token_ids), dtype=np.uint64)
            seeds = np.full(len(positions), SequenceState(request).seed, np.uint64)
            keys.append(compute_rng_keys(seeds, positions - 1).view(np.uint64).ravel())
            token_ids.append(np.array(script, np.int32).T[len(request.prompt_ids) :])
        order = np.concatenate(keys).argsort()
        self._keys, self._entries = np.concatenate(keys)[order], np.concatenate(token_ids)[order]

    def get_scripted_tokens(self, metadata: SamplingMetadata) -> Ints:
        """For each row, the sampled token and then the best tokens. Rows past their script get any tokens."""
        indices = self._keys.searchsorted(metadata.rng_keys.view(np.uint64).ravel()) % len(self._keys)
        self.num_bitmasks += len(metadata.grammar_bitmask) - 1  # the first only excludes padding ids
        token_ids, ranks = self._entries[indices].T
        is_scripted = (ranks * (metadata.bitmask_indices < 1))[:, None] <= RANK_BY_COLUMN
        return np.where(is_scripted, token_ids[:, None], self._disallowed_id)

    def queue_forward_pass(self, num_seqs: int) -> None:
        start_time = max(self._idle_time, time.perf_counter())
        self.forward_passes.append(ForwardPass(start_time, num_seqs))
        self._idle_time = start_time + self.step_seconds

    def start_download(self, tensor: Tensor) -> Callable[[], Tensor]:
        host_tensor, end_time = tensor.clone(), self._idle_time

        def wait_for_download() -> Tensor:
            if (seconds := end_time - time.perf_counter()) > 0:
                time.sleep(seconds)
            return host_tensor

        return wait_for_download


class StandInRunner(CUDAGraphRunner):
    _device: StandInDevice

    def __call__(self, batch: ForwardBatch, metadata: SamplingMetadata | None = None) -> Tensor:
        logits = super().__call__(batch, metadata)
        self._device.queue_forward_pass(len(batch.query_start_loc) - 1)
        return logits

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        self._samples.numpy()[: len(metadata.rng_keys), 0] = self._device.get_scripted_tokens(metadata) + 1
        return super().sample(logits, metadata)

    def _capture(self, run: Callable[[int], None], indices: Sequence[int]) -> list[Callable[[], None]]:
        self._logits_buffer = torch.zeros(self._max_num_logits, 1)
        return [lambda: None for _ in indices]

    def _run_lm_head(self, index: int, num_logits: int) -> None:
        """Its time is part of `step_seconds`."""


class StandInKernels(TritonKernels):
    def capture_forward(
        self, forward: Callable[[DeviceBatch], DeferredLogits], limits: BatchLimits
    ) -> StandInRunner:
        return StandInRunner(
            forward,
            lambda size, buffer: self._allocate_batch(size, limits, buffer),
            get_capture_sizes(limits.max_num_batched_tokens),
        )
