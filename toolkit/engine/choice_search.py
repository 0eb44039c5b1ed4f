"""Selects one of `choices` by the probability of the whole choice, with branch and bound.

A path's logprob only falls as the path grows, so a node's logprob bounds that of every choice below it.
Sampling adds Gumbel noise to each choice beforehand, which makes it a search for a maximum too.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from toolkit.engine.choice_trie import END, ChoiceTrie, Node
from toolkit.engine.request import Request
from toolkit.output.logprobs import TopLogprobs

MAX_PATHS_PER_ROUND = 16
MAX_TOKENS_PER_ROUND = 128  # but at least one path; other requests are admitted between rounds
MAX_EXACT_NODE_COUNT = 1024  # summed over the scored paths; after these, only a beam of nodes is kept
BEAM_WIDTH = 8
# Where the whole distribution is needed, a choice below e ** -20 of the best counts as impossible.
NEGLIGIBLE_LOG_RATIO = 20


class ChoiceSearch:
    """Call `select_paths`, give each path's logprobs to `add_logprobs`, and repeat until it selects none."""

    def __init__(self, trie: ChoiceTrie, request: Request, seed: int, position: int, max_length: int) -> None:
        """The choice starts at `position` of a sequence that can have at most `max_length` tokens."""
        self.trie = trie
        temperature, top_k, self._top_p, self._min_p = struct.unpack("4f", request.packed_sampling_params)
        self._temperature, self._top_k, self._is_greedy = temperature or 1, int(top_k), temperature == 0
        self._biases = _compute_biases(trie, request, position, max_length)
        self._noise = np.random.default_rng([seed, position]).gumbel(size=len(trie.paths)) * (
            not self._is_greedy
        )
        # Top-k, top-p, min-p and processed logprobs depend on the choices that lose, too.
        needs_distribution = request.requires_eager_bitmask
        self._margin = NEGLIGIBLE_LOG_RATIO * self._temperature * needs_distribution
        self._offsets = self._biases + (0 if needs_distribution else self._temperature * self._noise)
        self._choice_logprobs = np.full(len(trie.paths), -np.inf)
        self._frontier = {trie.root: (0.0, 0.0)}  # for each unexpanded node, its logprob and its bound
        self._computed_count = 0

    def add_logprobs(self, node: Node, child_logprobs: Sequence[float]) -> None:
        """Expand a node, after its parent. `child_logprobs` are in the order of `trie.get_children`."""
        if node not in self._frontier:
            return
        node_logprob, _ = self._frontier.pop(node)
        children = self.trie.get_children(node)
        starts = [child.start - node.start for child in children.values()]
        max_offsets = np.maximum.reduceat(self._offsets[node.start : node.stop], starts).tolist()
        for (token_id, child), logprob, offset in zip(
            children.items(), child_logprobs, max_offsets, strict=True
        ):
            if token_id == END:
                self._choice_logprobs[child.start] = node_logprob + logprob
            else:
                self._frontier[child] = node_logprob + logprob, node_logprob + logprob + offset

    def select_paths(self) -> list[int]:
        """The indices of the paths to compute next. Each is computed to its end, which tightens the bound."""
        threshold = (self._choice_logprobs + self._offsets).max() - self._margin
        nodes = [node for node, (_, bound) in self._frontier.items() if bound > threshold]
        nodes.sort(key=lambda node: -self._frontier[node][1])
        if self._computed_count >= MAX_EXACT_NODE_COUNT:
            del nodes[BEAM_WIDTH:]
        self._frontier = {node: self._frontier[node] for node in nodes}
        if sum(node.stop - node.start for node in nodes) <= MAX_PATHS_PER_ROUND:
            indices = [
                i for node in nodes for i in range(node.start, node.stop) if self._offsets[i] > -np.inf
            ]
        else:
            best_nodes = nodes[:MAX_PATHS_PER_ROUND]
            indices = [
                node.start + int(self._offsets[node.start : node.stop].argmax()) for node in best_nodes
            ]
        token_counts = (self.trie.path_lengths[indices] - 1).cumsum()
        del indices[max(1, int(token_counts.searchsorted(MAX_TOKENS_PER_ROUND, "right"))) :]
        self._computed_count += int(token_counts[len(indices) - 1]) if indices else 0
        return indices

    def find_frontier_depth(self, path_index: int) -> int:
        """The depth of the first node of a selected path that is not expanded."""
        return next(node.depth for node in self.trie.list_nodes(path_index) if node in self._frontier)

    def select_choice(self) -> int | None:
        """The index of the winning path, or None if no choice is possible."""
        logits = self._compute_choice_logits()
        return int((logits + self._noise).argmax()) if logits.max() > -np.inf else None

    def compute_token_logprobs(self, path_index: int) -> list[TopLogprobs]:
        """For each node of a path, its children's logprobs in the distribution over choices, best first."""
        logits, distributions = self._compute_choice_logits(), list[TopLogprobs]()
        for node in self.trie.list_nodes(path_index):
            children = self.trie.get_children(node)
            starts = [child.start - node.start for child in children.values()]
            masses = np.logaddexp.reduceat(logits[node.start : node.stop], starts)
            pairs = zip(children, (masses - np.logaddexp.reduce(masses)).tolist(), strict=True)
            distributions.append(sorted((p for p in pairs if p[1] > -np.inf), key=lambda pair: -pair[1]))
        return distributions

    def _compute_choice_logits(self) -> NDArray[np.float64]:
        """After the temperature, top-k, top-p and min-p, each of which keeps ties as it does for tokens."""
        logits = (self._choice_logprobs + self._biases) / self._temperature
        if self._is_greedy or logits.max() == -np.inf:
            return logits
        ranked = np.sort(logits)[::-1]
        ranked = ranked[ranked >= ranked[min(self._top_k, len(ranked)) - 1]]  # a top_k of 0 keeps all
        masses = np.exp(ranked - ranked[0]).cumsum()
        if self._top_p < 1:
            ranked = ranked[: masses.searchsorted(self._top_p * masses[-1]) + 1]
        is_kept = (logits >= ranked[-1]) & (np.exp(logits - ranked[0]) >= self._min_p)
        return np.where(is_kept, logits, -np.inf)


def _compute_biases(
    trie: ChoiceTrie, request: Request, position: int, max_length: int
) -> NDArray[np.float64]:
    """For each path, the sum of its tokens' `logit_bias`; -inf if it is too long or, avoidably, too short."""
    options, biases = request.options, np.zeros(len(trie.paths))
    if options.logit_bias:
        token_biases = np.zeros(len(request.table) + 1)
        token_biases[list(options.logit_bias)] = list(options.logit_bias.values())
        token_biases[END] = token_biases[request.eos_id]
        biases += np.add.reduceat(
            token_biases[trie.flat_token_ids], trie.path_lengths.cumsum() - trie.path_lengths
        )
    sequence_lengths = position + trie.path_lengths
    fits_context = sequence_lengths <= max_length
    is_long_enough = fits_context & (sequence_lengths - len(request.prompt_ids) > options.min_tokens)
    return np.where(is_long_enough if is_long_enough.any() else fits_context, biases, -np.inf)
