"""In which round a script's trials run on after their timed steps, and for how long."""

import statistics
from typing import NamedTuple

from profiler_kit.analysis import coverage, validation
from profiler_kit.analysis.summary import blocks_of, summarize
from profiler_kit.core.config import MIN_ROUNDS
from profiler_kit.core.measurement import Measurement
from profiler_kit.measure.schedule.turns import MAX_STEPS
from profiler_kit.measure.traits import traits_of

FIRST_ROUND = MIN_ROUNDS - 2
"""The rounds before it show the machine's noise, and the one after it can run on too without a further start."""

FIRST_SEQUENTIAL_ROUND = 1
"""A proof may end with this round, and must have seen the script's later steps by then."""

USUAL_S = 7.5
WORTH_REACHING, STRETCH = 510, 2
"""Many scripts save or log in every 500th step. By default a trial may take twice as long to get past that."""

LEAST_PATIENCE_S = 5.0
SLACK = 1.5


class LongTrial(NamedTuple):
    seconds: float
    """For a config whose step takes `step_ms`. A slower one gets as much longer as it needs for the same steps."""

    step_ms: float
    last_step: int
    patience_s: float
    """How long a turn may take beyond its usual time."""

    least_step: int = 0

    def is_over(self, step: int, share: float) -> bool:
        """After that step, and that share of its time."""
        return step >= self.last_step or share >= (STRETCH if step < self.least_step else 1)


def allowance_s(measurement: Measurement) -> float:
    """What each config of a script's comparison may spend on its first long trial."""
    plan = measurement.plan
    if not traits_of(measurement.config).has_long_trials or plan.steps or (plan.rounds or MIN_ROUNDS) < MIN_ROUNDS:
        return 0.0
    return USUAL_S if plan.default_time else min(plan.time_s / 2, max(USUAL_S, plan.time_s / 4))


def charged_s(measurement: Measurement) -> float:
    """What its long trials took of `--time`. They come on top of the default."""
    return 0.0 if measurement.plan.default_time else _later_s(measurement)


def _later_s(measurement: Measurement) -> float:
    return sum(sum(block.wall_s for block in trial.later) + (trial.unfinished_s or 0) for trial in measurement.trials)


def long_trial(group: list[Measurement], number: int, round_s: float) -> LongTrial | None:
    """Of round `number`, which times each config for `round_s`. None if its trials are not to run on."""
    plan = group[0].plan
    first = FIRST_SEQUENTIAL_ROUND if plan.sequential else FIRST_ROUND
    if not (allowed_s := allowance_s(group[0])) or number - first not in (0, 1) or len(group) < 2:
        return None
    spent_s = statistics.fmean(sum(block.wall_s for block in blocks_of(each)) + charged_s(each) for each in group)
    left_s = plan.time_s - spent_s - round_s * ((plan.rounds or MIN_ROUNDS) - number)
    step_ms = statistics.fmean(summarize(each).typical_ms or each.trials[-1].warm_up.step_ms for each in group)
    patience_s = max(LEAST_PATIENCE_S, plan.time_s)
    if number == first:
        seconds = allowed_s if plan.default_time else min(allowed_s, left_s)
        is_begun = any(map(coverage.long_trials, group))  # In a run that is resumed.
        within_reach = plan.default_time and WORTH_REACHING * step_ms <= 1000 * STRETCH * seconds
        planned = LongTrial(seconds, step_ms, MAX_STEPS, patience_s, WORTH_REACHING if within_reach else 0)
        return None if is_begun or seconds < round_s else planned
    # A second one tells the script's own work from a moment's noise, and times it once more.
    evidence, takes_s = coverage.weigh(group), statistics.fmean(map(_later_s, group))
    if not (evidence and evidence.ratios) and validation.was_left_out(*group):
        evidence = coverage.weigh(list(map(validation.put_back, group)))
    if not (evidence and evidence.ratios) or any(work and work.kind == "unfinished" for work in evidence.found):
        return None
    if takes_s > left_s and not plan.default_time:
        return None
    return LongTrial(SLACK * len(group) * takes_s, step_ms, evidence.ran_to, patience_s)
