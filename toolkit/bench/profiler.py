"""A profiler for the phases of an engine step and, on the CPU, its kernels."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table, get_hex_color
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from toolkit.engine.engine import Engine


@saved_keys(level="level", name="name", start="start", seconds="seconds")
@dataclass(frozen=True)
class Span:
    level: str  # "phase" of a step, or kernel "operation" within one
    name: str
    start: float
    seconds: float


@saved_keys(spans="spans")
@dataclass(repr=False)
class Profile(Report):
    """The result of `profile`.

    On a GPU, "forward" covers only the kernel launches, and "sample" includes device synchronization.
    On a CPU, "sample" includes the LM head.

    Attributes:
        spans: The timed intervals. Each has a `name`, `start`, `seconds` and `level`: "phase" for a stage of
            a step, or "operation" for a CPU kernel.
    """

    kind = "profile"

    spans: list[Span] = field(default_factory=list)

    def seconds(self, level: str = "phase") -> dict[str, float]:
        """Total seconds by span name at `level`, in descending order."""
        totals: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if span.level == level:
                totals[span.name] += span.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def steps(self) -> int:
        """The number of steps that were profiled."""
        return sum(span.level == "phase" and span.name == "schedule" for span in self.spans)

    @property
    def host_seconds(self) -> float:
        """Host overhead: total step time minus the time in CPU kernels."""
        return sum(self.seconds().values()) - sum(self.seconds("operation").values())

    def save_trace(self, path: str | Path) -> None:
        """Write the spans in Chrome's trace event format, for Perfetto or chrome://tracing."""
        events = [
            {
                "name": span.name,
                "cat": span.level,
                "ph": "X",
                "ts": span.start * 1e6,
                "dur": span.seconds * 1e6,
                "pid": 0,
                "tid": 0,
            }
            for span in self.spans
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    @property
    def finding(self) -> str:
        if not self.steps:
            return "The engine ran no step."
        phase_seconds = self.seconds()
        total_seconds = sum(phase_seconds.values())
        name, longest_seconds = next(iter(phase_seconds.items()))
        step_ms, fraction = 1000 * total_seconds / self.steps, longest_seconds / total_seconds
        return f"{self.steps:,} steps took {step_ms:,.1f} ms each, {fraction:.0%} of it in {name}."

    @property
    def ok(self) -> bool:
        return True

    def build_blocks(self) -> Iterable[Block]:
        if not self.steps:  # spans may still exist if profiling began in the middle of a step
            return
        total_seconds = sum(self.seconds().values())
        if phase_seconds := self.seconds():
            rows = [
                [name, f"{1000 * seconds / self.steps:,.2f}", f"{seconds / total_seconds:.1%}"]
                for name, seconds in phase_seconds.items()
            ]
            yield Table(["phase", "ms a step", "share"], rows)
        if operations := self.seconds("operation"):

            def plot_operations(axes: "Axes") -> None:
                axes.barh(
                    list(operations),
                    [100 * seconds / total_seconds for seconds in operations.values()],
                    color=get_hex_color("muted"),
                )
                axes.invert_yaxis()
                axes.set_xlabel("% of the steps' time")

            yield Heading("Kernels")
            yield Line(f"Outside them, a step took {1000 * self.host_seconds / self.steps:,.2f} ms.")
            yield Plot("Each kernel's share of the time", plot_operations, height=0.6 + 0.2 * len(operations))

    def to_records(self) -> list[dict[str, Any]]:
        return list(map(to_saved_dict, self.spans))

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)


@contextmanager
def profile(engine: "Engine") -> Iterator[Profile]:
    """Profile the steps that the engine runs inside a `with` block. The spans are filled in on exit.

    Example:
        with tk.profile(engine) as profile:
            engine.chat("Hello", max_tokens=8)
        print(profile)
    """
    result = Profile()
    phase_timestamps: list[tuple[str, float]] = []
    previous_callback = engine.core.on_phase
    engine.core.on_phase = lambda phase: phase_timestamps.append((phase, time.monotonic()))
    # Only the CPU backend times its operations; toolkit.bench.kernels times the GPU's.
    profile_operations: Any = getattr(engine.kernels, "profile", lambda: nullcontext([]))
    with profile_operations() as operations:
        start_time = time.monotonic()
        try:
            yield result
        finally:
            engine.core.on_phase = previous_callback
            for (name, start), (_, end) in pairwise([*phase_timestamps, ("idle", time.monotonic())]):
                if name != "idle":
                    result.spans.append(Span("phase", name, start - start_time, end - start))
            result.spans += [
                Span("operation", operation.name, operation.start - start_time, operation.seconds)
                for operation in operations
            ]
