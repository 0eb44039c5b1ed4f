"""Extends drafts with a draft model, for as long as its measured cost and acceptance rate make that pay."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from toolkit.engine.draft_builder import DraftBudget, DraftBuilder
from toolkit.engine.draft_candidates import AcceptanceStats, Candidate
from toolkit.engine.draft_model import DraftModel, DraftSample
from toolkit.engine.sequence import SequenceState
from toolkit.engine.step_cost import CostRatio, StepCost
from toolkit.errors import log_failure

# The model's acceptance rate before its token is known. The prior is high, so that the model gets tried.
OVERALL_CANDIDATE = Candidate("model", token_id=-1, prior=0.75, prior_weight=16)
NUM_PROBABILITY_BUCKETS = 5
# An unused model yields no measurements, so after this many steps it starts again from the priors.
RETRY_INTERVAL_STEPS = 1024
DEFAULT_STEPS_PER_SEQUENCE = 32
STEADY_STATE_TOKENS = 2  # that a pass computes for a sequence: the last draft token, and the one after it


class ModelDrafter:
    def __init__(self, model: DraftModel, weight_ratio: float) -> None:
        """`weight_ratio` is the draft model's size over the target's, the cost until it is measured."""
        self.model, self.cost_ratio = model, CostRatio(weight_ratio)
        self.num_passes = 0
        self.acceptance = AcceptanceStats()  # of all candidates
        self._num_unused_steps = 0
        self._step_counts: dict[SequenceState, int] = {}
        self._finished_step_counts = deque([DEFAULT_STEPS_PER_SEQUENCE], maxlen=32)

    def extend_drafts(self, builders: Sequence[DraftBuilder], budget: DraftBudget) -> bool:
        """Each token comes from the n-grams if those are about as reliable. True if the model ran."""
        for builder in builders:
            self._step_counts[builder.sequence] = self._step_counts.get(builder.sequence, 0) + 1
        active, spent_cost, first_pass = list(builders), 0.0, self.num_passes
        while active := self.select_builders(active, budget, spent_cost):
            samples, cost = self._run_pass(active, budget.step_cost)
            for builder, sample in samples.items():
                self._append_sample(builder, sample)
            active, spent_cost = list(samples), spent_cost + cost
        return self.num_passes > first_pass

    def select_builders(
        self,
        candidates: Sequence[DraftBuilder],
        budget: DraftBudget,
        spent_cost: float = 0,
    ) -> list[DraftBuilder]:
        """The `candidates` for one more pass, if that raises the step's expected tokens per cost."""
        step_cost, acceptance = budget.step_cost, self.acceptance.get_probability(OVERALL_CANDIDATE)
        decode_ratio, prefill_ratio = self.cost_ratio.get_ratio(False), self.cost_ratio.get_ratio(True)
        for builder in candidates:
            builder.extend_draft(acceptance - decode_ratio)
        rate = 1 / budget.get_cost_per_token(spent_cost)
        selected, net_gain, num_pass_tokens = [], 0.0, 0
        for builder in candidates:
            if not (builder.is_open and budget.is_profitable(builder.probability * acceptance, 1)):
                continue
            if (count := self.model.count_uncomputed_tokens(builder)) is None:
                continue
            catch_up_cost = prefill_ratio * max(count - STEADY_STATE_TOKENS, 0)
            gain = builder.probability * (acceptance - builder.get_best_candidate()[1])
            gain -= rate * catch_up_cost / self._estimate_remaining_steps(builder.sequence)
            if gain > 0:
                selected.append(builder)
                net_gain += gain
                num_pass_tokens += min(count, STEADY_STATE_TOKENS)
        cost = decode_ratio * step_cost.get_cost(num_pass_tokens)
        cost += step_cost.get_added_cost(budget.num_tokens, len(selected))
        return selected if net_gain > rate * cost else []

    def record_step(self, step_cost: StepCost, num_tokens: int, seconds: float | None) -> None:
        """For each step of the target model. `seconds` is None if it overlapped another."""
        if seconds is not None:
            self.cost_ratio.record_target_step(step_cost, num_tokens, seconds)
        self._num_unused_steps += 1
        if self._num_unused_steps == RETRY_INTERVAL_STEPS:
            self._num_unused_steps = 0
            self.acceptance.reset_results(OVERALL_CANDIDATE.features)
            self.cost_ratio.reset_draft_passes()

    def remove_sequence(self, sequence: SequenceState) -> None:
        self.model.remove_sequence(sequence)
        if step_count := self._step_counts.pop(sequence, 0):
            self._finished_step_counts.append(step_count)

    def _estimate_remaining_steps(self, sequence: SequenceState) -> float:
        typical_count = max(fmean(self._finished_step_counts), self._step_counts.get(sequence, 0))
        return max(min(typical_count, sequence.max_length - len(sequence.token_ids)), 1)

    def _run_pass(
        self, builders: Sequence[DraftBuilder], step_cost: StepCost
    ) -> tuple[dict[DraftBuilder, DraftSample], float]:
        """The samples, and the cost of the pass without that of catching up."""
        start_time = time.perf_counter()
        self.num_passes, self._num_unused_steps = self.num_passes + 1, 0
        try:
            samples, num_tokens = self.model.sample_tokens(builders)
        except Exception as error:
            log_failure("A pass of the draft model failed, so its sequences continue without it", error)
            self.model.recover_from_failure(builders)
            return {}, 0
        if samples:  # else a GPU may still be running
            self.cost_ratio.record_draft_pass(step_cost, num_tokens, time.perf_counter() - start_time)
        return samples, self.cost_ratio.get_ratio(False) * step_cost.get_cost(len(builders))

    def _append_sample(self, builder: DraftBuilder, sample: DraftSample) -> None:
        best, best_probability = builder.get_best_candidate()
        agrees = best is not None and best.token_id == sample.token_id
        features = "model", int(sample.probability * NUM_PROBABILITY_BUCKETS), agrees
        candidate = Candidate(features, sample.token_id, (1 + sample.probability) / 2)
        if best is None or agrees or self.acceptance.get_probability(candidate) >= best_probability:
            best = candidate
        builder.append_candidate(best, [candidate, OVERALL_CANDIDATE._replace(token_id=sample.token_id)])
