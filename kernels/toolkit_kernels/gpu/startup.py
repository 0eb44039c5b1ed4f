"""The Triton backend's start: tune the matmuls, capture the graphs, and check them against the reference."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from toolkit_kernels.errors import KernelCheckError
from toolkit_kernels.gpu.check_batches import build_check_batches
from toolkit_kernels.gpu.comparison import FP8_TOLERANCE, TOLERANCE, compute_error
from toolkit_kernels.gpu.cuda_graph import CUDAGraphRunner
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.linear_operations import LinearOperations
from toolkit_kernels.gpu.matmul_selection import WeightsByProblem
from toolkit_kernels.gpu.operation_check import Arguments, OperationChecker, intercept_operations
from toolkit_kernels.gpu.sampling import build_greedy_metadata
from toolkit_kernels.gpu.tuner import MatmulTuner
from toolkit_kernels.interface import BatchLimits, DeferredLogits, ForwardBatch
from toolkit_kernels.recurrent import RecurrentCache


class ModelSummary(NamedTuple):
    weights: WeightsByProblem
    num_blocks: int  # of the smallest KV cache
    num_state_slots: int
    vocab_size: int


class Startup:
    def __init__(
        self,
        kernels: LinearOperations,
        forward: Callable[[DeviceBatch], DeferredLogits],
        limits: BatchLimits,
        allocate_batch: Callable[[int], DeviceBatch],
    ) -> None:
        """`allocate_batch` takes a token count, and returns a batch that is all padding."""
        self._kernels, self._forward, self._limits = kernels, forward, limits
        self._allocate_batch = allocate_batch

    def capture_graphs(self, capture: Callable[[], CUDAGraphRunner]) -> CUDAGraphRunner:
        """Calls `capture` again with plain kernels if the check fails. The check overwrites the caches."""
        kernels = self._kernels
        if not kernels.settings.tune_and_check:
            return capture()
        result = self._try_capture(capture)
        if isinstance(result, str) and not kernels.settings.plain_kernels:
            warnings.warn(f"{result} Falling back to the plain kernels, which are slower.", stacklevel=2)
            kernels.settings = replace(kernels.settings, plain_kernels=True)
            result = self._try_capture(capture)
        if isinstance(result, str):
            raise KernelCheckError(f"{result} The plain kernels fail too; use backend='torch'.")
        return result

    def _try_capture(self, capture: Callable[[], CUDAGraphRunner]) -> CUDAGraphRunner | str:
        """The runner, or the description of a fault. Failed graphs are freed on return."""
        try:
            model = self._summarize_model()
            if not self._kernels.settings.plain_kernels:
                MatmulTuner(self._kernels, model.weights, self._limits.max_num_batched_tokens).tune()
            runner = capture()
            return self._find_mismatch(runner, model) or runner
        except torch.OutOfMemoryError:
            raise
        except (triton.TritonError, RuntimeError) as error:  # cuBLAS and MLIR raise the second
            return f"A kernel cannot run on {self._kernels.runtime.name}: {error}."

    def _summarize_model(self) -> ModelSummary:
        """Runs one padding token, which writes to no cache."""
        block_counts, slot_counts = [sys.maxsize], [sys.maxsize]

        def record_cache_size(name: str, call: Callable[[], Any], arguments: Arguments) -> Any:
            match arguments.get("cache"):
                case Tensor() as cache:
                    block_counts.append(len(cache))
                case RecurrentCache(states):
                    slot_counts.append(len(states))
            return call()

        with (
            intercept_operations(self._kernels, record_cache_size),
            self._kernels.matmul_selector.record_problems() as weights,
        ):
            logits = self._forward(self._allocate_batch(1))(1)
        return ModelSummary(dict(weights), min(block_counts), min(slot_counts), logits.shape[1])

    def _find_mismatch(self, runner: CUDAGraphRunner, model: ModelSummary) -> str | None:
        """The graphs must match an eager pass, each of whose operations must match the reference."""
        has_fp8_activations = any(problem.precision == "w8a8" for problem in model.weights)
        has_fp8_cache = self._kernels.settings.kv_cache_dtype == "fp8"
        tolerance = FP8_TOLERANCE if has_fp8_activations or has_fp8_cache else TOLERANCE
        batches = build_check_batches(self._limits, model.num_blocks, model.num_state_slots, model.vocab_size)
        # The graphs run first, since the eager pass's cache contents would hide a missing store.
        replays = [_replay_step(runner, batch) for batch in batches]
        for batch, (logits, token_ids) in zip(batches, replays, strict=True):
            num_tokens, checker = len(batch.input_ids), OperationChecker(self._kernels, batch, tolerance)
            device_batch = self._allocate_batch(num_tokens)
            device_batch.upload(batch)
            with intercept_operations(self._kernels, checker):
                expected = self._forward(device_batch)(len(batch.logits_indices))
            if checker.mismatch:
                return checker.mismatch
            if (error := compute_error(logits, expected)) > tolerance:
                return (
                    f"The CUDA graph of {num_tokens} tokens differs from the same kernels launched one by "
                    f"one: the relative error of its logits is {error:.2g}."
                )
            if logits.isfinite().all() and logits.argmax(1).tolist() != token_ids:
                return "The kernel of sample does not select the largest logit."
        return None


def _replay_step(runner: CUDAGraphRunner, batch: ForwardBatch) -> tuple[Tensor, list[int]]:
    """The logits, and the greedy token of each row."""
    logits = runner(batch)
    samples = runner.sample(logits, build_greedy_metadata(len(logits))).result()
    return logits.clone(), samples.token_ids.tolist()
