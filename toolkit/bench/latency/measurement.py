"""What the groups of measurements share: their settings, their result and the timer."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    unit: str
    values: dict[str, float]  # by variant, such as the interface


class Settings(NamedTuple):
    model: str
    num_rounds: int
    scale: float

    def scale_size(self, size: int) -> int:
        return max(2, round(size * self.scale))

    def measure_milliseconds[T](self, run: Callable[[T], object], create_input: Callable[[], T]) -> float:
        """The median time of `run`, after a warm-up round. Each round has its own untimed `create_input`."""
        times = [time_call(run, create_input()) for _ in range(1 + self.num_rounds)]
        return 1000 * statistics.median(times[1:])


def time_call[*Args](function: Callable[[*Args], object], *args: *Args) -> float:
    start_time = perf_counter()
    function(*args)
    return perf_counter() - start_time
