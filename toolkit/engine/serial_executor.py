"""Runs one request's slow work (grammar matching and validation) off the engine's thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

MAX_WORKER_THREADS = 1024  # started on demand; a request uses one at a time, so none waits for another


def create_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_WORKER_THREADS, "tokenglass-worker")


class SerialExecutor:
    """Runs tasks in order and one at a time, so that a request with a large `n` occupies one thread."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._tasks: deque[Callable[[], None]] = deque()  # the first is running
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], None]) -> None:
        """`task` must not raise."""
        with self._lock:
            self._tasks.append(task)
            if len(self._tasks) > 1:
                return
        claim = threading.Lock()  # a pool that cannot start a thread raises, but keeps the work queued
        try:
            self._pool.submit(self._run_tasks, claim)
        except RuntimeError:  # also once the main thread has exited, while other callers go on
            self._run_tasks(claim)

    def _run_tasks(self, claim: "threading.Lock") -> None:
        has_task = claim.acquire(blocking=False)
        while has_task:
            self._tasks[0]()
            with self._lock:
                self._tasks.popleft()
                has_task = bool(self._tasks)
