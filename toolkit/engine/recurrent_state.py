"""Assigns slots of recurrent state to sequences, and keeps snapshots of them for the prefix cache.

A slot's state lags behind its sequence by up to MAX_STATE_LAG tokens, whose inputs the slot also holds (see
`toolkit_kernels.recurrent`). So a slot can continue from any position between the two, and a snapshot is a
copy of a slot that spans a block boundary. Snapshots occupy the free slots, and are evicted in LRU order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from toolkit.engine.block_pool import BlockPool
from toolkit.engine.sequence import SequenceState
from toolkit_kernels.arrays import Ints
from toolkit_kernels.interface import BLOCK_SIZE
from toolkit_kernels.recurrent import MAX_STATE_LAG


class RecurrentStateConfig(NamedTuple):
    num_slots: int
    snapshot_interval: int  # in tokens, a multiple of BLOCK_SIZE


class RecurrentStep(NamedTuple):
    tasks: Ints  # [S, fields of RecurrentTask]
    slots_to_copy: Sequence[tuple[int, int]]  # source and target; in order, before the forward pass


@dataclass(slots=True)
class _Allocation:
    slot: int
    extra_positions: tuple[int, ...]  # of snapshots, besides the multiples of `snapshot_interval`
    snapshot_position: int = 0  # the next one; the state does not pass it until it is taken
    is_cacheable: bool = True


class RecurrentStateManager:
    def __init__(
        self, config: RecurrentStateConfig, get_snapshot_key: Callable[[SequenceState, int], bytes]
    ) -> None:
        """`get_snapshot_key` maps a sequence and a block boundary to a salted hash."""
        self.pool = BlockPool(config.num_slots)
        self.pending_keys: set[bytes] = set()  # of the snapshots that the step being scheduled computes
        self._snapshot_interval, self._get_snapshot_key = config.snapshot_interval, get_snapshot_key
        self._state_positions = [0] * config.num_slots
        self._allocations: dict[SequenceState, _Allocation] = {}
        self._slots_to_copy: list[tuple[int, int]] = []

    def find_snapshot(self, keys: Iterable[bytes]) -> int | None:
        return next((slot for slot in map(self.pool.get_cached_block, keys) if slot is not None), None)

    def allocate_sequence(self, sequence: SequenceState, snapshot: int | None, shared_length: int) -> None:
        """Requires a free slot. `shared_length` tokens of the sequence were found in the KV cache.

        Other requests are likely to diverge from this one where it diverged from the cache, or at its end.
        """
        if snapshot is not None:
            self.pool.touch_block(snapshot)
        last_boundary = (len(sequence.token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE
        allocation = _Allocation(self.pool.allocate_block(), (shared_length, last_boundary))
        if snapshot is None:
            self._state_positions[allocation.slot] = 0
        else:
            self._copy_slot(snapshot, allocation.slot)
        self._advance_snapshot_position(allocation, sequence.num_computed_tokens)
        self._allocations[sequence] = allocation

    def free_sequence(self, sequence: SequenceState) -> None:
        if (allocation := self._allocations.pop(sequence, None)) is None:
            return
        if _has_reached_snapshot(sequence, allocation):
            self._cache_slot(allocation, self._get_snapshot_key(sequence, allocation.snapshot_position))
        self.pool.free_blocks([allocation.slot])

    def cache_final_state(self, sequence: SequenceState, key: bytes) -> None:
        """Make a snapshot of the slot of a sequence that is about to be freed."""
        allocation = self._allocations[sequence]
        self._cache_slot(allocation, key)
        allocation.is_cacheable = False  # a slot has one key

    def take_snapshots(self) -> None:
        """Between steps, copy each slot that has reached its snapshot position, if another slot is free."""
        self.pending_keys.clear()
        for sequence, allocation in self._allocations.items():
            while _has_reached_snapshot(sequence, allocation):
                key = self._get_snapshot_key(sequence, allocation.snapshot_position)
                if (
                    allocation.is_cacheable
                    and self.pool.num_free_blocks
                    and self.find_snapshot([key]) is None
                ):
                    snapshot = self.pool.allocate_block()
                    self._copy_slot(allocation.slot, snapshot)
                    self.pool.cache_block(key, snapshot)
                    self.pool.free_blocks([snapshot])
                self._advance_snapshot_position(allocation, allocation.snapshot_position)

    def announce_snapshot(self, sequence: SequenceState, end: int) -> None:
        """Record that the step being scheduled computes a sequence up to position `end`."""
        if (position := self._allocations[sequence].snapshot_position) <= end:
            self.pending_keys.add(self._get_snapshot_key(sequence, position))

    def get_max_end(self, sequence: SequenceState) -> int:
        """The position up to which one step may compute a sequence, including its draft tokens."""
        return _get_max_commit_position(sequence, self._allocations[sequence]) + MAX_STATE_LAG

    def plan_step(
        self, sequences: Sequence[SequenceState], starts: Sequence[int], token_counts: Sequence[int]
    ) -> RecurrentStep:
        tasks, first_token = [], 0
        for sequence, start, count in zip(sequences, starts, token_counts, strict=True):
            allocation = self._allocations[sequence]
            slot, state_position = allocation.slot, self._state_positions[allocation.slot]
            commit_position = min(start + count, _get_max_commit_position(sequence, allocation))
            assert state_position <= start and start + count - commit_position <= MAX_STATE_LAG
            tasks.append((count, first_token, start, slot, state_position, commit_position))
            self._state_positions[slot] = commit_position
            first_token += count
        slots_to_copy, self._slots_to_copy = self._slots_to_copy, []
        return RecurrentStep(np.array(tasks, np.int32), slots_to_copy)

    def reset_prefix_cache(self) -> None:
        """After a failed step the slots in use may be invalid too, so none of them becomes a snapshot."""
        self.pool.reset_prefix_cache()
        for allocation in self._allocations.values():
            allocation.is_cacheable = False

    def _cache_slot(self, allocation: _Allocation, key: bytes) -> None:
        if allocation.is_cacheable:
            self.pool.cache_block(key, allocation.slot)

    def _copy_slot(self, source: int, target: int) -> None:
        if source != target:  # the allocation of `target` may have evicted `source`
            self._slots_to_copy.append((source, target))
            self._state_positions[target] = self._state_positions[source]

    def _advance_snapshot_position(self, allocation: _Allocation, position: int) -> None:
        next_multiple = (position // self._snapshot_interval + 1) * self._snapshot_interval
        candidates = next_multiple, *allocation.extra_positions
        allocation.snapshot_position = min(candidate for candidate in candidates if candidate > position)


def _has_reached_snapshot(sequence: SequenceState, allocation: _Allocation) -> bool:
    return allocation.snapshot_position <= min(sequence.num_computed_tokens, sequence.num_reported_tokens)


def _get_max_commit_position(sequence: SequenceState, allocation: _Allocation) -> int:
    """The last reported token is computed again if its logits go unused, as when its sequence is paused."""
    return min(sequence.num_reported_tokens - 1, allocation.snapshot_position)
