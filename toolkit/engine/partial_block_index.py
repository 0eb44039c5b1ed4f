"""Finds the cached block that shares the most leading tokens with a sequence's next block."""

from bisect import bisect_left

TOKEN_BYTES = 4  # token ids are packed as int32


def count_common_tokens(first: bytes, second: bytes) -> int:
    """The length of the common prefix of two packed token lists."""
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second))) // TOKEN_BYTES


class PartialBlockIndex:
    """The leading tokens of cached blocks. A parent key is a salt and the hash of all earlier blocks."""

    def __init__(self) -> None:
        # Sorted, so the entry with the longest common prefix is adjacent to a query's insertion point.
        self._entries_by_parent: dict[bytes, list[tuple[bytes, int]]] = {}
        self._tokens_by_block: dict[int, dict[bytes, bytes]] = {}  # and then by parent key

    def __contains__(self, block_id: int) -> bool:
        return block_id in self._tokens_by_block

    def add_block(self, parent_key: bytes, tokens: bytes, block_id: int) -> None:
        """Replaces the block's shorter entry. Does nothing if an entry already starts with `tokens`."""
        entries = self._entries_by_parent.setdefault(parent_key, [])
        index = bisect_left(entries, (tokens,))
        if index < len(entries) and entries[index][0].startswith(tokens):
            return
        entries.insert(index, (tokens, block_id))
        tokens_by_parent = self._tokens_by_block.setdefault(block_id, {})
        if parent_key in tokens_by_parent:
            self._remove_entry(parent_key, tokens_by_parent[parent_key])
        tokens_by_parent[parent_key] = tokens

    def remove_block(self, block_id: int) -> None:
        for parent_key, tokens in self._tokens_by_block.pop(block_id, {}).items():
            self._remove_entry(parent_key, tokens)

    def find_block(self, parent_key: bytes, tokens: bytes, match_whole_entry: bool) -> tuple[int, int]:
        """The number of leading `tokens` that the best block has, and its id. The count is 0 on a miss."""
        entries, best = self._entries_by_parent.get(parent_key, []), (0, -1)
        index = bisect_left(entries, (tokens,))
        for entry_tokens, block_id in entries[max(index - 1, 0) : index + 1]:
            if tokens.startswith(entry_tokens) or not match_whole_entry:
                best = max(best, (count_common_tokens(tokens, entry_tokens), block_id))
        return best

    def _remove_entry(self, parent_key: bytes, tokens: bytes) -> None:
        entries = self._entries_by_parent[parent_key]
        del entries[bisect_left(entries, (tokens,))]
        if not entries:
            del self._entries_by_parent[parent_key]
