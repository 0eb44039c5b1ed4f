"""Locking for code that can run in the main thread, where Ctrl-C raises KeyboardInterrupt."""

import threading
from collections.abc import Callable


def call_with_lock[T](lock: "threading.RLock", function: Callable[[], T]) -> T:
    """Call `function` while holding `lock`, which is released wherever a signal handler raises.

    CPython 3.14 runs signal handlers after `__enter__` returns and before the `with` block is protected, so
    `with lock:` can leave it held. Here the `try` starts first, and an RLock knows whether it was acquired.
    """
    try:
        lock.acquire()
        return function()
    finally:
        try:  # noqa: SIM105  # a handler could raise inside `suppress`, before the release
            lock.release()
        except RuntimeError:  # `acquire` was interrupted while it waited
            pass
