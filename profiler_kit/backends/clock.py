"""The host's clock."""

from collections.abc import Callable
from itertools import pairwise
from time import perf_counter_ns

from profiler_kit.backends import Mark


def intervals_ms(readings_ns: list[int]) -> list[float]:
    return [(end - start) / 1e6 for start, end in pairwise(readings_ns)]


class HostClock:
    """Reads `perf_counter_ns`. For a device with no usable events, give `wait` to drain it at each mark."""

    def __init__(self, wait: Callable[[], None] | None = None) -> None:
        self._wait = wait
        self._readings: list[int] = []

    def start(self, marks: int) -> Mark:
        self._readings = []
        append, wait = self._readings.append, self._wait
        if wait is None:
            return lambda: append(perf_counter_ns())

        def mark() -> None:
            wait()
            append(perf_counter_ns())

        return mark

    def stop(self) -> tuple[list[float], None]:
        return intervals_ms(self._readings), None
