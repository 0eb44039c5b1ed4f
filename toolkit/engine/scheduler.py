"""Continuous batching with chunked prefill: first come, first served, within a token budget for each step."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

from toolkit.engine.kv_cache_manager import KVCacheManager
from toolkit.engine.outputs import SchedulerOutput, SequenceOutput, TokenUpdate
from toolkit.engine.scheduler_output_builder import build_scheduler_output
from toolkit.engine.sequence import SequenceState
from toolkit.engine.token_commit import commit_tokens
from toolkit.errors import to_tokenglass_error
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits

# From the sequences that can take draft tokens, and the step's sequence and token counts, to some drafts.
ProposeDrafts = Callable[[Iterable[SequenceState], int, int], Iterable[tuple[SequenceState, list[int]]]]


class Scheduler:
    """With its KV cache manager, the only code that modifies a `SequenceState`. It holds no tensors."""

    def __init__(
        self, kv_cache_manager: KVCacheManager, limits: BatchLimits, propose_drafts: ProposeDrafts
    ) -> None:
        self.kv_cache_manager = kv_cache_manager
        self.limits = limits
        self._propose_drafts = propose_drafts
        # Ordered sets, oldest first, so that an aborted sequence is removed in constant time.
        self.waiting: OrderedDict[SequenceState, None] = OrderedDict()
        self.running: dict[SequenceState, None] = {}
        # Their callbacks read a step's tensors on the host, so no step is scheduled ahead meanwhile.
        self._observed_sequences: set[SequenceState] = set()
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        # Of the step that is being scheduled. It computes each sequence up to its end position, exclusive.
        self._end_positions: dict[SequenceState, int] = {}
        self._token_budget = self._logits_budget = 0
        self._has_drafts = self._needs_preemption = False

    @property
    def has_runnable_sequences(self) -> bool:
        return any(not sequence.is_paused for sequence in chain(self.running, self.waiting))

    @property
    def can_schedule_ahead(self) -> bool:
        """Whether a step may be needed after the one in flight, whatever tokens that one samples."""
        if self._observed_sequences:
            return False
        return bool(self.waiting) or any(
            sequence.num_computed_tokens + 1 < sequence.max_length for sequence in self.running
        )

    def add_sequence(self, sequence: SequenceState) -> None:
        if sequence.request.on_hidden_states or sequence.request.on_logits:
            self._observed_sequences.add(sequence)
        self.waiting[sequence] = None

    def prepend_sequence(self, sequence: SequenceState) -> None:
        """Queue a sequence of a request that has already run, ahead of the requests that have not."""
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def finish_sequence(self, sequence: SequenceState) -> None:
        sequence.is_finished = True
        self._observed_sequences.discard(sequence)
        self._remove_sequence(sequence)

    def pause_sequence(self, sequence: SequenceState) -> None:
        """Skip a sequence until `resume_sequence`. It keeps its blocks, and can still be preempted."""
        sequence.is_paused = True
        sequence.spec_token_ids = []

    def suspend_sequence(self, sequence: SequenceState) -> None:
        """Pause a sequence and free its blocks, which stay in the prefix cache for its forks."""
        self.pause_sequence(sequence)
        sequence.fork_length = len(sequence.token_ids)
        if sequence.num_computed_tokens == sequence.fork_length:  # else it was preempted while paused
            self.kv_cache_manager.cache_fork_prefix(sequence)
        self._remove_sequence(sequence)

    def resume_sequence(self, sequence: SequenceState) -> None:
        if sequence.is_finished:
            return
        sequence.is_paused = False
        self.rewind_sequence(sequence)
        if sequence not in self.running and sequence not in self.waiting:
            self.prepend_sequence(sequence)

    def rewind_sequence(self, sequence: SequenceState) -> None:
        """Logits do not outlast their step, so a position whose logits went unused is computed again."""
        sequence.spec_token_ids = []
        sequence.num_computed_tokens = min(sequence.num_computed_tokens, sequence.num_reported_tokens - 1)

    def schedule(self, placeholder_ids: Mapping[SequenceState, int] | None = None) -> SchedulerOutput | None:
        """Running sequences first, then waiting ones, then draft tokens. None if nothing can run.

        As in vLLM, `num_computed_tokens` advances here. Draft tokens count once they are accepted.

        While the previous step is in flight, `placeholder_ids` stand for the tokens that it samples. They are
        scheduled like draft tokens, and no others are.
        """
        self._token_budget = self.limits.max_num_batched_tokens
        self._logits_budget = self.limits.max_num_logits
        self.kv_cache_manager.begin_step(self.running)
        self._has_drafts = self._needs_preemption = False
        if self._schedule_running() if placeholder_ids is None else self._schedule_ahead(placeholder_ids):
            self._schedule_waiting()
        self.kv_cache_manager.end_step()
        if not self._end_positions:
            return None
        if placeholder_ids is None:
            self._schedule_drafts()
        output = self._build_output()
        self._end_positions = {}  # an idle engine must not keep finished sequences alive
        return output

    def update_from_output(self, updates: Iterable[TokenUpdate]) -> list[SequenceOutput]:
        """Commit tokens, verify draft tokens against them, and finish the sequences that have ended."""
        outputs = []
        for update in updates:
            sequence, position = update.sequence, update.position
            if sequence.is_finished or (
                update.is_speculative
                and (position > sequence.num_computed_tokens or sequence.has_final_token)
            ):
                continue
            if update.error is not None:
                self.finish_sequence(sequence)
                outputs.append(
                    SequenceOutput(
                        sequence, sequence.num_reported_tokens, [], error=to_tokenglass_error(update.error)
                    )
                )
                continue
            output = commit_tokens(update)
            if output.finish_reason:
                if sequence.request.shared_prefix_length == sequence.prompt_length:
                    self.kv_cache_manager.cache_fork_prefix(sequence)
                self.finish_sequence(sequence)
            outputs.append(output)
        return outputs

    def _schedule_running(self) -> bool:
        """True if every running sequence that is not paused was scheduled, so that others may be admitted."""
        end_positions = self._end_positions
        # How many more sequences fit if each computes one token. Their budget is subtracted in bulk.
        decode_capacity = decode_limit = self._get_decode_capacity()
        for sequence in list(self.running):
            length = len(sequence.token_ids)
            # The common case, inline: one new token that completes no block. A preempted sequence has no
            # allocated tokens.
            if (
                sequence.num_computed_tokens + 1 == sequence.num_reported_tokens == length
                and length % BLOCK_SIZE
                and length <= sequence.num_allocated_tokens
                and decode_capacity
                and not sequence.is_paused
            ):
                end_positions[sequence] = length
                decode_capacity -= 1
            elif not sequence.is_paused:
                self._subtract_decode_tokens(decode_limit - decode_capacity)
                is_allocated = length <= sequence.num_allocated_tokens
                if not (decode_capacity and (is_allocated or self._preempt_until_allocated(sequence))):
                    return False
                self._schedule_sequence(sequence)
                decode_capacity = decode_limit = self._get_decode_capacity()
        self._subtract_decode_tokens(decode_limit - decode_capacity)
        return True

    def _schedule_ahead(self, placeholder_ids: Mapping[SequenceState, int]) -> bool:
        """As `_schedule_running`, but without preemption, which would free a sequence that is in flight."""
        kv_cache_manager, end_positions = self.kv_cache_manager, self._end_positions
        decode_capacity = decode_limit = self._get_decode_capacity()
        for sequence in self.running:
            length, placeholder_id = len(sequence.token_ids), placeholder_ids.get(sequence)
            if placeholder_id is not None and length // BLOCK_SIZE > sequence.num_cached_blocks:
                kv_cache_manager.cache_scheduled_tokens(sequence, length)
            if sequence.is_paused or (placeholder_id is not None and length + 1 == sequence.max_length):
                continue
            if not decode_capacity:
                return False
            if placeholder_id is None:
                self._subtract_decode_tokens(decode_limit - decode_capacity)
                end = min(length, sequence.num_computed_tokens + self._token_budget)
            else:
                end = length + 1
            if end > sequence.num_allocated_tokens and not kv_cache_manager.allocate_slots(sequence, end):
                self._needs_preemption = True
                return False
            if placeholder_id is None:
                self._schedule_sequence(sequence)
                decode_capacity = decode_limit = self._get_decode_capacity()
            else:
                sequence.spec_token_ids, end_positions[sequence] = [placeholder_id], length
                decode_capacity -= 1
        self._subtract_decode_tokens(decode_limit - decode_capacity)
        return True

    def _schedule_waiting(self) -> None:
        admitted = []
        for sequence in self.waiting:
            if sequence.is_paused:
                continue
            if not (
                self._get_decode_capacity()
                and self.kv_cache_manager.allocate_sequence(sequence, self._token_budget)
            ):
                break
            if sequence.fork_length == sequence.request.shared_prefix_length:  # not a fork for `choices`
                self.num_cached_tokens += sequence.num_computed_tokens
            if sequence.num_cached_prompt_tokens is None:
                sequence.num_cached_prompt_tokens = min(sequence.num_computed_tokens, sequence.prompt_length)
            self._schedule_sequence(sequence)
            admitted.append(sequence)
        for sequence in admitted:
            self.running[sequence] = self.waiting.pop(sequence)

    def _schedule_drafts(self) -> None:
        """Draft tokens get only the budget and the blocks that are left, and preempt nothing."""
        candidates = (
            sequence
            for sequence, end in self._end_positions.items()
            if end == len(sequence.token_ids) < sequence.max_length - 1
        )
        num_tokens = self.limits.max_num_batched_tokens - self._token_budget
        for sequence, draft in self._propose_drafts(candidates, len(self._end_positions), num_tokens):
            end = len(sequence.token_ids)
            draft = draft[: min(self._token_budget, self._logits_budget, sequence.max_length - 1 - end)]
            draft = draft[: self.kv_cache_manager.get_max_end(sequence) - end]
            end += len(draft)
            if end <= sequence.num_allocated_tokens or self.kv_cache_manager.allocate_slots(sequence, end):
                sequence.spec_token_ids = draft
                self._has_drafts |= bool(draft)
                self._subtract_decode_tokens(len(draft))

    def _get_decode_capacity(self) -> int:
        """Paused sequences do not count toward `max_num_seqs`, so a slow grammar keeps no request waiting."""
        return min(
            self._token_budget, self._logits_budget, self.limits.max_num_seqs - len(self._end_positions)
        )

    def _subtract_decode_tokens(self, count: int) -> None:
        self._token_budget -= count
        self._logits_budget -= count

    def _preempt_until_allocated(self, sequence: SequenceState) -> bool:
        """Preempt the youngest sequences until this one has its blocks. They are recomputed later."""
        end = min(len(sequence.token_ids), sequence.num_computed_tokens + self._token_budget)
        while sequence in self.running:
            if self.kv_cache_manager.allocate_slots(sequence, end):
                return True
            youngest, _ = self.running.popitem()
            self.kv_cache_manager.free_sequence(youngest)
            self.prepend_sequence(youngest)
            self.num_preemptions += 1
        return False

    def _schedule_sequence(self, sequence: SequenceState) -> None:
        first_logits_position = sequence.num_reported_tokens - 1
        end = len(sequence.token_ids) - sequence.has_final_token
        # Not `min`, whose call costs more than these two comparisons, for every sequence in every step.
        if end - sequence.num_computed_tokens > self._token_budget:
            end = sequence.num_computed_tokens + self._token_budget
        if end - first_logits_position > self._logits_budget:
            end = first_logits_position + self._logits_budget
        if self.kv_cache_manager.has_recurrent_state:
            end = min(end, self.kv_cache_manager.get_max_end(sequence))
        self._end_positions[sequence] = end
        self._token_budget -= end - sequence.num_computed_tokens
        if end > first_logits_position:
            self._logits_budget -= end - first_logits_position
        # Cached before they are computed, so that requests that arrive together share their prefill.
        is_prefill = sequence.num_computed_tokens < sequence.prompt_length
        if is_prefill or end // BLOCK_SIZE > sequence.num_cached_blocks:
            self.kv_cache_manager.cache_scheduled_tokens(sequence, end)

    def _build_output(self) -> SchedulerOutput:
        return build_scheduler_output(
            self._end_positions,
            self.kv_cache_manager,
            hidden_state_layers=frozenset(
                index
                for sequence in self._observed_sequences
                if sequence in self._end_positions
                for index in sequence.request.options.hidden_states
            ),
            has_drafts=self._has_drafts,
            needs_preemption=self._needs_preemption,
        )

    def _remove_sequence(self, sequence: SequenceState) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.kv_cache_manager.free_sequence(sequence)
