"""The values that the stages of a step pass to each other, in the order of the pipeline.

Shapes: T tokens, S sequences, L rows of logits, C KV cache groups, W blocks of the longest sequence.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from toolkit.engine.choice_trie import ChoiceTrie
from toolkit.engine.recurrent_state import RecurrentStep
from toolkit.engine.sequence import SequenceState, TokenLogprobs
from toolkit.errors import TokenglassError
from toolkit.output.records import FinishReason
from toolkit_kernels.arrays import Ints
from toolkit_kernels.lazy_logits import LazyLogits
from toolkit_kernels.pipelining import PipelinedForward

NO_TARGET = -1  # as a target token id: sample a token instead of scoring a known one
NO_BITMASK = -1


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    """The work of one step. The arrays are read-only."""

    sequences: tuple[SequenceState, ...]
    num_computed_tokens: Ints  # [S], before this step
    num_scheduled_tokens: Ints  # [S], including draft tokens
    input_ids: Ints  # [T], for each sequence its uncomputed tokens and then its draft tokens
    block_tables: Ints  # [C, S, W]
    logits_indices: Ints  # [L], the indices into `input_ids` that need logits
    logits_offsets: Mapping[SequenceState, int]  # position + offset is the row of that position's logits
    blocks_to_copy: Sequence[tuple[int, int, int]]  # group, source and target; before the forward pass
    recurrent_step: RecurrentStep | None = None  # if the model has recurrent layers
    has_drafts: bool = False
    needs_preemption: bool = False  # a sequence was skipped, since nothing is preempted while steps overlap
    hidden_state_layers: frozenset[int] = frozenset()  # that the step must record

    def iter_logits_rows(self) -> Iterator[tuple[SequenceState, int]]:
        """For each row of logits, its sequence and the position of the token that it predicts.

        Only valid before the step's first `update_from_output`.
        """
        ends = (self.num_computed_tokens + self.num_scheduled_tokens).tolist()
        for sequence, end in zip(self.sequences, ends, strict=True):
            for position in range(sequence.num_reported_tokens + sequence.has_placeholder, end + 1):
                yield sequence, position


@dataclass(frozen=True, slots=True)
class ForwardOutput:
    logits: Tensor | LazyLogits  # [L, vocabulary], on the device; valid until the next forward pass
    pipeline: PipelinedForward | None = None  # if it is set, it samples instead of the kernel backend

    def get_logits(self) -> Tensor:
        """With lazy logits, the first call runs the whole LM head."""
        return self.logits.compute_all() if isinstance(self.logits, LazyLogits) else self.logits


class GrammarRow(NamedTuple):
    """One row to sample for a constrained sequence."""

    num_draft_tokens: int  # that precede the token
    target_token_id: int  # the token that the grammar forces there, or NO_TARGET
    bitmask_index: int


@dataclass(frozen=True, slots=True)
class GrammarOutput:
    bitmask: Ints  # [bitmasks, ceil(vocabulary / 32)]; valid until the next `build_bitmask`
    default_bitmask_index: int  # for rows without a grammar bitmask: it excludes only padding ids
    rows: Mapping[
        SequenceState, Sequence[GrammarRow]
    ]  # others get unmasked rows, also after each draft token


@dataclass(slots=True)
class TokenUpdate:
    """Tokens for the scheduler to commit: a sampled token, forced tokens, or the logprobs of a known one."""

    sequence: SequenceState
    position: int  # of token_ids[0]
    token_ids: list[int]
    logprobs: Sequence[TokenLogprobs] = ()  # of the leading `token_ids`
    is_speculative: bool = False  # valid only if all the draft tokens before it are accepted
    forced_positions: Sequence[int] = ()
    is_grammar_finished: bool = False  # only a stop id can follow, so `min_tokens` no longer applies
    error: Exception | None = None

    @classmethod
    def from_error(cls, sequence: SequenceState, error: Exception) -> "TokenUpdate":
        return cls(sequence, len(sequence.token_ids), [], error=error)


class ChoiceStart(NamedTuple):
    """A sequence has reached the first token at which its `choices` differ."""

    sequence: SequenceState
    trie: ChoiceTrie
    logits: Tensor  # [vocabulary], for that token


@dataclass(slots=True)
class GrammarResults:
    """The grammar stage's decisions: tokens to commit, and sequences to pause, resume or score."""

    updates: list[TokenUpdate] = field(default_factory=list)
    choice_starts: list[ChoiceStart] = field(default_factory=list)
    paused: list[SequenceState] = field(default_factory=list)  # their grammar work moved to a worker thread
    resumed: list[SequenceState] = field(default_factory=list)  # `updates` has the result of that work


@dataclass(slots=True)
class SequenceOutput:
    """Committed tokens that are ready to be reported. Each output gives at most one streamed chunk."""

    sequence: SequenceState
    position: int  # of token_ids[0]
    token_ids: list[int]
    logprobs: Mapping[int, TokenLogprobs] | None = None  # by position
    finish_reason: FinishReason | None = None
    error: TokenglassError | None = None
