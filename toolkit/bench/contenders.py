"""The interface of a benchmark target, and the target for our Python API.

`remote` has the target for an HTTP server, and `baseline` the one for transformers.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

from toolkit.bench.workloads import BenchmarkRequest
from toolkit.engine.engine import Engine
from toolkit.errors import TokenglassError


@dataclass
class RequestResult:
    """The output and timing of one request. For a tool call, `text` is its arguments."""

    text: str = ""
    prompt_token_count: int = 0
    output_token_count: int = 0
    is_truncated: bool = False  # by `max_tokens`
    error: str | None = None
    start_time: float = field(default_factory=time.perf_counter)
    chunk_times: list[float] = field(default_factory=list)  # arrival of each chunk with text or reasoning

    def add_chunk(self, text: str, reasoning: str = "") -> None:
        if text or reasoning:
            self.text += text
            self.chunk_times.append(time.perf_counter())


class BenchmarkTarget(Protocol):
    name: str
    pid: int | None  # of the process that holds the model, if it is on this host

    def run_requests(
        self, requests: Sequence[BenchmarkRequest], concurrency: int, stream: bool
    ) -> list[RequestResult]:
        """Run all `requests`, with at most `concurrency` in flight."""


def run_in_threads(
    run_request: Callable[[BenchmarkRequest], RequestResult],
    requests: Sequence[BenchmarkRequest],
    concurrency: int,
) -> list[RequestResult]:
    """Closed-loop load: each of `concurrency` threads starts a request as soon as its last one finishes."""
    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(pool.map(run_request, requests))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C does not wait for queued requests


class PythonApi:
    """A benchmark target that calls `engine` in this process. `options` are added to every request."""

    def __init__(self, engine: Engine, name: str = "tokenglass", **options: Any) -> None:
        self.engine, self.name, self.options = engine, name, options
        self.pid: int | None = os.getpid()

    def run_requests(
        self, requests: Sequence[BenchmarkRequest], concurrency: int, stream: bool
    ) -> list[RequestResult]:
        return run_in_threads(lambda request: self._run_request(request, stream), requests, concurrency)

    def _run_request(self, request: BenchmarkRequest, stream: bool) -> RequestResult:
        result = RequestResult()
        try:
            prepared = self.engine.prepare_chat(
                request.messages, json_schema=request.schema, **request.options | self.options
            )
            for chunk in self.engine.chunks(prepared) if stream else self.engine.run([prepared]):
                result.add_chunk(
                    chunk.text + "".join(call.arguments for call in chunk.tool_calls), chunk.reasoning
                )
                result.output_token_count += len(chunk.tokens)
                result.is_truncated, result.error = chunk.finish_reason == "length", chunk.error
            result.prompt_token_count = len(prepared.prompt_ids)
        except TokenglassError as error:
            result.error = str(error)
        return result
