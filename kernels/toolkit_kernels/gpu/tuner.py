"""Times each matmul's candidates on the model's own weights, and selects the fastest correct one."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
import triton
from torch import Tensor
from tqdm import tqdm

from toolkit_kernels.gpu.comparison import TOLERANCE, ReferenceView, compute_error
from toolkit_kernels.gpu.linear_operations import LinearOperations
from toolkit_kernels.gpu.matmul import PackedWeight, get_weight_values
from toolkit_kernels.gpu.matmul_configs import TOKEN_BUCKETS, MatmulConfig, get_token_bucket, list_candidates
from toolkit_kernels.gpu.matmul_selection import TuningKey, WeightsByProblem
from toolkit_kernels.gpu.tuning_cache import TuningCache, format_key
from toolkit_kernels.interface import KernelBackend, ResidualStream

TIME_LIMIT_SECONDS = 60
TIMED_WEIGHT_BYTES = 2**28  # several times the L2 cache, so that the weights come from memory
MAX_OUTPUT_ELEMENTS = 2**26
MAX_COMPARED_ROWS = 64
NUM_TRIALS, NUM_REPLAYS = 3, 8
# A tile may exceed the GPU's shared memory, and cuBLAS may lack a kind of FP8 scale.
CANDIDATE_ERRORS = (triton.TritonError, RuntimeError, ValueError)

Candidate = MatmulConfig | None


class Trial:
    """One matmul at one token count, with random inputs."""

    def __init__(
        self, kernels: LinearOperations, key: TuningKey, weights: Sequence[PackedWeight], max_num_tokens: int
    ) -> None:
        self._kernels, self.key = kernels, key
        problem, bucket = key
        self._weights = weights[: triton.cdiv(TIMED_WEIGHT_BYTES, get_weight_values(weights[0]).nbytes)]
        max_num_rows = max(768, MAX_OUTPUT_ELEMENTS // problem.out_features // 256 * 256)
        num_tokens = min(bucket, max_num_tokens, max_num_rows)
        generator = torch.Generator(kernels.device).manual_seed(0)
        randn = partial(torch.randn, generator=generator, device=kernels.device)
        self._x = randn(num_tokens, problem.in_features, dtype=kernels.dtype)
        self._norm_weight = 1 + randn(problem.in_features) / 4
        self._graph_inputs: list[Tensor] = []

    def compile(self, config: MatmulConfig) -> None:
        self._select(config)
        self._kernels.matmul_launcher.compile_only = True
        try:
            self._compute(self._kernels, self._x, self._weights[0])
        finally:
            self._kernels.matmul_launcher.compile_only = False

    def filter_correct(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """With `batch_invariant`, a candidate must also equal the first one bitwise."""
        kernels, weight = self._kernels, self._weights[0]
        rows = slice(None, None, len(self._x) // MAX_COMPARED_ROWS | 1)
        expected = self._compute(ReferenceView(kernels), self._x[rows], weight)
        correct = []
        for config in candidates:
            with suppress(*CANDIDATE_ERRORS):
                self._select(config)
                if compute_error(self._compute(kernels, self._x, weight)[rows], expected) <= TOLERANCE and (
                    not kernels.settings.batch_invariant or self._are_bitwise_equal(config, candidates[0])
                ):
                    correct.append(config)
        return correct

    def prepare_timing(self, config: Candidate) -> Callable[[], None]:
        """A function to capture, and to keep while its graph lives. A norm's sums of squares are known."""
        stream = self._create_stream(self._x)
        is_addition = self.key[0].operation == "linear_add_residual"

        def run() -> None:
            self._select(config)
            if not is_addition:  # computed by the warm-up call; the graph keeps only their address
                self._graph_inputs.append(self._kernels.get_sum_squares(stream))
            for weight in self._weights:
                self._launch(self._kernels, self._x, weight, stream)
                if is_addition:  # cuBLAS leaves the addition and these sums to another launch
                    self._kernels.get_sum_squares(stream)

        return run

    def _are_bitwise_equal(self, *configs: Candidate) -> bool:
        """Another summation order changes only a few rounded results, so this uses several weights."""
        for weight in self._weights:
            results = []
            for config in configs:
                self._select(config)
                results.append(self._compute(self._kernels, self._x, weight))
            if not torch.equal(*results):
                return False
        return True

    def _select(self, config: Candidate) -> None:
        self._kernels.matmul_selector.tuned_configs[self.key] = config

    def _create_stream(self, x: Tensor) -> ResidualStream[Tensor]:
        if self.key[0].operation == "linear_add_residual":
            return ResidualStream(x.new_full((len(x), self.key[0].out_features), 0.01))
        return ResidualStream(x)

    def _launch(
        self,
        kernels: KernelBackend,
        x: Tensor,
        weight: PackedWeight,
        stream: ResidualStream[Tensor],
    ) -> Tensor:
        match self.key[0].operation:
            case "linear":
                return kernels.linear(x, weight)
            case "linear_add_residual":
                kernels.linear_add_residual(x, weight, stream)
                return stream.residual
            case operation:
                return getattr(kernels, operation)(stream, self._norm_weight, 1e-6, weight)

    def _compute(self, kernels: LinearOperations | ReferenceView, x: Tensor, weight: PackedWeight) -> Tensor:
        stream = self._create_stream(x)
        result = self._launch(kernels, x, weight, stream)
        return result if stream.pending_update is None else result + stream.pending_update


class MatmulTuner:
    def __init__(self, kernels: LinearOperations, weights: WeightsByProblem, max_num_tokens: int) -> None:
        self._kernels, self._weights, self._max_num_tokens = kernels, weights, max_num_tokens
        self._cache = TuningCache(kernels.runtime, kernels.dtype, kernels.settings.batch_invariant)
        self._configs = kernels.matmul_selector.tuned_configs

    def tune(self) -> None:
        """Fills the selector's configs. Those that the time limit cuts off are tuned by the next start."""
        buckets = [bucket for bucket in TOKEN_BUCKETS if bucket <= get_token_bucket(self._max_num_tokens)]
        buckets.insert(1, buckets.pop())  # decode at batch 1 and prefill matter most
        keys_by_bucket = [[(problem, bucket) for problem in self._weights] for bucket in buckets]
        pending = [[key for key in keys if not self._load_config(key)] for keys in keys_by_bucket]
        if not any(pending):
            return
        deadline, longest_seconds = time.monotonic() + TIME_LIMIT_SECONDS, 0.0
        description = f"Tuning matmuls for {self._kernels.runtime.name} (first start only)"
        show_progress = self._kernels.settings.progress
        with tqdm(list(filter(None, pending)), description, leave=False, disable=not show_progress) as bar:
            for keys in bar:
                start = time.monotonic()
                if start + longest_seconds > deadline:
                    break
                self._tune_bucket(keys)
                self._cache.save()
                longest_seconds = max(longest_seconds, time.monotonic() - start)

    def _list_candidates(self, key: TuningKey) -> list[Candidate]:
        kernels = self._kernels
        return list_candidates(*key, kernels.dtype, kernels.runtime, kernels.settings.batch_invariant)

    def _load_config(self, key: TuningKey) -> bool:
        for config in self._list_candidates(key):
            if self._cache.entries.get(format_key(key), "missing") == (config and list(config)):
                self._configs[key] = config
                return True
        return False

    def _tune_bucket(self, keys: Sequence[TuningKey]) -> None:
        trials = [Trial(self._kernels, key, self._weights[key[0]], self._max_num_tokens) for key in keys]
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for trial in trials:
                for config in filter(None, self._list_candidates(trial.key)):
                    trial.compile(config)
        correct = [
            (trial, config)
            for trial in trials
            for config in trial.filter_correct(self._list_candidates(trial.key))
        ]
        functions = [trial.prepare_timing(config) for trial, config in correct]
        seconds = map(self._measure_seconds, self._kernels.runtime.capture_graphs(functions))
        ranking = sorted(zip(seconds, correct, strict=True), key=lambda item: item[0])
        for key in keys:  # without a correct candidate, the default stays, and the start-up check reports it
            del self._configs[key]
        for _, (trial, winner) in reversed(ranking):
            self._configs[trial.key] = winner
            self._cache.entries[format_key(trial.key)] = winner and list(winner)

    def _measure_seconds(self, replay: Callable[[], None]) -> float:
        marker = torch.zeros(1, device=self._kernels.device)
        durations = []
        for _ in range(NUM_TRIALS):
            start = time.perf_counter()
            for _ in range(NUM_REPLAYS):
                replay()
            self._kernels.runtime.start_download(marker)()  # waits for the replays
            durations.append(time.perf_counter() - start)
        return min(durations)
