"""The benchmark report."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from toolkit.errors import RequestError
from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table
from toolkit.instruments.report import Report
from toolkit.instruments.report_file import read_report_file
from toolkit.instruments.saved_keys import saved_keys

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TOKENGLASS_PREFIX = "tokenglass"  # the name prefix of every target that is not a baseline
GROUP_COLUMNS = ["workload", "concurrency", "contender"]
COLUMN_FORMATS = {
    "requests/s": ",.2f",
    "tokens/s": ",.0f",
    "first token ms": ",.0f",
    "ms/token": ",.1f",
    "gap p50 ms": ",.1f",
    "gap p99 ms": ",.1f",
    "peak MiB": ",.0f",
    "% bandwidth": ".0f",
    "% matmul": ".0f",
    "cut": ".0f",
    "bad": ".0f",
    "× best peer": ".2f",
}


@saved_keys(setting="setting", rows="rows")
@dataclass(frozen=True, repr=False)
class Benchmark(Report):
    kind = "benchmark"

    setting: dict[str, str]  # model, hardware and library versions
    rows: list[dict[str, Any]]

    @classmethod
    def load(cls, path: str | Path) -> "Benchmark":
        saved = read_report_file(path)
        if saved.kind != cls.kind:
            raise RequestError(f"{path} is a {saved.kind} report, not a benchmark.")
        return saved.parse_data(cls)

    @property
    def interrupted(self) -> bool:
        return "interrupted" in self.setting

    def summary(self) -> pd.DataFrame:
        """Medians over the rounds. Ratios are computed within each round, because machine speed drifts."""
        frame = self.to_frame()
        baseline_rates = frame["requests/s"].where(~frame["contender"].str.startswith(TOKENGLASS_PREFIX))
        best_rate = baseline_rates.groupby(
            [frame["workload"], frame["concurrency"], frame["round"]]
        ).transform("max")
        frame["× best peer"] = frame["requests/s"] / best_rate.where(best_rate > 0)
        groups = (
            frame.drop(columns=["round", "first fault"])
            .set_index(GROUP_COLUMNS)
            .astype(float)
            .groupby(GROUP_COLUMNS, sort=False)
        )
        return groups.median().assign(**groups[["requests", "cut", "bad"]].sum())

    @property
    def finding(self) -> str:
        summary = self.summary().reset_index()
        ratios = summary.loc[summary["contender"].str.startswith(TOKENGLASS_PREFIX), "× best peer"].dropna()
        invalid_count, request_count = int(summary["bad"].sum()), int(summary["requests"].sum())
        validation = f"{invalid_count:,} of {request_count:,} replies failed their check"
        if truncated_count := int(summary["cut"].sum()):
            validation += f", and {truncated_count:,} reached max_tokens and were not validated"
        if self.interrupted:
            validation += "; the run was interrupted"
        if ratios.empty:
            return f"{validation}."
        ratio_range = f"{ratios.min():.2f} to {ratios.max():.2f}"
        return f"Tokenglass served {ratio_range} times the best peer's rate; {validation}."

    @property
    def ok(self) -> bool:
        return not any(row["bad"] for row in self.rows)

    def build_blocks(self) -> Iterable[Block]:
        frame = self.to_frame()
        yield Line(", ".join(f"{name}: {value}" for name, value in self.setting.items()))
        bandwidth, flops = frame["machine GB/s"], frame["machine GFLOP/s"]
        yield Line(
            f"Between rounds, memory bandwidth was {bandwidth.min():,.0f} to {bandwidth.max():,.0f} GB/s "
            f"and matmul throughput {flops.min():,.0f} to {flops.max():,.0f} GFLOP/s."
        )
        for workload, table in (
            self.summary().reindex(columns=list(COLUMN_FORMATS)).groupby("workload", sort=False)
        ):
            yield Heading(str(workload))
            rows = [
                [
                    str(concurrency),
                    name,
                    *(
                        "" if isnan(row[key]) else format(row[key], spec)
                        for key, spec in COLUMN_FORMATS.items()
                    ),
                ]
                for (_, concurrency, name), row in table.iterrows()
            ]
            yield Table(["concurrency", "target", *COLUMN_FORMATS], rows, limit=len(rows))
            if len(table.index.unique("concurrency")) > 1:
                yield Plot("Throughput by concurrency", partial(self.draw, str(workload)), height=2.6)
        for row in (
            frame.dropna(subset="first fault").drop_duplicates(["workload", "contender"]).to_dict("records")
        ):
            yield Line(f"{row['contender']}, {row['workload']}: {row['first fault']}", "bad")

    def draw(self, workload: str, axes: "Axes") -> None:
        rates = self.summary().loc[workload, "requests/s"].unstack()
        for name in sorted(rates, key=lambda name: not name.startswith(TOKENGLASS_PREFIX)):
            axes.plot(rates.index, rates[name], marker="o", label=name)
        axes.set_xscale("log", base=2)
        axes.set_xticks(rates.index, list(map(str, rates.index)))
        axes.set(xlabel="concurrent requests", ylabel="requests per second")
        axes.update_datalim([(rates.index[0], 0)])
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)

    def to_records(self) -> list[dict[str, Any]]:
        return self.rows

    def to_details(self) -> dict[str, Any]:
        return {
            "setting": self.setting,
            "rows": json.loads(self.to_frame().round(6).to_json(orient="records")),
        }
