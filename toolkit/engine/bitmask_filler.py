"""Fills a step's grammar bitmasks, on several threads if there are many. llguidance releases the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from toolkit.grammar.budget import GrammarBudget
from toolkit.grammar.matcher import Matcher
from toolkit_kernels.arrays import Ints

# Part of each bitmask's work holds the GIL, which limits the gain from more threads.
MAX_THREADS = 6
MIN_JOBS_PER_THREAD = 8  # waking a thread costs about as much as one bitmask


@dataclass(slots=True)
class BitmaskJob:
    """Stays unfilled, without an error, if its request's grammar has become slow."""

    matcher: Matcher
    budget: GrammarBudget
    bitmask: Ints
    is_filled: bool = False
    error: Exception | None = None


class BitmaskFiller:
    def __init__(self) -> None:
        self.max_threads = min(MAX_THREADS, torch.get_num_threads())
        # Its threads start on demand, and end when it is garbage-collected.
        self._executor = ThreadPoolExecutor(MAX_THREADS - 1, "tokenglass-bitmask")

    def start_job(self, job: BitmaskJob) -> Callable[[], Ints | None]:
        """Fill one in the background. Returns a function that waits for it, and gives None if unfilled."""
        try:
            future = self._executor.submit(_run_jobs, [[job]])
        except RuntimeError:  # the main thread has exited, so executors accept no more work
            return lambda: None

        def wait_for_bitmask() -> Ints | None:
            if not job.budget.is_slow:  # else the call may be waiting for a worker process
                future.result()
            return job.bitmask if job.is_filled else None

        return wait_for_bitmask

    def fill_bitmasks(self, jobs: list[BitmaskJob], use_threads: bool) -> None:
        num_threads = min(self.max_threads, len(jobs) // MIN_JOBS_PER_THREAD) if use_threads else 1
        if num_threads <= 1:
            _run_jobs([jobs])
            return
        # A budget is charged without a lock, so one thread runs all the jobs of a request.
        jobs_by_budget: dict[GrammarBudget, list[BitmaskJob]] = {}
        for job in jobs:
            jobs_by_budget.setdefault(job.budget, []).append(job)
        queue = iter(list(jobs_by_budget.values()))  # shared by the threads; `next` is atomic
        try:
            futures = [self._executor.submit(_run_jobs, queue) for _ in range(num_threads - 1)]
        except RuntimeError:  # the main thread has exited, so executors accept no more work
            futures = []
        _run_jobs(queue)
        for future in futures:
            future.result()


def _run_jobs(job_lists: Iterable[list[BitmaskJob]]) -> None:
    for jobs in job_lists:
        for job in jobs:
            if not job.budget.is_slow:
                try:
                    job.matcher.fill_bitmask(job.bitmask)
                    job.is_filled = True
                except Exception as error:
                    job.error = error
