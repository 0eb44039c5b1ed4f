"""The result of `make test-gpu`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLOTTED_KERNEL_COUNT = 6
KERNEL_COLUMNS = {"error": ".0e", "Triton us": ",.1f", "baseline us": ",.1f", "% of roofline": ".0f"}


@saved_keys(
    setting="setting",
    seconds="seconds",
    test_counts="test_counts",
    rows="rows",
    kernels="kernels",
    errors="errors",
)
@dataclass(repr=False)
class GpuReport(Report):
    kind = "gpu-report"

    setting: dict[str, Any] = field(default_factory=dict)  # the GPU, its measured limits, library versions
    seconds: float = 0
    test_counts: dict[str, int] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    kernels: list[dict[str, Any]] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by the name of the test, scenario or stage

    def add_tests(self, results: list[dict[str, Any]]) -> None:
        self.test_counts = dict(Counter(result["outcome"] for result in results))
        self.errors |= {result["name"]: result["error"] for result in results if "error" in result}

    @property
    def finding(self) -> str:
        if not self.setting:
            return "No GPU could be used."
        met_count = sum(row["status"] == "met" for row in self.rows)
        return (
            f"{self.setting['gpu']}: {self.test_counts.get('passed', 0):,} tests passed, "
            f"{met_count} of {len(self.rows)} targets are met, and there were {len(self.errors):,} errors."
        )

    @property
    def ok(self) -> bool:
        return not self.errors

    def build_blocks(self) -> Iterable[Block]:
        if self.setting:
            yield Line(
                f"Copy: {self.setting['bytes_per_second'] / 1e9:,.0f} GB/s. "
                f"bf16 matmul: {self.setting['flops_per_second'] / 1e12:,.0f} TFLOP/s. "
                f"torch {self.setting['torch']}, triton {self.setting['triton']}. "
                f"The run took {self.seconds:,.0f} s."
            )
        if self.rows:
            yield Heading("Engine")
            columns = ["model", "scenario", "result", "target", "metric", "status", "tokens/s", "% host"]
            yield Table(columns, [_format_row(row) for row in self.rows])
        if profiled_count := sum("% host" in row["metrics"] for row in self.rows):
            description = "The time of a step, by kernel and host"
            yield Plot(description, self.plot_time_breakdown, height=1 + 0.22 * profiled_count)
        if self.kernels:
            yield Heading("Kernels")
            rows = [
                [row["name"], *(format(row[column], spec) for column, spec in KERNEL_COLUMNS.items())]
                for row in self.kernels
            ]
            yield Table(["kernel", *KERNEL_COLUMNS], rows, limit=len(rows))
        if self.errors:
            yield Heading("Errors")
            yield Table(
                ["where", "last line"], [[name, text.splitlines()[-1]] for name, text in self.errors.items()]
            )

    def plot_time_breakdown(self, axes: "Axes") -> None:
        from pandas import DataFrame

        profiled = {
            f"{r['model']} {r['scenario']}": r["metrics"] for r in self.rows if "% host" in r["metrics"]
        }
        kernels = DataFrame([metrics["% by kernel"] for metrics in profiled.values()], index=list(profiled))
        largest = kernels.sum().nlargest(PLOTTED_KERNEL_COUNT).index
        percentages = kernels[largest].assign(
            other=kernels.drop(columns=largest).sum(axis=1),
            host=[metrics["% host"] for metrics in profiled.values()],
        )
        percentages.plot.barh(stacked=True, ax=axes, width=0.8, xlim=(0, 100), xlabel="% of a step")
        axes.invert_yaxis()
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    def to_records(self) -> list[dict[str, Any]]:
        return self.rows

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)


def _format_row(row: dict[str, Any]) -> list[str]:
    def format_number(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    return [
        row["model"],
        row["scenario"],
        format_number(row["value"], ".2g" if 0 < abs(row["value"] or 0) < 0.1 else ",.2f"),
        format_number(row["target"], ",.3g"),
        row["metric"],
        row["status"],
        format_number(row["metrics"].get("tokens/s"), ",.0f"),
        format_number(row["metrics"].get("% host"), ".0f"),
    ]
