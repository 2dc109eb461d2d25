"""Our own loop over a workload. It knows no framework."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from profiler_kit.core import messages as m
from profiler_kit.core.loaders import read_ahead
from profiler_kit.core.measurement import DATA, PHASES, WarmUp
from profiler_kit.runtime.backends import Mark, PreparedStep
from profiler_kit.runtime.clock import OURS
from profiler_kit.runtime.drivers.feeding import Feeder
from profiler_kit.runtime.recorder import Agree, Outcome, Recorder, Stage, Step


class WorkloadLoop:
    def __init__(
        self,
        step: PreparedStep,
        send: Callable[[m.Message], object] = lambda message: None,
        feeder: Feeder | None = None,
        rss_limit_bytes: int | None = None,
    ) -> None:
        self.step, self.feeder, self._graphs = step, feeder, step.graphs()
        self.recorder = Recorder(send, watched=False)
        self.recorder.use(step.device, rss_limit_bytes)
        self.recorder.is_finite = step.is_finite

    def warm_up(self, steps: int | None, agree: Agree = list) -> WarmUp:
        least = max(self.step.min_warmup_steps, 2 * read_ahead(self.feeder.settings) if self.feeder else 0)
        return self._drive(self.recorder.warm_up(self._drive(self.recorder.first_step()), steps, least, agree))

    def time(self, steps: int, lead_steps: int = 0) -> m.Timed:
        # All at once, so that the device's queue does not run empty after the lead steps.
        self.recorder.clock.reserve((lead_steps + steps + 1) * len(PHASES))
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
        """Nothing but the marks runs between the steps. They are told apart afterwards, by their first phase."""
        clock = self.recorder.clock
        clock.reserve(count * len(PHASES))
        mark, run = clock.mark, self._feed_and_run if self.feeder else self.step.run
        skipped = [run(mark) for _ in range(count)]
        mark(OURS)

        readings = clock.readings[:]
        clock.readings.clear()
        edges = [index for index, (phase, _, _) in enumerate(readings) if phase in (readings[0][0], OURS)]
        steps = [
            Step(readings[start : end + 1], flag) for (start, end), flag in zip(pairwise(edges), skipped, strict=True)
        ]
        if self.feeder:
            for step, size in zip(steps, self.feeder.sizes[-count:], strict=True):
                step.samples = size or math.nan
            self.feeder.sizes.clear()
        before, self._graphs = self._graphs, self.step.graphs()
        steps[-1].compilations = self._graphs - before  # Known only of all these steps together.
        return steps

    def _feed_and_run(self, mark: Mark) -> Any:
        assert self.feeder
        mark(DATA)
        self.step.feed(self.feeder.next())
        return self.step.run(mark)
