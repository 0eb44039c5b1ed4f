"""The model runners of the transformers backend: over the paged KV cache, or over the model's own caches."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from toolkit.engine.cache_scope import CacheScope
from toolkit.engine.hidden_state_recorder import deliver_hidden_states
from toolkit.engine.model_runner import build_forward_batch
from toolkit.engine.outputs import ForwardOutput, SchedulerOutput
from toolkit.engine.sequence import SequenceState
from toolkit.engine.torch_threads import limit_torch_threads
from toolkit.models.transformers_adapter.own_cache import OwnCacheModel, SequenceCache
from toolkit.models.transformers_adapter.paged_attention import PagedKVCache, PagedModel

MAX_BATCHED_QUERIES = 16  # a longer chunk is compute-bound, so it gains nothing from a batch
MAX_RETAINED_PREFIXES = 4


class TransformersRunner(ABC):
    supports_overlap = False

    def __init__(self, has_packed_layers: bool) -> None:
        self._has_packed_layers = has_packed_layers

    def execute_model(self, scheduler_output: SchedulerOutput) -> ForwardOutput:
        with limit_torch_threads(scheduler_output) if self._has_packed_layers else nullcontext():
            return self._run_step(scheduler_output)

    def unload(self) -> None:
        """Free the model and its caches, even if the closed engine is still referenced."""
        vars(self).clear()
        torch.cuda.empty_cache()

    @abstractmethod
    def _run_step(self, scheduler_output: SchedulerOutput) -> ForwardOutput: ...


class PagedModelRunner(TransformersRunner):
    """One forward pass for each step, as in `ModelRunner`."""

    def __init__(self, model: PagedModel, kv_cache: PagedKVCache, has_packed_layers: bool) -> None:
        super().__init__(has_packed_layers)
        self._model, self._kv_cache = model, kv_cache

    def _run_step(self, scheduler_output: SchedulerOutput) -> ForwardOutput:
        if scheduler_output.blocks_to_copy:
            _, sources, targets = zip(*scheduler_output.blocks_to_copy, strict=True)
            self._kv_cache.copy_blocks(sources, targets)
        layers = scheduler_output.hidden_state_layers
        output = self._model.run_batch(build_forward_batch(scheduler_output), self._kv_cache, bool(layers))
        if layers:
            deliver_hidden_states(scheduler_output, {i: output.hidden_states[i].squeeze(-3) for i in layers})
        return ForwardOutput(_copy_logits(output.logits[0]))


class _Chunk(NamedTuple):
    """The tokens that a cache must consume, and the rows of logits that the last of them fill."""

    cache: SequenceCache
    token_ids: list[int]
    logits: Tensor


class OwnCacheModelRunner(TransformersRunner):
    """Such a cache cannot be rolled back or shared, so the engine uses neither drafts nor prefix caching.

    The scheduler's blocks only limit the number of cached tokens. A cache may be ahead of the scheduler if
    it was copied from another sequence, and behind it if prefill is deferred to one pass.
    """

    def __init__(
        self, model: OwnCacheModel, vocab_size: int, device: torch.device, has_packed_layers: bool
    ) -> None:
        super().__init__(has_packed_layers)
        self._model, self._vocab_size, self._device = model, vocab_size, device
        self._caches: WeakKeyDictionary[SequenceState, SequenceCache] = WeakKeyDictionary()
        self._shared_prefixes: deque[tuple[CacheScope, SequenceCache]] = deque(maxlen=MAX_RETAINED_PREFIXES)

    def _run_step(self, scheduler_output: SchedulerOutput) -> ForwardOutput:
        for sequence in list(self._caches):
            is_suspended = sequence.is_paused and sequence.fork_length
            if sequence.is_finished or not (sequence.num_computed_tokens or is_suspended):
                del self._caches[sequence]  # it has ended, or was preempted
        logits = torch.empty(len(scheduler_output.logits_indices), self._vocab_size, device=self._device)
        counts = scheduler_output.num_scheduled_tokens
        ends = (scheduler_output.num_computed_tokens + counts).tolist()
        row_ends = np.searchsorted(scheduler_output.logits_indices, counts.cumsum()).tolist()
        chunks_by_length: defaultdict[int, list[_Chunk]] = defaultdict(list)
        for sequence, end, rows in zip(
            scheduler_output.sequences, ends, logits.tensor_split(row_ends[:-1]), strict=True
        ):
            if sequence.request.on_hidden_states:
                self._compute_hidden_states(sequence, end, rows)
            elif chunk := self._prepare_chunk(sequence, end, rows):
                if self._can_batch(chunk) and sequence.fork_length != end:
                    chunks_by_length[len(chunk.token_ids)].append(chunk)
                    continue
                # At once, so that the following sequences of the same request can copy the result.
                chunk.logits.copy_(self._model.extend_cache(chunk.cache, chunk.token_ids, len(chunk.logits)))
                if sequence.fork_length == end:
                    self._shared_prefixes.appendleft((sequence.request.cache_scope, chunk.cache.copy()))
        for chunks in chunks_by_length.values():
            caches, token_ids, outputs = zip(*chunks, strict=True)
            num_logits = max(map(len, outputs))
            results = self._model.extend_caches(caches, token_ids, num_logits)
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result[num_logits - len(output) :])
        return ForwardOutput(logits)

    def _prepare_chunk(self, sequence: SequenceState, end: int, logits: Tensor) -> _Chunk | None:
        """None if this step computes nothing for the sequence."""
        cache = self._caches.get(sequence)
        if cache is None or not _can_continue(cache, sequence):
            cache = self._caches[sequence] = self._copy_prefix(sequence)
        length = len(cache.token_ids)
        if len(logits) > max(end - length, 0):
            assert cache.last_logits is not None
            logits[:1], logits = cache.last_logits, logits[1:]
        # A model that continues a cache one token at a time computes its prompt faster in one pass.
        is_deferred = not (self._model.support.can_extend or len(logits))
        return None if length >= end or is_deferred else _Chunk(cache, sequence.token_ids[length:end], logits)

    def _copy_prefix(self, sequence: SequenceState) -> SequenceCache:
        """The longest usable cache within the same request, or of the prefix that the sequence forks from."""
        request = sequence.request
        relatives = (
            cache for other, cache in self._caches.items() if other.request.prompt_ids is request.prompt_ids
        )
        prefixes = (
            cache
            for scope, cache in self._shared_prefixes
            if scope == request.cache_scope
            and len(cache.token_ids) == sequence.fork_length < len(sequence.token_ids)
        )
        usable_caches = (
            cache
            for cache in chain(relatives, prefixes)
            if _can_continue(cache, sequence)
            and sequence.token_ids[: len(cache.token_ids)] == cache.token_ids
        )
        return max(usable_caches, key=lambda cache: len(cache.token_ids), default=SequenceCache()).copy()

    def _can_batch(self, chunk: _Chunk) -> bool:
        support = self._model.support
        max_length = MAX_BATCHED_QUERIES if support.can_extend else 1
        return support.can_batch and chunk.cache.state is not None and len(chunk.token_ids) <= max_length

    def _compute_hidden_states(self, sequence: SequenceState, end: int, logits: Tensor) -> None:
        """In one pass, at the prompt's last chunk."""
        request = sequence.request
        if request.on_hidden_states and len(logits):
            output = self._model.run_uncached(sequence.token_ids[:end], len(logits), True)
            logits.copy_(output.logits[0])
            request.on_hidden_states(
                0, [output.hidden_states[i].squeeze(-3) for i in request.options.hidden_states]
            )


def _can_continue(cache: SequenceCache, sequence: SequenceState) -> bool:
    """Whether the cache has passed no position whose logits the sequence still needs."""
    return len(cache.token_ids) < sequence.num_reported_tokens + (cache.last_logits is not None)


def _copy_logits(logits: Tensor) -> Tensor:
    """A tensor of inference mode cannot be modified outside it, as a forward hook may do."""
    return logits.to(torch.float32, copy=True)
