"""Penalties, `logit_bias`, `min_tokens` and `bad_words`, as sparse adjustments to one sequence's logits."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from typing import NamedTuple

from toolkit.engine.request import Request


class PenaltyEntries(NamedTuple):
    """Parallel arrays for one row, in the layout that `SamplingMetadata` concatenates."""

    token_ids: "array[int]"
    repetition_penalties: "array[float]"
    biases: "array[float]"
    next_biases: "array[float]"  # if the token occurs once more

    def copy(self) -> "PenaltyEntries":
        return PenaltyEntries._make(map(copy, self))

    def append_entry(self, token_id: int, repetition_penalty: float, bias: float) -> None:
        self.token_ids.append(token_id)
        self.repetition_penalties.append(repetition_penalty)
        self.biases.append(bias)
        self.next_biases.append(bias)


class LogitAdjustments:
    """Updated with each token, so that a step does not count the whole output again."""

    def __init__(self, request: Request) -> None:
        options = self._options = request.options
        self.entries = PenaltyEntries(array("i"), array("f"), array("f"), array("f"))
        self._index_by_token_id: dict[int, int] = {}
        self._repetition_penalty = options.repetition_penalty or 1
        self._output_counts: Counter[int] = Counter()
        self._num_output_tokens = 0
        self._banned_stop_ids = frozenset(request.stop_ids if options.min_tokens else ())
        self._prompt_ids = set(request.prompt_ids) if self._repetition_penalty != 1 else set()

        self.bad_words = request.bad_words
        self._single_token_words = self.bad_words.single_token_ids if self.bad_words else set()
        self._word_prefixes: list[bytes] = []
        self._word_completing_ids: set[int] = set()
        self._update_entries(
            {*options.logit_bias, *self._banned_stop_ids, *self._prompt_ids, *self._single_token_words}
        )

    @classmethod
    def from_request(cls, request: Request) -> "LogitAdjustments | None":
        """None if the request adjusts no logits."""
        options = request.options
        is_needed = options.repetition_penalty not in (None, 1) or any(
            (options.presence_penalty, options.frequency_penalty, options.logit_bias, options.min_tokens)
        )
        return cls(request) if is_needed or request.bad_words else None

    def add_output_token(self, token_id: int) -> None:
        self._output_counts[token_id] += 1
        self._num_output_tokens += 1
        self._update_entries((token_id,))
        if self._banned_stop_ids and self._num_output_tokens >= self._options.min_tokens:
            self.allow_stop_ids()
        if self.bad_words:
            self._word_prefixes = self.bad_words.extend_prefixes(self._word_prefixes, token_id)
            previous_ids = self._word_completing_ids
            self._word_completing_ids = self.bad_words.find_completing_ids(self._word_prefixes)
            self._update_entries(previous_ids ^ self._word_completing_ids)

    def allow_stop_ids(self) -> None:
        stop_ids, self._banned_stop_ids = self._banned_stop_ids, frozenset()
        self._update_entries(stop_ids)

    def iter_entries_after_drafts(self, draft_token_ids: Iterable[int]) -> Iterator[PenaltyEntries]:
        """The entries after each draft token, assuming that it is accepted."""
        adjustments = self._copy()
        for token_id in draft_token_ids:
            adjustments.add_output_token(token_id)
            yield adjustments.entries.copy()

    def get_entries_after_placeholder(self, placeholder_id: int) -> PenaltyEntries:
        """The entries from which the device derives those after a token that only it knows."""
        if self._banned_stop_ids and self._num_output_tokens + 1 >= self._options.min_tokens:
            adjustments = self._copy()
            adjustments.allow_stop_ids()
            entries = adjustments.entries
        else:
            entries = self.entries.copy()
        entries.append_entry(placeholder_id, self._repetition_penalty, self._get_bias(placeholder_id, 1))
        return entries

    def _copy(self) -> "LogitAdjustments":
        duplicate = copy(self)
        duplicate.entries, duplicate._output_counts = self.entries.copy(), self._output_counts.copy()
        duplicate._index_by_token_id = self._index_by_token_id.copy()
        return duplicate

    def _update_entries(self, token_ids: Iterable[int]) -> None:
        entries = self.entries
        for token_id in token_ids:
            index = self._index_by_token_id.setdefault(token_id, len(entries.token_ids))
            if index == len(entries.token_ids):
                entries.append_entry(token_id, 1, 0)
            count = self._output_counts[token_id]
            entries.biases[index] = self._get_bias(token_id, count)
            entries.next_biases[index] = self._get_bias(token_id, count + 1)
            is_repeated = count or token_id in self._prompt_ids
            entries.repetition_penalties[index] = self._repetition_penalty if is_repeated else 1

    def _get_bias(self, token_id: int, count: int) -> float:
        if (
            token_id in self._banned_stop_ids
            or token_id in self._single_token_words
            or token_id in self._word_completing_ids
        ):
            return -math.inf
        options = self._options
        bias = options.logit_bias.get(token_id, 0)
        return bias - (options.presence_penalty + options.frequency_penalty * count) if count else bias
