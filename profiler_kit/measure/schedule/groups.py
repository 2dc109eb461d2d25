"""Measure a baseline and its candidates: ask the policy for a round, and run it, until it has enough."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from profiler_kit.core.config import MIN_ROUNDS, varying
from profiler_kit.core.measurement import Measurement
from profiler_kit.measure.policies import long_trial, proof
from profiler_kit.measure.policies.budget import UNSEEN
from profiler_kit.measure.policies.compare import close_call_left_s, least_rounds, next_round, starting_s, timed_s
from profiler_kit.measure.schedule import held, lines_run, numerics, peaks, prediction
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.progress import Measuring, Progress
from profiler_kit.measure.schedule.rounds import Rounds
from profiler_kit.measure.schedule.turns import MIN_STEPS
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers.sites import NoSiteLeft

log = logging.getLogger(__name__)


def compare_group(group: list[Job], on: Measuring) -> None:
    """As `run` does it: with the numerical check, and a word on how long it takes."""
    measurements = [job.measurement for job in group]

    def after_first_round() -> None:
        if len(group) > 1 and group[0].plan.numerics:
            checker, unchecked = numerics.Checker(group), [job for job in group if numerics.needs_check(job, group)]
            on.sites.each(lambda job: on.sites.use(partial(checker.check, job)), unchecked)
        _announce_the_rest(_alive(measurements))

    measure_group(group, on, after_first_round)
    has_changed_lines = group[0].config.revision and traits_of(group[0].config).logs_lines_run
    if has_changed_lines and all(each.status == "ok" for each in measurements):
        on.progress.show_stage(None, "finding the changed lines that ran")
        on.sites.use(partial(lines_run.add_lines_not_run, group[0], group[1]))
        on.progress.update(group)
    _note_overrun([each for each in measurements if each.status == "ok"], on.progress)


def measure_group(
    group: list[Job], on: Measuring, after_first_round: Callable[[], None] = lambda: None, deadline: float = math.inf
) -> None:
    """`deadline`, by `time.monotonic`, ends the rounds beyond those that a verdict takes."""
    for job in group:
        on.open_log(job)
    rounds, sites, progress = Rounds(group, on), on.sites, on.progress
    measurements, unfinished = [job.measurement for job in group], [job for job in group if not job.failed]

    def take(number: int) -> bool:
        if not (chosen := next_round(measurements, number)):
            return False
        if number >= least_rounds(measurements) or proof.shown_gain(measurements, number):
            members = [group[index] for index in chosen.members]
            takes_s = rounds.starting_s(members) + len(members) * chosen.budget_s
            if time.monotonic() + UNSEEN * takes_s > deadline:
                return False

        def budget_s() -> float:
            now = next_round(measurements, 0) if number == 0 else None
            return (now or chosen).budget_s

        sites.use(partial(rounds.run_round, number, [group[index] for index in chosen.members], budget_s))
        return True

    # A run that is resumed takes its last round again, which may have been cut short.
    taken = {trial.round for each in measurements for trial in each.trials}
    start = max(0, next(number for number in itertools.count() if number not in taken) - 1)
    try:
        if start == 0:
            take(0)
            after_first_round()
        for job in group:
            job.inspected |= start > 0
        certain = range(max(start, 1), least_rounds(measurements))
        sites.each(take, certain)
        for number in itertools.count(max(start, certain.stop)):
            if not take(number):
                break
        sites.use(held.drop)
        for each in _alive(measurements):
            each.status, each.message = "ok", None
        for job in group:
            if not job.failed:
                sites.use(partial(peaks.add_peak, job.measurement, job.config.env))
            elif job.measurement.status == "out_of_memory" and job in unfinished and prediction.can_predict(job):
                sites.use(partial(prediction.say_what_fits, job))
        _note_limits(measurements, progress)
    except NoSiteLeft as error:
        for each in _alive(measurements):
            each.message = f"{error} The run can be finished with --resume."
    finally:
        progress.update(group)
        progress.save()


def _alive(measurements: list[Measurement]) -> list[Measurement]:
    return [each for each in measurements if not each.failed]


def _announce_the_rest(alive: list[Measurement]) -> None:
    if len(alive) < 2 or least_rounds(alive) < 2:
        return
    plan, spent_s = alive[0].plan, sum(map(timed_s, alive))
    # A compiled trial starts much faster from the cache than it did cold.
    starts_s = sum(starting_s(each) / (4 if each.config.compiles else 1) for each in alive)
    least_s = (least_rounds(alive) - 1) * (starts_s + spent_s)
    spare_s = 0 if plan.rounds or plan.steps else plan.time_s * len(alive) - MIN_ROUNDS * spent_s
    if plan.default_time:
        least_s += long_trial.allowance_s(alive[0]) * len(alive)
    close_s = 0 if plan.rounds or plan.steps else UNSEEN * len(alive) * close_call_left_s(alive[0])
    until = time.strftime("%H:%M:%S", time.localtime(time.time() + max(least_s + 1.3 * max(0, spare_s), close_s)))
    log.info("First round done; the rest should end by about %s.", until)


def _note_limits(measurements: list[Measurement], progress: Progress) -> None:
    first, alive = measurements[0], _alive(measurements)
    if alive and first.failed:
        progress.note(f"The baseline, {first.label}, failed; {alive[0].label} stands in.")
    if traits_of(first.config).knows_batch_size:
        return
    if len(alive) > 1 and not all(each.samples_per_step for each in alive):
        progress.note("The script's batch size could not be seen, so speed-ups are of steps, whatever each holds.")
    shapes = {(each.samples_per_step, repr(each.input_shapes)) for each in alive}
    options_differ = any(name.startswith("arg.") for name in varying([each.config for each in alive]))
    if options_differ and len(shapes) > len({samples for samples, _ in shapes}):
        progress.note(
            "The configs' inputs differ in shape, though not in what was taken for the batch size. The speed-up is of "
            "steps, so where a step holds more, compare Tokens/s or allow for that."
        )


def _note_overrun(alive: list[Measurement], progress: Progress) -> None:
    if len(alive) < 2:
        return
    first, plan, spent_s = alive[0], alive[0].plan, sum(map(timed_s, alive))
    had_least = all(trial.round < MIN_ROUNDS for trial in first.trials)  # More are for a close call.
    if had_least and not (plan.steps or plan.rounds) and spent_s > 1.25 * plan.time_s * len(alive):
        least = f"{MIN_STEPS} steps{', or of whole epochs' if first.facts.epoch_steps else ''}"
        progress.note(
            f"A comparison needs {MIN_ROUNDS} rounds of {least}. That took "
            f"{spent_s / len(alive):.3g} s a config, over the --time of {plan.time_s:g} s."
        )
