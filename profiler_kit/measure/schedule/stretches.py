"""Which of a script's steps its trials time. It is the same stretch for every config, in turns or not.

Else what the script does now and then, such as saving, would fall into one config's steps and miss another's.
"""

import math
import statistics
from typing import Any

from profiler_kit.analysis.summary import summarize
from profiler_kit.core.loaders import epoch_start_ms, epoch_steps, read_ahead
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.turns import GPU_SCRIPT_TURN_S, MAX_STEPS, MIN_STEPS

COSTLY_START = 0.03


class Stretches:
    def __init__(self, group: list[Job]) -> None:
        self._group = group
        self._steps: dict[int, int] = {}
        self._whole_epochs = False

    def _loaders(self) -> list[dict[str, Any]]:
        """Until a config has run, only its own setting is known."""
        return [{"num_workers": job.config.workers or 0} | job.measurement.applied for job in self._group]

    def least_warmup(self) -> int:
        return 1 + max(map(read_ahead, self._loaders()))

    def lead_steps(self, job: Job) -> int:
        """Dropped before the timed steps: they use up what a loader has gained while its script waited for us."""
        return 0 if job.warmup else self.least_warmup() - 1

    def steps(self, job: Job, round_: int, budget_s: float) -> int:
        """Call it once the job has warmed up."""
        if job.plan.steps:
            return job.plan.steps
        if round_ not in self._steps:
            pace = statistics.fmean(_step_ms(each) for each in self._group if each.measurement.trials)
            steps = max(MIN_STEPS, min(round(1000 * budget_s / pace), MAX_STEPS))
            # A loader's workers deliver together, so it takes a batch of each to hold its share of the waits.
            counts = [loader["num_workers"] or 1 for loader in self._loaders()]
            together = math.lcm(*counts) if math.lcm(*counts) <= 2 * max(steps, *counts) else max(counts)
            self._steps[round_] = steps + -steps % together
        steps, step_ms, loader = self._steps[round_], _step_ms(job), job.measurement.applied
        # Only the first round can be so far off, when a fast config has set the count for a slow one.
        steps = min(steps, max(MIN_STEPS, loader.get("num_workers", 0), round(1000 * job.plan.time_s / step_ms)))
        if not (epoch := epoch_steps(loader)):
            return steps
        # An epoch's start would be in every trial's stretch or in none. Only whole epochs give it its true weight.
        fits = epoch * step_ms <= 1000 * job.plan.time_s / 2
        dropped = self.lead_steps(job) + job.on_gpu * math.ceil(steps * step_ms / 1000 / GPU_SCRIPT_TURN_S)
        falls_in = 1 + job.measurement.trials[-1].warm_up.steps + dropped + steps > epoch
        self._whole_epochs |= falls_in or (fits and epoch_start_ms(loader) > COSTLY_START * step_ms)
        if falls_in or (fits and self._whole_epochs):
            return epoch * max(round(steps / epoch), math.ceil(MIN_STEPS / epoch))
        return steps


def _step_ms(job: Job) -> float:
    return summarize(job.measurement).typical_ms or job.measurement.trials[-1].warm_up.step_ms
