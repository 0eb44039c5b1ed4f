"""Runs every stage of the GPU report within a time limit, and continues after a stage fails."""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

from toolkit.bench.gpu.processes import StageOutput, run_stage
from toolkit.bench.gpu.report import GpuReport
from toolkit.bench.gpu.scenarios import (
    BUSY_PERCENT,
    SCENARIOS,
    STEP_MILLISECONDS,
    UPPER_BOUNDED_METRICS,
    Scenario,
)
from toolkit.errors import RequestError
from toolkit.instruments.report import validate_output_path

WORKER, PYTEST_WORKER = "toolkit.bench.gpu.worker", "toolkit.bench.gpu.pytest_worker"
TIME_LIMIT_SECONDS = 470  # eight minutes, less the start and the end of this process
TEST_TIME_FRACTION = 0.5  # of the time limit, so that hanging tests leave time for the benchmark
STAGES = ("tests", "engine", "kernels")


def qualify_gpu(
    report: GpuReport, stages: Sequence[str], scenarios: Sequence[Scenario], test_path: str, time_limit: float
) -> Iterator[str]:
    """Fill in `report`, and yield a progress message after each change."""
    start = time.monotonic()
    deadline = start + time_limit

    def run_worker(stage: str, *arguments: str) -> StageOutput:
        return run_stage(WORKER, [stage, *arguments], deadline)

    device = run_worker("device")
    if device.error:
        report.errors["device"] = device.error
        yield "The GPU cannot be used."
        return
    report.setting |= device.results[0]
    roofline = ["--roofline", *(str(report.setting[key]) for key in ("bytes_per_second", "flops_per_second"))]
    yield f"Running on {report.setting['gpu']}."

    selected = scenarios if "engine" in stages else ()
    groups = {name: list(group) for name, group in groupby(selected, lambda s: s.process or s.model)}
    test_deadline = start + TEST_TIME_FRACTION * time_limit
    with ThreadPoolExecutor(len(groups) + 1) as pool:
        # Compiling during the tests saves time, and the start-up scenario needs a warm Triton cache.
        # A failure here recurs in that model's scenarios, which report it.
        for name in groups.keys() - {"tuning"}:  # which has the kernels of its model's group
            pool.submit(run_stage, WORKER, ["compile", *(s.key for s in groups[name])], test_deadline)
        if "tests" in stages:
            tests = run_stage(PYTEST_WORKER, [test_path], test_deadline, OMP_NUM_THREADS="1")
            report.add_tests(tests.results)
            if tests.error:
                report.errors["tests"] = tests.error
            yield f"Tests: {report.test_counts}."

    for name, pending in groups.items():
        while pending:
            output = run_worker("scenarios", *(scenario.key for scenario in pending), *roofline)
            for metrics in output.results[1:]:
                report.rows.append(build_row(pending.pop(0), report.setting, metrics))
                if STEP_MILLISECONDS in metrics and BUSY_PERCENT not in metrics:
                    report.errors["profiler"] = (
                        "PyTorch's profiler recorded no kernel, so the time breakdown is missing."
                    )
            # If the engine had started, one scenario failed, and the others get a new process.
            failed = pending[:1] if output.results else [s for s in pending if s.engine == pending[0].engine]
            pending = [scenario for scenario in pending if scenario not in failed]
            report.rows += [build_row(scenario, report.setting, None) for scenario in failed]
            if output.error:
                report.errors[failed[0].key if failed else name] = output.error
            yield f"{name}: {len(pending)} scenarios left."

    if "kernels" in stages:
        output = run_worker("kernels", *roofline)
        report.kernels += output.results
        if output.error:
            report.errors["kernels"] = output.error
        yield f"Timed {len(output.results)} kernels."


def build_row(scenario: Scenario, setting: dict[str, Any], metrics: dict[str, Any] | None) -> dict[str, Any]:
    target = scenario.scale_target(setting["gpu"], setting["bytes_per_second"])
    value, status = None, "error"
    if metrics and scenario.metric in metrics:
        value = metrics[scenario.metric]
        is_met = value <= target if scenario.metric in UPPER_BOUNDED_METRICS else value >= target
        status = "met" if is_met else "missed"
    return {
        "model": scenario.model,
        "scenario": scenario.name,
        "metric": scenario.metric,
        "value": value,
        "target": target,
        "status": status,
        "metrics": metrics or {},
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m toolkit.bench.gpu", description=__doc__)
    parser.epilog = "Exit status: 1 if a test or a stage failed, and otherwise 0, also if a target is missed."
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"), metavar="FILE")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--scenarios", nargs="+", default=[""], metavar="TEXT", help="only those whose name contains a TEXT"
    )
    parser.add_argument("--tests", default="tests/kernels/gpu", metavar="PATH", help="the tests to run")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT_SECONDS, metavar="SECONDS")
    parser.add_argument("--tiny", action="store_true", help="run tiny shapes in Triton's interpreter")
    arguments = parser.parse_args(argv)
    scenarios = [s for s in SCENARIOS if any(text.lower() in s.key.lower() for text in arguments.scenarios)]
    if not scenarios:
        parser.error(f"No scenario's model and name contain any of {arguments.scenarios}.")
    try:
        output_path = validate_output_path(arguments.output)
    except RequestError as error:
        parser.error(str(error))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(arguments.tiny))}

    report, start = GpuReport(), time.monotonic()
    for message in qualify_gpu(report, arguments.stages, scenarios, arguments.tests, arguments.time_limit):
        report.seconds = time.monotonic() - start
        if report.setting:  # a run without a GPU must not replace an earlier report
            report.save(output_path)
        print(f"[{report.seconds:3.0f} s] {message}", file=sys.stderr, flush=True)
    print(report)
    return 0 if report.ok else 1
