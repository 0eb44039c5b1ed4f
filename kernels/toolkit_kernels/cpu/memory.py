"""The allocator for the kernels' buffers."""

import mmap
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from toolkit_kernels.cpu.formats import CACHE_LINE_BYTES, round_up
from toolkit_kernels.locks import call_with_lock

ByteArray = NDArray[np.uint8]

_ARENA_BYTES = 64 << 20


def get_address(array: np.ndarray) -> int:
    return array.ctypes.data


class ArenaAllocator:
    """A bump allocator over large arenas, so that even small matrices use huge pages.

    A page is committed on first access, and an arena is unmapped when its last buffer is freed.
    """

    def __init__(self) -> None:
        self._unallocated: ByteArray = np.empty(0, np.uint8)
        self._lock = threading.RLock()

    def allocate(self, size: int) -> ByteArray:
        """A zero-filled buffer of `size` bytes, aligned to a cache line. Thread-safe."""
        return call_with_lock(self._lock, lambda: self._allocate(size))

    def _allocate(self, size: int) -> ByteArray:
        aligned_size = round_up(max(size, 1), CACHE_LINE_BYTES)
        if aligned_size > _ARENA_BYTES // 4:
            return _map_arena(aligned_size)[:size]
        unallocated = (
            self._unallocated if aligned_size <= len(self._unallocated) else _map_arena(_ARENA_BYTES)
        )
        self._unallocated = unallocated[aligned_size:]
        return unallocated[:size]


def _map_arena(size: int) -> ByteArray:
    try:
        arena = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Failed to allocate {size / 2**30:.2f} GiB of memory.") from error
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and they may be disabled
        arena.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(arena, np.uint8)
