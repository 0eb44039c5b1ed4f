"""Logs what a Ray job is waiting for while no result arrives."""

import logging
import threading
import time
from typing import Any, Self

import ray
from ray.exceptions import RayError

from toolkit.batch.cluster import Placement
from toolkit.batch.crash_tracker import PoolStatus

POLL_SECONDS = 1
FIRST_REPORT_SECONDS = 15
MAX_REPORT_INTERVAL_SECONDS = 300

logger = logging.getLogger("tokenglass")


def describe_resource_wait(placement: Placement, waiting_count: int) -> str:
    resource, amount = placement.requirement
    free_amount, total_amount = (
        ray.available_resources().get(resource, 0),
        ray.cluster_resources().get(resource, 0),
    )
    return (
        f"Ray to start {waiting_count} of {placement.worker_count} workers, "
        f"which need {amount} {resource} each "
        f"({free_amount:g} of the cluster's {total_amount:g} {resource}s are free)"
    )


def warn_if_cluster_is_busy(placement: Placement) -> None:
    resource, amount = placement.requirement
    available_count = (
        int(ray.available_resources().get(resource, 0) // amount) if amount else placement.worker_count
    )
    if (waiting_count := placement.worker_count - available_count) > 0:
        logger.warning("The job will wait for %s.", describe_resource_wait(placement, waiting_count))


class JobMonitor:
    def __init__(self, tracker: Any, placement: Placement) -> None:
        self._tracker, self._placement = tracker, placement
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll_tracker, daemon=True)
        self.record_progress()

    def record_progress(self) -> None:
        self._progress_time = time.monotonic()
        self._report_time = self._progress_time + FIRST_REPORT_SECONDS

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()  # a call to Ray after its shutdown would start a new cluster

    def _poll_tracker(self) -> None:
        restart_count = 0
        while not self._stopped.wait(POLL_SECONDS):
            try:
                status = ray.get(self._tracker.get_status.remote(), timeout=POLL_SECONDS)
            except RayError:  # it is still starting, or the job is about to fail with the same error
                self._report_wait(None)
                continue
            if status.restart_count > restart_count:
                restart_count = status.restart_count
                logger.warning("A Ray worker died and was restarted; its unfinished rows will run again.")
            self._report_wait(status)

    def _report_wait(self, status: PoolStatus | None) -> None:
        if (now := time.monotonic()) < self._report_time:
            return
        elapsed_seconds = now - self._progress_time
        self._report_time = now + min(elapsed_seconds, MAX_REPORT_INTERVAL_SECONDS)
        logger.warning("No new row for %.0f s: waiting for %s.", elapsed_seconds, self._describe_wait(status))

    def _describe_wait(self, status: PoolStatus | None) -> str:
        if status is None:
            return "the Ray cluster to respond"
        worker_count, causes = self._placement.worker_count, []
        if (waiting_count := worker_count - status.loading_count - status.ready_count) > 0:
            causes.append(describe_resource_wait(self._placement, waiting_count))
        if status.loading_count:
            causes.append(f"{status.loading_count} of {worker_count} workers to load the model")
        if status.ready_count:
            causes.append(f"{status.ready_count} of {worker_count} workers to finish their requests")
        return ", and for ".join(causes)
