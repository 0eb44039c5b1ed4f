"""The GPU tests as a stage of the report: pytest on all cores, with one JSON line for each test."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pytest

from toolkit.bench.gpu.processes import MAX_ERROR_CHARACTERS

MAX_PROCESSES = 16  # each holds a CUDA context of about half a gigabyte
TEST_TIMEOUT_SECONDS = 120


@dataclass(eq=False)
class ResultWriter:
    file: TextIO

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write_result(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write_result(report)

    def _write_result(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        result = {"name": report.nodeid, "outcome": str(report.outcome)}
        if report.failed:
            result["error"] = report.longreprtext[-MAX_ERROR_CHARACTERS:]
        print(json.dumps(result), file=self.file, flush=True)


def main(results_path: str, *test_paths: str) -> int:
    options = ["-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    options += ["--numprocesses=logical", f"--maxprocesses={MAX_PROCESSES}", "--dist=worksteal"]
    # A signal cannot interrupt a wait for a hung kernel. The thread ends the process, and xdist replaces it.
    options += [f"--timeout={TEST_TIMEOUT_SECONDS}", "--timeout-method=thread"]
    with Path(results_path).open("a", encoding="utf-8") as file:
        exit_status = pytest.main([*options, *test_paths], [ResultWriter(file)])
    return 0 if exit_status == pytest.ExitCode.TESTS_FAILED else exit_status  # the results hold the failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
