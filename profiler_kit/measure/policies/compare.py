"""Which configs of a comparison get another round, and when it stops."""

import math
from typing import NamedTuple

from profiler_kit.analysis import coverage, intervals
from profiler_kit.analysis.comparison import by_sitting, can_compare, round_ratios, variance_of
from profiler_kit.analysis.summary import blocks_of
from profiler_kit.core.config import MIN_ROUNDS
from profiler_kit.core.measurement import Measurement
from profiler_kit.measure.policies import long_trial, proof
from profiler_kit.measure.schedule.turns import MIN_STEPS

ROUNDS_IN_BUDGET = 10
"""A round takes this share of the budget. The five that every config gets leave half of it to spare."""

MAX_ROUNDS = 4 * ROUNDS_IN_BUDGET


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
    widths = {index: intervals.paired(own, len(ratios)).half_width for index, own in ratios.items() if own}
    # Only widths count: stopping when a verdict appears would triple the false ones. And a stricter cut among
    # them would drop the intervals that are narrow by luck, which are the ones that miss.
    enough, widest = math.log1p(plan.tolerance) / 4, max(widths.values(), default=0.0)
    members = [alive[0], *(index for index, width in widths.items() if width > enough and width >= widest / 4)]

    left_s = sum(plan.time_s - timed_s(group[index]) - long_trial.charged_s(group[index]) for index in alive) / len(
        members
    )
    fewest_s = MIN_STEPS * max(group[index].trials[-1].warm_up.step_ms for index in members) / 1000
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
        length_s = min(length_s, max(best_s, start_s / 2, fewest_s, left_s / (MAX_ROUNDS - number)))
    return Round(members, min(left_s, length_s)) if left_s > max(min(length_s, usual_s), fewest_s) / 2 else None


def timed_s(measurement: Measurement) -> float:
    return sum(block.wall_s for block in blocks_of(measurement))


def starting_s(measurement: Measurement) -> float:
    """What its latest trial took before the timed steps."""
    trial = measurement.trials[-1]
    warm_up = trial.warm_up
    return trial.start_s + trial.build_s + (warm_up.first_step_ms + warm_up.steps * warm_up.step_ms) / 1000
