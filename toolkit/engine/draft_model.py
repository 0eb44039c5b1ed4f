"""Runs a draft model: one forward pass samples the next draft token of each sequence.

The model has its own KV cache, which may be any number of tokens behind a sequence. So a step that does not
use the model costs nothing, and preemption, forced tokens and prefix cache hits need no special case.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from toolkit.engine.arrays import to_int32_array
from toolkit.engine.bitmask_builder import build_token_bitmask
from toolkit.engine.draft_builder import DraftBuilder
from toolkit.engine.model_executor import ModelExecutor
from toolkit.engine.outputs import NO_TARGET, ForwardOutput, GrammarOutput, GrammarRow, SchedulerOutput
from toolkit.engine.sampler import Sampler, build_sampling_batch
from toolkit.engine.scheduler_output_builder import pack_scheduler_output
from toolkit.engine.sequence import SequenceState
from toolkit.tokens.table import TokenKind, TokenTable


class DraftSample(NamedTuple):
    token_id: int
    probability: float  # under the draft model


@dataclass
class _CacheEntry:
    """A sequence in the draft model's KV cache."""

    replica: SequenceState
    is_supported: bool
    computed_draft_ids: list[int] = field(default_factory=list)  # after `replica.num_computed_tokens`


class DraftModel:
    def __init__(self, executor: ModelExecutor, table: TokenTable) -> None:
        """`table` is the target model's. The two models' logits may differ in their padding."""
        self.executor = executor
        self._manager, self._sampler = executor.kv_cache_manager, Sampler(executor.kernels)
        self._entries: dict[SequenceState, _CacheEntry] = {}
        token_ids = np.flatnonzero([kind is not TokenKind.PADDING for kind in table.kinds])
        self._default_bitmask = build_token_bitmask(token_ids, executor.vocab_size)
        self._target_bitmask_width = -(-len(table) // 32)

    def count_uncomputed_tokens(self, builder: DraftBuilder) -> int | None:
        """The tokens that the builder's next sample needs. None if the model cannot draft for it."""
        sequence = builder.sequence
        if sequence not in self._entries:
            self._entries[sequence] = _CacheEntry(sequence.create_draft_replica(), self._supports(sequence))
        entry, length = self._entries[sequence], len(sequence.token_ids) + len(builder.token_ids)
        if not entry.is_supported or length > self.executor.max_model_len:
            return None
        return length - _discard_rejected_tokens(entry, builder.token_ids)

    def sample_tokens(self, builders: Sequence[DraftBuilder]) -> tuple[dict[DraftBuilder, DraftSample], int]:
        """A token for each builder that one pass can catch up with, and that pass's token count.

        Call `count_uncomputed_tokens` for each builder first.
        """
        if (step := self._schedule_pass(builders)) is None:
            return {}, 0
        forward_output = self.executor.runner.execute_model(step)
        ready = [builder for builder in builders if self._get_replica(builder) in step.logits_offsets]
        # As for the target model, a bitmask is filled only if the best token without it is disallowed.
        samples = self._sample_rows(
            step, forward_output, {b: b.sequence.request.requires_eager_bitmask for b in ready}
        )
        disallowed = [builder for builder, sample in samples.items() if not _is_allowed(builder, sample)]
        for builder in disallowed:
            del samples[builder]
        samples |= self._sample_rows(step, forward_output, dict.fromkeys(disallowed, True))
        return samples, len(step.input_ids)

    def remove_sequence(self, sequence: SequenceState) -> None:
        if entry := self._entries.pop(sequence, None):
            self._manager.free_sequence(entry.replica)

    def recover_from_failure(self, builders: Sequence[DraftBuilder]) -> None:
        """After a failed pass no block can be trusted. Its sequences continue without the model."""
        self._manager.reset_prefix_cache()
        self._manager.take_blocks_to_copy()
        for builder in builders:
            self._entries[builder.sequence].is_supported = False
            self._manager.free_sequence(self._get_replica(builder))

    def _get_replica(self, builder: DraftBuilder) -> SequenceState:
        return self._entries[builder.sequence].replica

    def _supports(self, sequence: SequenceState) -> bool:
        """A prompt or a `logit_bias` may have a padding id that only the target model has."""
        adjusted_ids = sequence.logit_adjustments.entries.token_ids if sequence.logit_adjustments else ()
        max_token_id = max(*sequence.token_ids, *adjusted_ids, 0)
        return max_token_id < self.executor.vocab_size and not sequence.request.options.allowed_token_ids

    def _schedule_pass(self, builders: Sequence[DraftBuilder]) -> SchedulerOutput | None:
        manager = self._manager
        for sequence, entry in self._entries.items():
            if entry.replica.block_tables and not sequence.block_tables:  # it was preempted or suspended
                manager.free_sequence(entry.replica)
                entry.computed_draft_ids = []
        manager.begin_step([entry.replica for entry in self._entries.values() if entry.replica.block_tables])
        replicas, starts, token_counts, logits_offsets = [], [], [], {}
        input_ids: list[int] = []
        logits_indices: list[int] = []
        for builder in builders:
            entry, length = self._entries[builder.sequence], len(builder.sequence.token_ids)
            replica, token_budget = (
                entry.replica,
                self.executor.limits.max_num_batched_tokens - len(input_ids),
            )
            if not (
                token_budget and (replica.block_tables or manager.allocate_sequence(replica, token_budget))
            ):
                continue
            start = replica.num_computed_tokens + len(entry.computed_draft_ids)
            end = min(length + len(builder.token_ids), start + token_budget, manager.get_max_end(replica))
            if not manager.allocate_slots(replica, end):
                end = min(end, replica.num_allocated_tokens)
            if end <= start:
                continue
            entry.computed_draft_ids = builder.token_ids[: max(end - length, 0)]
            input_ids += replica.token_ids[start:end] + entry.computed_draft_ids[max(start - length, 0) :]
            replica.num_computed_tokens, replica.spec_token_ids = min(end, length), builder.token_ids.copy()
            manager.cache_scheduled_tokens(replica, replica.num_computed_tokens)
            if end == length + len(builder.token_ids):
                logits_offsets[replica] = len(logits_indices) - (end - 1)
                logits_indices.append(len(input_ids) - 1)
            replicas.append(replica)
            starts.append(start)
            token_counts.append(end - start)
        manager.end_step()
        if not replicas:
            return None
        return pack_scheduler_output(
            tuple(replicas),
            starts,
            token_counts,
            manager,
            input_ids=to_int32_array(input_ids),
            logits_indices=to_int32_array(logits_indices),
            logits_offsets=logits_offsets,
        )

    def _sample_rows(
        self, step: SchedulerOutput, forward_output: ForwardOutput, is_masked: dict[DraftBuilder, bool]
    ) -> dict[DraftBuilder, DraftSample]:
        """With the target's own noise, penalties and thresholds, so that both tend to select one token."""
        bitmasks, rows, builders = [self._default_bitmask], {}, []
        for builder, needs_bitmask in is_masked.items():
            index = 0
            if builder.matcher and needs_bitmask:
                try:
                    builder.matcher.fill_bitmask(bitmask := np.empty(self._target_bitmask_width, np.int32))
                except Exception:
                    continue  # the sequence fails only if its matcher raises on a sampled token too
                index = len(bitmasks)
                bitmasks.append(np.resize(bitmask, len(self._default_bitmask)) & self._default_bitmask)
            rows[self._get_replica(builder)] = [GrammarRow(len(builder.token_ids), NO_TARGET, index)]
            builders.append(builder)
        if not builders:
            return {}
        batch = build_sampling_batch(step, rows, GrammarOutput(np.stack(bitmasks), 0, rows))
        updates = self._sampler.sample_tokens(forward_output, batch).result()
        return {
            builder: DraftSample(update.token_ids[0], math.exp(update.logprobs[0].logprob))
            for builder, update in zip(builders, updates, strict=True)
            if update.error is None
        }


def _is_allowed(builder: DraftBuilder, sample: DraftSample) -> bool:
    """A matcher's error concerns one request, so it must not fail the pass of the others."""
    try:
        return builder.matcher is None or builder.matcher.is_token_allowed(sample.token_id)
    except Exception:
        return False


def _discard_rejected_tokens(entry: _CacheEntry, draft_ids: list[int]) -> int:
    """Returns how many tokens of the sequence and `draft_ids` stay computed; never the last one."""
    replica, length = entry.replica, len(entry.replica.token_ids)
    start = replica.num_computed_tokens
    expected_ids = replica.token_ids[start : start + len(entry.computed_draft_ids)] + draft_ids
    for computed_id, expected_id in zip(entry.computed_draft_ids, expected_ids, strict=False):
        if computed_id != expected_id:
            break
        start += 1
    start = min(start, length + len(draft_ids) - 1)
    replica.num_computed_tokens, replica.num_reported_tokens = min(start, length), length
    entry.computed_draft_ids = draft_ids[: max(start - length, 0)]
    return start
