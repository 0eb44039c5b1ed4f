"""Measures benchmark targets one at a time, on the same uncached requests, beside the hardware's limits."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, pairwise
from typing import Any

import jsonschema
import numpy as np
from referencing import Registry
from tqdm import tqdm

from toolkit.bench.contenders import BenchmarkTarget, RequestResult
from toolkit.bench.machine import PeakRates, describe_environment, measure_peak_rates
from toolkit.bench.memory import read_peak_memory, reset_peak_memory
from toolkit.bench.models import ModelSize
from toolkit.bench.results import Benchmark
from toolkit.bench.workloads import BenchmarkRequest, Workload
from toolkit.engine.engine import Engine
from toolkit.errors import RequestError


@dataclass(frozen=True)
class Plan:
    workloads: Mapping[str, Workload]
    concurrencies: Sequence[int] = (1, 16)
    rounds: int = 3
    requests: int = 4  # per round; raised to the concurrency if that is larger
    stream: bool = True
    first_task: int = 0  # the index of the first request that is taken from the workloads


def benchmark(engine: Engine, contenders: Sequence[BenchmarkTarget], plan: Plan) -> Benchmark:
    """Measure each of `contenders`. `engine` supplies the model's size and measures the hardware's limits.

    After Ctrl-C it returns the completed rounds, if there are any.

        with tk.Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
            report = benchmark(engine, [PythonApi(engine)], Plan({"extract": extract}, [1], rounds=1))
    """
    if len({target.name for target in contenders}) < len(contenders):
        raise RequestError("Two benchmark targets have the same name; name our own server tokenglass-http.")
    setting = describe_environment(engine) | {
        "first task": str(plan.first_task),
        "streamed": str(plan.stream),
    }
    rows: list[dict[str, Any]] = []
    try:
        for round_rows in _run_rounds(engine, contenders, plan):
            rows += round_rows
    except KeyboardInterrupt:
        if not rows:
            raise
        setting["interrupted"] = "True"
    return Benchmark(setting, rows)


def _run_rounds(
    engine: Engine, targets: Sequence[BenchmarkTarget], plan: Plan
) -> Iterator[list[dict[str, Any]]]:
    """For each workload, concurrency and round, yield one row per target."""
    request_indices, model_size = count(plan.first_task), ModelSize.from_engine(engine)
    # Reasoning would consume `max_tokens`, and only in the targets that allow it before the grammar.
    template_kwargs = {} if engine.tokenizer.marker_id("</think>") is None else {"enable_thinking": False}

    def build_requests(workload: str, request_count: int) -> list[BenchmarkRequest]:
        return [
            replace(plan.workloads[workload](index), template_kwargs=template_kwargs)
            for index in islice(request_indices, request_count)
        ]

    cases = [
        (name, concurrency) for name in plan.workloads for concurrency in dict.fromkeys(plan.concurrencies)
    ]
    for workload, concurrency in tqdm(
        cases, unit="case", disable=None if engine.progress else True, leave=False
    ):
        if concurrency == plan.concurrencies[0]:
            warmup_requests = build_requests(workload, 1)
            for target in targets:
                target.run_requests(warmup_requests, 1, plan.stream)
                _wait_for_idle(target)
        for round_index in range(plan.rounds):
            requests = build_requests(workload, max(plan.requests, concurrency))
            rates = measure_peak_rates(engine.kernels)
            offset = round_index % len(targets)  # rotate, so that no target always runs first
            yield [
                {
                    "workload": workload,
                    "concurrency": concurrency,
                    "contender": target.name,
                    "round": round_index,
                }
                | _measure_target(target, requests, concurrency, plan.stream, model_size, rates)
                for target in [*targets[offset:], *targets[:offset]]
            ]


def _measure_target(
    target: BenchmarkTarget,
    requests: Sequence[BenchmarkRequest],
    concurrency: int,
    stream: bool,
    model_size: ModelSize,
    rates: PeakRates,
) -> dict[str, Any]:
    reset_peak_memory(target.pid)
    start_time = time.perf_counter()
    results = target.run_requests(requests, concurrency, stream)
    seconds = time.perf_counter() - start_time
    peak_bytes = read_peak_memory(target.pid)
    _wait_for_idle(target)
    errors = [validate_result(request, result) for request, result in zip(requests, results, strict=True)]
    valid_results = [result for result, error in zip(results, errors, strict=True) if not error]
    return {
        **compute_throughput(valid_results, seconds, concurrency, model_size, rates),
        **compute_latencies(valid_results if stream else []),
        "requests": len(requests),
        "cut": 0 if requests[0].is_unconstrained else sum(result.is_truncated for result in valid_results),
        "bad": len(requests) - len(valid_results),
        "first fault": next((error[:200] for error in errors if error), None),
        "peak MiB": peak_bytes / 2**20,
        "machine GB/s": rates.bandwidth / 1e9,
        "machine GFLOP/s": rates.flops / 1e9,
    }


def validate_result(request: BenchmarkRequest, result: RequestResult) -> str | None:
    """Return why `result` is invalid, or None. A truncated output is not validated against its schema."""
    token_count = result.output_token_count
    if result.error or not token_count:
        return result.error or "no tokens"
    if request.is_unconstrained:
        return None if token_count == request.max_tokens else f"{token_count} of {request.max_tokens} tokens"
    if result.is_truncated:
        return None
    schema = request.tool_schema or request.schema or {}
    try:
        # The empty registry stops jsonschema from downloading remote references.
        jsonschema.validate(json.loads(result.text), schema, registry=Registry())
    except Exception as error:  # a user-supplied schema can raise many exception types
        return str(error).partition("\n")[0]
    return None


def compute_throughput(
    valid_results: Sequence[RequestResult],
    seconds: float,
    concurrency: int,
    model_size: ModelSize,
    rates: PeakRates,
) -> dict[str, float]:
    """Only valid results count; otherwise a target that fails quickly would have the highest throughput."""
    output_token_count = sum(result.output_token_count for result in valid_results)
    prompt_token_count = sum(result.prompt_token_count for result in valid_results)
    # A sequence's last token is never an input of the forward pass.
    input_token_count = prompt_token_count + output_token_count - len(valid_results)
    flops = input_token_count * model_size.layer_flops + output_token_count * model_size.lm_head_flops
    return {
        "requests/s": len(valid_results) / seconds,
        "tokens/s": output_token_count / seconds,
        "prompt tokens/s": prompt_token_count / seconds,
        # The utilization that an engine without prefix caching, jump-forward or speculative decoding would
        # need for this throughput. Those techniques can take either value above 100.
        "% bandwidth": 100
        * output_token_count
        / concurrency
        * model_size.weight_bytes
        / seconds
        / rates.bandwidth,
        "% matmul": 100 * flops / seconds / rates.flops,
    }


def compute_latencies(results: Sequence[RequestResult]) -> dict[str, float]:
    """Time to first token (TTFT), time per output token (TPOT) and inter-chunk latency."""
    ttfts = [result.chunk_times[0] - result.start_time for result in results if result.chunk_times]
    gaps = [later - earlier for result in results for earlier, later in pairwise(result.chunk_times)]
    # Chunks that arrive in bursts make the median gap almost zero, but do not affect TPOT.
    tpots = [
        (result.chunk_times[-1] - result.chunk_times[0]) / (result.output_token_count - 1)
        for result in results
        if result.chunk_times and result.output_token_count > 1
    ]
    return {
        "first token ms": _compute_percentile_ms(ttfts, 50),
        "ms/token": _compute_percentile_ms(tpots, 50),
        "gap p50 ms": _compute_percentile_ms(gaps, 50),
        "gap p99 ms": _compute_percentile_ms(gaps, 99),
    }


def _compute_percentile_ms(seconds: Sequence[float], percentile: int) -> float:
    return 1000 * float(np.percentile(seconds, percentile)) if seconds else np.nan


def _wait_for_idle(target: BenchmarkTarget) -> None:
    """Another process may busy-wait for a second after its last request, which would slow the next target."""
    if target.pid != os.getpid():
        time.sleep(1.2)
