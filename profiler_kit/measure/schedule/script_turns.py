"""Which of a script's steps its trials time. It is the same stretch for every config, in turns or not.

Else what the script does now and then, such as saving, would fall into one config's steps and miss another's.
"""

import math
import statistics

from profiler_kit.analysis.coverage import long_step_interval
from profiler_kit.analysis.summary import summarize
from profiler_kit.core.facts import Loader
from profiler_kit.measure.schedule import samples, turns
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.trials import Cycles, LiveTrial, StartAgain, Turn
from profiler_kit.measure.schedule.turns import GPU_SCRIPT_TURN_S, MAX_STEPS, MIN_STEPS

COSTLY_START = 0.03
OVERRUN = 1.25
SANDBOX_SHARE = 0.02
"""Of a step. Beyond it, the time that the sandbox takes to answer a script's file calls matters."""

OWN_CALLS_S = 0.005
"""profkit's own file calls between the turns of a trial take less than this."""


class ScriptTurns:
    solo_block_s = GPU_SCRIPT_TURN_S

    def __init__(self, group: list[Job], time_s: float) -> None:
        self._group, self._time_s = group, time_s
        self._steps: dict[int, int] = {}
        self._whole_epochs = False

    def _loaders(self) -> list[Loader]:
        """Until a config has run, only its own setting is known."""
        return [
            job.measurement.facts.loader
            if job.measurement.facts.loader.num_workers is not None
            else Loader(num_workers=job.config.workers)
            for job in self._group
        ]

    def least_warmup(self) -> int:
        return 1 + max(loader.read_ahead for loader in self._loaders())

    def cycles(self, live: list[LiveTrial], round_: int, budget_s: float) -> Cycles:
        steps = max(self._stretch(each.job, round_, budget_s) for each in live)
        size, lead_steps = _turn_steps(live, steps), min(self._lead_steps(each.job) for each in live)
        # A GPU's first step starts on an empty queue, so nothing of it overlaps with the host's work.
        drained = int(any(each.job.on_gpu for each in live))
        # The count comes from the warm-up's pace, and a later stage may be far slower. No other config needs as many.
        most_s = math.inf
        if len(self._group) == 1 and not (self._group[0].plan.steps or self._whole_epochs):
            most_s, size = OVERRUN * budget_s, size if drained else min(size, math.ceil(1000 / live[0].step_ms))
        while (left := [each for each in live if each.steps < steps]) and not any(each.has_ended for each in left):
            if left[0].wall_s > most_s and left[0].steps >= MIN_STEPS:
                break
            lead, lead_steps = max(drained, lead_steps), 0
            yield left[0].steps / steps, [Turn(each, min(size, steps - each.steps), lead) for each in left]
        for each in live:
            samples.count_work(each.job.measurement)
        if short := [each.job for each in live if each.has_ended and not (each.steps or each.job.warmup)]:
            for job in short:
                job.warmup = 2
            raise StartAgain
        self._keep_out_the_sandbox(live)

    def _keep_out_the_sandbox(self, live: list[LiveTrial]) -> None:
        slowed = [each for each in live if each.sandbox_s > max(SANDBOX_SHARE * each.wall_s, OWN_CALLS_S)]
        # A patched copy is shown through the supervisor, and may not be among the trials that are alive.
        has_copy = any(job.source.edits and job.source.edits.edits for job in self._group)
        is_needed = has_copy or any(each.needs_reads_supervised for each in live)
        if any(each.job.supervises_reads for each in slowed) and not is_needed:
            for job in self._group:
                job.supervises_reads = False
            raise StartAgain
        for each in slowed:
            step_ms, share = 1000 * each.sandbox_s / each.steps, each.sandbox_s / each.wall_s
            samples.add_sandbox_time(each.job.measurement, step_ms, share)

    def _lead_steps(self, job: Job) -> int:
        """Dropped before the timed steps: they use up what a loader has gained while its script waited for us."""
        return 0 if job.warmup else self.least_warmup() - 1

    def _stretch(self, job: Job, round_: int, budget_s: float) -> int:
        """Call it once the job has warmed up."""
        if job.plan.steps:
            return job.plan.steps
        if round_ not in self._steps:
            paces = [_step_ms(each) for each in self._group if each.measurement.trials]
            steps = min(round(1000 * budget_s / statistics.fmean(paces)), MAX_STEPS)
            steps = max(steps, MIN_STEPS, turns.steps_for_the_fastest(paces))
            # A loader's workers deliver together, so it takes a batch of each to hold its share of the waits.
            counts = [loader.num_workers or 1 for loader in self._loaders()]
            together = math.lcm(*counts) if math.lcm(*counts) <= 2 * max(steps, *counts) else max(counts)
            # So it is with work in every n-th step, such as an agent's rollout, once a round has shown it.
            together = max([together, *filter(None, (long_step_interval(job.measurement) for job in self._group))])
            self._steps[round_] = steps + -steps % together
        steps, step_ms, facts = self._steps[round_], _step_ms(job), job.measurement.facts
        # Only the first round can be so far off, when a fast config has set the count for a slow one.
        least = max(MIN_STEPS, facts.loader.num_workers or 0, long_step_interval(job.measurement) or 0)
        steps = min(steps, max(least, round(1000 * self._time_s / step_ms)))
        if not (epoch := facts.epoch_steps):
            return steps
        # An epoch's start would be in every trial's stretch or in none. Only whole epochs give it its true weight.
        fits = epoch * step_ms <= 1000 * self._time_s / 2
        dropped = self._lead_steps(job) + job.on_gpu * math.ceil(steps * step_ms / 1000 / GPU_SCRIPT_TURN_S)
        falls_in = 1 + job.measurement.trials[-1].warm_up.steps + dropped + steps > epoch
        self._whole_epochs |= falls_in or (fits and facts.epoch_start_ms_per_step() > COSTLY_START * step_ms)
        if falls_in or (fits and self._whole_epochs):
            return epoch * max(round(steps / epoch), math.ceil(MIN_STEPS / epoch))
        return steps


def _turn_steps(live: list[LiveTrial], steps: int) -> int:
    first, alone, pace = live[0].job, len(live) == 1, statistics.fmean(x.step_ms for x in live)
    if any(each.job.on_gpu for each in live):
        # The dropped steps must not upset the share of what comes at an interval: the user's, whose multiple
        # --steps may be, an epoch's start, or a delivery from the loader's workers.
        turn_s, facts = turns.LONGEST_TURN_S if first.plan.steps else GPU_SCRIPT_TURN_S, first.measurement.facts
        unit = epoch if (epoch := facts.epoch_steps) and not steps % epoch else facts.loader.num_workers or 1
        return unit * math.ceil(max(MIN_STEPS, 1000 * turn_s / pace) / unit)
    if alone and first.loads_ahead:  # Its loader would gain on it in each pause between two blocks.
        return max(1, round(1000 * turns.LOADER_BLOCK_S / pace))
    turn_s = turns.SOLO_BLOCK_S if alone else turns.SCRIPT_TURN_S
    usual = max(1, min(round(1000 * turn_s / pace), steps // MIN_STEPS))
    least = turns.steps_for_the_fastest([each.step_ms for each in live])
    # Equal turns, since a short last one would weigh as much as the others.
    return usual if usual >= least else math.ceil(steps / max(1, steps // least))


def _step_ms(job: Job) -> float:
    return summarize(job.measurement).typical_ms or job.measurement.trials[-1].warm_up.step_ms
