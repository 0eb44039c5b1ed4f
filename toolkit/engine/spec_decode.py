"""Speculative decoding: proposes draft tokens from n-grams (prompt lookup), the grammar and a draft model.

Draft tokens are computed in the same step as the token before them, and each is accepted only if the sampler
selects that very token. Drafts therefore change how many steps a sequence takes, and never its tokens.

This module only proposes. `SequenceState.append_token` compares each committed token with the draft, and
`Scheduler.update_from_output` ignores the rows after a mismatch. For a constrained sequence,
`StructuredOutputManager.verify_tokens` drops those rows first.
"""

from collections.abc import Collection, Iterable
from itertools import islice

from toolkit.engine.draft_builder import DraftBudget, DraftBuilder, DraftContext, ProposerState
from toolkit.engine.draft_candidates import AcceptanceStats, NgramLookup
from toolkit.engine.model_drafter import ModelDrafter
from toolkit.engine.sequence import SequenceState
from toolkit.engine.step_cost import StepCost
from toolkit.engine.structured_output import StructuredOutputManager
from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenTable

# A step with drafts cannot overlap the next. It must be expected to gain this many tokens for each sequence.
MIN_GAIN_OVER_OVERLAP_TOKENS = 0.3
NUM_LOOKAHEAD_SEQUENCES = 8  # that estimate this gain while steps overlap
# Each round gives the likeliest tokens of all sequences the part of the step that is free.
ROUND_PROBABILITIES = (0.4, 0)


class DraftProposer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        table: TokenTable,
        structured_output: StructuredOutputManager,
        weight_read_cost_tokens: float,
        model_drafter: ModelDrafter | None = None,
        max_batch_size: int | None = None,
    ) -> None:
        """Reading the weights once takes as long as computing `weight_read_cost_tokens`. 0 is off."""
        self.weight_read_cost_tokens = weight_read_cost_tokens
        self.max_batch_size = max_batch_size  # that gets drafts
        self.model_drafter, self.competes_with_overlap = model_drafter, False
        acceptance = model_drafter.acceptance if model_drafter else AcceptanceStats()
        self._structured_output = structured_output
        self._context = DraftContext(table.rows, NgramLookup(tokenizer), acceptance, structured_output)
        self._states: dict[SequenceState, ProposerState] = {}

    def propose_drafts(
        self, sequences: Iterable[SequenceState], batch_size: int, num_tokens: int
    ) -> list[tuple[SequenceState, list[int]]]:
        """The drafts whose expected saving exceeds their cost in a step that already has `num_tokens`."""
        builders, budget = self._create_builders(sequences, batch_size, num_tokens)
        has_run_model = builders and self.model_drafter and self.model_drafter.extend_drafts(builders, budget)
        _complete_drafts(builders)
        if (
            self.competes_with_overlap
            and not has_run_model
            and not self._structured_output.prevents_overlap([builder.sequence for builder in builders])
        ):
            expected_gain = sum(sum(builder.probabilities) for builder in builders)
            if expected_gain < MIN_GAIN_OVER_OVERLAP_TOKENS * batch_size:
                return []
        for builder in builders:
            if builder.matcher_states:
                self._structured_output.set_draft_states(builder.sequence, builder.matcher_states)
        return [(builder.sequence, builder.token_ids) for builder in builders if builder.token_ids]

    def expects_useful_drafts(self, sequences: Collection[SequenceState]) -> bool:
        """Whether to wait for the tokens that these sequences have in flight, to draft after them."""
        batch_size = len(sequences)
        count = batch_size if self.model_drafter else NUM_LOOKAHEAD_SEQUENCES
        builders, budget = self._create_builders(islice(sequences, count), batch_size, batch_size)
        if builders and self.model_drafter and self.model_drafter.select_builders(builders, budget):
            return True
        _complete_drafts(builders)
        expected_gain = sum(sum(builder.probabilities[1:]) for builder in builders)
        return expected_gain > MIN_GAIN_OVER_OVERLAP_TOKENS * len(builders)

    def remove_sequence(self, sequence: SequenceState) -> None:
        self._states.pop(sequence, None)
        if self.model_drafter:
            self.model_drafter.remove_sequence(sequence)

    def record_step(self, num_tokens: int, seconds: float | None) -> None:
        """`seconds` excludes drafting, and is None if the step overlapped another."""
        if self.model_drafter:
            self.model_drafter.record_step(StepCost(self.weight_read_cost_tokens), num_tokens, seconds)

    def unload(self) -> None:
        if self.model_drafter:
            self.model_drafter.model.executor.runner.unload()

    def _create_builders(
        self, sequences: Iterable[SequenceState], batch_size: int, num_tokens: int
    ) -> tuple[list[DraftBuilder], DraftBudget]:
        budget = DraftBudget(StepCost(self.weight_read_cost_tokens), num_tokens, batch_size)
        builders: list[DraftBuilder] = []
        exceeds_limit = self.max_batch_size is not None and batch_size > self.max_batch_size
        if not batch_size or exceeds_limit or budget.step_cost.is_compute_bound(batch_size):
            return builders, budget  # no draft token saves more than it costs
        for sequence in filter(self._structured_output.supports_drafts, sequences):
            if not (sequence.is_finished or sequence.is_paused):
                state = self._states.get(sequence) or self._states.setdefault(sequence, ProposerState())
                builders.append(DraftBuilder(sequence, state, self._context, budget))
        return builders, budget


def _complete_drafts(builders: list[DraftBuilder]) -> None:
    for min_probability in ROUND_PROBABILITIES:
        for builder in builders:
            builder.extend_draft(min_probability)
