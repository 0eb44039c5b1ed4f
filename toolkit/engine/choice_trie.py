"""A request's `choices` as a trie of token ids."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from toolkit.tokens import Tokenizer

END = -1  # the last element of every path; it stands for any of the request's stop ids
CACHED_TRIE_COUNT = 32


class Node(NamedTuple):
    """The paths from `start` up to `stop`, which share their first `depth` tokens."""

    depth: int
    start: int
    stop: int


class ChoiceTrie:
    """Each choice has one path, its canonical tokenization. Any number of threads may use a trie at once."""

    def __init__(self, paths: Iterable[tuple[int, ...]], token_bytes: Sequence[bytes]) -> None:
        self.paths = sorted(paths)
        self.root = Node(0, 0, len(self.paths))
        # Where the grammar allows this path, it allows all. A leading newline comes first, because the
        # grammar reads that as markup directly after reasoning.
        self.test_path = min(
            self.paths, key=lambda path: (not token_bytes[path[0]].startswith(b"\n"), len(path))
        )
        self.get_children = cache(self._find_children)
        self.path_lengths = np.fromiter(map(len, self.paths), int)
        self.flat_token_ids = np.fromiter(chain.from_iterable(self.paths), int)
        self._sorted_bytes = sorted(b"".join([token_bytes[i] for i in path[:-1]]) for path in self.paths)

        # Tokens that all choices start with decide nothing, so they are forced and not scored.
        first, last = self.paths[0], self.paths[-1]
        length = next(index for index, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
        self.common_prefix = first[:length]
        self.suffix_trie = ChoiceTrie((path[length:] for path in self.paths), token_bytes) if length else self

    def has_prefix(self, data: bytes) -> bool:
        """Whether a choice starts with `data`."""
        index = bisect_left(self._sorted_bytes, data)
        return index < len(self._sorted_bytes) and self._sorted_bytes[index].startswith(data)

    def list_nodes(self, path_index: int) -> list[Node]:
        """For each element of a path, the node that it leaves from."""
        nodes = [self.root]
        for token_id in self.paths[path_index][:-1]:
            nodes.append(self.get_children(nodes[-1])[token_id])
        return nodes

    def _find_children(self, node: Node) -> dict[int, Node]:
        children, start = {}, node.start
        for token_id, group in groupby(path[node.depth] for path in self.paths[node.start : node.stop]):
            children[token_id] = Node(node.depth + 1, start, start := start + len(list(group)))
        return children


@lru_cache(CACHED_TRIE_COUNT)
def build_choice_trie(tokenizer: Tokenizer, choices: frozenset[str], prefill: str) -> ChoiceTrie | None:
    """The trie of what remains of each choice after `prefill`, or None if there is nothing to select."""
    suffixes = [choice.removeprefix(prefill) for choice in choices if choice.startswith(prefill)]
    paths = {(*tokenizer.encode_continuation(suffix), END) for suffix in suffixes}
    return ChoiceTrie(paths, tokenizer.table.rows) if len(paths) > 1 else None
