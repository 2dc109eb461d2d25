"""The GPU's clock."""

from itertools import pairwise
from time import perf_counter_ns
from typing import Any

import torch

from profiler_kit.backends import Mark
from profiler_kit.backends.clock import intervals_ms


class CudaClock:
    """Records pooled events and waits once per block, so the host runs ahead as it does in training."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: list[Any] = []
        self._host_ns: list[int] = []

    def start(self, marks: int) -> Mark:
        stream = torch.cuda.current_stream(self._device)
        while len(self._pool) < marks:
            # An event is only created by its first record, which must not happen inside a step.
            self._pool.append(torch.cuda.Event(enable_timing=True))
            self._pool[-1].record(stream)
        torch.cuda.synchronize(self._device)
        self._host_ns = []
        events, append = iter(self._pool), self._host_ns.append

        def mark() -> None:
            next(events).record(stream)
            append(perf_counter_ns())

        return mark

    def stop(self) -> tuple[list[float], list[float]]:
        torch.cuda.synchronize(self._device)
        events = self._pool[: len(self._host_ns)]
        return [start.elapsed_time(end) for start, end in pairwise(events)], intervals_ms(self._host_ns)
