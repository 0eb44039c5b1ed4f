"""Finds the fastest way to run a model that reproduces its plain forward pass on a few tokens.

A model's flags do not say whether it mixes tokens outside attention, or where it takes positions from.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from toolkit.errors import LoadError
from toolkit.models.transformers_adapter.cache_batching import get_cache_bytes
from toolkit.models.transformers_adapter.own_cache import CacheSupport, OwnCacheModel, SequenceCache
from toolkit.models.transformers_adapter.paged_attention import PagedKVCache, PagedModel
from toolkit_kernels.interface import BLOCK_SIZE, ForwardBatch

NUM_TOKENS, PREFIX_LENGTH = 9, 3  # of the test sequence; the logits after its prefix are compared
_NUM_COMPARED = NUM_TOKENS - PREFIX_LENGTH
# Relative errors above these are not rounding.
_MAX_FP32_ERROR, _MAX_16_BIT_ERROR = 1e-3, 0.1
# Classes of `transformers.cache_utils`, by name because not every version has each.
_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_BATCHABLE_LAYERS = _ATTENTION_LAYERS | {
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


@dataclass(frozen=True)
class ExecutionPlan:
    model: PagedModel | OwnCacheModel
    vocab_size: int  # the width of the logits
    num_hidden_states: int
    bytes_per_token: int  # of cache
    bytes_per_sequence: int  # of recurrent state


def select_execution_plan(model: PreTrainedModel, num_token_ids: int) -> ExecutionPlan:
    """`num_token_ids` is the size of the embedding table."""
    check = _ModelCheck(model, num_token_ids)
    plan = partial(
        ExecutionPlan, vocab_size=check.expected.shape[1], num_hidden_states=check.num_hidden_states
    )
    support = check.find_decode_support()
    paged_cache = PagedKVCache(num_blocks=2)
    if _has_only_cache_layers(model, _ATTENTION_LAYERS):
        paged_model = PagedModel(model)
        if check.is_correct(partial(check.run_paged, paged_model, paged_cache)) and paged_cache.layers:
            return plan(paged_model, bytes_per_token=paged_cache.bytes_per_token, bytes_per_sequence=0)
    cache = SequenceCache()
    if support.can_decode:
        can_extend = replace(support, can_extend=True)
        support = can_extend if check.is_correct(partial(check.run_chunks, can_extend, 2)) else support
        if _has_only_cache_layers(model, _BATCHABLE_LAYERS):
            support = replace(support, can_batch=check.is_correct(partial(check.run_batched, support)))
        OwnCacheModel(model, support).extend_cache(cache, check.token_ids[:PREFIX_LENGTH], 1)
    token_bytes, state_bytes = get_cache_bytes(cache.state)
    return plan(
        OwnCacheModel(model, support),
        bytes_per_token=token_bytes // PREFIX_LENGTH,
        bytes_per_sequence=state_bytes,
    )


def _has_only_cache_layers(model: PreTrainedModel, layer_names: set[str]) -> bool:
    """Excludes what only a long sequence would reveal, such as sparse attention or Llama 4's query scale."""
    if getattr(model.config.get_text_config(decoder=True), "attn_temperature_tuning", False):
        return False
    try:
        layers = DynamicCache(config=model.config).layers
    except (AttributeError, KeyError, ValueError):  # an architecture with a cache class of its own
        return False
    return {type(layer).__name__ for layer in layers} <= layer_names


class _ModelCheck:
    """Each `run_` method returns logits to compare with `expected`, and interleaves another sequence."""

    def __init__(self, model: PreTrainedModel, num_token_ids: int) -> None:
        self._model = model
        sequences = np.random.default_rng(0).integers(num_token_ids // 8, num_token_ids // 2, (2, NUM_TOKENS))
        self.token_ids, self._other_ids = sequences.tolist()
        uncached = OwnCacheModel(model, CacheSupport())
        output = uncached.run_uncached(self.token_ids, NUM_TOKENS, output_hidden_states=True)
        self.num_hidden_states = len(output.hidden_states)
        logits = output.logits[0].float()
        self.expected = logits[PREFIX_LENGTH:]
        self._tolerance = _MAX_FP32_ERROR if model.dtype == torch.float32 else _MAX_16_BIT_ERROR
        if not logits.isfinite().all():
            raise LoadError(
                "The model's logits are not finite: its weights are corrupt or overflow this dtype."
            )
        prefix_logits = uncached.run_uncached(self.token_ids[:PREFIX_LENGTH], PREFIX_LENGTH, False).logits[0]
        if _get_relative_error(prefix_logits, logits[:PREFIX_LENGTH]) > self._tolerance:
            raise LoadError("The model is not causal: a token's logits depend on the tokens after it.")

    def find_decode_support(self) -> CacheSupport:
        """Decoding is what `generate` does, so its error calibrates the tolerance of the other checks."""
        for needs_initial_cache in (False, True):
            for needs_positions in (True, False):
                support = CacheSupport(
                    can_decode=True, needs_positions=needs_positions, needs_initial_cache=needs_initial_cache
                )
                if (error := self._measure_error(partial(self.run_chunks, support, 1))) <= self._tolerance:
                    rounding_error = max(4 * torch.finfo(self._model.dtype).eps, 2e-5)
                    self._tolerance = min(self._tolerance, 4 * error + rounding_error)
                    return support
        return CacheSupport()

    def is_correct(self, run: Callable[[], Tensor]) -> bool:
        return self._measure_error(run) <= self._tolerance

    def run_chunks(self, support: CacheSupport, chunk_size: int) -> Tensor:
        model, cache = OwnCacheModel(self._model, support), SequenceCache()
        model.extend_cache(cache, self.token_ids[:PREFIX_LENGTH], 0)
        model.extend_cache(SequenceCache(), self._other_ids[:2], 0)
        if cache.state is None:
            raise NotImplementedError("The model returns no cache.")
        cache = cache.copy()
        starts = range(PREFIX_LENGTH, NUM_TOKENS, chunk_size)
        return torch.cat(
            [model.extend_cache(cache, self.token_ids[i : i + chunk_size], chunk_size) for i in starts]
        )

    def run_batched(self, support: CacheSupport) -> Tensor:
        """The test sequence is the shorter, padded one, and alternates between a batch and running alone."""
        model, cache, other_cache = OwnCacheModel(self._model, support), SequenceCache(), SequenceCache()
        model.extend_cache(cache, self.token_ids[:PREFIX_LENGTH], 0)
        model.extend_cache(other_cache, self._other_ids, 0)
        rows: list[Tensor] = []
        for size in (1, 2, 1, 2) if support.can_extend else (1,) * _NUM_COMPARED:
            token_ids = self.token_ids[len(cache.token_ids) :][:size]
            if len(rows) == 2:
                rows.append(model.extend_cache(cache, token_ids, size))
            else:
                rows.append(model.extend_caches([other_cache, cache], [token_ids] * 2, size)[1])
        return torch.cat(rows)

    def run_paged(self, model: PagedModel, cache: PagedKVCache) -> Tensor:
        """Each step has the other sequence's tokens, and then those of the test sequence."""
        rows = []
        for start, end in ((0, PREFIX_LENGTH), (PREFIX_LENGTH, 5), (5, 7), (7, NUM_TOKENS)):
            positions, count = np.arange(start, end, dtype=np.int32), end - start
            batch = ForwardBatch(
                input_ids=np.array(self._other_ids[start:end] + self.token_ids[start:end], np.int32),
                positions=np.tile(positions, 2),
                slot_mapping=np.concatenate([positions, positions + BLOCK_SIZE])[None],
                query_start_loc=np.array([0, count, 2 * count], np.int32),
                block_tables=np.array([[[0], [1]]], np.int32),
                logits_indices=np.arange(count, 2 * count if start else count, dtype=np.int32),
            )
            rows.append(model.run_batch(batch, cache, False).logits[0])
        return torch.cat(rows)

    def _measure_error(self, run: Callable[[], Tensor]) -> float:
        try:
            return _get_relative_error(run(), self.expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model fails in its own way on inputs that it does not support
            logging.getLogger("tokenglass").debug("%s cannot run this way: %r", type(self._model), error)
            return float("inf")


def _get_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the row with the second largest error: rounding may select another expert for one token."""
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf).topk(2).values[1].item()
