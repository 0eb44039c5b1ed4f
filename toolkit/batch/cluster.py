"""Connects to or starts a Ray cluster, and divides its resources among engine workers."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
import ray.data

from toolkit.errors import RequestError

CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def connect_to_cluster(address: str, **options: Any) -> Iterator[str]:
    """Connect to the cluster at `address`, or with "local" start a private one. Yields its address.

    `options` are passed to `ray.init`.
    """
    if ray.is_initialized():
        if address != "auto":
            raise RequestError("This process is already connected to a Ray cluster; use the address 'auto'.")
        yield ray.get_runtime_context().gcs_address
        return
    with ExitStack() as stack:
        # Ray's core logs a spurious message about Ray Data's own actors at the level "error".
        log_level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        stack.enter_context(
            patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_BACKEND_LOG_LEVEL=log_level)
        )
        if address == "local":
            options |= stack.enter_context(_restrict_to_loopback())
        elif address != "auto":
            _check_reachable(address)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:  # a startup timeout raises the base class
            raise RequestError(
                f"Cannot connect to Ray at {address}: {' '.join(str(error).split())}"
            ) from None
        data_logger = logging.getLogger("ray.data")  # its failures are also raised as exceptions
        stack.callback(data_logger.setLevel, data_logger.level)
        data_logger.setLevel(logging.CRITICAL)
        yield ray.get_runtime_context().gcs_address


@contextmanager
def _restrict_to_loopback() -> Iterator[dict[str, Any]]:
    """By default, a new Ray cluster listens on every interface and queries cloud metadata services."""
    from ray._private import node, ray_constants

    with (
        # This is how Ray runs on laptops: it binds to loopback, and never resolves its own address.
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The dashboard's process queries cloud metadata services even with the dashboard and the usage
        # statistics turned off. No setting stops that, and Ray Data does not need the process.
        patch.object(node.Node, "start_api_server"),
    ):
        yield {"include_dashboard": False, "resources": {"TPU": 0}}  # TPU detection is another query


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise RequestError(
            f"A Ray address is HOST:PORT of the cluster's head, auto or local, not {address!r}."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise RequestError(f"No Ray cluster is reachable at {address} ({error.strerror or error}).") from None


@dataclass(frozen=True)
class Placement:
    worker_count: int
    thread_count: int | None  # of each CPU worker; None gives each worker a GPU

    @property
    def requirement(self) -> tuple[str, int]:
        """The name and amount of the Ray resource that each worker reserves."""
        # A worker that reserved all its cores would leave none for the tasks that read the dataset.
        return ("GPU", 1) if self.thread_count is None else ("CPU", self.thread_count - 1)

    @property
    def resources(self) -> dict[str, Any]:
        resource, amount = self.requirement
        return {f"num_{resource.lower()}s": amount}


def plan_placement(nodes: list[dict[str, float]], worker_count: int | None, backend: str) -> Placement:
    """One engine for each GPU or, without GPUs, for each node. `nodes` has each node's resources."""
    gpu_count = 0 if backend == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    capacity, resource_name = (
        (gpu_count, "GPUs") if gpu_count or backend == "triton" else (sum(core_counts), "CPU cores")
    )
    if worker_count is None:
        worker_count = gpu_count or len(core_counts) or 1
    if not 1 <= worker_count <= capacity:
        raise RequestError(
            f"Cannot run {worker_count} workers on a Ray cluster with {capacity} {resource_name}."
        )
    if gpu_count:
        return Placement(worker_count, None)
    feasible_thread_counts = (
        thread_count
        for thread_count in range(1, max(core_counts) + 1)
        if sum(core_count // thread_count for core_count in core_counts) >= worker_count
    )
    return Placement(worker_count, max(feasible_thread_counts))


def plan_cluster_placement(worker_count: int | None, backend: str) -> Placement:
    return plan_placement([node["Resources"] for node in ray.nodes() if node["Alive"]], worker_count, backend)
