"""Validation and argument marshalling for the sampling kernel."""

import threading
from dataclasses import fields
from itertools import accumulate

import numpy as np

from toolkit_kernels.cpu.formats import FP32, MatrixView, get_row_stride
from toolkit_kernels.cpu.memory import ArenaAllocator, get_address
from toolkit_kernels.cpu.pool import ThreadPool
from toolkit_kernels.cpu.program import Program, Span
from toolkit_kernels.cpu.sampling import EXACT_LOGITS, SampleArgs, sample
from toolkit_kernels.cpu.trace import check_range
from toolkit_kernels.locks import call_with_lock
from toolkit_kernels.sampling import SamplerOutput, SamplingMetadata

_FLOAT_FIELDS = {"temperature", "top_p", "min_p", "repetition_penalties", "logit_biases"}
_INPUT_DTYPES = {
    field.name: np.float32 if field.name in _FLOAT_FIELDS else np.int32 for field in fields(SamplingMetadata)
}
assert tuple(_INPUT_DTYPES) == SampleArgs._fields[: len(_INPUT_DTYPES)]


class Sampler:
    """A sampler for one `vocab_size`. Each row is one task."""

    def __init__(self, pool: ThreadPool, allocator: ArenaAllocator, vocab_size: int) -> None:
        self._vocab_size, self._stride = vocab_size, get_row_stride(vocab_size, FP32)
        self._num_rows = np.zeros(1, np.int64)
        self._program = Program(pool, allocator)
        placeholder_args = (0,) * (len(SampleArgs._fields) + 3)  # a MatrixView field has four values
        self._arguments = self._program.add_operation(
            sample, placeholder_args, self._num_rows, 1, scratch_bytes=4 * self._stride
        )
        self._lock = threading.RLock()

    def run(
        self,
        logits: MatrixView,
        num_logits: int,
        metadata: SamplingMetadata,
        spans: list[Span] | None,
        mode: int = EXACT_LOGITS,
        lm_head: int = 0,
    ) -> SamplerOutput:
        """Any other `mode` writes to `logits`, and needs `lm_head`: the address of its `LogitsArgs`."""
        self._validate_metadata(metadata, num_logits)
        num_rows, max_num_logprobs = len(metadata.logits_indices), max([0, *metadata.num_logprobs.tolist()])
        # One buffer for all inputs and one for all outputs, since taking an address costs more than a copy.
        arrays = [
            np.ascontiguousarray(getattr(metadata, name), dtype) for name, dtype in _INPUT_DTYPES.items()
        ]
        inputs = np.frombuffer(b"".join(arrays), np.uint8)
        *input_addresses, _ = accumulate([array.nbytes for array in arrays], initial=get_address(inputs))
        outputs = np.zeros((2, num_rows * (1 + max_num_logprobs)), np.int32)
        token_ids, logprobs, address = outputs[0], outputs[1].view(np.float32), get_address(outputs)
        token_ids.fill(-1)
        output_addresses = [
            address + start + 4 * offset for offset in (0, num_rows) for start in (0, token_ids.nbytes)
        ]
        sizes = max_num_logprobs, 4 * metadata.grammar_bitmask.shape[-1], *logits, self._stride, mode, lm_head

        def run_program() -> None:
            self._arguments[:] = *input_addresses, *output_addresses, *sizes
            self._num_rows[0] = num_rows
            self._program.run(spans)

        call_with_lock(self._lock, run_program)
        shape = num_rows, max_num_logprobs
        return SamplerOutput(
            token_ids[:num_rows],
            logprobs[:num_rows],
            token_ids[num_rows:].reshape(shape),
            logprobs[num_rows:].reshape(shape),
        )

    def _validate_metadata(self, metadata: SamplingMetadata, num_logits: int) -> None:
        check_range("logits_indices", metadata.logits_indices, num_logits)
        check_range("target_token_ids", metadata.target_token_ids, self._vocab_size, start=-1)
        check_range("penalty_token_ids", metadata.penalty_token_ids, self._vocab_size)
        check_range("bitmask_indices", metadata.bitmask_indices, len(metadata.grammar_bitmask), start=-1)
        if len(metadata.grammar_bitmask) and 32 * metadata.grammar_bitmask.shape[1] < self._vocab_size:
            raise ValueError(f"grammar_bitmask has fewer bits per row than vocab_size ({self._vocab_size}).")
