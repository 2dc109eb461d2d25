"""Estimate the phases of a step that runs whole, by timing its parts as functions of their own."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from profiler_kit.core.measurement import PhaseEstimate
from profiler_kit.runtime.backends import Alive
from profiler_kit.runtime.clock import Clock, device_ms, host_ms
from profiler_kit.runtime.device import Device

BUDGET_S = 2.0
MIN_REPEATS = 3
MAX_REPEATS = 200

Part = Callable[[], object]


class PhaseFunctions(NamedTuple):
    whole: Part
    forward: Part
    gradients: Part
    """Forward and backward together: a compiled backward cannot be timed alone without changing it."""

    update: Part


def estimate(parts: PhaseFunctions, device: Device, alive: Alive) -> PhaseEstimate:
    for part in parts * 2:  # Compile, then warm up.
        alive()
        part()
    times: list[list[float]] = []
    clock = Clock()
    clock.use(device, may_wait=True)
    until = time.perf_counter() + BUDGET_S
    while len(times) < MIN_REPEATS or (time.perf_counter() < until and len(times) < MAX_REPEATS):
        alive()
        clock.reserve(2 + len(parts))
        clock.readings.clear()
        for name, part in parts._asdict().items():
            clock.mark(name)
            part()
        readings = clock.cut()
        if device.wait:
            device.wait()
        times.append(list((device_ms(readings) or host_ms(readings)).values()))
    whole, forward, gradients, update = map(statistics.median, zip(*times, strict=True))
    phases = {"forward": forward, "backward": max(0.0, gradients - forward), "update": update}
    return PhaseEstimate(phase_ms=phases, sum_over_step=sum(phases.values()) / whole)
