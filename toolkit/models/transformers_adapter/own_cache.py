"""Runs a model with its own cache for each sequence: recurrent, hybrid and legacy architectures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from toolkit.models.transformers_adapter.cache_batching import (
    concatenate_caches,
    copy_cache,
    get_cache_bytes,
    select_cache_row,
)
from toolkit.models.transformers_adapter.forward import ModelCaller, ModelOutput


@dataclass(frozen=True)
class CacheSupport:
    """What a model's cache computes correctly. With none of it, each step computes the whole sequence."""

    can_decode: bool = False  # continue a cache with one token
    can_extend: bool = False  # with several tokens
    can_batch: bool = False  # continue several caches in one call
    needs_positions: bool = False  # the model does not infer them from its cache
    needs_initial_cache: bool = False  # the model does not create its cache


@dataclass
class SequenceCache:
    token_ids: list[int] = field(default_factory=list)  # that `state` has consumed
    state: Any = None
    last_logits: Tensor | None = None  # [1, vocabulary], after `token_ids`; None if they were not computed

    def copy(self) -> "SequenceCache":
        return SequenceCache(self.token_ids.copy(), copy_cache(self.state), self.last_logits)


class OwnCacheModel:
    def __init__(self, model: PreTrainedModel, support: CacheSupport) -> None:
        self._caller, self.support = ModelCaller(model), support

    def run_uncached(self, token_ids: list[int], num_logits: int, output_hidden_states: bool) -> ModelOutput:
        """One pass over a whole sequence, with the logits after its last `num_logits` tokens."""
        return self._caller.run_forward(
            torch.tensor([token_ids], device=self._caller.device),
            range(len(token_ids) - num_logits, len(token_ids)),
            output_hidden_states=output_hidden_states,
        )

    def extend_cache(self, cache: SequenceCache, token_ids: list[int], num_logits: int) -> Tensor:
        """Consume `token_ids`, and return the logits after the last `num_logits` of them."""
        if not self.support.can_decode:
            cache.token_ids += token_ids
            logits = self.run_uncached(cache.token_ids, num_logits, False).logits[0]
            cache.last_logits = logits[-1:] if num_logits else None
            return logits
        if self.support.can_extend or not cache.token_ids:
            return self.extend_caches([cache], [token_ids], num_logits)[0]
        first_logits_index = len(token_ids) - num_logits
        rows = [
            self.extend_caches([cache], [[token_id]], int(index >= first_logits_index))[0]
            for index, token_id in enumerate(token_ids)
        ]
        return torch.cat(rows)

    def extend_caches(
        self, caches: Sequence[SequenceCache], token_ids: Sequence[list[int]], num_logits: int
    ) -> Tensor:
        """Continue each cache with equally many tokens, in one call. Returns [caches, logits, vocabulary]."""
        device, num_tokens = self._caller.device, len(token_ids[0])
        lengths = torch.tensor([len(cache.token_ids) for cache in caches], device=device)[:, None]
        is_batch, state, attention_mask = len(caches) > 1, caches[0].state, None
        if is_batch:
            has_keys = get_cache_bytes(state)[0] > 0
            state = concatenate_caches([cache.state for cache in caches])
            if has_keys:
                longest = max(len(cache.token_ids) for cache in caches)
                attention_mask = (
                    torch.arange(longest + num_tokens, device=device) >= longest - lengths
                ).long()
        elif state is None and self.support.needs_initial_cache:
            state = DynamicCache(config=self._caller.model.config)
        needs_positions = self.support.needs_positions or is_batch
        output = self._caller.run_forward(
            torch.tensor(token_ids, device=device),
            range(num_tokens - num_logits, num_tokens),
            position_ids=lengths + torch.arange(num_tokens, device=device) if needs_positions else None,
            attention_mask=attention_mask,
            cache=state,
            use_cache=True,
        )
        for row, cache in enumerate(caches):
            cache.token_ids += token_ids[row]
            cache.state = (
                select_cache_row(output.cache, row, len(cache.token_ids)) if is_batch else output.cache
            )
            cache.last_logits = output.logits[row, -1:] if num_logits else None
        return output.logits
