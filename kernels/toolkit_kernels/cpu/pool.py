"""A work-stealing thread pool that runs an operation table without the GIL.

An operation is split into tasks, and each thread is assigned a contiguous range of them. It claims its own
tasks in order, which keeps its reads sequential, and then steals from the other ranges. The thread that
completes the last task dispatches the next operation. So the barrier counts tasks, not threads: a worker that
is asleep, descheduled between tasks or terminated blocks nothing, and the caller can finish a job alone.
"""

import ctypes
import os
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np
from numba import types

from toolkit_kernels.cpu.compiler import Int64Ptr, compile_kernel, inline
from toolkit_kernels.cpu.formats import round_up
from toolkit_kernels.cpu.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_function_ptr,
    declare_libc_function,
    pause,
)
from toolkit_kernels.cpu.memory import ByteArray, get_address
from toolkit_kernels.locks import call_with_lock


class Operation(NamedTuple):
    """A table entry. Each task calls `kernel(arguments, row_start, row_end, partition, scratch)`."""

    kernel: int
    arguments: int
    num_rows: Int64Ptr  # a pointer, since it changes with each batch
    rows_per_task: int  # an upper bound
    num_partitions: int  # tasks for each row block


class Job(NamedTuple):
    table: list[Operation]
    num_operations: int
    scratch: int
    scratch_bytes: int  # for each thread
    timestamps: int  # the address of num_operations + 1 timespecs, or 0


# Byte offsets into the shared state. Fields that different threads write are two cache lines apart, to avoid
# false sharing.
_PADDING_BYTES = 128
_JOB = 0
_RUNNING, _CLOSED = 64, 72
_CURRENT_OPERATION = _PADDING_BYTES  # an index into the table
_PENDING_TASKS = 2 * _PADDING_BYTES  # its tasks that are not yet reported complete
_MUTEX, _CONDITION = 3 * _PADDING_BYTES, 4 * _PADDING_BYTES
_TASK_RANGES = 5 * _PADDING_BYTES  # one int64 for each thread: task_end << 32 | next_task

_MAX_SPINS = 1000  # tens of microseconds: about the duration of another thread's last task
_MAX_YIELDS = 4000  # a few milliseconds: longer than the gap between two engine steps

_CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)
_clock_gettime = declare_libc_function("clock_gettime", types.int32, types.int64)
_sched_yield = declare_libc_function("sched_yield")
_mutex_lock = declare_libc_function("pthread_mutex_lock", types.int64)
_mutex_unlock = declare_libc_function("pthread_mutex_unlock", types.int64)
_cond_wait = declare_libc_function("pthread_cond_wait", types.int64, types.int64)
_cond_broadcast = declare_libc_function("pthread_cond_broadcast", types.int64)


@inline
def _count_row_blocks(operation: Operation) -> int:
    return (operation.num_rows[0] + operation.rows_per_task - 1) // operation.rows_per_task


@inline
def _dispatch_operation(state: int, job: Job, start: int, thread_id: int, num_threads: int) -> None:
    """Distribute the first operation from `start` on that has several tasks, or finish the job."""
    for index in range(start, job.num_operations + 1):
        if job.timestamps:
            _clock_gettime(_CLOCK, job.timestamps + 16 * index)
        if index == job.num_operations:
            atomic_store(state + _RUNNING, 0)
            return
        operation = job.table[index]
        num_tasks = _count_row_blocks(operation) * operation.num_partitions
        if num_tasks == 1:  # running it inline is faster than distributing it
            scratch = job.scratch + thread_id * job.scratch_bytes
            call_function_ptr(operation.kernel, operation.arguments, 0, operation.num_rows[0], 0, scratch)
        elif num_tasks:
            atomic_store(state + _CURRENT_OPERATION, index)
            atomic_store(state + _PENDING_TASKS, num_tasks)
            for thread in range(num_threads):
                task_start = -(-num_tasks * thread // num_threads)
                task_end = -(-num_tasks * (thread + 1) // num_threads)
                # Once the last task is published, another thread may dispatch the next operation, so an empty
                # range must not be written.
                if task_start < task_end:
                    atomic_store(state + _TASK_RANGES + thread * _PADDING_BYTES, task_end << 32 | task_start)
            return


@inline
def _claim_tasks(state: int, owner: int) -> tuple[int, int]:
    """Claim the next tasks of thread `owner`. Returns their range, which may be empty.

    The atomic add stalls in-flight loads, so each claim takes a third of the remaining tasks (guided
    scheduling).
    """
    range_address = state + _TASK_RANGES + owner * _PADDING_BYTES
    packed_range = atomic_load(range_address)
    num_remaining = (packed_range >> 32) - (packed_range & 0xFFFFFFFF)
    if num_remaining <= 0:
        return 0, 0
    num_claimed = max(1, num_remaining // 3)
    packed_range = atomic_add(range_address, num_claimed)
    return packed_range & 0xFFFFFFFF, min((packed_range & 0xFFFFFFFF) + num_claimed, packed_range >> 32)


@inline
def _run_tasks(state: int, job_ptr: list[Job], thread_id: int, num_threads: int) -> int:
    """Run tasks until the current operation has none to claim. Returns the number that this thread ran."""
    num_completed = 0
    for owner in range(thread_id, thread_id + num_threads):
        while True:
            task_start, task_end = _claim_tasks(state, owner if owner < num_threads else owner - num_threads)
            if task_start >= task_end:
                break
            # Read after the claim: the job and its operation cannot change while a task is pending.
            job = job_ptr[0]
            operation = job.table[atomic_load(state + _CURRENT_OPERATION)]
            num_rows, num_blocks = operation.num_rows[0], _count_row_blocks(operation)
            scratch = job.scratch + thread_id * job.scratch_bytes
            for task in range(task_start, task_end):
                block, partition = task // operation.num_partitions, task % operation.num_partitions
                row_start, row_end = num_rows * block // num_blocks, num_rows * (block + 1) // num_blocks
                call_function_ptr(
                    operation.kernel, operation.arguments, row_start, row_end, partition, scratch
                )
            num_completed += task_end - task_start
    return num_completed


def _run_worker(state: int, job_ptr: list[Job], thread_id: int, num_threads: int) -> None:
    """Thread 0 is the caller, and returns when its job completes. Workers return when the pool closes."""
    if thread_id == 0:
        atomic_store(state + _RUNNING, 1)
        _dispatch_operation(state, job_ptr[0], 0, thread_id, num_threads)
        _mutex_lock(state + _MUTEX)
        _cond_broadcast(state + _CONDITION)
        _mutex_unlock(state + _MUTEX)
    idle_count = 0
    while atomic_load(state + _RUNNING) if thread_id == 0 else not atomic_load(state + _CLOSED):
        num_completed = _run_tasks(state, job_ptr, thread_id, num_threads)
        idle_count = 0 if num_completed else idle_count + 1
        if num_completed:
            if atomic_add(state + _PENDING_TASKS, -num_completed) == num_completed:
                _dispatch_operation(
                    state, job_ptr[0], atomic_load(state + _CURRENT_OPERATION) + 1, thread_id, num_threads
                )
        elif idle_count < _MAX_SPINS:
            pause()
        elif thread_id == 0 or idle_count < _MAX_SPINS + _MAX_YIELDS or atomic_load(state + _RUNNING):
            _sched_yield()
        else:
            _mutex_lock(state + _MUTEX)
            if not (atomic_load(state + _RUNNING) or atomic_load(state + _CLOSED)):
                _cond_wait(state + _CONDITION, state + _MUTEX)
            _mutex_unlock(state + _MUTEX)
            idle_count = 0


class ThreadPool:
    """Runs one job at a time on the caller and `num_threads - 1` workers, which exit when it is collected."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._run_worker = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(compile_kernel(_run_worker).address)
        self._start_workers()

    def run(self, job: Job) -> None:
        # A forked child has no workers, and may inherit locks that are never released.
        if self._pid != os.getpid():
            self._start_workers()
        call_with_lock(self._lock, lambda: self._run_job(job))

    def _run_job(self, job: Job) -> None:
        self._job_buffer[:] = job
        self._run_worker(self._state, self._state + _JOB, 0, self.num_threads)

    def _start_workers(self) -> None:
        buffer = np.zeros(_TASK_RANGES + (self.num_threads + 1) * _PADDING_BYTES, np.uint8)
        state = buffer[round_up(get_address(buffer), _PADDING_BYTES) - get_address(buffer) :]
        self._state, self._pid, self._lock = get_address(state), os.getpid(), threading.RLock()
        self._job_buffer = state[_JOB : _JOB + 8 * len(Job._fields)].view(np.int64)
        _call_libc("pthread_mutex_init", self._state + _MUTEX, 0)
        _call_libc("pthread_cond_init", self._state + _CONDITION, 0)
        weakref.finalize(self, _stop_workers, state, self._pid)  # also runs at exit
        for thread_id in range(1, self.num_threads):
            arguments = self._state, self._state + _JOB, thread_id, self.num_threads
            worker = threading.Thread(
                target=self._run_worker, args=arguments, name="tokenglass-kernels", daemon=True
            )
            worker.state = state  # type: ignore[attr-defined]  # so that it lives as long as the worker
            worker.start()


def _stop_workers(state: ByteArray, pid: int) -> None:
    if pid != os.getpid():
        return
    _call_libc("pthread_mutex_lock", get_address(state) + _MUTEX)
    state[_CLOSED] = 1
    _call_libc("pthread_cond_broadcast", get_address(state) + _CONDITION)
    _call_libc("pthread_mutex_unlock", get_address(state) + _MUTEX)


def _call_libc(name: str, *pointers: int) -> None:
    ctypes.CDLL(None)[name](*map(ctypes.c_void_p, pointers))
