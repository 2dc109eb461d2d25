"""Which of a script's steps a comparison covers, and what its long trials mean for the verdicts.

The rounds time the start of a script. Where a long trial finds other work after it, the verdict has to hold for both.
Where a second one finds the same, the verdict comes from those two.
"""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from profiler_kit.analysis import intervals, later_work
from profiler_kit.analysis.comparison import (
    Standing,
    by_sitting,
    may_be_best,
    paired_step_ms,
    round_ratios,
    to_comparison,
)
from profiler_kit.analysis.intervals import Interval
from profiler_kit.analysis.later_work import Steps
from profiler_kit.analysis.summary import Summary, watched_totals
from profiler_kit.core.coverage import Coverage, LaterWork
from profiler_kit.core.measurement import Block, Measurement, Trial, with_phases
from profiler_kit.core.result import Best, Comparison


class Evidence(NamedTuple):
    """What the long trials of a baseline and its candidates show."""

    ran_to: int
    """The last step that all of them reached."""

    found: list[LaterWork | None]
    is_confirmed: bool
    ratios: dict[int, list[float]]
    """For each candidate whose speed-up changes by what was found, its log in each long trial."""


def numbered(trial: Trial, *, later: bool) -> Iterator[tuple[int, Block]]:
    """Each block with the number of its last step."""
    last = 1 + trial.warm_up.steps
    for block in trial.blocks + (trial.later if later else []):
        last += block.lead_steps + block.steps
        yield last, block


def last_step(trial: Trial, *, later: bool) -> int:
    return max((last for last, _ in numbered(trial, later=later)), default=0)


def long_trials(measurement: Measurement) -> list[Trial]:
    return [trial for trial in measurement.trials if trial.later or trial.unfinished_s]


def _steps(trial: Trial, until: int) -> Steps:
    return {
        last - block.steps + 1 + at: max(ms, 1e-6)
        for last, block in numbered(trial, later=True)
        if last <= until and block.finite and not block.compilations
        for at, ms in enumerate(block.step_ms())
    }


def long_step_interval(measurement: Measurement) -> int | None:
    """After how many steps the first trial's long steps came again, if they came regularly."""
    if not (measurement.trials and (steps := _steps(first := measurement.trials[0], last_step(first, later=False)))):
        return None
    found = later_work.long_steps(steps, 0, measurement.plan.tolerance)
    return max((each.every for each in found if each.every), default=None)


def _as_timed(measurement: Measurement, trials: list[Trial], until: int) -> Measurement:
    """As if it had only these trials, and each had been timed up to that step."""
    kept = [[block for last, block in numbered(trial, later=True) if last <= until] for trial in trials]
    phases = {phase for blocks in kept for block in blocks for phase in block.phase_ms}
    whole = [
        structs.replace(trial, blocks=[with_phases(block, phases) for block in blocks], later=[])
        for trial, blocks in zip(trials, kept, strict=True)
    ]
    return structs.replace(measurement, trials=whole)


def covered(measurement: Measurement, coverage: Coverage | None) -> Measurement:
    """The timings that a result's figures come from."""
    if not (coverage and coverage.from_long_trials):
        return measurement
    timed = _as_timed(measurement, long_trials(measurement), coverage.last_step)
    return structs.replace(timed, sampled=measurement.sampled and measurement.sampled.long_trials)


def _starts(measurement: Measurement, until: int) -> dict[int, float]:
    """For each sitting, the log mean of the steps that every trial timed."""
    steps = {
        trial.sitting: [ms for number, ms in _steps(trial, last_step(trial, later=False)).items() if number <= until]
        for trial in measurement.trials
    }
    return {sitting: math.log(statistics.fmean(times)) for sitting, times in steps.items() if times}


def _drift(own: Measurement, baseline: Measurement | None = None) -> float:
    """The standard deviation of the same steps' log time from round to round, or of its ratio to the baseline's."""
    trials = [*own.trials, *(baseline.trials if baseline else [])]
    until = min(last_step(trial, later=False) for trial in trials if trial.blocks)
    logs = _starts(own, until)
    if baseline:
        theirs = _starts(baseline, until)
        logs = {sitting: log - theirs[sitting] for sitting, log in logs.items() if sitting in theirs}
    return statistics.stdev(logs.values()) if len(logs) > 1 else 0.0


def _find(own: Measurement, baseline: Measurement, round_: int, until: int) -> list[LaterWork]:
    """All that one long trial shows, since noise of one kind must not hide the script's work of another."""
    trial = next((trial for trial in long_trials(own) if trial.round == round_), None)
    if not (trial and (steps := _steps(trial, until))):
        return []
    if trial.unfinished_s and last_step(trial, later=True) <= until:
        usual_ms = statistics.median(steps.values())
        return [LaterWork(kind="unfinished", steps=[until], ms=1000 * trial.unfinished_s, usual_ms=usual_ms)]
    unit = own.facts.loader.num_workers or 1
    stages = [later_work.stage(steps, _drift(own), unit)]
    if own is not baseline and trial.took_turns and (theirs := by_sitting(baseline).get(trial.sitting)):
        stages.append(later_work.stage(steps, _drift(own, baseline), unit, _steps(theirs, until)))
    return [*filter(None, stages), *later_work.long_steps(steps, last_step(trial, later=False), own.plan.tolerance)]


def _largest_work(own: Measurement, baseline: Measurement, rounds: list[int], until: int) -> LaterWork | None:
    """Of what every long trial shows."""
    found = _find(own, baseline, rounds[0], until)
    for round_ in rounds[1:]:
        again = _find(own, baseline, round_, until)
        found = [work for work in found if any(later_work.is_repeated(work, other, until) for other in again)]
    return max(found, key=lambda work: later_work.extra_ms(work, until), default=None)


def _long_ratios(baseline: Measurement, candidate: Measurement, rounds: list[int], until: int) -> list[float]:
    sides = [
        _as_timed(each, [trial for trial in long_trials(each) if trial.round in rounds], until)
        for each in (baseline, candidate)
    ]
    return list(round_ratios(sides[0], sides[1]).values())


def _unfinished(own: Measurement, found: LaterWork | None, until: int) -> float:
    """The log of the least factor by which steps that did not end raise a long trial's time."""
    if not (found and found.kind == "unfinished"):
        return 0.0
    return math.log1p(found.ms / sum(_steps(long_trials(own)[0], until).values()))


def weigh(group: list[Measurement]) -> Evidence | None:
    """None if no two configs have had a long trial."""
    members = {index: each for index, each in enumerate(group) if long_trials(each) and not each.failed}
    if len(members) < 2:
        return None
    first, baseline = next(iter(members.items()))

    def reached(round_: int) -> int:
        trials = ([trial for trial in long_trials(each) if trial.round == round_] for each in members.values())
        return min(min((last_step(trial, later=True) for trial in own), default=0) for own in trials)

    rounds = sorted({trial.round for trial in long_trials(baseline)})
    if not (until := reached(rounds[0])):
        return None
    rounds = [round_ for round_ in rounds if reached(round_) >= until]
    found = {index: _largest_work(each, baseline, rounds, until) for index, each in members.items()}
    ratios = {}
    for index, each in members.items():
        if index == first or not (found.get(first) or found.get(index)):
            continue
        unfinished = _unfinished(baseline, found.get(first), until) - _unfinished(each, found.get(index), until)
        later = [ratio + unfinished for ratio in _long_ratios(baseline, each, rounds, until)]
        early = round_ratios(baseline, each).values()
        if later and early and abs(statistics.fmean(later) - statistics.fmean(early)) > math.log1p(each.plan.tolerance):
            ratios[index] = later
    is_confirmed = bool(ratios) and all(len(later) > 1 for later in ratios.values())
    return Evidence(until, [found.get(index) for index in range(len(group))], is_confirmed, ratios)


def coverages(group: list[Measurement], evidence: Evidence | None) -> list[Coverage | None]:
    """None for a workload, whose steps are all alike, and for a watched loop."""

    def coverage(index: int, own: Measurement) -> Coverage | None:
        trials = [trial for trial in own.trials if trial.blocks]
        if not (own.config.script and trials) or own.failed or watched_totals(own):
            return None
        first = min(2 + trial.warm_up.steps + trial.blocks[0].lead_steps for trial in trials)
        last = statistics.median_low(last_step(trial, later=False) for trial in trials)
        if len(group) == 1:  # It has a long trial only where `tune` has dropped its finalist.
            longest = (long_trials(own) or trials)[0]
            end = last_step(longest, later=True)
            found = later_work.stage(_steps(longest, end), _drift(own), own.facts.loader.num_workers or 1)
            return Coverage(first_step=first, last_step=last, ran_to=end if found and end > last else None, found=found)
        if not (evidence and long_trials(own)):
            return Coverage(first_step=first, last_step=last)
        return Coverage(
            first_step=first,
            last_step=evidence.ran_to if evidence.is_confirmed else last,
            ran_to=evidence.ran_to,
            found=evidence.found[index],
            from_long_trials=evidence.is_confirmed,
        )

    return [coverage(index, own) for index, own in enumerate(group)]


def revise(
    group: list[Measurement],
    summaries: list[Summary],
    evidence: Evidence | None,
    standings: list[Standing],
    best: Best | None,
    offset: int,
) -> Best | None:
    """Let what the long trials found into the comparisons of `standings`. Gives the best config after that."""
    if not (evidence and evidence.ratios):
        return best
    first = next(index for index, each in enumerate(standings) if each.baseline is None)
    compared = {index: each.comparison for index, each in enumerate(standings) if each.comparison}
    for index in evidence.ratios.keys() & compared.keys():
        compared[index] = _revised(compared[index], group, first, index, evidence, len(compared))
        standings[index] = Standing(standings[index].baseline, compared[index])
    for index, each in enumerate(standings):
        each.pareto_optimal = None
        if each.comparison and (baseline_ms := summaries[first].typical_ms):
            each.comparison.step_ms = paired_step_ms(group[first], baseline_ms, group[index], each.comparison.speedup)
    sound = {index: found for index, found in compared.items() if may_be_best(group[index])}
    faster = [index for index, found in sound.items() if found.verdict == "faster"]
    if not best or (not faster and any(found.unclear_because == "later_steps" for found in sound.values())):
        return None
    top = max(faster, key=lambda index: sound[index].speedup, default=first)
    least = (sound[top].low or 1.0) if faster else 1.0
    ties = [offset + index for index, found in sound.items() if index != top and (found.high or math.inf) >= least]
    return Best(baseline=best.baseline, best=offset + top, ties=ties)


def _revised(
    early: Comparison, group: list[Measurement], first: int, index: int, evidence: Evidence, candidates: int
) -> Comparison:
    if not (early.low and early.high):
        return early
    later, plan = evidence.ratios[index], group[first].plan
    half_width = math.log(early.high / early.low) / 2
    centres = [math.log(early.speedup), *later]
    interval = Interval((min(centres) + max(centres)) / 2, (max(centres) - min(centres)) / 2 + half_width)
    speedup = early.speedup
    if evidence.is_confirmed:
        # Two trials that agree better than the rounds do so by luck.
        drift = _drift(group[index], group[first])
        least = intervals.t_critical(early.rounds - 1, candidates) * drift / math.sqrt(early.rounds)
        error = statistics.stdev(later) / math.sqrt(len(later))
        own = Interval(statistics.fmean(later), max(least, intervals.t_critical(len(later) - 1, candidates) * error))
        interval, speedup = min(interval, own, key=lambda each: each.half_width), own.ratio
    comparison = to_comparison(interval, early.rounds, plan.tolerance, plan.fail_slower)
    comparison.speedup = speedup
    if comparison.verdict == "unclear":
        work = evidence.found[index] or evidence.found[first]
        assert work
        comparison.unclear_because, comparison.steps_to_settle = "later_steps", _steps_to_settle(work, evidence.ran_to)
        comparison.note = (
            f"The first steps give {early.speedup:.2f}x, and the longer run "
            f"{math.exp(statistics.fmean(later)):.2f}x. The budget did not allow timing that in every round. "
            f"--steps {comparison.steps_to_settle} would settle it."
        )
    return comparison


def _steps_to_settle(work: LaterWork, ran_to: int) -> int:
    if work.kind == "unfinished":
        return 2 * ran_to
    # A long step that came once may come again after as many steps, unless the trial has run past that.
    return work.every or (work.steps[0] if work.kind == "long_steps" and 2 * work.steps[-1] > ran_to else ran_to)
