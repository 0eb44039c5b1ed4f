"""A benchmark target's peak resident memory during one measurement. Only Linux exposes a resettable peak."""

import os
from contextlib import suppress
from math import nan
from pathlib import Path

import psutil


def reset_peak_memory(pid: int | None) -> None:
    """Exclude model loading, earlier workloads and the bandwidth measurement's buffer from the peak."""
    with suppress(OSError, psutil.Error):
        for directory in _list_proc_directories(pid):
            (directory / "clear_refs").write_text("5")


def read_peak_memory(pid: int | None) -> float:
    """Return the peak in bytes, or NaN if the process is unknown or has exited."""
    try:
        statuses = [(directory / "status").read_text() for directory in _list_proc_directories(pid)]
    except (OSError, psutil.Error):
        return nan
    lines = [line for status in statuses for line in status.splitlines()]
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) or nan


def _list_proc_directories(pid: int | None) -> list[Path]:
    """The /proc directories of `pid` and its descendants."""
    if pid is None:
        return []
    # This process's children are other benchmark targets.
    children = [] if pid == os.getpid() else psutil.Process(pid).children(recursive=True)
    return [Path(f"/proc/{process_id}") for process_id in [pid, *(child.pid for child in children)]]
