"""The step pipeline: schedule, execute, mask, sample, verify, update, process outputs.

On a GPU, steps overlap: step n + 1 is scheduled and launched before the host reads the tokens of step n.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from toolkit.engine.choice_scoring import ChoiceScorer
from toolkit.engine.detokenizer import SequenceDetokenizer
from toolkit.engine.model_runner import ModelRunner
from toolkit.engine.output_processor import OutputProcessor, ProcessedOutputs
from toolkit.engine.outputs import (
    NO_TARGET,
    ForwardOutput,
    GrammarResults,
    SchedulerOutput,
    SequenceOutput,
    TokenUpdate,
)
from toolkit.engine.request_handle import RequestHandle
from toolkit.engine.sampler import (
    PendingTokens,
    Sampler,
    SamplingBatch,
    build_sampling_batch,
    select_sequences_with_unused_logits,
)
from toolkit.engine.scheduler import Scheduler
from toolkit.engine.sequence import SequenceState
from toolkit.engine.spec_decode import DraftProposer
from toolkit.engine.structured_output import StructuredOutputManager

# Receives a step and its logits, and may return logits that replace them.
ForwardHook = Callable[[SchedulerOutput, Tensor], Tensor | None]
# Of the last step's duration: how long the next step waits for grammar work on worker threads.
GRAMMAR_WAIT_FRACTION = 0.5


@dataclass(frozen=True)
class EngineStats:
    """The result of `Engine.stats`. The first four fields are gauges; the others count from start-up.

    Attributes:
        running: Sequences that are being computed.
        waiting: Sequences that wait to be scheduled.
        blocks: The KV cache's capacity, in blocks.
        free_blocks: Blocks that no sequence uses.
        prompt_tokens: Tokens in the submitted prompts.
        cached_tokens: Tokens that were read from the prefix cache instead of computed.
        generated_tokens: Output tokens.
        forced_tokens: Output tokens that a constraint forced.
        preemptions: The number of times that a sequence was preempted because the KV cache was full.
        steps: Forward passes.
    """

    running: int
    waiting: int
    blocks: int
    free_blocks: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    forced_tokens: int
    preemptions: int
    steps: int


@dataclass(slots=True)
class Step:
    """A step from its launch until its tokens are committed."""

    scheduler_output: SchedulerOutput
    forward_output: ForwardOutput | None = None  # None if the step has failed
    sampling_batch: SamplingBatch | None = None
    pending_tokens: PendingTokens | None = None


class EngineCore:
    """Connects the stages. Only the engine's thread calls its methods, except for `get_stats`."""

    def __init__(
        self,
        scheduler: Scheduler,
        proposer: DraftProposer,
        model_runner: ModelRunner,
        structured_output: StructuredOutputManager,
        sampler: Sampler,
    ) -> None:
        self.scheduler, self.proposer, self.model_runner = scheduler, proposer, model_runner
        self.structured_output, self.sampler = structured_output, sampler
        self.output_processor = OutputProcessor()
        self.choice_scorer = ChoiceScorer(scheduler)
        self.forward_hooks: OrderedDict[int, ForwardHook] = OrderedDict()
        # Hooks that read only positions and no output tokens, so that steps may still overlap.
        self.position_hooks: OrderedDict[int, ForwardHook] = OrderedDict()
        self.use_overlap = proposer.competes_with_overlap = model_runner.supports_overlap
        self._step_in_flight: Step | None = None
        self.on_phase: Callable[[str], None] = lambda phase: None  # for the profiler
        self._last_step_seconds = 0.0
        self._num_steps = self._num_prompt_tokens = self._num_generated_tokens = self._num_forced_tokens = 0

    @property
    def has_work(self) -> bool:
        return self._step_in_flight is not None or self.scheduler.has_runnable_sequences

    def add_request(self, handle: RequestHandle) -> ProcessedOutputs:
        """Queue a request's sequences. An output that the grammar forces entirely finishes here."""
        self._num_prompt_tokens += len(handle.request.prompt_ids)
        self.output_processor.add_request(handle)
        for sequence in handle.sequences:
            self.scheduler.add_sequence(sequence)
        return self._process_outputs(self._commit(self.structured_output.add_request(handle)))

    def abort_request(self, handle: RequestHandle) -> None:
        handle.grammar_budget.cancel()
        for detokenizer in handle.unfinished_detokenizers.copy():
            self._free_sequence(handle, detokenizer)

    def step(self) -> ProcessedOutputs | None:
        """Launch one forward pass, and commit its tokens or those of the step in flight.

        None if no sequence can run. An exception in the model or the sampler fails the step's sequences, and
        no others.
        """
        start_time = time.monotonic()
        previous, self._step_in_flight = self._step_in_flight, None
        outputs: list[SequenceOutput] = []
        if step := self._schedule_step(previous):
            launch_time, seconds = time.perf_counter(), None
            self._launch_step(step, previous, outputs)
            if step.forward_output and (previous or self._can_overlap(step)):
                self._step_in_flight = step
            else:
                self._finish_step(step, outputs)
                seconds = time.perf_counter() - launch_time
            self.proposer.record_step(len(step.scheduler_output.input_ids), seconds)
        elif previous:
            self._finish_step(previous, outputs)
        else:
            return None
        self.on_phase("deliver")
        processed = self._process_outputs(outputs)
        self._last_step_seconds = time.monotonic() - start_time
        return processed

    def collect_grammar_results(self) -> ProcessedOutputs | None:
        """Commit the tokens of slow grammars that are ready, and resume their sequences."""
        verified = self.structured_output.collect_worker_results(
            GRAMMAR_WAIT_FRACTION * self._last_step_seconds
        )
        return None if verified is None else self._process_outputs(self._commit(verified))

    def get_stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            blocks=scheduler.kv_cache_manager.num_blocks,
            free_blocks=scheduler.kv_cache_manager.num_free_blocks,
            prompt_tokens=self._num_prompt_tokens,
            cached_tokens=scheduler.num_cached_tokens,
            generated_tokens=self._num_generated_tokens,
            forced_tokens=self._num_forced_tokens,
            preemptions=scheduler.num_preemptions,
            steps=self._num_steps,
        )

    def _schedule_step(self, previous: Step | None) -> Step | None:
        placeholder_ids = None
        if previous:
            if not (self.scheduler.can_schedule_ahead and self._can_overlap(previous)):
                return None
            assert previous.sampling_batch is not None
            if self.proposer.expects_useful_drafts(previous.sampling_batch.sequences):
                return None
            placeholder_ids = previous.sampling_batch.get_placeholder_ids()
        self.on_phase("schedule")
        scheduler_output = self.scheduler.schedule(placeholder_ids)
        return None if scheduler_output is None else Step(scheduler_output)

    def _can_overlap(self, step: Step) -> bool:
        """Whether each row of the step samples one token, and nothing needs its logits afterwards."""
        scheduler_output, batch = step.scheduler_output, step.sampling_batch
        return (
            self.use_overlap
            and batch is not None
            and not (self.forward_hooks or scheduler_output.has_drafts or scheduler_output.needs_preemption)
            and bool((batch.metadata.target_token_ids == NO_TARGET).all())
            and not any(sequence.has_logits_processors for sequence in batch.sequences)
            and not self.structured_output.prevents_overlap(scheduler_output.sequences)
        )

    def _launch_step(self, step: Step, previous: Step | None, outputs: list[SequenceOutput]) -> None:
        """Launch the forward pass and the sampler, and commit the previous step while they run."""
        sequences = step.scheduler_output.sequences
        self._num_steps += 1
        self.on_phase("forward")
        with self._fail_sequences_on_error(step, outputs):
            if self.use_overlap and not any(sequence.needs_host_tokens for sequence in sequences):
                self._build_sampling_batch(step, select_sequences_with_unused_logits(sequences), outputs)
            self._execute_model(step)
            if step.sampling_batch:
                self._launch_sampler(step)
        self.on_phase("sample")
        if previous:
            with self._fail_sequences_on_error(previous, outputs):
                self._commit_samples(previous, outputs, has_logits=False)
        if step.forward_output and not step.sampling_batch:
            with self._fail_sequences_on_error(step, outputs):
                self._build_sampling_batch(step, select_sequences_with_unused_logits(sequences), outputs)
                self._launch_sampler(step)

    def _finish_step(self, step: Step, outputs: list[SequenceOutput]) -> None:
        """One round usually uses all the logits.

        A sequence needs another after its lazily masked token was disallowed, and for each draft token if its
        bitmask is lazy.
        """
        with self._fail_sequences_on_error(step, outputs):
            while step.forward_output and step.sampling_batch:
                self._commit_samples(step, outputs, has_logits=True)
                sequences = step.sampling_batch.sequences
                if not (sequences := select_sequences_with_unused_logits(dict.fromkeys(sequences))):
                    break
                self._build_sampling_batch(step, sequences, outputs)
                self._launch_sampler(step)

    def _execute_model(self, step: Step) -> None:
        scheduler_output = step.scheduler_output
        if step.sampling_batch:
            forward_output = self.model_runner.execute_model(scheduler_output, step.sampling_batch.metadata)
        else:
            forward_output = self.model_runner.execute_model(scheduler_output)
        for hook in [*self.position_hooks.values(), *self.forward_hooks.values()]:
            if (logits := hook(scheduler_output, forward_output.get_logits())) is not None:
                forward_output = replace(forward_output, logits=logits)
        step.forward_output = forward_output

    def _build_sampling_batch(
        self, step: Step, sequences: Sequence[SequenceState], outputs: list[SequenceOutput]
    ) -> None:
        """For `sequences` that all have unused logits."""
        grammar_output, unsampled = self.structured_output.build_bitmask(sequences)
        step.sampling_batch = build_sampling_batch(
            step.scheduler_output, sequences, grammar_output, self.structured_output.needs_candidates
        )
        if unsampled.updates or unsampled.paused:
            outputs += self._commit(unsampled)

    def _launch_sampler(self, step: Step) -> None:
        assert step.forward_output and step.sampling_batch
        step.pending_tokens = self.sampler.sample_tokens(step.forward_output, step.sampling_batch)

    def _commit_samples(self, step: Step, outputs: list[SequenceOutput], has_logits: bool) -> None:
        assert step.forward_output and step.pending_tokens
        samples = step.pending_tokens.result(has_logits)
        verified = self.structured_output.verify_tokens(samples, step.scheduler_output, step.forward_output)
        outputs += self._commit(verified)
        candidates = {}
        for update in verified.updates:
            if not (update.token_ids or update.sequence.is_finished):  # the grammar rejected the token
                candidates[update.sequence] = step.pending_tokens.get_candidates(update.sequence)
                if not has_logits:
                    self.scheduler.rewind_sequence(update.sequence)
        if candidates:
            outputs += self._commit(self.structured_output.accept_candidates(candidates))

    @contextmanager
    def _fail_sequences_on_error(self, step: Step, outputs: list[SequenceOutput]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The prefix cache already lists this step's blocks, which may not have been written.
            self.scheduler.kv_cache_manager.reset_prefix_cache()
            step.forward_output = None
            outputs += self.scheduler.update_from_output(
                [TokenUpdate.from_error(sequence, error) for sequence in step.scheduler_output.sequences]
            )

    def _commit(self, results: GrammarResults) -> list[SequenceOutput]:
        outputs = self.scheduler.update_from_output(results.updates)
        for sequence in results.paused:
            self.scheduler.pause_sequence(sequence)
        for sequence in results.resumed:
            self.scheduler.resume_sequence(sequence)
        for choice_start in results.choice_starts:
            try:
                self.choice_scorer.start_scoring(choice_start)
            except Exception as error:
                outputs += self.scheduler.update_from_output(
                    [TokenUpdate.from_error(choice_start.sequence, error)]
                )
        return outputs

    def _process_outputs(self, outputs: list[SequenceOutput]) -> ProcessedOutputs:
        if choice_results := self.choice_scorer.update_from_outputs(outputs):
            outputs += self._commit(self.structured_output.accept_choices(choice_results))
        processed = self.output_processor.process_outputs(outputs)
        for handle, detokenizer in processed.finished:
            self._free_sequence(handle, detokenizer)
        return processed

    def _free_sequence(self, handle: RequestHandle, detokenizer: SequenceDetokenizer) -> None:
        sequence = detokenizer.sequence
        self._num_generated_tokens += detokenizer.num_output_tokens
        self._num_forced_tokens += len(sequence.forced_positions)
        handle.unfinished_detokenizers.remove(detokenizer)
        self.scheduler.finish_sequence(sequence)
        for stage in (self.proposer, self.structured_output, self.choice_scorer, self.output_processor):
            stage.remove_sequence(sequence)
