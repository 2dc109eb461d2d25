"""How many steps each of a workload's trials takes in a turn. Any step stands for any other."""

import itertools
import math
import statistics

from profiler_kit.measure.schedule import turns
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.trials import Cycles, LiveTrial, Turn


class WorkloadTurns:
    solo_block_s = turns.SOLO_BLOCK_S

    def __init__(self, group: list[Job], time_s: float) -> None:
        self._steps, self._time_s = group[0].plan.steps, time_s

    def least_warmup(self) -> int:
        return 0

    def cycles(self, live: list[LiveTrial], round_: int, budget_s: float) -> Cycles:
        """For the plan's steps, or else for about `budget_s` of each trial."""
        steps, most = self._steps, max(turns.MIN_STEPS, int(turns.MAX_STEPS * budget_s / self._time_s))
        for cycle in itertools.takewhile(lambda _: live, itertools.count()):
            done, spent_s = max(each.steps for each in live), statistics.fmean(each.wall_s for each in live)
            enough = cycle >= turns.MIN_STEPS and (spent_s >= budget_s or done >= most)
            diverged = len(live) == 1 and cycle and not live[0].trial.blocks[-1].finite
            if (done >= steps if steps else enough) or (diverged and not live[0].job.config.inference):
                return
            on_gpu = [each.job.on_gpu for each in live]
            sizes = turns.sizes([each.step_ms for each in live], on_gpu, math.inf if steps else budget_s)
            if steps:
                count = min(steps - done, max(1, steps // turns.MIN_STEPS), *(size for size, _ in sizes))
                sizes = [(count, lead) for _, lead in sizes]
            # A loader's workers deliver together, and a turn that takes a batch of each holds its share of the waits.
            if workers := live[0].job.measurement.facts.loader.num_workers:
                count, lead = sizes[0]
                sizes = [(min(count + -count % workers, steps - done if steps else most + workers), lead)]
            share = done / steps if steps else spent_s / budget_s
            yield share, [Turn(each, *size) for each, size in zip(live, sizes, strict=True)]
