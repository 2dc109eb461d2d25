"""Which configs of a comparison get another round, and when it stops."""

import math
from typing import NamedTuple

from profiler_kit.analysis import coverage, intervals
from profiler_kit.analysis.comparison import by_sitting, can_compare, round_ratios, variance_of
from profiler_kit.analysis.intervals import Interval
from profiler_kit.analysis.summary import blocks_of
from profiler_kit.core.config import MIN_ROUNDS, Plan
from profiler_kit.core.measurement import Measurement, Trial
from profiler_kit.measure.policies import long_trial, proof
from profiler_kit.measure.schedule.turns import MIN_STEPS, TURN_S

ROUNDS_IN_BUDGET = 10
"""A round takes this share of the budget. The five that every config gets leave half of it to spare."""

MAX_ROUNDS = 4 * ROUNDS_IN_BUDGET

LEAST_TURNS = 8
"""With fewer, one disturbance of the machine reaches into the middle half of a round's turns."""

CLOSE_CALL_S = 20.5
"""What a config's trials may take in all, starts included, to settle a close call. Two configs then fit in a minute."""


class Round(NamedTuple):
    members: list[int]
    """Indexes into the group, with the baseline first."""

    budget_s: float
    """How long each of them is timed."""


def least_rounds(group: list[Measurement]) -> int:
    """These depend on no timing, so a cluster can take them side by side."""
    return group[0].plan.rounds or (MIN_ROUNDS if len(_worth_timing(group)) > 1 else 1)


def _worth_timing(group: list[Measurement]) -> list[int]:
    alive = [index for index, each in enumerate(group) if not each.failed]
    return [index for index in alive if can_compare(group[alive[0]], group[index])]


def _again(alone: Measurement, number: int) -> float | None:
    """The time left for a script that ended before it had given enough, if it is to be started again."""
    plan, left_s = alone.plan, alone.plan.time_s - timed_s(alone)
    if alone.facts.script_steps is None or plan.rounds:
        return None
    if plan.steps:
        return (
            plan.time_s if sum(block.steps for block in blocks_of(alone)) < plan.steps and number < MAX_ROUNDS else None
        )
    return left_s if left_s > plan.time_s / 4 and number < MIN_ROUNDS else None


def next_round(group: list[Measurement], number: int) -> Round | None:
    """Round `number`, counted from 0, or None once there is enough."""
    plan, alive = group[0].plan, _worth_timing(group)
    usual_s = plan.time_s / (plan.rounds or (ROUNDS_IN_BUDGET if len(alive) > 1 else 1))
    if plan.rounds and len(alive) > 1 and not plan.default_time:
        usual_s -= long_trial.allowance_s(group[0]) / plan.rounds
    if proof.is_complete(group, number):
        return None
    if alive and number < least_rounds(group):
        return Round(alive, usual_s)
    if len(group) == len(alive) == 1 and (left_s := _again(group[0], number)):
        return Round(alive, left_s)
    if plan.rounds or plan.steps or len(alive) < 2 or number >= MAX_ROUNDS:
        return None

    if (evidence := coverage.weigh(group)) and evidence.is_confirmed:
        return None  # Further rounds would time only the script's start again.

    baseline = group[alive[0]]
    theirs = by_sitting(baseline)
    ratios = {index: list(round_ratios(baseline, group[index], theirs).values()) for index in alive[1:]}
    so_far = {index: intervals.paired(own, len(ratios)) for index, own in ratios.items() if own}
    widths = {index: interval.half_width for index, interval in so_far.items()}
    # Only widths count: stopping when a verdict appears would triple the false ones. And a stricter cut among
    # them would drop the intervals that are narrow by luck, which are the ones that miss.
    enough, widest = math.log1p(plan.tolerance) / 4, max(widths.values(), default=0.0)
    members = [alive[0], *(index for index, width in widths.items() if width > enough and width >= widest / 4)]

    left_s = sum(plan.time_s - timed_s(group[index]) - long_trial.charged_s(group[index]) for index in alive) / len(
        members
    )
    close = [index for index in members[1:] if _is_close_call(so_far[index], plan)]
    if close and (more_s := close_call_left_s(baseline)) > max(left_s, 0):
        members, left_s = members if left_s > usual_s / 2 else [alive[0], *close], more_s
    step_s = max(group[index].trials[-1].warm_up.step_ms for index in members) / 1000
    fewest_s = MIN_STEPS * step_s
    if len(members) < 2:
        return None
    start_s = sum(starting_s(group[index]) for index in members) / len(members)
    # Where starting is costly, as with a compiler, spare budget goes into fewer and longer rounds.
    length_s = max(usual_s, start_s)
    if found := variance_of(baseline, group[max(widths, key=widths.__getitem__)]):
        # Where processes differ more than steps do, into more and shorter ones. This length gives the narrowest
        # interval for its cost. But the starts come on top of --time, so they may take only twice as long as it.
        mean_s = timed_s(baseline) / len(baseline.trials)
        best_s = math.sqrt(start_s * mean_s * found.within / found.between) if found.between else math.inf
        least_s = max(start_s / 2, LEAST_TURNS * max(step_s, TURN_S), left_s / (MAX_ROUNDS - number))
        length_s = min(length_s, max(best_s, least_s))
    return Round(members, min(left_s, length_s)) if left_s > max(min(length_s, usual_s), fewest_s) / 2 else None


def _is_close_call(interval: Interval, plan: Plan) -> bool:
    """Too wide to tell `same` from a difference just past the tolerance, and not far beyond all that is judged."""
    margin, judged = math.log1p(plan.tolerance), math.log1p(max(plan.tolerance, plan.fail_slower or 0.0))
    return interval.half_width > margin / 2 and abs(interval.centre) < judged + 2 * interval.half_width


def close_call_left_s(baseline: Measurement) -> float:
    """How much longer a close call may be timed. A `--time` that the user gave is kept to."""
    if not baseline.plan.default_time:
        return 0.0
    blocks = [block for trial in baseline.trials for block in trial.blocks + trial.later]
    spent_s = sum(map(_starting_s, baseline.trials)) + sum(block.wall_s for block in blocks)
    return CLOSE_CALL_S - spent_s - starting_s(baseline)


def timed_s(measurement: Measurement) -> float:
    return sum(block.wall_s for block in blocks_of(measurement))


def quickest_start_s(measurement: Measurement) -> float:
    return min(trial.start_s for trial in measurement.trials)


def starting_s(measurement: Measurement) -> float:
    """What its latest trial took before the timed steps, with the quickest start: others may have shared the cores."""
    trial = measurement.trials[-1]
    return _starting_s(trial) - trial.start_s + quickest_start_s(measurement)


def _starting_s(trial: Trial) -> float:
    warm_up = trial.warm_up
    return trial.start_s + trial.build_s + (warm_up.first_step_ms + warm_up.steps * warm_up.step_ms) / 1000
