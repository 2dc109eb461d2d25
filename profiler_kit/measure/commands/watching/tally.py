"""Exact sums over a loop of any length, and a bounded sample of its steps."""

import heapq
import random

from profiler_kit.core.measurement import Block, Totals
from profiler_kit.core.messages import Timed
from profiler_kit.measure.schedule.samples import with_phases

MAX_STEPS = 5_000


class Tally:
    def __init__(self) -> None:
        self.totals = Totals()
        self._kept: list[tuple[float, int, Block]] = []
        self._steps, self._least_draw = 0, -1.0
        self._random = random.Random(0)

    def add(self, message: Timed) -> None:
        block, totals = message.block, self.totals
        totals.skipped += message.skipped
        totals.compiled += message.compiled
        totals.evaluation_ms += block.validation_ms
        if not (steps := block.steps):
            return
        totals.steps += steps
        totals.tokens = (totals.tokens or 0) + (block.tokens or 0) or None
        totals.samples = None if block.samples is None or totals.samples is None else totals.samples + block.samples
        for phase, times in block.phase_ms.items():
            totals.phase_ms[phase] = totals.phase_ms.get(phase, 0.0) + sum(times)
        # Each block draws a random number and the highest stay, so that early and late steps have the same chance.
        if (draw := self._random.random()) > self._least_draw:
            heapq.heappush(self._kept, (draw, steps, block))
            self._steps += steps
        while self._steps > MAX_STEPS:
            self._least_draw, steps, _ = heapq.heappop(self._kept)
            self._steps -= steps

    def blocks(self) -> list[Block]:
        """In order, and all with the same phases."""
        kept = sorted((block for _, _, block in self._kept), key=lambda block: block.ended_at)
        return [with_phases(block, self.totals.phase_ms) for block in kept]
