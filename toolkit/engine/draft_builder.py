"""Builds one sequence's draft token by token, under its grammar, while the next token is expected to pay."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from toolkit.engine.draft_candidates import (
    DEFAULT_PRIOR,
    AcceptanceStats,
    Candidate,
    NgramLookup,
    NgramMatch,
    classify_token,
)
from toolkit.engine.sequence import SequenceState
from toolkit.engine.step_cost import StepCost
from toolkit.engine.structured_output import StructuredOutputManager
from toolkit.grammar.matcher import Matcher

SEARCH_WINDOW_BYTES = 1 << 16  # so that a step's cost does not grow with the context
MAX_SAMPLED_DRAFT_TOKENS = 12  # the tokens that they force come in addition
MAX_RUN_LENGTH = 6  # of sampled tokens; beyond it, a JSON value's probability of ending is about constant
MIN_DRAFT_PROBABILITY = 0.02  # below this, even a token that the device computes for free wastes host time


@dataclass
class ProposerState:
    """Of one sequence. No text is shared between sequences, so timing reveals none."""

    text: bytes = b""
    num_tokens: int = 0  # that have been appended to `text`
    # For each position from `num_tokens` on: all candidates, and the token id that the draft used.
    proposals: list[tuple[list[Candidate], int]] = field(default_factory=list)


@dataclass(frozen=True)
class DraftContext:
    """What the builders of all sequences share."""

    token_bytes: Sequence[bytes]
    lookup: NgramLookup
    acceptance: AcceptanceStats
    structured_output: StructuredOutputManager


@dataclass
class DraftBudget:
    """Of one step."""

    step_cost: StepCost
    num_tokens: int  # including the draft tokens so far
    batch_size: int
    num_sampled_draft_tokens: int = 0
    expected_accepted_tokens: float = 0

    def get_cost_per_token(self, drafting_cost: float = 0) -> float:
        """Of the sampled tokens that the step is expected to yield. An accepted draft token saves as much."""
        cost = self.step_cost.get_cost(self.batch_size + self.num_sampled_draft_tokens) + drafting_cost
        return cost / (self.batch_size + self.expected_accepted_tokens)

    def is_profitable(self, probability: float, num_tokens: int) -> bool:
        """For a sampled token and those that it forces, which a later step would compute otherwise."""
        saving = self.get_cost_per_token() + self.step_cost.get_added_cost(self.batch_size, num_tokens - 1)
        return probability >= MIN_DRAFT_PROBABILITY and (
            probability * saving > self.step_cost.get_added_cost(self.num_tokens, num_tokens)
        )

    def add_tokens(self, probability: float, num_tokens: int) -> None:
        self.num_tokens += num_tokens
        self.num_sampled_draft_tokens += 1
        self.expected_accepted_tokens += probability


class DraftBuilder:
    """The draft can grow while `is_open`."""

    def __init__(
        self, sequence: SequenceState, state: ProposerState, context: DraftContext, budget: DraftBudget
    ) -> None:
        self.sequence, self._state, self._context, self._budget = sequence, state, context, budget
        self._update_state()
        self.token_ids: list[int] = []
        self.probabilities: list[float] = []  # of acceptance, up to each sampled token
        self.matcher_states: list[Matcher | int] = []  # see `SequenceGrammar.draft_states`
        self.matcher = context.structured_output.get_matcher(sequence)  # after `token_ids`
        self.is_open = True
        self._text = state.text
        self._candidates: list[Candidate] | None = None  # for the next token
        self._match: NgramMatch | None = None
        last_position = len(sequence.token_ids) - 1
        self._run_length = next(
            (n for n in range(MAX_RUN_LENGTH) if last_position - n in sequence.forced_positions),
            MAX_RUN_LENGTH,
        )

    @property
    def probability(self) -> float:
        """That the whole draft is accepted."""
        return self.probabilities[-1] if self.probabilities else 1.0

    def get_best_candidate(self) -> tuple[Candidate | None, float]:
        """The likeliest next token that needs no forward pass, and its acceptance rate."""
        get_probability = self._context.acceptance.get_probability
        best = max(self._get_candidates(), key=get_probability, default=None)
        return best, get_probability(best) if best else 0

    def extend_draft(self, min_probability: float = 0) -> None:
        """Append candidates while their own acceptance rate is at least `min_probability`."""
        while self.is_open:
            candidate, probability = self.get_best_candidate()
            if candidate is None or probability < min_probability:
                break
            self.append_candidate(candidate)

    def append_candidate(self, candidate: Candidate, other_candidates: Sequence[Candidate] = ()) -> None:
        """Append it with the tokens that it forces, or close the draft if they do not pay.

        `other_candidates` are recorded beside the builder's own, for their acceptance rates.
        """
        context, sequence, budget = self._context, self.sequence, self._budget
        # Recorded even if it is not drafted, or an acceptance rate that has fallen could never recover.
        self._state.proposals.append(([*self._get_candidates(), *other_candidates], candidate.token_id))
        probability = self.probability * context.acceptance.get_probability(candidate)
        self.is_open = False
        if not budget.is_profitable(probability, 1):
            return
        token_ids, states = [candidate.token_id], list[Matcher | int]()
        if self.matcher:
            # A draft token saves a step only if the tokens that it forces are computed with it.
            try:
                token_ids, states = self._advance_matcher(self.matcher, candidate.token_id)
                is_finished = self.matcher.is_finished()
            except Exception:
                return  # the sequence fails only if its matcher raises on a sampled token too
            if is_finished or not (
                context.structured_output.supports_drafts(sequence)
                and budget.is_profitable(probability, len(token_ids))
            ):
                return
        self.token_ids += token_ids
        self.probabilities.append(probability)
        self.matcher_states += states
        budget.add_tokens(probability, len(token_ids))
        self.is_open = (
            len(self.probabilities) < MAX_SAMPLED_DRAFT_TOKENS
            and len(sequence.token_ids) + len(self.token_ids) < sequence.max_length - 1
        )
        self._run_length = 0 if token_ids[1:] else min(self._run_length + 1, MAX_RUN_LENGTH)
        new_text = b"".join([context.token_bytes[token_id] for token_id in token_ids])
        self._text, self._candidates = self._text + new_text, None
        self._match = self._match and self._match.extend_match(token_ids, len(new_text))

    def _advance_matcher(self, matcher: Matcher, token_id: int) -> tuple[list[int], list[Matcher | int]]:
        keeps_states = self._context.structured_output.use_eager_bitmask
        self.matcher = matcher = matcher if self.token_ids and not keeps_states else matcher.copy()
        matcher.accept_token(token_id)
        token_ids, states = [token_id], list[Matcher | int]()
        for forced_id in matcher.forced_tokens():
            if keeps_states:
                states.append(forced_id if self.sequence.request.options.fast_forward else matcher.copy())
            matcher.accept_token(forced_id)
            token_ids.append(forced_id)
            self._state.proposals.append(([], forced_id))
        return token_ids, [*states, matcher] if keeps_states else []

    def _update_state(self) -> None:
        state, context = self._state, self._context
        new_token_ids = self.sequence.token_ids[state.num_tokens :]
        for (candidates, drafted_id), token_id in zip(state.proposals, new_token_ids, strict=False):
            for candidate in candidates:
                context.acceptance.record_result(candidate.features, candidate.token_id == token_id)
            if token_id != drafted_id:
                break
        new_text = b"".join([context.token_bytes[token_id] for token_id in new_token_ids])
        state.text = (state.text + new_text)[-SEARCH_WINDOW_BYTES:]
        state.num_tokens, state.proposals = len(self.sequence.token_ids), []

    def _get_candidates(self) -> list[Candidate]:
        if self._candidates is None:
            self._candidates = []
            with suppress(Exception):  # of the matcher, as in `append_candidate`
                self._match = self._match or self._context.lookup.find_match(self._text)
                self._candidates = self._list_candidates(self._match)
        return self._candidates

    def _list_candidates(self, match: NgramMatch | None) -> list[Candidate]:
        token_bytes, lookup = self._context.token_bytes, self._context.lookup
        last_class = classify_token(token_bytes[(self.token_ids or self.sequence.token_ids)[-1]])
        candidates, next_class = [], None
        if match:
            next_class = classify_token(token_bytes[match.token_ids[0]])
            features = match.level, match.is_unanimous, next_class, match.level > 1 and last_class
            prior = 0.6 if match.level < 2 else DEFAULT_PRIOR
            candidates.append(Candidate((features, min(self._run_length, 2)), match.token_ids[0], prior))
        if self.matcher is None:
            return candidates
        source_class = next_class if match and match.level < 4 else None
        entries = [candidate[:3] for candidate in candidates]
        entries += [((i, self._run_length, source_class), i, DEFAULT_PRIOR) for i in lookup.punctuation_ids]
        allowed = [entry for entry in entries if self.matcher.is_token_allowed(entry[1])]
        is_in_string = len(allowed) > 3  # only there is nearly every token allowed
        return [Candidate((features, is_in_string), token_id, prior) for features, token_id, prior in allowed]
