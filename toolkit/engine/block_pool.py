"""Reference counts, prefix caching and LRU eviction for the blocks of one KV cache group."""

from collections import OrderedDict
from collections.abc import Iterable

from toolkit.engine.partial_block_index import PartialBlockIndex


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # A stack, so that pages that the process has already touched are used first.
        self._free_block_ids = list(reversed(range(num_blocks)))
        self._evictable_blocks: OrderedDict[int, None] = (
            OrderedDict()
        )  # cached but unreferenced, oldest first
        self._block_id_by_hash: dict[bytes, int] = {}
        self._hash_by_block_id: dict[int, bytes] = {}
        self.partial_blocks = PartialBlockIndex()

    @property
    def num_free_blocks(self) -> int:
        return len(self._free_block_ids) + len(self._evictable_blocks)

    def get_cached_block(self, salted_hash: bytes) -> int | None:
        return self._block_id_by_hash.get(salted_hash)

    def count_unreferenced_blocks(self, block_ids: Iterable[int]) -> int:
        return sum(self._ref_counts[block_id] == 0 for block_id in block_ids)

    def acquire_cached_blocks(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            self._ref_counts[block_id] += 1
            self._evictable_blocks.pop(block_id, None)

    def touch_block(self, block_id: int) -> None:
        """Make a cached block the last to be evicted."""
        if block_id in self._evictable_blocks:
            self._evictable_blocks.move_to_end(block_id)

    def allocate_block(self) -> int:
        """Requires `num_free_blocks` > 0."""
        if self._free_block_ids:
            block_id = self._free_block_ids.pop()
        else:
            block_id, _ = self._evictable_blocks.popitem(last=False)
            if block_id in self._hash_by_block_id:
                del self._block_id_by_hash[self._hash_by_block_id.pop(block_id)]
            self.partial_blocks.remove_block(block_id)
        self._ref_counts[block_id] = 1
        return block_id

    def cache_block(self, salted_hash: bytes, block_id: int) -> None:
        if salted_hash not in self._block_id_by_hash:
            self._block_id_by_hash[salted_hash] = block_id
            self._hash_by_block_id[block_id] = salted_hash

    def free_blocks(self, block_ids: Iterable[int]) -> None:
        """Cached blocks are evicted in the order in which they are freed."""
        for block_id in block_ids:
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id] == 0:
                if block_id in self._hash_by_block_id or block_id in self.partial_blocks:
                    self._evictable_blocks[block_id] = None
                else:
                    self._free_block_ids.append(block_id)

    def reset_prefix_cache(self) -> None:
        self._free_block_ids.extend(self._evictable_blocks)
        self._evictable_blocks.clear()
        self._block_id_by_hash.clear()
        self._hash_by_block_id.clear()
        self.partial_blocks = PartialBlockIndex()
