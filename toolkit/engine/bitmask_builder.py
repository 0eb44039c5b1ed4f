"""Builds a sampling round's `GrammarOutput`: the bitmasks, and the rows that use them."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from toolkit.engine.bitmask_filler import BitmaskFiller, BitmaskJob
from toolkit.engine.outputs import NO_BITMASK, NO_TARGET, GrammarOutput, GrammarRow
from toolkit.engine.sequence import NO_LOGPROBS, SequenceState
from toolkit.engine.sequence_grammar import SequenceGrammar
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.matcher import Matcher
from toolkit.tokens.table import TokenKind, TokenTable
from toolkit_kernels.arrays import Ints

_PADDING_BITMASK_INDEX = 0


def build_token_bitmask(token_ids: np.ndarray, vocab_size: int) -> Ints:
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class BitmaskBuilder:
    """Call `add_*` for each sequence, then `fill_bitmasks`, `apply_token_masks` and `take_output`."""

    def __init__(self, table: TokenTable, max_num_logits: int) -> None:
        self.filler = BitmaskFiller()
        self._bitmask = np.zeros((1 + max_num_logits, -(-len(table) // 32)), np.int32)
        self._is_real_token = np.array([kind is not TokenKind.PADDING for kind in table.kinds])
        self._bitmask[_PADDING_BITMASK_INDEX] = self.build_token_mask(np.arange(len(table)))
        self._default_index = NO_BITMASK if self._is_real_token.all() else _PADDING_BITMASK_INDEX
        self._unmasked_rows = (GrammarRow(0, NO_TARGET, self._default_index),)
        self.reset()

    def reset(self) -> None:
        self._num_bitmasks = 1
        self._rows: dict[SequenceState, Sequence[GrammarRow]] = {}
        self._jobs: dict[int, BitmaskJob] = {}  # by bitmask index

    def create_bitmask(self) -> Ints:
        """An uninitialized one. Safe to call from any thread."""
        return np.empty(self._bitmask.shape[1], np.int32)

    def build_token_mask(self, token_ids: np.ndarray) -> Ints:
        """Allows these tokens, except for padding ids."""
        return build_token_bitmask(token_ids[self._is_real_token[token_ids]], len(self._is_real_token))

    def prefetch_bitmask(self, grammar: SequenceGrammar, budget: GrammarBudget) -> None:
        """Start the bitmask of the sequence's next row. The engine's thread keeps the matcher itself."""
        job = BitmaskJob(grammar.matcher.copy(), budget, self.create_bitmask())
        grammar.wait_for_bitmask = self.filler.start_job(job)

    def add_unmasked_row(self, sequence: SequenceState) -> None:
        """Only the next token is sampled, and none after a draft token."""
        self._rows[sequence] = self._unmasked_rows

    def add_masked_rows(
        self, grammar: SequenceGrammar, draft_states: Sequence[Matcher | int], budget: GrammarBudget
    ) -> None:
        """A row for the next token, and one after each draft token."""
        sequence = grammar.sequence
        rows = self._rows[sequence] = []
        if grammar.wait_for_bitmask:
            grammar.next_bitmask, grammar.wait_for_bitmask = grammar.wait_for_bitmask(), None
        if grammar.next_bitmask is not None:
            rows.append(GrammarRow(0, NO_TARGET, index := self._allocate_bitmask()))
            self._bitmask[index], grammar.next_bitmask = grammar.next_bitmask, None
            return
        states = [grammar.matcher, *draft_states[: len(sequence.spec_token_ids)]]
        for num_draft_tokens, state in enumerate(states):
            if not isinstance(state, int):
                rows.append(GrammarRow(num_draft_tokens, NO_TARGET, index := self._allocate_bitmask()))
                self._jobs[index] = BitmaskJob(state, budget, self._bitmask[index])
            elif grammar.choice_trie:
                break  # the choice trie may take precedence over these forced tokens
            elif sequence.num_logprobs != NO_LOGPROBS and not sequence.use_processed_logprobs:
                rows.append(GrammarRow(num_draft_tokens, state, NO_BITMASK))

    def fill_bitmasks(self, use_threads: bool) -> dict[SequenceState, Exception | None]:
        """Returns the sequences that are left without a row: with an error, or None if their grammar is slow.

        If a matcher fails after a draft token, only the rows from there on are dropped.
        """
        self.filler.fill_bitmasks(list(self._jobs.values()), use_threads)
        unfilled = {index for index, job in self._jobs.items() if not job.is_filled}
        errors = {}
        for sequence, rows in self._rows.items() if unfilled else ():
            self._rows[sequence] = list(takewhile(lambda row: row.bitmask_index not in unfilled, rows))
            if rows[0].bitmask_index in unfilled:
                errors[sequence] = self._jobs[rows[0].bitmask_index].error
        return errors

    def apply_token_masks(self, masks: Iterable[tuple[SequenceState, Ints]]) -> None:
        """Restrict each sequence to a mask of `build_token_mask`."""
        for sequence, mask in masks:
            if sequence.request.output_grammar:  # each of its rows has a bitmask of its own
                for row in self._rows.get(sequence, ()):
                    self._bitmask[row.bitmask_index] &= mask
            else:
                self._bitmask[index := self._allocate_bitmask()] = mask
                counts = range(1 + len(sequence.spec_token_ids))
                self._rows[sequence] = [GrammarRow(count, NO_TARGET, index) for count in counts]

    def take_output(self) -> GrammarOutput:
        output = GrammarOutput(self._bitmask[: self._num_bitmasks], self._default_index, self._rows)
        self.reset()  # an idle engine must not keep finished sequences alive
        return output

    def _allocate_bitmask(self) -> int:
        self._num_bitmasks += 1
        return self._num_bitmasks - 1
