"""Exact sums over a loop of any length, and a bounded sample of its steps."""

import heapq
import random

from msgspec import structs

from profiler_kit.core.messages import Stepped
from profiler_kit.core.result import PHASES, WHOLE_STEP, Block, Totals

MAX_STEPS = 5_000


class Tally:
    def __init__(self) -> None:
        self.totals = Totals()
        self._kept: list[tuple[float, int, Block]] = []
        self._steps, self._bar = 0, -1.0
        self._random = random.Random(0)

    def add(self, message: Stepped) -> None:
        block, totals = message.block, self.totals
        totals.skipped += message.skipped
        totals.compiled += message.compiled
        totals.evaluation_ms += message.evaluation_ms
        if not (steps := len(next(iter(block.phase_ms.values()), []))):
            return
        totals.steps += steps
        totals.samples = None if block.samples is None or totals.samples is None else totals.samples + block.samples
        for phase, times in block.phase_ms.items():
            totals.phase_ms[phase] = totals.phase_ms.get(phase, 0.0) + sum(times)
        # Each block draws a lot and the highest stay, so that early and late steps have the same chance.
        if (lot := self._random.random()) > self._bar:
            heapq.heappush(self._kept, (lot, steps, block))
            self._steps += steps
        while self._steps > MAX_STEPS:
            self._bar, steps, _ = heapq.heappop(self._kept)
            self._steps -= steps

    def blocks(self) -> list[Block]:
        """In order, and all with the same phases."""
        phases = [phase for phase in (*PHASES, WHOLE_STEP) if phase in self.totals.phase_ms]
        return [
            structs.replace(
                block,
                phase_ms={phase: block.phase_ms.get(phase) or [0.0] * steps for phase in phases},
                host_ms={phase: block.host_ms.get(phase, 0.0) for phase in phases if block.host_ms},
            )
            for _, steps, block in sorted(self._kept, key=lambda kept: kept[2].ended_at)
        ]
