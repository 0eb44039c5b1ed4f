"""The Ray Data worker: one engine, and the isolation of a request that crashes it."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray

from toolkit.batch.crash_tracker import HEARTBEAT_SECONDS, WorkerState
from toolkit.batch.identity import EngineCheck
from toolkit.batch.processing import Line, build_error_row, process_lines
from toolkit.engine.config import EngineConfig
from toolkit.errors import EngineError
from toolkit.protocol.errors import ApiError
from toolkit.tokens import load_tokenizer

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

TASKS_PER_WORKER = 3  # concurrent, so that one task's slowest rows never leave the engine idle
# Two of each, because one crash may come from a preempted node and not from a request.
MAX_BATCH_CRASHES = 2  # then the batch's rows run one at a time
MAX_ROW_CRASHES = 2  # then the row gets an error
MAX_LOAD_CRASHES = 2  # then the job fails
MAX_WORKER_CRASHES = 64  # of any kind; ends a job whose crashes are not caused by a few rows


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    model: str
    engine_config: EngineConfig
    tokenizer_commit: str | None  # if `engine_config` names a tokenizer in another repository
    served_names: Sequence[str]
    column: str  # holds the requests
    thread_count: int | None  # None for a GPU worker
    engine_check: EngineCheck | None

    def load_engine(self) -> "Engine":
        from toolkit.engine.engine import Engine

        engine_config = replace(self.engine_config, progress=False)
        if engine_config.tokenizer and self.tokenizer_commit is not None:
            mode = engine_config.tokenizer_mode
            tokenizer = load_tokenizer(engine_config.tokenizer, revision=self.tokenizer_commit, mode=mode)
            engine_config = replace(engine_config, tokenizer=tokenizer)
        engine = Engine(self.model, **engine_config.to_kwargs())
        if self.engine_check:
            self.engine_check.verify_engine(engine)
        return engine


class EngineWorker:
    def __init__(self, config: WorkerConfig, tracker: Any) -> None:
        """`tracker` is the actor handle of a CrashTracker."""
        self._config, self._tracker = config, tracker
        self._slots, self._admission_lock = threading.Semaphore(TASKS_PER_WORKER), threading.Lock()
        worker_id = ray.get_runtime_context().get_actor_id()
        crash_count, load_crash_count = ray.get(tracker.start_load.remote(worker_id))
        # Ray does not restart an actor whose constructor raises, so these errors end the job.
        if load_crash_count >= MAX_LOAD_CRASHES:
            raise EngineError(
                f"It died {load_crash_count} times while loading {config.model}; it may be out of memory."
            )
        if crash_count >= MAX_WORKER_CRASHES:
            raise EngineError(f"It died {crash_count} times; Ray's worker logs may give the cause.")
        self._state: WorkerState = "loading"
        threading.Thread(target=self._send_heartbeats, args=[worker_id], daemon=True).start()

        if config.thread_count is not None:
            os.environ["TOKENGLASS_THREADS"] = str(config.thread_count)
        self._engine = config.load_engine()
        ray.get(tracker.finish_load.remote(worker_id))
        self._state = "ready"

    def __call__(self, table: pa.Table) -> pa.Table:
        requests = table[self._config.column].cast(pa.large_binary()).to_pylist()
        has_line_numbers = "line" in table.column_names and pa.types.is_integer(table["line"].type)
        line_numbers = table["line"].to_pylist() if has_line_numbers else [0] * len(table)
        lines = [Line(number, data or b"") for number, data in zip(line_numbers, requests, strict=True)]
        # A task keeps its id when Ray retries it, and may consist of several batches.
        digest = hashlib.sha256(repr(lines).encode()).hexdigest()
        batch_id = f"{ray.get_runtime_context().get_task_id()}-{digest}"
        if ray.get(self._tracker.start_batch.remote(batch_id)) < MAX_BATCH_CRASHES:
            with self._acquire_slots(1):
                rows = dict(process_lines(self._engine, lines, self._config.served_names))
            results = [json.dumps(rows[index]) for index in range(len(lines))]
            ray.get(self._tracker.remove_batch.remote(batch_id))
        else:  # the tracker keeps these results, in case a later batch makes Ray retry the task
            with self._acquire_slots(TASKS_PER_WORKER):
                results = [self._run_isolated_row(batch_id, index, line) for index, line in enumerate(lines)]
        return table.append_column("result", pa.array(results, pa.large_string()))

    def _run_isolated_row(self, batch_id: str, index: int, line: Line) -> str:
        """No other request is in the engine, so a crash is attributed to this one."""
        result, crash_count = ray.get(self._tracker.start_row.remote(batch_id, index))
        if result is not None:
            return str(result)
        if crash_count < MAX_ROW_CRASHES:
            ((_, row),) = process_lines(self._engine, [line], self._config.served_names)
        else:
            message = f"The Ray worker died {crash_count} times while running only this request."
            row = build_error_row(line, ApiError(500, message, "worker_died"))
        ray.get(self._tracker.finish_row.remote(batch_id, index, result := json.dumps(row)))
        return result

    @contextmanager
    def _acquire_slots(self, slot_count: int) -> Iterator[None]:
        with ExitStack() as stack:
            with self._admission_lock:  # or two tasks that each need every slot could deadlock
                for _ in range(slot_count):
                    stack.enter_context(self._slots)
            yield

    def _send_heartbeats(self, worker_id: str) -> None:
        while True:
            self._tracker.record_heartbeat.remote(worker_id, self._state)
            time.sleep(HEARTBEAT_SECONDS)
