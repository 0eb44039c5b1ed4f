"""The result of a soak test. A separate module, so that loading one imports neither torch nor the server."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.instruments.blocks import Block, Line, Table
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict


@saved_keys(
    sent="sent",
    concurrency="concurrency",
    problems="problems",
    preemptions="preemptions",
    growth_mib="growth_mib",
)
@dataclass(frozen=True, repr=False)
class SoakReport(Report):
    kind = "soak"

    sent: dict[str, int]  # the request count of each kind
    concurrency: int
    problems: list[str]
    preemptions: int
    growth_mib: float

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def finding(self) -> str:
        load = f"{sum(self.sent.values()):,} requests at concurrency {self.concurrency}"
        if self.ok:
            return f"After {load}: no 5xx, timeout, incorrect output, leaked block or memory growth."
        return f"{load} found {len(self.problems):,} problems, the first being {self.problems[0]}."

    def build_blocks(self) -> Iterator[Block]:
        yield Table(["client", "requests"], list(self.sent.items()))
        yield Line(
            f"{self.preemptions:,} preemptions; memory grew {self.growth_mib:.1f} MiB in the second half."
        )
        if self.problems:
            yield Table(["problem"], [[problem] for problem in self.problems])

    def to_records(self) -> list[dict[str, Any]]:
        return [{"client": kind, "requests": count} for kind, count in self.sent.items()]

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)
