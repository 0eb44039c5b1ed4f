"""The input and the output of `KernelBackend.sample`."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from toolkit_kernels.arrays import Floats, Ints


@dataclass(slots=True)
class SamplingMetadata:
    """The sampling parameters of N rows. `KernelBackend.sample` gives the order in which they apply."""

    logits_indices: Ints  # [N], a row of the logits; a row may repeat
    target_token_ids: Ints  # [N], a token whose logprob is computed instead of sampling one, or -1
    temperature: Floats  # [N], 0 is greedy
    top_k: Ints  # [N], 0 is off
    top_p: Floats  # [N], 1 is off
    min_p: Floats  # [N], 0 is off
    rng_keys: NDArray[np.uint32]  # [N, 2], which the engine derives from seed and position
    num_logprobs: Ints  # [N], the number of top logprobs, or -1 for no logprobs at all
    use_processed_logprobs: Ints  # [N], 1 for the distribution sampled from, and 0 for the model's own
    bitmask_indices: Ints  # [N], a row of `grammar_bitmask`, or -1
    grammar_bitmask: Ints  # [M, ceil(vocabulary / 32)]; id i is allowed if bit i % 32 of word i // 32 is set
    penalty_offsets: Ints  # [N + 1], each row's range in the three arrays below; its ids are distinct
    penalty_token_ids: Ints
    repetition_penalties: Floats  # divides a positive logit and multiplies a negative one
    logit_biases: Floats  # is added next; it may be -inf


@dataclass(slots=True)
class SamplerOutput:
    """On the host. Logprobs are undefined in rows that requested none."""

    token_ids: Ints  # [N], -1 if no token is possible: all are masked, or the logits hold NaN
    logprobs: Floats  # [N]
    # [N, max(num_logprobs)], best first, lower id first on a tie, and -1 after the last finite logprob
    top_token_ids: Ints
    top_logprobs: Floats  # [N, max(num_logprobs)]

    def result(self) -> Self:
        """A SamplerOutput is also a PendingSamples that is already complete."""
        return self


class PendingSamples(Protocol):
    def result(self) -> SamplerOutput:
        """Block until the device has sampled."""
