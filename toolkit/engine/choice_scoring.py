"""Runs a `ChoiceSearch` in the engine's steps: each path is a short sequence that forks from the request's.

The parent sequence is suspended meanwhile, and its blocks stay in the prefix cache. It holds no block that a
branch could wait for, and a branch whose prefix has been evicted computes it again.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from toolkit.engine.choice_search import ChoiceSearch
from toolkit.engine.choice_trie import END, ChoiceTrie, Node
from toolkit.engine.outputs import ChoiceStart, SequenceOutput
from toolkit.engine.request import Request
from toolkit.engine.scheduler import Scheduler
from toolkit.engine.sequence import SequenceState
from toolkit.errors import TokenglassError
from toolkit.output.logprobs import TopLogprobs
from toolkit_kernels.interface import BLOCK_SIZE

# A search's first branches cover the top of its trie. Each one that is cached evicts another request's block.
MAX_CACHED_BRANCHES = 128


class ChoiceResult(NamedTuple):
    sequence: SequenceState
    path: tuple[int, ...] | None = None  # None if no choice fits the context, or on an error
    is_forced: Sequence[bool] = ()  # for each element of `path`
    logprobs: Sequence[TopLogprobs] = ()  # each element's processed distribution, if requested
    error: Exception | None = None


class ChoiceBranch:
    """One path after the parent's tokens. All its tokens are known, so it samples nothing."""

    def __init__(self, parent: SequenceState, trie: ChoiceTrie, path_index: int, start_depth: int) -> None:
        """Nodes before `start_depth` are already expanded, so their tokens may come from the prefix cache."""
        self._trie, self._request = trie, parent.request
        token_ids = [*trie.paths[path_index][:-1], parent.request.eos_id]
        self._token_ids, self._nodes = token_ids[start_depth:], trie.list_nodes(path_index)[start_depth:]
        # For each of those nodes: the children's logits minus that of the path's own token.
        self._relative_logits: list[list[float]] = []
        self.child_logprobs: list[tuple[Node, list[float]]] = []
        self.error: TokenglassError | None = None
        self.sequence = parent.fork(token_ids, self._read_logits, start_depth)

    @property
    def has_sibling_paths(self) -> bool:
        """Whether another path leaves this one at a node that this branch expands."""
        return self._nodes[0].stop - self._nodes[0].start > 1

    def push_output(self, output: SequenceOutput) -> None:
        """The logprob of the path's own token gives the normalizer for its siblings."""
        self.error = output.error
        for logprob, _ in (output.logprobs or {}).values():
            index = len(self.child_logprobs)
            child_logprobs = [logit + logprob for logit in self._relative_logits[index]]
            self.child_logprobs.append((self._nodes[index], child_logprobs))

    def _read_logits(self, logits: Tensor) -> None:
        index = len(self._relative_logits)
        own_logit = logits[self._token_ids[index]].item()
        child_logits = _gather_child_logits(self._trie, self._nodes[index], logits, self._request)
        self._relative_logits.append([logit - own_logit for logit in child_logits])


class _BranchGroup:
    """The branches of the sequences that reached their choice with equal tokens, so each is computed once."""

    def __init__(self) -> None:
        self.parents: set[SequenceState] = set()
        self.branches: dict[tuple[int, int], ChoiceBranch] = {}  # by path index and start depth


class _Scoring:
    """One sequence's search, and the branches of its current round."""

    def __init__(self, start: ChoiceStart, group: _BranchGroup, max_length: int) -> None:
        parent, self.trie, logits = start
        self.group = group
        self.branches: list[ChoiceBranch] = []
        self.search = ChoiceSearch(self.trie, parent.request, parent.seed, len(parent.token_ids), max_length)
        # Every choice has the same normalizer at its first position, so logits serve as logprobs there.
        root = self.trie.root
        self.search.add_logprobs(root, _gather_child_logits(self.trie, root, logits, parent.request))


_GroupKey = tuple[Request, tuple[int, ...]]  # with the tokens that were generated before the choice


class ChoiceScorer:
    """All searches in progress. Only the engine's thread calls it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._scorings: dict[SequenceState, _Scoring] = {}
        self._groups: dict[_GroupKey, _BranchGroup] = {}
        self._group_keys: dict[SequenceState, _GroupKey] = {}
        self._running_branches: dict[SequenceState, ChoiceBranch] = {}

    def start_scoring(self, start: ChoiceStart) -> None:
        parent = start.sequence
        key = self._group_keys[parent] = parent.request, tuple(parent.token_ids[parent.prompt_length :])
        group = self._groups.setdefault(key, _BranchGroup())
        group.parents.add(parent)
        self._scorings[parent] = _Scoring(
            start, group, self._scheduler.limits.max_blocks_per_seq * BLOCK_SIZE
        )
        self._scheduler.suspend_sequence(parent)

    def update_from_outputs(self, outputs: Iterable[SequenceOutput]) -> list[ChoiceResult]:
        """Take the branches' logprobs from `outputs`, start further rounds, and return finished searches."""
        for output in outputs if self._running_branches else ():
            if branch := self._running_branches.get(output.sequence):
                branch.push_output(output)
                if output.finish_reason or output.error:
                    del self._running_branches[output.sequence]
        results = []
        for parent, scoring in list(self._scorings.items()):
            try:
                # A failed step finishes the parent.
                result = None if parent.is_finished else self._advance_search(parent, scoring)
            except Exception as error:
                result = ChoiceResult(parent, error=error)
            if result is not None:
                del self._scorings[parent]
                results.append(result)
        return results

    def remove_sequence(self, sequence: SequenceState) -> None:
        if (key := self._group_keys.pop(sequence, None)) is None:
            return
        self._scorings.pop(sequence, None)
        self._groups[key].parents.remove(sequence)
        if not self._groups[key].parents:
            for branch in self._groups.pop(key).branches.values():
                self._running_branches.pop(branch.sequence, None)
                self._scheduler.finish_sequence(branch.sequence)

    def _advance_search(self, parent: SequenceState, scoring: _Scoring) -> ChoiceResult | None:
        # Whole rounds in a fixed order, so that the result does not depend on the scheduling.
        while all(branch.sequence.is_finished for branch in scoring.branches):
            for branch in scoring.branches:
                if branch.error:
                    raise branch.error
                for node, child_logprobs in branch.child_logprobs:
                    scoring.search.add_logprobs(node, child_logprobs)
            path_indices = scoring.search.select_paths()
            scoring.branches = [self._get_or_start_branch(parent, scoring, index) for index in path_indices]
            if not scoring.branches:
                return _build_result(parent, scoring)
        return None

    def _get_or_start_branch(self, parent: SequenceState, scoring: _Scoring, path_index: int) -> ChoiceBranch:
        # A recurrent state has no snapshot inside a path, so there each path continues from the parent's.
        is_recurrent = self._scheduler.kv_cache_manager.has_recurrent_state
        start_depth = 1 if is_recurrent else scoring.search.find_frontier_depth(path_index)
        branches, key = scoring.group.branches, (path_index, start_depth)
        if key not in branches:
            branch = branches[key] = ChoiceBranch(parent, scoring.trie, path_index, start_depth)
            branch.sequence.is_reused_fork = branch.has_sibling_paths and len(branches) <= MAX_CACHED_BRANCHES
            self._running_branches[branch.sequence] = branch
            self._scheduler.prepend_sequence(branch.sequence)
        return branches[key]


def _build_result(parent: SequenceState, scoring: _Scoring) -> ChoiceResult:
    trie, index = scoring.trie, scoring.search.select_choice()
    if index is None:
        return ChoiceResult(parent)
    is_forced = [len(trie.get_children(node)) == 1 for node in trie.list_nodes(index)]
    logprobs = scoring.search.compute_token_logprobs(index) if parent.use_processed_logprobs else []
    return ChoiceResult(parent, trie.paths[index], is_forced, logprobs)


def _gather_child_logits(trie: ChoiceTrie, node: Node, logits: Tensor, request: Request) -> list[float]:
    token_ids = list(trie.get_children(node))
    if token_ids[0] != END:
        return logits[token_ids].tolist()
    values = logits[[*token_ids[1:], *request.stop_ids]].tolist()
    return [float(np.logaddexp.reduce(values[len(token_ids) - 1 :])), *values[: len(token_ids) - 1]]
