"""State that outlives a Ray worker. Ray retries the tasks of a dead worker without a limit."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

HEARTBEAT_SECONDS = 2
HEARTBEAT_TIMEOUT_SECONDS = 15

WorkerState = Literal["loading", "ready"]


class PoolStatus(NamedTuple):
    loading_count: int
    ready_count: int
    restart_count: int


@dataclass
class _BatchRecord:
    attempt_count: int = 0
    row_attempt_counts: Counter[int] = field(default_factory=Counter)
    row_results: dict[int, str] = field(default_factory=dict)


class CrashTracker:
    """Runs as a Ray actor. An attempt that starts again without having finished means that a worker died."""

    def __init__(self) -> None:
        self._batches: defaultdict[str, _BatchRecord] = defaultdict(_BatchRecord)
        self._start_counts: Counter[str] = Counter()
        self._unfinished_load_counts: Counter[str] = Counter()
        self._heartbeats: dict[str, tuple[WorkerState, float]] = {}

    def start_load(self, worker_id: str) -> tuple[int, int]:
        """Returns how often this worker has died: in total, and consecutively while loading the model."""
        self._start_counts[worker_id] += 1
        self._unfinished_load_counts[worker_id] += 1
        return self._start_counts[worker_id] - 1, self._unfinished_load_counts[worker_id] - 1

    def finish_load(self, worker_id: str) -> None:
        self._unfinished_load_counts[worker_id] = 0

    def start_batch(self, batch_id: str) -> int:
        """Returns the number of earlier attempts."""
        record = self._batches[batch_id]
        record.attempt_count += 1
        return record.attempt_count - 1

    def remove_batch(self, batch_id: str) -> None:
        self._batches.pop(batch_id, None)

    def start_row(self, batch_id: str, index: int) -> tuple[str | None, int]:
        """Returns the row's result if an earlier attempt finished it, and the number of earlier attempts."""
        record = self._batches[batch_id]
        record.row_attempt_counts[index] += 1
        return record.row_results.get(index), record.row_attempt_counts[index] - 1

    def finish_row(self, batch_id: str, index: int, result: str) -> None:
        self._batches[batch_id].row_results[index] = result

    def record_heartbeat(self, worker_id: str, state: WorkerState) -> None:
        self._heartbeats[worker_id] = state, time.monotonic()

    def get_status(self) -> PoolStatus:
        cutoff = time.monotonic() - HEARTBEAT_TIMEOUT_SECONDS
        counts = Counter(state for state, receive_time in self._heartbeats.values() if receive_time > cutoff)
        restart_count = self._start_counts.total() - len(self._start_counts)
        return PoolStatus(counts["loading"], counts["ready"], restart_count)
