"""The probe's results, with several servers side by side."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.instruments.blocks import Block, CodeLine, Heading, Line, Table
from toolkit.instruments.probe.check import CheckResult, Verdict
from toolkit.instruments.probe.checks import CHECKS
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.token_view import TokenLabel, Tone

TONE_BY_VERDICT: dict[Verdict, Tone] = {
    "pass": "good",
    "fail": "bad",
    "unsupported": "muted",
    "inconclusive": "warning",
}


@saved_keys(
    label="label",
    url="url",
    model="model",
    request_count="requests",
    is_unresponsive="fell_silent",
    results="results",
)
@dataclass(frozen=True)
class ServerResults:
    """The probe's results for one server. Index it by a check's name to get that `CheckResult`.

    Attributes:
        label: The server's name in the report.
        url: The server's URL.
        model: The model that was requested.
        request_count: The number of requests that were sent.
        is_unresponsive: Whether the probe ended early because the server stopped responding.
        results: A `CheckResult` for each check.
    """

    label: str
    url: str
    model: str
    request_count: int
    is_unresponsive: bool
    results: list[CheckResult]

    def __getitem__(self, check: str) -> CheckResult:
        return {result.check: result for result in self.results}[check]

    @property
    def failures(self) -> list[str]:
        """The names of the failed checks."""
        return [result.check for result in self.results if result.verdict == "fail"]

    @property
    def summary(self) -> str:
        """A one-sentence summary of the results."""
        if self.is_unresponsive:
            return f"{self.label} stopped responding after {self.request_count} requests"
        if self.failures:
            names = ", ".join(self.failures)
            return f"{self.label} fails {len(self.failures)} of {len(self.results)} checks ({names})"
        counts = Counter(result.verdict for result in self.results)
        totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in TONE_BY_VERDICT if counts[verdict])
        return f"{self.label} fails no check ({totals})"


@saved_keys(servers="servers")
@dataclass(frozen=True, repr=False)
class ProbeReport(Report):
    """The result of `probe`.

    Attributes:
        servers: The `ServerResults` of each URL, in order.
    """

    kind = "probe"

    servers: list[ServerResults]

    @property
    def finding(self) -> str:
        return "; ".join(server.summary for server in self.servers) + "."

    @property
    def ok(self) -> bool:
        return not any(server.failures or server.is_unresponsive for server in self.servers)

    def build_blocks(self) -> Iterator[Block]:
        for server in self.servers:
            yield Line(f"{server.label}: {server.model}, {server.request_count} requests")
        is_single_server = len(self.servers) == 1
        rows = [
            [
                row[0].check,
                *(
                    TokenLabel(result.verdict, TONE_BY_VERDICT[result.verdict], result.detail)
                    for result in row
                ),
                *([row[0].detail] if is_single_server else []),
            ]
            for row in zip(*(server.results for server in self.servers), strict=True)
        ]
        columns = ["verdict", "detail"] if is_single_server else [server.label for server in self.servers]
        yield Table(["check", *columns], rows, limit=len(rows))
        for server in self.servers:
            for result in map(server.__getitem__, server.failures):
                yield Heading(f"{server.label} fails {result.check}")
                if result.check in CHECKS:  # a loaded report may come from a release with different checks
                    yield Line(CHECKS[result.check].claim)
                evidence = {
                    "Expected": result.expected,
                    "Received": result.received,
                    "Likely cause": result.cause,
                    "Workaround": result.workaround,
                }
                yield Table(["", ""], list(evidence.items()))
                yield CodeLine(result.curl)

    def to_records(self) -> list[dict[str, Any]]:
        return [
            {"server": server.label, **to_saved_dict(result)}
            for server in self.servers
            for result in server.results
        ]

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)
