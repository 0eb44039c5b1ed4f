"""Assigns blocks of the paged KV cache to sequences. The tensors themselves belong to the model runner."""

import sys
from array import array
from collections.abc import Collection, Sequence

from toolkit.engine.block_hashing import get_block_hash, get_fork_key, get_write_key
from toolkit.engine.block_pool import BlockPool
from toolkit.engine.hardware import CPU_DEFAULTS, DeviceDefaults
from toolkit.engine.partial_block_cache import PartialBlockCache
from toolkit.engine.recurrent_state import RecurrentStateConfig, RecurrentStateManager, RecurrentStep
from toolkit.engine.sequence import SequenceState
from toolkit_kernels.interface import BLOCK_SIZE

# The block table's entry for a block outside the sliding window. Kernels ignore such entries, so unlike
# vLLM's null block, block 0 is not reserved.
NULL_BLOCK_ID = 0
# A sequence waits one step for another's snapshot of recurrent state if that saves this many tokens.
MIN_TOKENS_TO_AWAIT_SNAPSHOT = 4 * BLOCK_SIZE


def get_num_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class KVCacheManager:
    """Each KV cache group (layers with equal cache specs) has its own block pool and block table."""

    def __init__(
        self,
        num_blocks: Sequence[int],
        sliding_windows: Sequence[int | None],
        *,
        enable_prefix_caching: bool = True,
        recurrent_state: RecurrentStateConfig | None = None,
        device_defaults: DeviceDefaults = CPU_DEFAULTS,
    ) -> None:
        """Both sequences have an entry for each group. A window of None is full attention."""
        self._pools = [BlockPool(count) for count in num_blocks]
        self._sliding_windows = sliding_windows
        self._blocks_to_copy: list[tuple[int, int, int]] = []
        self._sliding_groups = [group for group, window in enumerate(sliding_windows) if window is not None]
        self._enable_prefix_caching, self._device_defaults = enable_prefix_caching, device_defaults
        # Allocated since the last `reset_prefix_cache`. The blocks of other sequences may be invalid.
        self._cacheable_sequences: set[SequenceState] = set()
        self._partial_blocks = PartialBlockCache(self._pools)
        self._states = recurrent_state and RecurrentStateManager(recurrent_state, get_write_key)
        self._all_pools = [*self._pools, *([self._states.pool] if self._states else [])]
        self.has_recurrent_state = recurrent_state is not None
        self.num_groups = len(num_blocks)
        self.num_blocks = sum(pool.num_blocks for pool in self._all_pools)  # a state slot counts as a block

    @property
    def num_free_blocks(self) -> int:
        return sum(pool.num_free_blocks for pool in self._all_pools)

    def allocate_sequence(self, sequence: SequenceState, token_budget: int) -> bool:
        """Give a waiting sequence its longest cached prefix and new blocks.

        False if too few blocks are free, or if the sequence should wait for a prefix that this step computes.
        Sets `num_computed_tokens`. The step will compute at most `token_budget` tokens after these.
        """
        if self._states and not self._states.pool.num_free_blocks:
            return False
        # Positions whose logits are needed must be computed, even if their keys and values are cached.
        max_length = sequence.num_reported_tokens - 1
        num_prefix_blocks, cached_blocks = self._find_cached_prefix(sequence, max_length // BLOCK_SIZE)
        shared_length, snapshot = num_prefix_blocks * BLOCK_SIZE, None
        if self._states:  # within a block, only a fork has a snapshot to continue from
            max_length = min(max_length, sequence.fork_length)
        num_copied_tokens, copy_sources = self._partial_blocks.find_blocks(
            sequence, num_prefix_blocks, max_length
        )
        min_next_count = num_copied_tokens + self._device_defaults.weight_read_cost_tokens
        if min_next_count < BLOCK_SIZE and min_next_count <= self._partial_blocks.count_scheduled_tokens(
            sequence, num_prefix_blocks, max_length
        ):
            return False  # the longer hit in the next step saves more than one more step costs
        if num_copied_tokens <= self._device_defaults.block_copy_cost_tokens and not sequence.fork_length:
            num_copied_tokens, copy_sources = 0, []
        num_computed_tokens = shared_length + num_copied_tokens
        # A fork continues at `fork_length`. Its suspended parent may compute the last token again.
        if self._states and sequence.fork_length and sequence.fork_length - num_computed_tokens in (0, 1):
            snapshot = self._states.find_snapshot([get_fork_key(sequence)])
        if self._states and snapshot is None:
            num_prefix_blocks, cached_blocks, snapshot = self._find_snapshot(sequence, num_prefix_blocks)
            num_computed_tokens, copy_sources = num_prefix_blocks * BLOCK_SIZE, []
            positions = range(
                num_computed_tokens + MIN_TOKENS_TO_AWAIT_SNAPSHOT, shared_length + 1, BLOCK_SIZE
            )
            if any(get_write_key(sequence, position) in self._states.pending_keys for position in positions):
                return False
        end = min(len(sequence.token_ids), num_computed_tokens + token_budget)
        for group, (pool, block_ids) in enumerate(zip(self._pools, cached_blocks, strict=True)):
            num_new_blocks = self._get_block_table_length(group, sequence, end) - num_prefix_blocks
            if num_new_blocks + pool.count_unreferenced_blocks(block_ids) > pool.num_free_blocks:
                return False

        sequence.num_cached_blocks, sequence.num_computed_tokens = num_prefix_blocks, num_computed_tokens
        for pool, block_ids in zip(self._pools, cached_blocks, strict=True):
            pool.acquire_cached_blocks(block_ids)
            sequence.num_freed_blocks.append(num_prefix_blocks - len(block_ids))
            sequence.block_tables.append(
                array("i", [NULL_BLOCK_ID] * sequence.num_freed_blocks[-1] + block_ids)
            )
        for pool, source in zip(self._pools, copy_sources, strict=False):
            pool.touch_block(source)
        self.allocate_slots(sequence, end)
        if self._enable_prefix_caching:
            self._cacheable_sequences.add(sequence)
        if self._states:
            self._states.allocate_sequence(sequence, snapshot, shared_length)
        for group, source in enumerate(copy_sources):
            self._blocks_to_copy.append((group, source, sequence.block_tables[group][num_prefix_blocks]))
        return True

    def allocate_slots(self, sequence: SequenceState, end: int) -> bool:
        """Extend a running sequence's block tables up to position `end`; False if too few blocks are free."""
        missing_counts = []
        for group, pool in enumerate(self._pools):
            length = self._get_block_table_length(group, sequence, end)
            missing_counts.append(length - len(sequence.block_tables[group]))
            if missing_counts[-1] > pool.num_free_blocks:
                return False
        for pool, block_table, count in zip(self._pools, sequence.block_tables, missing_counts, strict=True):
            block_table.extend([pool.allocate_block() for _ in range(count)])
        sequence.num_allocated_tokens = min(map(len, sequence.block_tables)) * BLOCK_SIZE
        return True

    def cache_scheduled_tokens(self, sequence: SequenceState, end: int) -> None:
        """Add a sequence's first `end` tokens to the prefix cache, before the step computes them.

        Other sequences share the full blocks in this same step, and can copy blocks after `end_step`.
        """
        self._cache_tokens(sequence, end, is_computed=False)
        if self._states:
            self._states.announce_snapshot(sequence, end)

    def cache_fork_prefix(self, sequence: SequenceState) -> None:
        """Cache a sequence's first `fork_length` tokens, just before it is freed."""
        self._cache_tokens(sequence, sequence.fork_length, is_computed=True)
        if self._states:
            self._states.cache_final_state(sequence, get_fork_key(sequence))

    def free_sequence(self, sequence: SequenceState) -> None:
        self._cache_tokens(sequence, sequence.num_computed_tokens, is_computed=True)
        self._cacheable_sequences.discard(sequence)
        if self._states:
            self._states.free_sequence(sequence)
        for group, block_table in enumerate(sequence.block_tables):
            # Last block first, so that a prefix is evicted after the blocks that depend on it.
            self._pools[group].free_blocks(reversed(block_table[sequence.num_freed_blocks[group] :]))
        sequence.block_tables, sequence.num_freed_blocks = [], []
        sequence.num_computed_tokens = sequence.num_allocated_tokens = sequence.num_cached_blocks = 0

    def begin_step(self, running_sequences: Collection[SequenceState]) -> None:
        self.free_blocks_outside_windows(running_sequences)
        if self._states:
            self._states.take_snapshots()

    def end_step(self) -> None:
        self._partial_blocks.commit_scheduled_blocks()

    def get_max_end(self, sequence: SequenceState) -> int:
        """The position up to which this step may compute an allocated sequence, with its draft tokens."""
        return self._states.get_max_end(sequence) if self._states else sys.maxsize

    def plan_recurrent_step(
        self, sequences: Sequence[SequenceState], starts: Sequence[int], token_counts: Sequence[int]
    ) -> RecurrentStep | None:
        """Call once for each step. `token_counts` includes draft tokens."""
        return None if self._states is None else self._states.plan_step(sequences, starts, token_counts)

    def free_blocks_outside_windows(self, sequences: Collection[SequenceState]) -> None:
        """Between steps, free the blocks that no later token of their sequence attends to."""
        for group in self._sliding_groups:
            for sequence in sequences:
                # A paused sequence may compute its last token again.
                position = min(sequence.num_computed_tokens, sequence.num_reported_tokens - 1)
                start, stop = (
                    sequence.num_freed_blocks[group],
                    self._get_first_attended_block(group, position),
                )
                if stop > start:
                    block_table = sequence.block_tables[group]
                    self._pools[group].free_blocks(block_table[start:stop])
                    block_table[start:stop] = array("i", [NULL_BLOCK_ID] * (stop - start))
                    sequence.num_freed_blocks[group] = stop

    def take_blocks_to_copy(self) -> list[tuple[int, int, int]]:
        """The group, source and target of each copy that `allocate_sequence` needs since the last call."""
        blocks_to_copy, self._blocks_to_copy = self._blocks_to_copy, []
        return blocks_to_copy

    def reset_prefix_cache(self) -> None:
        self._cacheable_sequences.clear()
        self._partial_blocks.discard_scheduled_blocks()
        for pool in self._pools:
            pool.reset_prefix_cache()
        if self._states:
            self._states.reset_prefix_cache()

    def _get_block_table_length(self, group: int, sequence: SequenceState, end: int) -> int:
        """Full attention reserves the whole prompt, so that chunked prefill cannot run out of blocks."""
        is_full_attention = self._sliding_windows[group] is None
        return get_num_blocks(max(end, len(sequence.token_ids)) if is_full_attention else end)

    def _get_first_attended_block(self, group: int, position: int) -> int:
        window = self._sliding_windows[group]
        return 0 if window is None else max(0, position - window + 1) // BLOCK_SIZE

    def _cache_tokens(self, sequence: SequenceState, end: int, is_computed: bool) -> None:
        first_block, num_full_blocks = sequence.num_cached_blocks, end // BLOCK_SIZE
        sequence.num_cached_blocks = max(first_block, num_full_blocks)
        if sequence not in self._cacheable_sequences:
            return
        for index in range(first_block, num_full_blocks):
            salted_hash = get_write_key(sequence, (index + 1) * BLOCK_SIZE)
            for group, pool in enumerate(self._pools):
                if index >= sequence.num_freed_blocks[group]:
                    pool.cache_block(salted_hash, sequence.block_tables[group][index])
        # The blocks of thousands of forks would evict all others. Without a snapshot, a copy is useless.
        is_reusable = sequence.is_reused_fork or not sequence.fork_length
        if end == sequence.fork_length or (is_reusable and not self._states):
            for index in range(first_block, get_num_blocks(end)):
                self._partial_blocks.add_block(sequence, index, end, is_computed)

    def _find_snapshot(
        self, sequence: SequenceState, max_blocks: int
    ) -> tuple[int, list[list[int]], int | None]:
        """As `_find_cached_prefix`, for the longest prefix that ends at a snapshot; and that snapshot."""
        assert self._states
        scope = sequence.request.cache_scope
        for num_blocks in range(max_blocks, 0, -1):
            salts = scope.get_write_salt(num_blocks * BLOCK_SIZE), scope.salt, *scope.inherited_salts
            block_hash = get_block_hash(sequence, num_blocks - 1)
            if (snapshot := self._states.find_snapshot(salt + block_hash for salt in salts)) is not None:
                num_found, cached_blocks = self._find_cached_prefix(sequence, num_blocks)
                if num_found == num_blocks:
                    return num_blocks, cached_blocks, snapshot
        return *self._find_cached_prefix(sequence, 0), None

    def _find_cached_prefix(self, sequence: SequenceState, max_blocks: int) -> tuple[int, list[list[int]]]:
        """The block count of the longest prefix that every group can continue, and each group's blocks of it.

        A sliding-window group needs, and returns, only the blocks within the window.
        """
        scope = sequence.request.cache_scope
        read_salts = [scope.salt, *reversed(scope.inherited_salts)]
        found: list[list[int]] = [[] for _ in self._pools]  # the run of hits that ends at the current block
        num_prefix_blocks, prefix_runs = 0, [(run, 0) for run in found]
        for index in range(max_blocks):
            block_hash = get_block_hash(sequence, index)
            write_salt = scope.get_write_salt((index + 1) * BLOCK_SIZE)
            is_usable = True
            for group, pool in enumerate(self._pools):
                block_id = pool.get_cached_block(write_salt + block_hash)
                if block_id is None:
                    block_id = _find_inherited_block(pool, block_hash, read_salts)
                if block_id is not None:
                    found[group].append(block_id)
                elif self._sliding_windows[group] is None:
                    return self._slice_prefix(num_prefix_blocks, prefix_runs)
                else:
                    found[group] = []
                first_block = self._get_first_attended_block(group, (index + 1) * BLOCK_SIZE)
                is_usable = is_usable and len(found[group]) >= index + 1 - first_block
            if is_usable:
                num_prefix_blocks, prefix_runs = index + 1, [(run, len(run)) for run in found]
        return self._slice_prefix(num_prefix_blocks, prefix_runs)

    def _slice_prefix(
        self, num_prefix_blocks: int, runs: list[tuple[list[int], int]]
    ) -> tuple[int, list[list[int]]]:
        """`runs` has for each group a list of block ids, and the index in it at which the prefix ends."""
        cached_blocks = []
        for group, (block_ids, stop) in enumerate(runs):
            first_block = self._get_first_attended_block(group, num_prefix_blocks * BLOCK_SIZE)
            cached_blocks.append(block_ids[stop - (num_prefix_blocks - first_block) : stop])
        return num_prefix_blocks, cached_blocks


def _find_inherited_block(pool: BlockPool, block_hash: bytes, read_salts: list[bytes]) -> int | None:
    """Later blocks come from later turns, so a hit drops the salts of earlier turns, which end the list."""
    for index in reversed(range(len(read_salts))):
        if (block_id := pool.get_cached_block(read_salts[index] + block_hash)) is not None:
            del read_salts[index + 1 :]
            return block_id
    return None
