"""The wall time of a range of engine steps, and its division among the kernels and the host."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

from toolkit.engine.engine import Engine

ALL_STEPS = slice(None)
Interval = tuple[int, int]  # start and end, in nanoseconds since the epoch, as in PyTorch's traces


@dataclass(frozen=True)
class StepTiming:
    step_count: int
    interval: Interval

    @property
    def seconds(self) -> float:
        return (self.interval[1] - self.interval[0]) / 1e9

    @property
    def seconds_per_step(self) -> float:
        return self.seconds / self.step_count


def time_steps(engine: Engine, run: Callable[[], object], steps: slice = ALL_STEPS) -> StepTiming:
    """Call `run`, and time the given slice of the steps that it causes."""
    start_times: list[int] = []

    def record_phase(phase: str) -> None:
        if phase == "schedule":
            start_times.append(time.time_ns())

    previous_hook, engine.core.on_phase = engine.core.on_phase, record_phase
    try:
        run()
    finally:
        engine.core.on_phase = previous_hook
    boundaries = [*start_times, time.time_ns()]
    first, last, _ = steps.indices(len(start_times))
    return StepTiming(last - first, (boundaries[first], boundaries[last]))


def trace_kernels(
    engine: Engine, run: Callable[[], object], steps: slice = ALL_STEPS
) -> tuple[StepTiming, dict[str, float]]:
    """As `time_steps`, with each kernel's seconds. Tracing slows the host, so time the steps separately."""
    device_type = engine.kernels.device.type
    # In the interpreter, PyTorch's CPU operators on the engine's thread substitute for the kernels.
    activity = ProfilerActivity.CUDA if device_type == "cuda" else ProfilerActivity.CPU
    config = _ExperimentalConfig(profile_all_threads=device_type == "cpu")
    with profile(activities=[activity], experimental_config=config) as trace:
        timing = time_steps(engine, run, steps)
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    # `trace.events()` builds a Python tree, which takes seconds for a hundred steps.
    events = [
        (event.start_ns(), event.end_ns(), event.name())
        for event in trace.profiler.kineto_results.events()
        if event.device_type().name.lower() == device_type
    ]
    return timing, sum_exclusive_seconds(events, timing.interval)


def sum_exclusive_seconds(events: Iterable[tuple[int, int, str]], interval: Interval) -> dict[str, float]:
    """Seconds within `interval` by kernel, longest first. Overlapping time goes to the earlier kernel."""
    totals: Counter[str] = Counter()
    accounted_until, interval_end = interval
    for start, end, name in sorted(events):
        end = min(end, interval_end)
        if end > max(start, accounted_until):
            totals[shorten_kernel_name(name)] += end - max(start, accounted_until)
            accounted_until = end
    return {name: nanoseconds / 1e9 for name, nanoseconds in totals.most_common()}


def shorten_kernel_name(name: str) -> str:
    """cuBLAS has a kernel name for each tile shape, and PyTorch's names hold their template arguments."""
    if re.search("nvjet|cublas|cutlass|xmma|gemm|gemv", name):
        return "cuBLAS"
    return re.split(r"[<(]", name.replace("(anonymous namespace)::", ""))[0].split("::")[-1].strip()
