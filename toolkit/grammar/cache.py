"""A thread-safe LRU cache in which concurrent misses on one key share one computation."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from toolkit_kernels.locks import call_with_lock


class Cache[T]:
    """A slow build blocks only the callers that request the same key. None cannot be a value."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._build_locks: dict[Hashable, threading.RLock] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value of `key`, from `build` on a miss."""

        def find_or_build_value() -> T:
            if (value := self.find(key)) is None:  # the previous holder of the build lock may have built it
                self.put(key, value := build())
            return value

        if (value := self.find(key)) is not None:
            return value
        try:
            lock = call_with_lock(self._lock, lambda: self._build_locks.setdefault(key, threading.RLock()))
            return call_with_lock(lock, find_or_build_value)
        finally:
            call_with_lock(self._lock, lambda: self._build_locks.pop(key, None))

    def find(self, key: Hashable) -> T | None:
        def find_value() -> T | None:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

        return call_with_lock(self._lock, find_value)

    def put(self, key: Hashable, value: T) -> None:
        def store_value() -> None:
            self._values[key] = value
            while len(self._values) > self._capacity:  # an interrupted call may have skipped its eviction
                self._values.popitem(last=False)

        call_with_lock(self._lock, store_value)

    def remove(self, key: Hashable) -> None:
        call_with_lock(self._lock, lambda: self._values.pop(key, None))
