"""Runs a job on Ray Data, with one engine in each worker. Ray retries the tasks of a worker that dies."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from math import ceil
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa
import ray
import ray.data
from ray.data.exceptions import SystemException
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from toolkit.batch.cluster import Placement, connect_to_cluster, plan_cluster_placement
from toolkit.batch.crash_tracker import CrashTracker
from toolkit.batch.identity import EngineCheck
from toolkit.batch.monitor import JobMonitor, warn_if_cluster_is_busy
from toolkit.batch.pinning import resolve_commit, resolve_tokenizer_commit
from toolkit.batch.processing import Line
from toolkit.batch.worker import TASKS_PER_WORKER, EngineWorker, WorkerConfig
from toolkit.engine.config import EngineConfig, EngineKwargs
from toolkit.errors import EngineError, RequestError
from toolkit.protocol.errors import Json
from toolkit.protocol.model_names import to_string_list

ROWS_PER_TASK = 128
# A file is sent to Ray in partitions, which bounds memory and needs no shared disk. Engines restart for each.
PARTITION_BYTES = 512 * 2**20


def answer_dataset(
    dataset: ray.data.Dataset,
    model: str | Path,
    *,
    column: str = "text",
    names: Sequence[str] = (),
    workers: int | None = None,
    rows_per_task: int = ROWS_PER_TASK,
    **settings: Unpack[EngineKwargs],
) -> ray.data.Dataset:
    """Run the batch requests in a Ray dataset, and return it with the added column "result".

    Requests and results are JSON text, because Arrow would merge the keys of all rows' schemas in a nested
    column.

    Args:
        dataset: A Ray dataset. An integer column "line", if it has one, numbers the results.
        model: A hub id or a directory. Its commit is resolved once, and every worker loads that commit.
        column: The column that holds each request.
        names: Other names than `model` that requests may give as their model.
        workers: The number of engines. By default, one for each GPU, or else one for each node.
        rows_per_task: The maximum number of requests that Ray sends to a worker at a time.
        **settings: The fields of `EngineConfig`.

    Example:
        requests = ray.data.read_text("requests.jsonl")
        rows = tk.answer_dataset(requests, "HuggingFaceTB/SmolLM2-135M-Instruct").take_all()
    """
    schema = dataset.schema()
    types = dict(zip(schema.names, schema.types, strict=True)) if schema else {}
    if types.get(column) not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), object):
        raise RequestError(f"The dataset needs a column {column!r} that holds each request as JSON text.")
    if "result" in types:
        raise RequestError("The dataset already has a column 'result'; rename or drop it.")
    engine_config = EngineConfig.from_kwargs(settings)
    engine_config = replace(engine_config, revision=resolve_commit(model, engine_config))
    placement = plan_cluster_placement(workers, engine_config.backend)
    config = _build_worker_config(model, column, names, placement, engine_config)
    warn_if_cluster_is_busy(placement)
    return _map_workers(dataset, config, placement, rows_per_task, _start_tracker())


def process_lines_on_ray(
    address: str,
    model: str | Path,
    lines: Iterable[Line],
    line_count: int,
    worker_count: int | None,
    served_names: Sequence[str],
    engine_config: EngineConfig,
    engine_check: EngineCheck,
) -> Generator[Json, None, None]:
    """Yields a row for each line, from the cluster at `address`."""
    with connect_to_cluster(address):
        placement = plan_cluster_placement(worker_count, engine_config.backend)
        config = _build_worker_config(model, "text", served_names, placement, engine_config, engine_check)
        # A small job still gets enough tasks to keep every worker busy until it ends.
        rows_per_task = min(ROWS_PER_TASK, ceil(line_count / (placement.worker_count * 2 * TASKS_PER_WORKER)))
        for partition in _iterate_partitions(lines, rows_per_task):
            dataset = ray.data.from_blocks(partition)
            dataset.context.enable_progress_bars = False
            # Long outputs on a CPU, or a wait for GPUs, have no time limit. JobMonitor reports the wait.
            dataset.context.execution_no_progress_timeout_s = -1
            tracker = _start_tracker()
            results = _map_workers(dataset, config, placement, rows_per_task, tracker)
            try:
                with JobMonitor(tracker, placement) as monitor:
                    for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                        monitor.record_progress()
                        yield from map(json.loads, batch["result"])
            except (RayError, SystemException) as error:
                # Ray's message is a traceback, whose last line is the cause.
                cause = str(error).strip().splitlines()[-1].removeprefix("toolkit.errors.")
                raise EngineError(f"A Ray worker failed with {cause}") from error
            finally:
                ray.kill(tracker)


def _build_worker_config(
    model: str | Path,
    column: str,
    served_names: Sequence[str],
    placement: Placement,
    engine_config: EngineConfig,
    engine_check: EngineCheck | None = None,
) -> WorkerConfig:
    tokenizer_commit = resolve_tokenizer_commit(model, engine_config)
    if isinstance(engine_config.tokenizer, str | Path):
        engine_config = replace(engine_config, tokenizer=_resolve_local_path(engine_config.tokenizer))
    return WorkerConfig(
        model=_resolve_local_path(model),
        engine_config=engine_config,
        tokenizer_commit=tokenizer_commit,
        served_names=[*to_string_list(served_names), str(model)],
        column=column,
        thread_count=placement.thread_count,
        engine_check=engine_check,
    )


def _start_tracker() -> Any:
    # On the driver's node, since it must survive the loss of any other.
    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    return ray.remote(CrashTracker).options(num_cpus=0, scheduling_strategy=strategy).remote()


def _map_workers(
    dataset: ray.data.Dataset, config: WorkerConfig, placement: Placement, rows_per_task: int, tracker: Any
) -> ray.data.Dataset:
    return dataset.map_batches(
        EngineWorker,
        fn_constructor_args=(config, tracker),
        compute=ray.data.ActorPoolStrategy(
            size=placement.worker_count,
            max_concurrent_calls_per_actor=TASKS_PER_WORKER,
            max_tasks_in_flight_per_actor=TASKS_PER_WORKER,
            enable_true_multi_threading=True,
        ),
        batch_size=rows_per_task,
        batch_format="pyarrow",
        **placement.resources,
    )


def _iterate_partitions(lines: Iterable[Line], rows_per_block: int) -> Iterator[list[pa.Table]]:
    partition: list[pa.Table] = []
    byte_count = 0
    for block_lines in batched(lines, rows_per_block):
        line_numbers, requests = zip(*block_lines, strict=True)
        partition.append(pa.table({"line": line_numbers, "text": pa.array(requests, pa.large_binary())}))
        byte_count += partition[-1].nbytes
        if byte_count >= PARTITION_BYTES:
            yield partition
            partition, byte_count = [], 0
    if partition:
        yield partition


def _resolve_local_path(source: str | Path) -> str:
    """Workers do not start in the caller's working directory."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else str(source)
