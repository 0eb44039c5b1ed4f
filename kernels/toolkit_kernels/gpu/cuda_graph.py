"""A step as CUDA graphs: the layers, the LM head and the sampler, each captured at several sizes.

A graph depends only on a padded count, so decode, jump-forward, draft and prefill tokens share it. The three
are replayed back to back. They are separate because prefill has far fewer rows of logits than tokens, and
because the host may fill grammar bitmasks while the first two run.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.packed_buffer import align_num_words
from toolkit_kernels.gpu.placeholders import resolve_placeholders
from toolkit_kernels.gpu.sampling import (
    PendingDownload,
    allocate_samples,
    launch_sampler,
    upload_metadata,
)
from toolkit_kernels.gpu.sampling_inputs import HEADER_WORDS, pack_metadata
from toolkit_kernels.interface import DeferredLogits, ForwardBatch
from toolkit_kernels.pipelining import MAX_NUM_LOGPROBS, PipelinedForward
from toolkit_kernels.sampling import PendingSamples, SamplingMetadata

# Holds 512 bitmasks of 262,144 ids, or a million penalty entries. Larger metadata is sampled without a graph.
METADATA_CAPACITY_WORDS = 5 * 2**20
# Up to this many rows, the LM head's time is that of reading its weights, so padding rows cost nothing.
MAX_MEMORY_BOUND_ROWS = 64


def get_capture_sizes(max_size: int) -> list[int]:
    """Powers of two up to 32, multiples of 32 up to 512, then increments of at most an eighth."""
    sizes = [1]
    while (size := sizes[-1]) < max_size:
        increment = max(32, 2 ** (size.bit_length() - 1) // 8)
        sizes.append(min(max_size, size + min(size, increment)))
    return sizes


class CUDAGraphRunner(PipelinedForward):
    """The input buffer holds the sampling metadata, which ends at a fixed address, and then the batch.

    A step's inputs are therefore contiguous, and one copy uploads them.
    """

    def __init__(
        self,
        forward: Callable[[DeviceBatch], DeferredLogits],
        allocate_batch: Callable[[int, Tensor | None], DeviceBatch],
        sizes: list[int],
    ) -> None:
        """`allocate_batch` takes one of the ascending `sizes`, and the buffer to use, if any."""
        largest_batch = allocate_batch(sizes[-1], None)
        self._device, self._sizes = largest_batch.device, sizes
        self._batch_start = align_num_words(METADATA_CAPACITY_WORDS) + HEADER_WORDS
        self._inputs = largest_batch.buffer.new_zeros(self._batch_start + len(largest_batch.buffer))
        self._header = self._inputs[self._batch_start - HEADER_WORDS : self._batch_start]
        self._batches = [allocate_batch(size, self._inputs[self._batch_start :]) for size in sizes]
        self._max_num_logits = len(largest_batch.logits_indices)
        self._samples = allocate_samples(self._max_num_logits, MAX_NUM_LOGPROBS, self._device)
        self._forward = forward  # a graph holds only addresses, so this keeps the weights and caches alive
        self._deferred_logits: dict[int, DeferredLogits] = {}  # by the index of a size
        self._logits_buffer: Tensor | None = None  # allocated once the vocabulary's size is known
        self._logits: Tensor | None = None  # the view of it that the last step returned
        self._uploaded: tuple[SamplingMetadata, Tensor] | None = None  # with its header

        self._layer_graphs = self._capture(self._run_layers, range(len(sizes)))
        self._lm_head_graphs = self._capture(
            lambda index: self._run_lm_head(index, sizes[index]),
            range(bisect_left(sizes, self._max_num_logits + 1)),
        )
        exponents = range((self._max_num_logits - 1).bit_length() + 1)
        self._sampler_graphs = self._capture(self._run_sampler, exponents)

    def warm_up(self) -> None:
        """Compile the LM head's kernels for the row counts that no graph has."""
        self._run_lm_head(len(self._sizes) - 1, self._max_num_logits)

    def __call__(self, batch: ForwardBatch, metadata: SamplingMetadata | None = None) -> Tensor:
        index, num_logits = bisect_left(self._sizes, len(batch.input_ids)), len(batch.logits_indices)
        size = self._sizes[index]
        with self._device.activate():
            self._upload(self._batches[index], batch, metadata)
            self._layer_graphs[index]()
            is_padding_cheap = size <= MAX_MEMORY_BOUND_ROWS or 2 * num_logits > size
            if num_logits and is_padding_cheap and index < len(self._lm_head_graphs):
                self._lm_head_graphs[index]()
            else:
                self._run_lm_head(index, num_logits)
            assert self._logits_buffer is not None
            self._logits = self._logits_buffer[:num_logits]
            return self._logits

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> PendingSamples:
        num_rows, num_logprobs = len(metadata.logits_indices), int(metadata.num_logprobs.max(initial=0))
        if num_rows > self._max_num_logits or num_logprobs > MAX_NUM_LOGPROBS:
            raise ValueError(
                f"The sampler takes {self._max_num_logits} rows with {MAX_NUM_LOGPROBS} logprobs, "
                f"not {num_rows} with {num_logprobs}."
            )
        with self._device.activate():
            if self._uploaded is None or self._uploaded[0] is not metadata:
                self._upload(None, None, metadata)
            assert self._uploaded is not None
            header, self._uploaded = self._uploaded[1], None
            if logits is self._logits and header is self._header:
                self._sampler_graphs[max(num_rows - 1, 0).bit_length()]()
            else:
                launch_sampler(logits, header, self._samples, num_rows)
            return PendingDownload(self._device.start_download(self._samples[:num_rows]), num_logprobs)

    def _upload(
        self, device_batch: DeviceBatch | None, batch: ForwardBatch | None, metadata: SamplingMetadata | None
    ) -> None:
        arrays = pack_metadata(metadata)
        self._uploaded = None if metadata is None else (metadata, self._header)
        if metadata is not None and sum(map(len, arrays)) > self._batch_start:
            self._uploaded, arrays = (metadata, upload_metadata(metadata, self._device)), pack_metadata(None)
            if device_batch is not None:  # the graph resolves placeholders only in the input buffer
                resolve_placeholders(
                    torch.zeros_like(device_batch.input_ids), self._samples, self._uploaded[1]
                )
        num_metadata_words = sum(map(len, arrays))
        batch_arrays = device_batch.build_arrays(batch) if device_batch and batch else {}
        num_batch_words = device_batch.layout.count_used_words(batch_arrays) if device_batch else 0
        host_buffer = self._device.allocate_pinned_buffer(num_metadata_words + num_batch_words)
        host_words = host_buffer.numpy()
        np.concatenate(arrays, out=host_words[:num_metadata_words])
        if device_batch is not None:
            device_batch.layout.pack(batch_arrays, host_words[num_metadata_words:])
        start = self._batch_start - num_metadata_words
        self._inputs[start : start + len(host_buffer)].copy_(host_buffer, non_blocking=True)

    def _capture(self, run: Callable[[int], None], indices: range) -> list[Callable[[], None]]:
        return self._device.capture_graphs([partial(run, index) for index in reversed(indices)])[::-1]

    def _run_layers(self, index: int) -> None:
        resolve_placeholders(self._batches[index].input_ids, self._samples, self._header)
        self._deferred_logits[index] = self._forward(self._batches[index])

    def _run_lm_head(self, index: int, num_logits: int) -> None:
        """All sizes share one buffer, since a graph's own output would stay allocated for each size."""
        logits = self._deferred_logits[index](num_logits)
        if self._logits_buffer is None:
            self._logits_buffer = logits.new_empty(self._max_num_logits, logits.shape[1])
        self._logits_buffer[:num_logits].copy_(logits)

    def _run_sampler(self, exponent: int) -> None:
        assert self._logits_buffer is not None
        launch_sampler(
            self._logits_buffer, self._header, self._samples, min(2**exponent, self._max_num_logits)
        )
