"""Runs grammar work in worker processes, which can be killed and deprioritized and do not share our GIL.

A worker is leased for one call at a time and only caches grammars and states. Any other worker can rebuild
them, so killing a worker fails only the call that it was running.
"""

import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

import psutil

from toolkit.errors import EngineError, GrammarError
from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.fork_server import get_fork_server
from toolkit.grammar.protocol import CacheMissError, MessageKind
from toolkit.grammar.vocabulary import Vocabulary
from toolkit_kernels.locks import call_with_lock

MAX_WORKERS = 64  # for each pool
_MAX_FOREGROUND_WORKERS = 8
_MAX_IDLE_BACKGROUND_WORKERS = 4
# A worker is idle between engine steps while it holds a running request's states, which are slow to rebuild.
_MIN_IDLE_SECONDS = 5.0
_FOREGROUND_SECONDS = 0.05  # the CPU time after which a call's worker is moved to the background
_FOREGROUND_LOAD_SECONDS = 0.25  # the same for a `load_` method, which each new worker runs once
# Against one thread at niceness 0, Linux gives these levels 25%, 10% and 1.4% of a core. So the first five
# background calls finish on a saturated machine, and together still weigh less than one of the engine's
# threads. Any number of further calls at those levels would outweigh the engine, so they get the lowest.
_LOW_NICENESS, _LOWER_NICENESS, _LOWEST_NICENESS = 5, 10, 19
_MAX_CALLS_BY_NICENESS = {_LOW_NICENESS: 1, _LOWER_NICENESS: 4}
_POLL_SECONDS = 0.02
# A loaded machine starves a low-priority worker, so a deadline spares a call that has used less CPU time.
_MIN_SECONDS_AT_DEADLINE = 3.0

_pool_ids = count()
_pools: WeakSet["WorkerPool"] = WeakSet()
_background_workers: set["Worker"] = set()  # those that are leased at a positive niceness, in all pools


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._lock = threading.RLock()
        self.release_time = time.monotonic()
        self.pid = 0
        self.niceness = 0  # only a privileged process may decrease it again
        self.is_closed = False
        self.call_start: float | None = None  # set while a reply is outstanding
        self.last_call_seconds = 0.0  # CPU time
        self._total_seconds = 0.0
        self._vocabulary = vocabulary

    def start(self, backend_name: str, pool_id: int, budget: GrammarBudget) -> None:
        server = get_fork_server(backend_name)

        def check_progress() -> None:
            budget.raise_if_cancelled()
            if (code := server.process.poll()) is not None:
                raise EngineError(f"The {backend_name} fork server exited with code {code}.")

        parent_socket, worker_socket = socket.socketpair()
        with parent_socket, worker_socket:  # macOS drops a socket that is closed while it is in transit
            for end in (parent_socket, worker_socket):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            self._connection = Connection(parent_socket.detach())
            self._poller = select.poll()
            self._poller.register(self._connection, select.POLLIN)
            self._connection.send(pool_id)
            server.request_worker(worker_socket)
            _, self.pid = self._receive_reply(check_progress)

    def call(
        self, method: str, *args: Any, budget: GrammarBudget, cpu_timeout: float, deadline: float = math.inf
    ) -> Any:
        """Call a method of `worker.Service`. Raises TimeoutError past `cpu_timeout` or `deadline`."""
        foreground_seconds = _FOREGROUND_LOAD_SECONDS if method.startswith("load_") else _FOREGROUND_SECONDS

        def check_progress() -> None:
            budget.raise_if_cancelled()
            try:
                seconds = sum(psutil.Process(self.pid).cpu_times()[:2]) - self._total_seconds
            except psutil.Error:
                raise EOFError from None
            if seconds > cpu_timeout or (seconds > _MIN_SECONDS_AT_DEADLINE and time.monotonic() > deadline):
                raise TimeoutError
            if seconds > foreground_seconds and not self.niceness:
                self.set_niceness(_choose_background_niceness())

        self.call_start = time.monotonic()
        self._connection.send((method, args))
        kind, (result, self.last_call_seconds, self._total_seconds) = self._receive_reply(check_progress)
        self.call_start = None
        if kind is MessageKind.ERROR:
            raise result
        return result

    def try_lease[T](self, function: Callable[[], T], timeout: float) -> T | None:
        """Call `function` with exclusive use of the worker, unless it stays busy for `timeout` seconds."""
        try:  # as in `call_with_lock`, this starts before the lock is acquired, in case of Ctrl-C
            return function() if self._lock.acquire(timeout=timeout) else None
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # it was not acquired
                pass

    def set_niceness(self, niceness: int) -> None:
        if niceness > self.niceness:
            self.niceness = niceness
            with suppress(OSError):  # it has exited, or it inherited a still lower priority
                os.setpriority(os.PRIO_PROCESS, self.pid, niceness)
        if self.niceness:
            _background_workers.add(self)

    def has_exited(self) -> bool:
        """For a leased worker with no call in progress, whose socket is readable only at EOF."""
        return self.is_closed or bool(self._poller.poll(0))

    def close(self) -> None:
        """Kill the worker if it is in a call. An idle one exits at EOF."""
        if self.call_start is not None and not self.is_closed:
            with suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
        self.is_closed = True
        with suppress(AttributeError, OSError):  # `start` may have failed before it connected
            self._connection.close()

    def _receive_reply(self, check_progress: Callable[[], None]) -> tuple[MessageKind, Any]:
        """The worker has no tokenizer, so until it replies this answers its requests to encode text."""
        next_check = time.monotonic() + _POLL_SECONDS
        while True:
            if self._poller.poll(_POLL_SECONDS * 1000):
                kind, payload = self._connection.recv()
                if kind is MessageKind.ENCODE:
                    self._connection.send(self._vocabulary.encode_text(payload))
                elif kind is MessageKind.GET_TABLE:
                    self._connection.send(self._vocabulary.table)
                elif kind is MessageKind.STARTUP_ERROR:
                    raise payload
                else:
                    return kind, payload
            if time.monotonic() >= next_check:
                check_progress()
                next_check = time.monotonic() + _POLL_SECONDS


class WorkerPool:
    """The workers of one backend and vocabulary. They are forked on demand, and exit when they are idle."""

    def __init__(self, backend_name: str, vocabulary: Vocabulary) -> None:
        self.backend_name = backend_name
        self.vocabulary = vocabulary
        self.workers: list[Worker] = []
        self._id = next(_pool_ids)
        self._lock = threading.RLock()
        _pools.add(self)

    def run[T](self, function: Callable[[Worker], T], budget: GrammarBudget, is_background: bool) -> T:
        """Call `function` with a leased worker. If that process dies, the call is retried once in another."""
        for _ in range(2):
            with suppress(EOFError, ConnectionError):
                while True:
                    budget.raise_if_cancelled()
                    niceness = _choose_background_niceness() if is_background else 0
                    if results := self._try_workers(function, budget, niceness):
                        return results[0]
                    time.sleep(_POLL_SECONDS / 10)
        raise GrammarError(f"The {self.backend_name} worker process crashed on the constraint.")

    def _try_workers[T](
        self, function: Callable[[Worker], T], budget: GrammarBudget, niceness: int
    ) -> list[T]:
        """The result of `function` in a list, which is empty if the pool is full and every worker is busy."""
        # A request returns to the worker that has its states. That worker cannot regain priority, so the
        # request leaves the lowest level once no background call runs; sooner, it would soon be back there.
        max_niceness = _LOWEST_NICENESS if _background_workers else _LOWER_NICENESS
        candidates = [
            worker
            for worker in self.workers
            if worker.niceness == niceness
            or (niceness and 0 < worker.niceness <= max_niceness and worker.pid == budget.worker_pid)
        ]
        candidates.sort(key=lambda worker: worker.pid != budget.worker_pid)
        for index, worker in enumerate(candidates):
            # Waiting for a short call to end is cheaper than rebuilding a state in another worker.
            call_start = worker.call_start or time.monotonic()
            timeout = max(call_start + _POLL_SECONDS / 2 - time.monotonic(), 0) if index == 0 else 0
            if results := self._try_worker(worker, function, budget, niceness, timeout):
                return results
        return self._try_worker(Worker(self.vocabulary), function, budget, niceness, 0)

    def _try_worker[T](
        self,
        worker: Worker,
        function: Callable[[Worker], T],
        budget: GrammarBudget,
        niceness: int,
        timeout: float,
    ) -> list[T]:
        def use_worker() -> list[T]:
            try:
                if not (worker.pid or worker.is_closed):
                    if not call_with_lock(self._lock, lambda: self._add_worker(worker, niceness)):
                        return []
                    worker.start(self.backend_name, self._id, budget)
                if worker.call_start is not None or worker.has_exited():
                    worker.close()
                if worker.is_closed or (worker.niceness and not niceness):
                    return []
                if niceness:  # other calls may have taken that level while this worker started
                    worker.set_niceness(max(niceness, _choose_background_niceness()))
                budget.worker_pid = worker.pid
                return [function(worker)]
            finally:
                self._release_worker(worker)

        return worker.try_lease(use_worker, timeout) or []

    def _add_worker(self, worker: Worker, niceness: int) -> bool:
        num_foreground = sum(not other.niceness for other in self.workers)
        # Background work leaves capacity for the foreground.
        limit = MAX_WORKERS - _MAX_FOREGROUND_WORKERS if niceness else MAX_WORKERS
        if len(self.workers) >= limit or (not niceness and num_foreground >= _MAX_FOREGROUND_WORKERS):
            return False
        worker.niceness = max(niceness - 1, 0)  # counts as background, and `set_niceness` still applies
        self.workers = [*self.workers, worker]
        return True

    def _release_worker(self, worker: Worker) -> None:
        _background_workers.discard(worker)
        worker.release_time = time.monotonic()
        if worker.call_start is not None or not worker.pid:
            worker.close()
        if worker.niceness:
            idle_workers = [other for other in self.workers if other.niceness and other.call_start is None]
            idle_workers.sort(key=lambda other: other.release_time)
            for other in idle_workers[:-_MAX_IDLE_BACKGROUND_WORKERS]:
                if worker.release_time - other.release_time > _MIN_IDLE_SECONDS:
                    other.try_lease(other.close, timeout=0)
        if any(other.is_closed for other in self.workers):
            call_with_lock(self._lock, self._remove_closed_workers)

    def _remove_closed_workers(self) -> None:
        self.workers = [worker for worker in self.workers if not worker.is_closed]

    def reset_after_fork(self) -> None:
        self.workers, self._lock = [], threading.RLock()


def call_with_restore(
    worker: Worker, call: Callable[[], Any], restore: Callable[[], Any]
) -> tuple[Any, float]:
    """The result and CPU seconds of `call`. If the worker's cache misses, `restore` runs first, uncharged."""
    try:
        return call(), worker.last_call_seconds
    except CacheMissError:
        restore()
        return call(), worker.last_call_seconds


def _choose_background_niceness() -> int:
    levels = [worker.niceness for worker in _background_workers.copy()]
    free_levels = (level for level, limit in _MAX_CALLS_BY_NICENESS.items() if levels.count(level) < limit)
    return next(free_levels, _LOWEST_NICENESS)


def _reset_after_fork() -> None:
    """A forked child, such as a data loader's, must not write to its parent's workers."""
    _background_workers.clear()
    for pool in _pools:
        pool.reset_after_fork()


os.register_at_fork(after_in_child=_reset_after_fork)
