"""The clocks that time a step: the host's, and a GPU's."""

from collections.abc import Callable
from itertools import pairwise
from time import perf_counter_ns
from typing import Any

from profiler_kit.runtime.backends import Mark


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


class EventClock:
    """Records pooled GPU events and waits once per block, so the host runs ahead as it does in training."""

    def __init__(self, new_event: Callable[[], Any], stream: Callable[[], Any], wait: Callable[[], None]) -> None:
        self._new_event, self._stream, self._wait = new_event, stream, wait
        self._pool: list[Any] = []
        self._host_ns: list[int] = []

    def start(self, marks: int) -> Mark:
        stream = self._stream()
        while len(self._pool) < marks:
            # An event is only created by its first record, which must not happen inside a step.
            self._pool.append(self._new_event())
            self._pool[-1].record(stream)
        self._wait()
        self._host_ns = []
        events, append = iter(self._pool), self._host_ns.append

        def mark() -> None:
            next(events).record(stream)
            append(perf_counter_ns())

        return mark

    def stop(self) -> tuple[list[float], list[float]]:
        self._wait()
        events = self._pool[: len(self._host_ns)]
        return [start.elapsed_time(end) for start, end in pairwise(events)], intervals_ms(self._host_ns)
