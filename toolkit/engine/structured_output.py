"""Structured output for a batch: builds grammar bitmasks, and checks sampled tokens against the grammars."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from toolkit.engine.bitmask_builder import BitmaskBuilder
from toolkit.engine.choice_scoring import ChoiceResult
from toolkit.engine.outputs import (
    ChoiceStart,
    ForwardOutput,
    GrammarOutput,
    GrammarResults,
    SchedulerOutput,
    TokenUpdate,
)
from toolkit.engine.request_handle import RequestHandle
from toolkit.engine.sequence import SequenceState
from toolkit.engine.sequence_grammar import SequenceGrammar
from toolkit.grammar.matcher import Matcher
from toolkit.tokens.table import TokenTable
from toolkit_kernels.arrays import Ints

GrammarTask = Callable[..., TokenUpdate | ChoiceStart]
# Above this batch size, a GPU's bitmasks are lazy and its constrained sequences overlap their steps.
MAX_EAGER_BATCH_SIZE = 64
# Above this one, some row of a CPU's step nearly always needs the whole LM head.
MAX_NARROW_BATCH_SIZE = 4
# A grammar that disallows this token allows few, so its bitmask is cheap and a rejection is likely.
PROBE_TOKEN_BYTES = b"the"


class StructuredOutputManager:
    """Owns the matchers. Only the engine's thread calls it.

    Bitmasks are lazy on a CPU: if the best token without the bitmask is allowed, it is also the best with it,
    and testing one token costs far less than filling a bitmask. But where every row allows few tokens, their
    bitmasks save nearly all of the LM head. On a GPU bitmasks are eager, and filled during the forward pass,
    unless the batch is so large that this would take longer than the pass.

    While a request's `GrammarBudget.is_slow`, its matchers run on the request's worker thread instead. Its
    sequences are paused meanwhile, and `collect_worker_results` returns their tokens.
    """

    def __init__(
        self, table: TokenTable, max_num_logits: int, use_eager_bitmask: bool, has_lazy_logits: bool = False
    ) -> None:
        self.use_eager_bitmask = use_eager_bitmask
        self.max_eager_batch_size = MAX_EAGER_BATCH_SIZE
        self.max_narrow_batch_size = MAX_NARROW_BATCH_SIZE if has_lazy_logits else 0
        self.needs_candidates = False  # for the rows of the last `build_bitmask`
        self.bitmask_builder = BitmaskBuilder(table, max_num_logits)
        self._allowed_token_masks: dict[SequenceState, Ints] = {}  # from `allowed_token_ids`
        self.on_worker_result: Callable[[], None] = lambda: None  # called on the worker thread
        self._grammars: dict[SequenceState, tuple[SequenceGrammar, RequestHandle]] = {}
        self._worker_results: SimpleQueue[tuple[SequenceState, list[TokenUpdate | ChoiceStart]]] = (
            SimpleQueue()
        )
        self._recently_paused: set[SequenceState] = set()  # since the last `collect_worker_results`
        self._probe_token_id = (
            table.rows.index(PROBE_TOKEN_BYTES) if PROBE_TOKEN_BYTES in table.rows else None
        )

    def add_request(self, handle: RequestHandle) -> GrammarResults:
        """Create the matchers. Returns each sequence's first update, with any tokens forced at the start."""
        output, output_grammar = GrammarResults(), handle.request.output_grammar
        if output_grammar is not None and output_grammar.is_remote:
            handle.grammar_budget.is_slow = True
        if allowed_token_ids := handle.request.options.allowed_token_ids:
            mask = self.bitmask_builder.build_token_mask(np.array(allowed_token_ids))
            self._allowed_token_masks |= dict.fromkeys(handle.sequences, mask)
        for sequence in handle.sequences:
            if output_grammar is None:
                output.updates.append(TokenUpdate(sequence, sequence.prompt_length, []))
            else:
                grammar = SequenceGrammar(sequence)
                self._grammars[sequence] = grammar, handle
                self._run_task(grammar, handle, output, grammar.start, handle.grammar_budget)
        return output

    def remove_sequence(self, sequence: SequenceState) -> None:
        self._grammars.pop(sequence, None)
        self._allowed_token_masks.pop(sequence, None)

    def get_matcher(self, sequence: SequenceState) -> Matcher | None:
        entry = self._grammars.get(sequence)
        return entry and entry[0].matcher

    def supports_drafts(self, sequence: SequenceState) -> bool:
        """A logits processor may have state, so it must not see tokens that are then rejected."""
        entry = self._grammars.get(sequence)
        return not (sequence.has_logits_processors or (entry and entry[1].grammar_budget.is_slow))

    def set_draft_states(self, sequence: SequenceState, states: Sequence[Matcher | int]) -> None:
        """Keep the proposer's matchers, so that the draft's bitmasks need no second walk."""
        self._grammars[sequence][0].draft_states = states

    def prevents_overlap(self, sequences: Collection[SequenceState]) -> bool:
        """Whether the next step should wait for these sequences' tokens.

        A step that is launched ahead cannot contain the tokens that they force, so each run of forced tokens
        costs one more step. That pays only where the host's work is a large part of a step. `choices` read
        the logits after sampling.
        """
        if not self._grammars:
            return False
        grammars = [entry[0] for entry in map(self._grammars.get, sequences) if entry]
        is_mostly_constrained = 4 * len(grammars) >= len(sequences)
        return (is_mostly_constrained and len(sequences) <= self.max_eager_batch_size) or any(
            grammar.choice_trie for grammar in grammars
        )

    def build_bitmask(self, sequences: Collection[SequenceState]) -> tuple[GrammarOutput, GrammarResults]:
        """The rows to sample for each constrained sequence; and the sequences that failed or must pause."""
        builder, unsampled = self.bitmask_builder, GrammarResults()
        builder.reset()
        is_eager = self.use_eager_bitmask and len(sequences) <= self.max_eager_batch_size
        self.needs_candidates = bool(self._grammars) and self.use_eager_bitmask and not is_eager
        limits_lm_head = self._can_limit_lm_head(sequences)
        for sequence in sequences if self._grammars else ():
            entry, length = self._grammars.get(sequence), len(sequence.token_ids)
            if entry is None or sequence.has_final_token or sequence.num_computed_tokens < length:
                continue
            grammar, handle = entry
            # In a later round of this step, they would be offset by the draft tokens accepted so far.
            draft_states, grammar.draft_states = grammar.draft_states, ()
            grammar.is_masked = (
                is_eager
                or limits_lm_head
                or grammar.needs_bitmask
                or grammar.next_bitmask is not None
                or (
                    # A rejection costs an overlapped sequence two steps. Few tokens tend to be allowed after
                    # forced ones, and where few were allowed before.
                    self.use_eager_bitmask
                    and not grammar.uses_candidates
                    and (grammar.is_masked or length - 1 in sequence.forced_positions)
                    and (handle.grammar_budget.is_slow or self._allows_few_tokens(grammar.matcher))
                )
            )
            if grammar.is_masked:
                builder.add_masked_rows(grammar, draft_states, handle.grammar_budget)
            elif sequence.spec_token_ids:  # else its row is that of an unconstrained sequence
                builder.add_unmasked_row(sequence)
        for sequence, error in builder.fill_bitmasks(use_threads=self.use_eager_bitmask).items():
            if error:
                unsampled.updates.append(TokenUpdate.from_error(sequence, error))
            else:
                empty_update = partial(TokenUpdate, sequence, len(sequence.token_ids), [])
                self._submit_task(*self._grammars[sequence], empty_update, unsampled)
        if masks := self._allowed_token_masks:
            builder.apply_token_masks((seq, masks[seq]) for seq in sequences if seq in masks)
        return builder.take_output(), unsampled

    def verify_tokens(
        self, samples: list[TokenUpdate], scheduler_output: SchedulerOutput, forward_output: ForwardOutput
    ) -> GrammarResults:
        """Advance the matchers over the sampled tokens, drop disallowed ones, and append forced ones.

        Also drops a constrained sequence's rows after a rejected draft token, which its matcher must not see.
        """
        if not self._grammars:
            return GrammarResults(samples)
        output = GrammarResults()
        # Of the current sequence: the tokens accepted in this call, and whether another may follow them.
        new_token_ids: list[int] = []
        can_continue = False
        for sample in samples:
            sequence = sample.sequence
            entry, num_draft_tokens = self._grammars.get(sequence), sample.position - len(sequence.token_ids)
            if entry is None or num_draft_tokens < 0:
                output.updates.append(sample)
                continue
            if num_draft_tokens == 0:
                new_token_ids, can_continue = [], True
            elif new_token_ids[:num_draft_tokens] != sequence.spec_token_ids[:num_draft_tokens]:
                continue  # a draft token before this row was rejected
            if num_draft_tokens < len(new_token_ids):  # the row has the logprobs of a forced token
                if (
                    sample.token_ids[0] == new_token_ids[num_draft_tokens]
                    and not sequence.use_processed_logprobs
                ):
                    output.updates.append(replace(sample, is_speculative=False))
            elif can_continue and sample.error is not None:
                output.updates.append(sample)
                can_continue = False
            elif can_continue:
                grammar, handle = entry
                logits = None
                if grammar.choice_trie:  # cloned, because a worker thread may finish after this step
                    row = scheduler_output.logits_offsets[sequence] + sample.position - 1
                    logits = forward_output.get_logits()[row].clone()
                update = self._run_task(grammar, handle, output, grammar.accept_token, sample, logits)
                if update is not None and sequence.spec_token_ids:
                    new_token_ids += update.token_ids
                    can_continue = not grammar.has_final_token(update)
                else:
                    can_continue = False
        return output

    def accept_candidates(self, candidates: Mapping[SequenceState, list[int]]) -> GrammarResults:
        """Replace each rejected token with the first allowed candidate, which a bitmask would select too.

        Without one, a GPU's bitmask is filled in the background until the position is sampled again.
        """
        output = GrammarResults()
        for sequence, token_ids in candidates.items():
            grammar, handle = self._grammars[sequence]
            if not self.use_eager_bitmask or grammar.choice_trie or handle.grammar_budget.is_slow:
                continue
            position = len(sequence.token_ids)
            update = self._run_task(grammar, handle, output, grammar.accept_candidate, position, token_ids)
            if update and not update.token_ids and not handle.grammar_budget.is_slow:
                self.bitmask_builder.prefetch_bitmask(grammar, handle.grammar_budget)
        return output

    def accept_choices(self, results: Iterable[ChoiceResult]) -> GrammarResults:
        """Resume each sequence with the choice that its scoring selected."""
        output = GrammarResults()
        for sequence, path, is_forced, logprobs, error in results:
            grammar, handle = self._grammars[sequence]
            position = len(sequence.token_ids)
            if path is None:  # without an error, the bitmask alone guides the sequence from here
                output.updates.append(TokenUpdate(sequence, position, [], error=error))
            else:
                self._run_task(
                    grammar, handle, output, grammar.accept_choice, position, path, is_forced, logprobs
                )
        output.resumed = [update.sequence for update in output.updates]
        return output

    def collect_worker_results(self, timeout: float) -> GrammarResults | None:
        """The finished work of the worker threads, or None if there is none.

        Waits up to `timeout` seconds for work that started since the last call, so that a sequence whose
        grammar is usually fast does not miss every second step.
        """
        if not self._recently_paused and self._worker_results.empty():
            return None
        output, deadline = GrammarResults(), time.monotonic() + timeout
        with suppress(Empty):
            while True:
                remaining_seconds = max(deadline - time.monotonic(), 0) if self._recently_paused else 0
                sequence, results = self._worker_results.get(timeout=remaining_seconds)
                self._recently_paused.discard(sequence)
                for result in results if sequence in self._grammars else ():
                    if isinstance(result, ChoiceStart):
                        output.choice_starts.append(result)
                    else:
                        output.updates.append(result)
                        output.resumed.append(sequence)
        self._recently_paused.clear()
        return output

    def _run_task(
        self,
        grammar: SequenceGrammar,
        handle: RequestHandle,
        output: GrammarResults,
        task: GrammarTask,
        *args: Any,
    ) -> TokenUpdate | None:
        """Add `task(*args)` to `output`, and return it if it is an update. Defers a slow grammar's task."""
        if handle.grammar_budget.is_slow:
            self._submit_task(grammar, handle, partial(task, *args), output)
            return None
        try:
            result = task(*args)
        except Exception as error:
            output.updates.append(TokenUpdate.from_error(grammar.sequence, error))
            return None
        if isinstance(result, ChoiceStart):
            output.choice_starts.append(result)
            return None
        output.updates.append(result)
        return result

    def _submit_task(
        self, grammar: SequenceGrammar, handle: RequestHandle, task: GrammarTask, output: GrammarResults
    ) -> None:
        def run_on_worker() -> None:
            results: list[TokenUpdate | ChoiceStart] = []
            try:
                results.append(result := task())
                if isinstance(result, TokenUpdate) and not grammar.has_final_token(result):
                    bitmask = self.bitmask_builder.create_bitmask()
                    grammar.matcher.fill_bitmask(bitmask)
                    grammar.next_bitmask = bitmask
            except Exception as error:
                results.append(TokenUpdate.from_error(grammar.sequence, error))
            self._worker_results.put((grammar.sequence, results))
            self.on_worker_result()

        output.paused.append(grammar.sequence)
        self._recently_paused.add(grammar.sequence)
        handle.executor.submit(run_on_worker)

    def _can_limit_lm_head(self, sequences: Collection[SequenceState]) -> bool:
        """Whether every row is likely to allow so few tokens that the LM head computes only those."""
        return len(sequences) <= self.max_narrow_batch_size and all(
            entry and not entry[1].grammar_budget.is_slow and self._allows_few_tokens(entry[0].matcher)
            for entry in map(self._grammars.get, sequences)
        )

    def _allows_few_tokens(self, matcher: Matcher) -> bool:
        try:
            return self._probe_token_id is not None and not matcher.is_token_allowed(self._probe_token_id)
        except Exception:
            return True  # filling the bitmask reports the error
