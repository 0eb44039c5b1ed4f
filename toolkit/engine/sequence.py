"""The state of one sequence. Every stage of a step reads it, and only the scheduler modifies it."""

import secrets
import struct
from array import array
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from torch import Tensor

from toolkit.engine.options import Options
from toolkit.engine.penalties import LogitAdjustments
from toolkit.engine.request import Request
from toolkit.output.logprobs import TopLogprobs

NO_LOGPROBS = -1  # as a value of `num_logprobs`; 0 requests the logprob of the token itself
SAMPLING_PARAMS_DTYPE = np.dtype(
    [(name, np.float32) for name in ("temperature", "top_k", "top_p", "min_p")]
    + [("seed", np.uint64), ("num_logprobs", np.int32), ("use_processed_logprobs", np.int32)]
)
_FORK_OPTIONS = Options(logprobs=0, seed=0)


class TokenLogprobs(NamedTuple):
    logprob: float
    top_logprobs: TopLogprobs


class SequenceState:
    """One of a request's `n` sequences.

    Prefill, decode and jump-forward decoding differ only in how far `num_computed_tokens` is behind
    `token_ids`. A token is reported once it has the logprobs that the request asks for, so
    `num_reported_tokens` can be behind too: a forced token's logprobs come from the next forward pass.
    """

    def __init__(self, request: Request, index: int = 0) -> None:
        options, prompt_ids = request.options, request.prompt_ids
        self.request, self.index = request, index
        self.prompt_length = len(prompt_ids)
        self.max_length = len(prompt_ids) + request.max_tokens
        request_seed = secrets.randbits(64) if options.seed is None else options.seed
        self.seed = int.from_bytes(sha256(f"{request_seed} {index}".encode()).digest()[:8])
        self.num_logprobs = NO_LOGPROBS if options.logprobs is None else options.logprobs
        self.use_processed_logprobs = options.logprobs is not None and options.logprobs_mode == "processed"
        # Constant columns of SamplingMetadata, as bytes so that a step concatenates them in one call.
        self.packed_sampling_params = request.packed_sampling_params + struct.pack(
            "Qii", self.seed, self.num_logprobs, self.use_processed_logprobs
        )

        self.token_ids = list(prompt_ids)
        # Draft tokens that this step computes and has not verified yet. Or one placeholder, which is
        # negative, for the token that the previous step sampled and the host has not read.
        self.spec_token_ids: list[int] = []
        self.forced_positions: set[int] = set()
        self.num_computed_tokens = 0  # in the KV cache, or scheduled to be in this step
        self.num_reported_tokens = request.first_reported_position
        self.unreported_logprobs: dict[int, TokenLogprobs] = {}  # by position
        self.logit_adjustments = LogitAdjustments.from_request(request)
        self.has_logits_processors = bool(options.logits_processors)
        # Whether the host must know each token before it can describe how to sample the next.
        self.needs_host_tokens = bool(
            request.output_grammar or options.logits_processors or request.bad_words
        )
        self.has_final_token = request.max_tokens == 0  # no token follows, so the last needs no forward pass
        # Waits for its grammar, or is suspended (no blocks, in no queue) while `choices` are scored.
        self.is_paused = False
        self.is_finished = False

        self.block_tables: list[array[int]] = []  # one for each KV cache group
        self.num_freed_blocks: list[int] = []  # for each group, the leading blocks that left the window
        self.num_allocated_tokens = 0  # that fit the shortest of `block_tables`
        self.num_cached_blocks = 0  # leading full blocks that were offered to the prefix cache
        self.num_cached_prompt_tokens: int | None = None  # found in the prefix cache at its first admission
        self.block_hashes: list[bytes] = []  # of leading full blocks; computed on demand, and then kept
        # Leading tokens that another sequence left in the prefix cache for this one.
        self.fork_length = request.shared_prefix_length
        self.is_reused_fork = False  # later forks continue its tokens, so its partial block is cached

    @property
    def has_placeholder(self) -> bool:
        return bool(self.spec_token_ids) and self.spec_token_ids[0] < 0

    def append_token(self, token_id: int) -> None:
        """Append a token. If it equals the next draft token, this step has already computed it."""
        if self.spec_token_ids:
            spec_token_id = self.spec_token_ids.pop(0)
            if spec_token_id == token_id or spec_token_id < 0:
                self.num_computed_tokens += 1
            else:
                self.spec_token_ids.clear()
        self.token_ids.append(token_id)
        self.has_final_token = token_id in self.request.stop_ids or len(self.token_ids) == self.max_length
        if self.logit_adjustments:
            self.logit_adjustments.add_output_token(token_id)

    def create_draft_replica(self) -> "SequenceState":
        """This sequence in a draft model's KV cache. It shares the tokens, the penalties and the noise."""
        replica = SequenceState(replace(self.request, options=_FORK_OPTIONS, bad_words=None, on_logits=None))
        replica.token_ids, replica.logit_adjustments = self.token_ids, self.logit_adjustments
        replica.packed_sampling_params = self.request.packed_sampling_params + struct.pack(
            "Qii", self.seed, 0, True
        )
        return replica

    def fork(
        self, token_ids: list[int], on_logits: Callable[[Tensor], None], start: int = 1
    ) -> "SequenceState":
        """A sequence that continues this one with `token_ids`, and reports logprobs from index `start`."""
        fork = SequenceState(replace(self.request, options=_FORK_OPTIONS, on_logits=on_logits))
        fork.token_ids = self.token_ids + token_ids
        fork.fork_length = len(self.token_ids)
        fork.num_reported_tokens = fork.fork_length + start
        fork.max_length, fork.has_final_token = len(fork.token_ids), True
        return fork
