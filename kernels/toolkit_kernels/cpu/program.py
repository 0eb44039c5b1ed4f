"""An operation table, and the buffers that it references."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import compile_kernel, to_bytes
from toolkit_kernels.cpu.formats import CACHE_LINE_BYTES, round_up
from toolkit_kernels.cpu.memory import ArenaAllocator, get_address
from toolkit_kernels.cpu.pool import Job, Operation, ThreadPool


class Span(NamedTuple):
    """The timing of one operation, in seconds on the monotonic clock."""

    name: str
    start: float
    seconds: float
    rows: int


class Program:
    def __init__(self, pool: ThreadPool, allocator: ArenaAllocator) -> None:
        self._pool, self._allocator = pool, allocator
        self._operations: list[Operation] = []
        self._labels: list[tuple[str, np.ndarray]] = []
        self._referenced_arrays: list[Any] = []
        self._scratch_bytes = 0
        self._job: Job | None = None

    def keep_alive(self, array: np.ndarray) -> int:
        """Keep `array` alive for the lifetime of this program, and return its address."""
        self._referenced_arrays.append(array)
        return get_address(array)

    def add_operation(
        self,
        kernel: Callable[..., None],
        arguments: tuple[Any, ...],
        num_rows: np.ndarray,
        rows_per_task: int,
        num_partitions: int = 1,
        scratch_bytes: int = 0,
        name: str = "",
    ) -> np.ndarray:
        """Append an operation on `num_rows[0]` rows. Returns its packed arguments, which are mutable."""
        packed_arguments = np.frombuffer(to_bytes(arguments), np.int64).copy()
        kernel_address = compile_kernel(kernel).address
        self._operations.append(
            Operation(
                kernel_address,
                self.keep_alive(packed_arguments),
                self.keep_alive(num_rows),
                rows_per_task,
                num_partitions,
            )
        )
        self._labels.append((name or kernel.__name__, num_rows))
        self._scratch_bytes = max(self._scratch_bytes, round_up(scratch_bytes, CACHE_LINE_BYTES))
        return packed_arguments

    def __len__(self) -> int:
        return len(self._operations)

    def run(self, spans: list[Span] | None = None, start: int = 0, end: int | None = None) -> None:
        """Run operations[start:end] in one native call. If `spans` is given, append a Span for each."""
        if not self._operations:
            return
        if self._job is None:
            table = self.keep_alive(np.array(self._operations, np.int64))
            scratch = self.keep_alive(self._allocator.allocate(self._pool.num_threads * self._scratch_bytes))
            self._job = Job(table, len(self._operations), scratch, self._scratch_bytes, 0)  # type: ignore[arg-type]
        job, end = self._job, len(self) if end is None else end
        if end - start < len(self):
            table = job.table + 8 * len(Operation._fields) * start  # type: ignore[operator]
            job = job._replace(table=table, num_operations=end - start)
        if spans is None:
            self._pool.run(job)
            return
        timespecs = np.zeros((end - start + 1, 2), np.int64)
        self._pool.run(job._replace(timestamps=get_address(timespecs)))
        timestamps = pairwise((timespecs @ [1, 1e-9]).tolist())
        for (name, num_rows), (start_time, end_time) in zip(self._labels[start:end], timestamps, strict=True):
            spans.append(Span(name, start_time, end_time - start_time, int(num_rows[0])))
