"""Runs the selected groups of measurements, and prints a row for each."""

import argparse
import gc
from collections.abc import Callable, Iterator, Sequence

from toolkit.bench.latency import commands, instruments, requests, tool_formats
from toolkit.bench.latency.measurement import Row, Settings
from toolkit.bench.workloads import DEMO_MODEL

WORK_WIDTH, UNIT_WIDTH = 52, 10
GROUPS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "requests": requests.measure_requests,
    "choices": requests.measure_choices,
    "tool-formats": tool_formats.measure_tool_formats,
    "instruments": instruments.measure_instruments,
    "compare": commands.measure_compare,
    "start-up": commands.measure_start_up,
    "http": commands.measure_http,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m toolkit.bench.latency")
    parser.add_argument("--group", action="append", choices=GROUPS, help="may be repeated; default: all")
    parser.add_argument("--model", default=DEMO_MODEL, help="for choices, compare, start-up and http")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median; default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each large input")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1 or not 0 < arguments.scale <= 100:
        parser.error("--rounds must be at least 1, and --scale above 0 and at most 100")
    settings = Settings(arguments.model, arguments.rounds, arguments.scale)
    for group in arguments.group or GROUPS:
        for row in GROUPS[group](settings):
            cells = (f"{name} {_format_value(value)}" for name, value in row.values.items())
            print(f"{row.work:{WORK_WIDTH}}{row.unit:{UNIT_WIDTH}}{'  '.join(cells)}", flush=True)
        gc.collect()


def _format_value(value: float) -> str:
    return f"{value:>6,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
