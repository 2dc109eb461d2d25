"""profkit's own loop over a workload, for any framework."""

import math
import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from profiler_kit.core import messages as m
from profiler_kit.core.measurement import COPY_TO_DEVICE, DATA, PHASES, WarmUp
from profiler_kit.runtime.backends import Mark, PreparedStep, nests, take_step
from profiler_kit.runtime.clock import OURS, Part
from profiler_kit.runtime.drivers.feeder import Feeder
from profiler_kit.runtime.recorder import Agree, Outcome, Recorder, Stage, Step

COPYING = Part(DATA, COPY_TO_DEVICE)


class WorkloadLoop:
    def __init__(
        self,
        step: PreparedStep,
        send: Callable[[m.Message], object] = lambda message: None,
        feeder: Feeder | None = None,
        limit_bytes: int | None = None,
        batches_per_step: int = 1,
    ) -> None:
        self._batches = batches_per_step
        self.step, self.feeder, self._graphs = step, feeder, step.graphs()
        self.recorder = Recorder(send, watched=False)
        self.recorder.use(step.device, limit_bytes)
        self.recorder.is_finite = step.is_finite

    def warm_up(self, steps: int | None, agree: Agree = list) -> WarmUp:
        least = max(self.step.min_warmup_steps, 2 * self.feeder.settings.read_ahead if self.feeder else 0)
        first_step_ms = self._drive(self.recorder.first_step())
        return self._drive(self.recorder.warm_up(first_step_ms, steps, least, agree))

    def time(self, steps: int, lead_steps: int = 0) -> m.Timed:
        # All at once, so that the device's queue does not run empty after the lead steps.
        self.recorder.clock.reserve((lead_steps + steps + 1) * len(PHASES) * self._batches)
        self._drive(self.recorder.time(steps, lead_steps))
        assert self.recorder.latest
        return self.recorder.latest

    def trace(self, request: m.Trace) -> None:
        with self.step.layer_ranges():
            self._drive(self.recorder.trace(request))

    def rewind(self) -> None:
        """Back to the first batch, so that what is read back is not of an epoch's short last one."""
        if self.feeder:
            self.step.feed(self.feeder.first)

    def read_back(self) -> m.Effects:
        return self.with_flops(self.step.read_back)

    def with_flops(self, read: Callable[[], m.Effects]) -> m.Effects:
        """Where batches differ in shape, the FLOPs are their mean."""
        self.rewind()
        effects, counts = read(), []
        for batch in self.feeder.unlike_batches() if self.feeder and effects.flops_per_step else ():
            self.step.feed(batch)
            counts.append(read().flops_per_step or 0)
        if effects.flops_per_step:
            effects.flops_per_step = self._batches * round(statistics.mean(counts or [effects.flops_per_step]))
        return effects

    def read_memory(self) -> m.MemoryRead:
        """Where batches differ in shape, of the largest."""
        if self.feeder:
            self.step.feed(max([self.feeder.first, *self.feeder.unlike_batches()], key=_elements))
        return self.step.read_memory()

    def _drive(self, stage: Stage[Outcome]) -> Outcome:
        steps: Any = None
        try:
            while True:
                try:
                    count = stage.send(steps)
                except StopIteration as end:
                    outcome: Outcome = end.value
                    return outcome
                steps = self._take(count)
        finally:
            stage.close()

    def _take(self, count: int) -> list[Step]:
        """Run steps back to back, with nothing but the marks between them."""
        clock, batches = self.recorder.clock, self._batches
        clock.reserve(count * len(PHASES) * batches)
        mark, readings = clock.mark, clock.readings
        run = self._feed_and_run if self.feeder or batches > 1 else self.step.run
        taken = [(len(readings), run(mark)) for _ in range(count)]
        mark(OURS)

        edges = pairwise([*(start for start, _ in taken), len(readings) - 1])
        steps = [Step(readings[start : end + 1], flag) for (start, end), (_, flag) in zip(edges, taken, strict=True)]
        readings.clear()
        if self.feeder:
            sizes = [size or math.nan for size in self.feeder.sizes[-count * batches :]]
            for index, step in enumerate(steps):
                step.samples = sum(sizes[index * batches : (index + 1) * batches])
            self.feeder.sizes.clear()
            self.recorder.loader_memory.follow(self.feeder.epoch)
        before, self._graphs = self._graphs, self.step.graphs()
        steps[-1].compilations = self._graphs - before  # Known only of all these steps together.
        return steps

    def _feed_and_run(self, mark: Mark) -> Any:
        def feed() -> None:
            if self.feeder:
                mark(DATA)
                batch = self.feeder.next()
                if self.step.device.is_gpu:
                    mark(COPYING)
                self.step.feed(batch)

        return take_step(self.step, self._batches, mark, feed)


def _elements(batch: Any) -> int:
    return sum(map(math.prod, nests.shapes(batch)))
