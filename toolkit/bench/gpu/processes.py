"""Runs pytest and the worker's stages as child processes, under one deadline."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import psutil

MAX_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class StageOutput:
    results: list[dict[str, Any]]
    error: str | None


def run_stage(module: str, arguments: Sequence[str], deadline: float, **environment: str) -> StageOutput:
    """Run `python -m module RESULTS_PATH arguments` until `deadline`, a value of `time.monotonic`."""
    timeout_seconds = deadline - time.monotonic()
    if timeout_seconds <= 0:
        return StageOutput([], "Not started: the time limit had passed.")
    with NamedTemporaryFile("r", encoding="utf-8") as results_file, NamedTemporaryFile() as log_file:
        command = [sys.executable, "-m", module, results_file.name, *arguments]
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=os.environ | environment)
        try:
            exit_status = process.wait(timeout_seconds)
            error = f"Exit status {exit_status}." if exit_status else None
        except subprocess.TimeoutExpired:
            error = f"Timed out after {timeout_seconds:.0f} s."
        finally:
            _kill_process_tree(process)
        if error:
            log = Path(log_file.name).read_text(encoding="utf-8", errors="replace")
            error = f"{error}\n{log[-MAX_ERROR_CHARACTERS:]}".strip()
        # A killed process may have written part of its last line.
        return StageOutput([json.loads(line) for line in results_file if line.endswith("\n")], error)


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
