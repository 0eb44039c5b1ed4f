"""Runs a job's unfinished requests, in this process or on Ray."""

import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Unpack

from tqdm import tqdm

from toolkit.batch.identity import EngineCheck, JobIdentity
from toolkit.batch.processing import Line, process_lines
from toolkit.batch.request_file import RequestFile
from toolkit.batch.result_file import ResultFile, read_output_history
from toolkit.engine.config import EngineConfig, EngineKwargs
from toolkit.errors import RequestError
from toolkit.protocol.errors import Json
from toolkit.protocol.model_names import to_string_list


@dataclass(frozen=True)
class BatchSummary:
    """The result of `run_batch`. It counts the whole output file, including earlier runs.

    Attributes:
        rows: The number of rows in the output.
        resumed: The number of rows that earlier runs wrote.
        errors: The number of rows that have an error.
        first_error: The message of the first error, or None.
        superseded: The number of successful rows whose requests were changed or deleted.
        superseded_path: The file that those rows were moved to, or None.
    """

    rows: int
    resumed: int
    errors: int
    first_error: str | None
    superseded: int = 0
    superseded_path: Path | None = None


def run_batch(
    model: str | Path,
    input: str | Path,
    output: str | Path,
    *,
    names: Sequence[str] = (),
    ray: str | None = None,
    workers: int | None = None,
    **settings: Unpack[EngineKwargs],
) -> BatchSummary:
    """Run a file of requests in OpenAI's batch format. If `output` exists, the job resumes from it.

    Args:
        model: A hub id or a directory.
        input: The path of a JSON Lines file with one request on each line.
        output: The path of the JSON Lines file that gets one row for each request.
        names: Other names than `model` that requests may give as their model.
        ray: A Ray cluster to run on: "HOST:PORT", "auto" or "local". None runs in this process.
        workers: The number of engines on Ray. By default, one for each GPU, or else one for each node.
        **settings: The fields of `EngineConfig`.

    Example:
        from pathlib import Path

        Path("requests.jsonl").write_text('{"url": "/v1/completions", "body": {"prompt": "Hello"}}')
        summary = tk.run_batch("HuggingFaceTB/SmolLM2-135M-Instruct", "requests.jsonl", "results.jsonl")
        assert (summary.rows, summary.errors) == (1, 0)
    """
    engine_config = EngineConfig.from_kwargs(settings)
    if workers is not None and ray is None:
        raise RequestError("workers is the number of Ray workers, so it requires a Ray address.")
    if ray is not None and find_spec("ray") is None:
        raise RequestError("Running on Ray requires its extra: pip install '.[ray]' in the clone.")
    requests, served_names = RequestFile(Path(input)), to_string_list(names)
    read_history = partial(read_output_history, Path(output))
    identity = JobIdentity(str(model), engine_config, served_names, requests.digest, read_history)
    served_names = [*served_names, str(model)]
    with ResultFile(Path(output), requests, identity) as results:
        resumed_count = results.row_count
        lines = (line for line in requests if not results.has_row(line.number))
        if remaining_count := requests.request_count - resumed_count:
            engine_config = replace(engine_config, revision=identity.commit)
            prompt_lengths = results.v1_prompt_lengths
            sampled_lines = (
                (line for line in requests if line.number in prompt_lengths) if prompt_lengths else ()
            )
            engine_check = identity.build_engine_check(
                [(line.data, prompt_lengths[line.number]) for line in sampled_lines]
            )
            if ray is None:
                rows = _process_lines_locally(model, lines, served_names, engine_config, engine_check)
            else:
                from toolkit.batch.distributed import process_lines_on_ray

                rows = process_lines_on_ray(
                    ray, model, lines, remaining_count, workers, served_names, engine_config, engine_check
                )
            _write_rows(rows, results, requests.request_count, engine_config.progress)
    return BatchSummary(
        results.row_count,
        resumed_count,
        results.error_count,
        results.first_error,
        results.superseded_count,
        results.superseded_path,
    )


def _process_lines_locally(
    model: str | Path,
    lines: Iterable[Line],
    served_names: Sequence[str],
    engine_config: EngineConfig,
    engine_check: EngineCheck,
) -> Generator[Json, None, None]:
    from toolkit.engine.engine import Engine  # imports torch, which a finished or rejected job never needs

    with Engine(model, **engine_config.to_kwargs()) as engine:
        engine_check.verify_engine(engine)
        for _, row in process_lines(engine, lines, served_names):
            yield row


def _write_rows(
    rows: Generator[Json, None, None], results: ResultFile, total_count: int, progress: bool
) -> None:
    progress_bar = tqdm(
        total=total_count,
        initial=results.row_count,
        unit="row",
        disable=not progress,
        mininterval=0.1 if sys.stderr.isatty() else 30,  # a log file needs few lines
    )
    with progress_bar, closing(rows):
        for row in rows:
            results.append_row(row)
            progress_bar.update(results.row_count - progress_bar.n)
