"""The sampler's launcher: one upload, two kernels and one download, for any sampling parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import triton
from torch import Tensor

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.packed_buffer import align_num_words
from toolkit_kernels.gpu.sampling_inputs import HEADER_WORDS, pack_metadata
from toolkit_kernels.gpu.sampling_reduce import (
    GROUP_SIZE,
    GROUPS_PER_PROGRAM,
    NUM_STATS,
    reduce_logits_kernel,
)
from toolkit_kernels.gpu.sampling_select import select_token_kernel
from toolkit_kernels.sampling import SamplerOutput, SamplingMetadata

MAX_ROWS_PER_LAUNCH = 256  # each row needs scratch memory for an fp32 copy of its logits


@dataclass(frozen=True)
class PendingDownload:
    """The PendingSamples of this backend."""

    wait_for_download: Callable[[], Tensor]
    num_logprobs: int

    def result(self) -> SamplerOutput:
        words = self.wait_for_download().numpy()[:, :, : 1 + self.num_logprobs]
        token_ids, logprobs = words[:, 0] - 1, words[:, 1].view(np.float32)
        return SamplerOutput(token_ids[:, 0], logprobs[:, 0], token_ids[:, 1:], logprobs[:, 1:])


def sample(logits: Tensor, metadata: SamplingMetadata, device: Device) -> PendingDownload:
    num_rows, num_logprobs = len(metadata.logits_indices), int(metadata.num_logprobs.max(initial=0))
    samples = allocate_samples(num_rows, num_logprobs, device)
    launch_sampler(logits, upload_metadata(metadata, device), samples, num_rows)
    return PendingDownload(device.start_download(samples), num_logprobs)


def allocate_samples(num_rows: int, num_logprobs: int, device: Device) -> Tensor:
    """For each row, ids and logprobs: of the sampled token, then of the most probable ones."""
    return torch.zeros(num_rows, 2, 1 + num_logprobs, dtype=torch.int32, device=device.torch_device)


def upload_metadata(metadata: SamplingMetadata, device: Device) -> Tensor:
    """Start the copy into a new buffer. Returns its header, which keeps the whole buffer alive."""
    arrays = pack_metadata(metadata)
    num_words = sum(map(len, arrays))
    host_buffer = device.allocate_pinned_buffer(align_num_words(num_words))
    np.concatenate(arrays, out=host_buffer.numpy()[-num_words:])
    buffer = torch.empty(len(host_buffer), dtype=torch.int32, device=device.torch_device)
    return buffer.copy_(host_buffer, non_blocking=True)[-HEADER_WORDS:]


def launch_sampler(logits: Tensor, header: Tensor, samples: Tensor, num_padded_rows: int) -> None:
    """Safe to capture: the kernels read the row count from `header`."""
    vocab_size = logits.shape[1]
    num_chunks = triton.cdiv(vocab_size, GROUPS_PER_PROGRAM.value * GROUP_SIZE.value)
    num_groups = num_chunks * GROUPS_PER_PROGRAM.value
    num_scratch_rows = min(num_padded_rows, MAX_ROWS_PER_LAUNCH)
    samples[:num_padded_rows].zero_()
    arguments = {
        "logits_ptr": logits,
        "header_ptr": header,
        "processed_logits_ptr": logits.new_empty(
            num_scratch_rows, num_groups * GROUP_SIZE.value, dtype=torch.float32
        ),
        "group_stats_ptr": logits.new_empty(
            num_scratch_rows, NUM_STATS.value, num_groups, dtype=torch.float32
        ),
        "candidates_ptr": logits.new_empty(num_scratch_rows, num_groups, dtype=torch.int32),
        "samples_ptr": samples,
        "num_columns": samples.shape[2],
        "VOCAB_SIZE": vocab_size,
        "NUM_GROUPS": num_groups,
        "BLOCK_GROUPS": triton.next_power_of_2(num_groups),
    }
    for first_row in range(0, num_padded_rows, MAX_ROWS_PER_LAUNCH):
        arguments["first_row"], num_rows = first_row, min(MAX_ROWS_PER_LAUNCH, num_padded_rows - first_row)
        launches = ((reduce_logits_kernel, (num_chunks, num_rows), 8), (select_token_kernel, (num_rows,), 16))
        for kernel, grid, num_warps in launches:
            kernel[grid](
                *[arguments[name] for name in kernel.arg_names],
                num_warps=num_warps,
                maxnreg=8 * num_warps,  # without a limit, ptxas rounds the register count down and spills
                enable_fp_fusion=False,  # FMA would round the noise differently from the reference
            )


def build_greedy_metadata(num_rows: int) -> SamplingMetadata:
    """Greedy sampling of `num_rows` rows, without penalties, bitmasks or logprobs."""

    def fill_rows(value: float, dtype: type = np.int32) -> np.ndarray:
        return np.full(num_rows, value, dtype)

    return SamplingMetadata(
        logits_indices=np.arange(num_rows, dtype=np.int32),
        target_token_ids=fill_rows(-1),
        temperature=fill_rows(0, np.float32),
        top_k=fill_rows(0),
        top_p=fill_rows(1, np.float32),
        min_p=fill_rows(0, np.float32),
        rng_keys=np.zeros((num_rows, 2), np.uint32),
        num_logprobs=fill_rows(-1),
        use_processed_logprobs=fill_rows(0),
        bitmask_indices=fill_rows(-1),
        grammar_bitmask=np.zeros((0, 0), np.int32),
        penalty_offsets=np.zeros(num_rows + 1, np.int32),
        penalty_token_ids=np.zeros(0, np.int32),
        repetition_penalties=np.zeros(0, np.float32),
        logit_biases=np.zeros(0, np.float32),
    )
