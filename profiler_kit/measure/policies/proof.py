"""When the fresh rounds of `tune` may end before the fifth. It takes a `Plan` that is `sequential`."""

import math

from profiler_kit.analysis import coverage, intervals, validation
from profiler_kit.analysis.comparison import round_ratios
from profiler_kit.analysis.intervals import Interval
from profiler_kit.core.config import MIN_ROUNDS
from profiler_kit.core.measurement import Measurement

COSTLY_START_S = 5.0
USUAL_SPREAD = 0.02
WIDEST = math.log(1.5)


def is_worth_stopping(starts_s: float) -> bool:
    """Whether to plan for it, if a round's trials take so long to start. Cheap rounds buy a far narrower interval."""
    return starts_s >= COSTLY_START_S


def expected_rounds(speedup: float) -> int:
    """How many rounds such a gain usually takes, for a budget. A noisy machine needs more."""
    for count, alpha in intervals.EARLY_ALPHAS.items():
        width = max(intervals.t_critical(count - 1, 1, alpha) * USUAL_SPREAD, 2 * intervals.LEAST_SPREAD)
        if _is_narrow(Interval(math.log(speedup), width / math.sqrt(count))):
            return count
    return MIN_ROUNDS


def shown_gain(group: list[Measurement], number: int) -> Interval | None:
    """The interval of the rounds before round `number`, if they are under five and already say `faster`."""
    plan = group[0].plan
    if not plan.sequential or plan.rounds or len(group) != 2 or any(each.failed for each in group):
        return None
    ratios = round_ratios(group[0], group[1])
    # A run that is resumed takes its last round again, which may have been cut short.
    if len(ratios) not in intervals.EARLY_ALPHAS or number <= max(ratios):
        return None
    interval = intervals.sequential(list(ratios.values()))
    if intervals.verdict(interval, plan.tolerance) != "faster" or _later_steps_differ(group):
        return None
    return interval


def is_complete(group: list[Measurement], number: int) -> bool:
    """Whether round `number` is needless, even with time to spare."""
    interval = shown_gain(group, number)
    return interval is not None and _is_narrow(interval)


def _is_narrow(interval: Interval) -> bool:
    """Its lower end keeps half of the gain, and a large gain is known well enough to plan with."""
    return interval.half_width <= min(interval.centre / 2, WIDEST)


def _later_steps_differ(group: list[Measurement]) -> bool:
    views = [group, list(map(validation.put_back, group))] if validation.was_left_out(*group) else [group]
    return any(evidence and evidence.ratios for evidence in map(coverage.weigh, views))
