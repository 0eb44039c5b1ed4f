"""One sequence's grammar matcher, and jump-forward decoding: appending the tokens that the grammar forces."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from toolkit.engine.choice_trie import END
from toolkit.engine.outputs import ChoiceStart, TokenUpdate
from toolkit.engine.sequence import NO_LOGPROBS, SAMPLING_PARAMS_DTYPE, SequenceState, TokenLogprobs
from toolkit.errors import GrammarError
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.matcher import Matcher
from toolkit.output.logprobs import TopLogprobs
from toolkit_kernels.arrays import Ints


class SequenceGrammar:
    """Belongs to the worker thread while its sequence is paused, and to the engine's thread otherwise.

    Its methods read only those fields of the sequence that never change.
    """

    matcher: Matcher  # created by `start`

    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        self._request = sequence.request
        self.choice_trie = self._request.choice_trie  # None once the scoring of `choices` has started
        self.needs_bitmask = self._request.requires_eager_bitmask  # for the next token
        # Whether the sampler reports the next best tokens, to test in place of a rejected one.
        temperature = np.frombuffer(sequence.packed_sampling_params, SAMPLING_PARAMS_DTYPE)["temperature"]
        self.uses_candidates = temperature.item() == 0 and sequence.num_logprobs == NO_LOGPROBS
        self.is_masked = False  # whether the tokens being verified were sampled under the grammar's bitmask
        self.next_bitmask: Ints | None = None  # if a worker thread has filled it in advance
        self.wait_for_bitmask: Callable[[], Ints | None] | None = None  # if it is being filled in advance
        # For each draft token: the matcher after it, or the token that the grammar forces next.
        self.draft_states: Sequence[Matcher | int] = ()

    def start(self, budget: GrammarBudget) -> TokenUpdate:
        """Create the matcher, and return the tokens that are forced before any is sampled."""
        assert self._request.output_grammar is not None
        self.matcher = self._request.output_grammar.matcher(budget)
        update = TokenUpdate(self.sequence, self.sequence.prompt_length, [])
        if self._request.max_tokens:
            self._append_forced_tokens(update)
        update.forced_positions = range(update.position, update.position + len(update.token_ids))
        return update

    def accept_token(self, sample: TokenUpdate, logits: Tensor | None) -> TokenUpdate | ChoiceStart:
        """The sampled token and those that it forces; no token if it was sampled unmasked and is disallowed.

        `logits` is the row that it was sampled from, required while `choice_trie` is set.
        """
        token_id, position = sample.token_ids[0], sample.position
        if self.choice_trie and self._starts_choice(token_id):
            update = TokenUpdate(self.sequence, position, [])
            self._append_choice_prefix(update)
            if not update.token_ids:
                assert logits is not None
                trie, self.choice_trie = self.choice_trie, None
                return ChoiceStart(self.sequence, trie, logits)
            first_forced_position = position
        elif self.is_masked or self.matcher.is_token_allowed(token_id):
            self.needs_bitmask = self._request.requires_eager_bitmask
            self.matcher.accept_token(token_id)
            # No other stage holds the sample, so it is extended and not copied.
            update, first_forced_position = sample, position + 1
            update.is_speculative = False
        else:
            self.needs_bitmask = True
            return TokenUpdate(self.sequence, position, [])
        if not self.has_final_token(update):
            self._append_forced_tokens(update)
        if (end := position + len(update.token_ids)) > first_forced_position:
            update.forced_positions = range(first_forced_position, end)
        return update

    def accept_candidate(self, position: int, token_ids: list[int]) -> TokenUpdate | ChoiceStart:
        """As `accept_token`, for the first of `token_ids` that is allowed. No token if there is none."""
        for token_id in token_ids:
            if self.matcher.is_token_allowed(token_id):
                return self.accept_token(TokenUpdate(self.sequence, position, [token_id]), None)
        return TokenUpdate(self.sequence, position, [])

    def accept_choice(
        self,
        position: int,
        path: tuple[int, ...],
        is_forced: Sequence[bool],
        logprobs: Sequence[TopLogprobs],
    ) -> TokenUpdate:
        """End the output with a path of the choice trie; no token if the path contains a stop id.

        `logprobs` has each token's processed distribution, if the request asks for those.
        """
        update = TokenUpdate(self.sequence, position, [])
        if not self._allows_choice(path):
            return update

        def get_token_id(element: int) -> int:
            return self._request.eos_id if element == END else element

        path = path[: self.sequence.max_length - position]
        update.token_ids = list(map(get_token_id, path))
        update.forced_positions = [position + index for index in range(len(path)) if is_forced[index]]
        update.logprobs = [
            TokenLogprobs(
                dict(pairs)[element],
                [(get_token_id(other), logprob) for other, logprob in pairs[: self.sequence.num_logprobs]],
            )
            for element, pairs in zip(path, logprobs, strict=False)
        ]
        return update

    def has_final_token(self, update: TokenUpdate) -> bool:
        token_ids = update.token_ids
        return update.position + len(token_ids) == self.sequence.max_length or (
            bool(token_ids) and token_ids[-1] in self._request.stop_ids
        )

    def _append_forced_tokens(self, update: TokenUpdate) -> None:
        matcher, fast_forward = self.matcher, self._request.options.fast_forward
        for token_id in matcher.forced_tokens() if fast_forward else ():
            if self.choice_trie and self._starts_choice(token_id):
                self._append_choice_prefix(update)
                return
            matcher.accept_token(token_id)
            update.token_ids.append(token_id)
            if self.has_final_token(update):
                return
        if matcher.is_finished():
            update.is_grammar_finished = True
            if fast_forward:
                update.token_ids.append(self._request.eos_id)

    def _append_choice_prefix(self, update: TokenUpdate) -> None:
        """Append the tokens that all choices start with. The choice trie decides the rest."""
        assert self.choice_trie is not None
        prefix, self.choice_trie = self.choice_trie.common_prefix, self.choice_trie.suffix_trie
        for token_id in prefix:
            if not self.has_final_token(update):
                self.matcher.accept_token(token_id)
                update.token_ids.append(token_id)

    def _starts_choice(self, token_id: int) -> bool:
        """Whether a token is allowed and starts one of the choices, and not reasoning or a tool call."""
        assert self.choice_trie is not None
        token_bytes = self._request.table.rows[token_id]
        if not (
            token_id in self._request.stop_ids or (token_bytes and self.choice_trie.has_prefix(token_bytes))
        ):
            return False
        return self.matcher.is_token_allowed(token_id) and self._allows_choice(self.choice_trie.test_path)

    def _allows_choice(self, path: tuple[int, ...]) -> bool:
        """Whether the grammar allows the output to end with these tokens."""
        matcher = self.matcher.copy()
        try:
            for token_id in path[:-1]:
                matcher.accept_token(token_id)
        except GrammarError:
            return False
        return self._request.stop_ids.isdisjoint(path) and matcher.is_token_allowed(self._request.eos_id)
