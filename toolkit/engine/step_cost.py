"""The cost of a forward pass, in units of computing one token. It decides which draft tokens pay."""

from collections import deque
from statistics import median
from typing import NamedTuple

# Fitted to SmolLM2-135M and -360M on a Zen 3 CPU.
FIXED_COST_FRACTION = 0.3  # of reading the weights, that a compute-bound step does not hide
HIDDEN_TOKEN_COST = 0.5  # of a token in a memory-bound step, including the host's work
# The host drafts for one sequence, and fills its further bitmasks, in the time that a GPU reads this much.
GPU_BYTES_PER_DRAFTED_SEQUENCE = 10**9
MIN_GPU_DRAFT_BATCH_SIZE = 4  # a small model's step is bound by the host anyway
MIN_TIMINGS, MAX_TIMINGS = 3, 15  # whose median is used, since a first pass may compile kernels


def get_max_gpu_draft_batch_size(step_weight_bytes: int) -> int:
    """The GPU idles while the host drafts. In a larger batch, that takes longer than the drafts save."""
    return max(MIN_GPU_DRAFT_BATCH_SIZE, -(-step_weight_bytes // GPU_BYTES_PER_DRAFTED_SEQUENCE))


class StepCost(NamedTuple):
    """A roofline: a step is bound either by reading the weights or by computing its tokens."""

    weight_read_cost: float

    def get_cost(self, num_tokens: float) -> float:
        return max(
            self.weight_read_cost + HIDDEN_TOKEN_COST * num_tokens,
            FIXED_COST_FRACTION * self.weight_read_cost + num_tokens,
        )

    def get_added_cost(self, num_tokens: float, num_added_tokens: float) -> float:
        return self.get_cost(num_tokens + num_added_tokens) - self.get_cost(num_tokens)

    def is_compute_bound(self, num_tokens: int) -> bool:
        return num_tokens > self.weight_read_cost


class CostRatio:
    """The duration of a draft model's pass over that of the target model's step with as many tokens.

    Decode and prefill differ: on a GPU, a small model's decode is bound by kernel launches.
    """

    def __init__(self, prior: float) -> None:
        self._prior = prior
        # Seconds for each unit of `StepCost`, indexed by `is_compute_bound`.
        self._draft_timings = [deque[float](maxlen=MAX_TIMINGS) for _ in range(2)]
        self._target_timings = [deque[float](maxlen=MAX_TIMINGS) for _ in range(2)]

    def get_ratio(self, is_compute_bound: bool) -> float:
        draft, target = self._draft_timings[is_compute_bound], self._target_timings[is_compute_bound]
        return median(draft) / median(target) if min(len(draft), len(target)) >= MIN_TIMINGS else self._prior

    def record_draft_pass(self, cost: StepCost, num_tokens: int, seconds: float) -> None:
        self._draft_timings[cost.is_compute_bound(num_tokens)].append(seconds / cost.get_cost(num_tokens))

    def record_target_step(self, cost: StepCost, num_tokens: int, seconds: float) -> None:
        self._target_timings[cost.is_compute_bound(num_tokens)].append(seconds / cost.get_cost(num_tokens))

    def reset_draft_passes(self) -> None:
        for timings in self._draft_timings:
            timings.clear()
