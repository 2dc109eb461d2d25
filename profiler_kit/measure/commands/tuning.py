"""`tune`: do what the policy says until it names a finalist, and measure that against the baseline afresh."""

import dataclasses
import logging
import math
import shutil
import time
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import structs

from profiler_kit.analysis.search import conclude
from profiler_kit.core import allocators
from profiler_kit.core.config import MIN_ROUNDS
from profiler_kit.core.edits import CannotEdit, Edits
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Run
from profiler_kit.core.search import Changes, Setting, Tried, Tuning, label
from profiler_kit.measure.commands import patching
from profiler_kit.measure.commands.race_rounds import LOG_FILE, RaceRounds, is_late, problem_of
from profiler_kit.measure.policies import budget, long_trial, proof, race, space
from profiler_kit.measure.request.configs import Planner
from profiler_kit.measure.request.studies import Request
from profiler_kit.measure.schedule import numerics
from profiler_kit.measure.schedule.groups import measure_group
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.progress import Measuring
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.sites import Site
from profiler_kit.storage import logs, store

REPORT_S, UPLOAD_S = 2.0, 5.0
OVERRUN = 1.1

log = logging.getLogger(__name__)


class Tuner:
    _on: Measuring
    _baseline: Job
    _rounds: RaceRounds

    def __init__(self, tuning: Tuning) -> None:
        self._tuning, self._started = tuning, time.monotonic() - tuning.spent_s
        self._checker = numerics.Checker()

    @classmethod
    def of_request(cls, request: Request, *, exact: bool) -> "Tuner":
        (study,) = request.studies
        plan, reserved_s = study.plan, REPORT_S + UPLOAD_S * request.options.mlflow
        tuning = Tuning(
            time_s=plan.time_s, reserved_s=reserved_s, exact=exact, numerics=plan.numerics, tolerance=plan.tolerance
        )
        return cls(tuning)

    @classmethod
    def of_run(cls, run: Run) -> "Tuner":
        assert run.tuning
        if run.tuning.stage != "done":  # It may have been cut short between the last round and the answer.
            run.results = [structs.replace(x, status="interrupted") if x.status == "ok" else x for x in run.results]
        return cls(run.tuning)

    def plan(self, request: Request, site: Site) -> tuple[list[list[Job]], dict[str, Any]]:
        """The baseline has the first value of each list. The others are checked now, before anything is timed."""
        (study,), planner = request.studies, Planner(site)
        first = {name: items[:1] for name, items in study.axes.items()}
        started = time.monotonic()
        groups = planner.groups(dataclasses.replace(study, axes=first))
        self._tuning.import_s = time.monotonic() - started
        for name, items in study.axes.items():
            jobs = planner.groups(dataclasses.replace(study, axes=first | {name: items}))[0] if items[1:] else []
            found = {repr(value := job.config.settings().get(name)): value for job in jobs}
            if any(job.config.settings().get(name) != job.measurement.config.settings().get(name) for job in jobs):
                raise ProfkitError(f"{name} looks like a secret, and a search stores its values.", "Give it one value.")
            self._tuning.given[name] = list(found.values())[1:]
        return groups, planner.machines.environment

    def work(self, groups: list[list[Job]], on: Measuring) -> None:
        tuning, run, (group,) = self._tuning, on.progress.run, groups
        self._on, self._baseline, run.tuning = on, group[0], tuning
        self._rounds = RaceRounds(tuning, group[0], on)
        on.progress.standing = lambda: "{}, leading: {:.40} | ".format(*self._standing())
        try:
            if tuning.stage == "race" and (finalist := self._race()):
                group = self._fresh_jobs(finalist)
            if tuning.stage == "confirm":
                self._confirm(group)
                self._try_the_rest()
        finally:
            self._rounds.stop()
            self._tick()
        tuning.ran_over = tuning.spent_s + tuning.reserved_s > OVERRUN * tuning.time_s

    @property
    def _tried(self) -> list[Tried]:
        assert self._tuning.baseline
        return [self._tuning.baseline, *self._on.progress.run.search]

    @property
    def _leader(self) -> Tried:
        return next(each for each in self._tried if each.changes == self._tuning.leader)

    def _tick(self) -> None:
        self._tuning.spent_s = time.monotonic() - self._started

    def _race(self) -> Tried | None:
        """The finalist, or None if the baseline failed."""
        tuning = self._tuning
        self._rounds.jobs[repr([])] = baseline = self._baseline
        self._on.open_log(baseline)
        if tuning.baseline is None and not baseline.failed:
            self._look_at_baseline()
        while not baseline.failed:
            self._tick()
            move = race.next_move(tuning, self._tried)
            if isinstance(move, race.CheckNumerics):
                if move.config.only_switched:
                    self._lead(move.config)
                self._check(move.config)
            else:
                self._lead(move.leader if isinstance(move, race.Race) else move.finalist)
                if isinstance(move, race.Confirm):
                    self._rounds.stop()
                    return move.finalist
                self._take_round(move)
                if move.is_switched and not any(x.rounds or x.blamed for x in self._on.progress.run.search):
                    self._make_time()  # The plan counted on switching, and fresh trials take longer.
            self._lead(race.sound_leader(tuning, self._tried))
        tuning.stage, tuning.leader = "done", {}
        if tuning.baseline:
            conclude(tuning, self._tried)
        self._on.progress.update([baseline])
        return None

    def _look_at_baseline(self) -> None:
        tuning, job = self._tuning, self._baseline
        first = self._rounds.time_baseline()
        if job.failed:
            return
        machine = self._on.sites.use(_machine)
        ranks = job.started.weight_ranks if job.started else None
        tuning.settings, tuning.baseline = space.settings_to_try(job.measurement, machine, tuning, ranks), first
        self._on.sites.use(self._rounds.find_switchable)
        log.info("To try: %s.", ", ".join(label({x.name: x.value}) for x in tuning.settings) or "nothing")
        self._make_time()

    def _make_time(self) -> None:
        """Raise `--time` to what the least search takes."""
        tuning, first = self._tuning, self._tried[0]
        self._tick()
        if tuning.settings and (needed_s := race.least_time_s(tuning, first)) > tuning.time_s:
            is_news = not tuning.why_raised or needed_s > OVERRUN * tuning.time_s
            tuning.time_s = math.ceil(1.05 * needed_s)
            tuning.why_raised = (
                f"--time was raised to {tuning.time_s} s, since trying a setting and proving its gain takes about a "
                f"dozen trials, of {first.starting_s + first.timed_s:.1f} s each."
            )
            log.log(logging.WARNING if is_news else logging.DEBUG, "%s Ctrl-C stops it.", tuning.why_raised)

    def _add(self, config: Tried) -> None:
        """Settings that were put together have had no round, and so are not yet among the tried."""
        if all(each is not config for each in self._tried):
            self._on.progress.run.search.append(config)

    def _lead(self, leader: Tried) -> None:
        tuning, is_new = self._tuning, leader.changes != self._tuning.leader
        self._add(leader)
        tuning.leader = leader.changes
        conclude(tuning, self._tried)
        self._on.progress.save([self._baseline])
        if is_new:
            log.info("%s. Leading: %s.", *self._standing())

    def _standing(self) -> tuple[str, str]:
        tuning = self._tuning
        left_s = max(0, round(tuning.time_s - (time.monotonic() - self._started)))
        speed = f"{self._leader.speedup:.2f}x with " if tuning.leader and self._leader.speedup else ""
        return f"{left_s // 60}:{left_s % 60:02} left", speed + label(tuning.leader)

    def _take_round(self, move: race.Race) -> None:
        for each in (move.leader, *move.members):
            self._add(each)
        self._rounds.take(move, 1 + max(number for each in self._tried for number in each.rounds))

    def _check(self, each: Tried) -> None:
        self._add(each)
        self._rounds.stop()
        self._on.progress.show_stage(None, f"checking {label(each.changes)}")
        job = self._rounds.job(each.changes)
        self._checker.next_trials = lambda: [(job, job.start())] if each.only_switched else []
        job.deadline = self._started + (1 - budget.CONFIRMING / 2) * self._tuning.time_s
        self._checker.group = [self._baseline, *self._rounds.jobs.values()]
        self._on.sites.use(partial(self._checker.check, job))
        found, job.measurement.numerics = job.measurement.numerics, None
        assert found
        if found.ok is None and is_late(job):
            race.rule_out(each, self._tuning.leader, "out_of_time", "Its numerical check was given up.")
        else:
            race.take_check(each, found, self._tried)

    def _fresh_jobs(self, finalist: Tried) -> list[Job]:
        """The rounds that chose the finalist flatter it, so none of them counts."""
        members = [self._tried[0], *([finalist] if finalist.changes else [])]
        time_s = budget.confirming_s(self._tuning, members) if finalist.changes else 4 * budget.timing_s(self._tuning)
        if not finalist.changes and traits_of(self._baseline.config).has_long_trials:
            # The race saw only the script's start, which a later stage would make the wrong place to look.
            time_s = max(time_s, min(long_trial.USUAL_S, budget.left_s(self._tuning) / 2))
        sequential = proof.is_worth_stopping(sum(each.starting_s for each in members))
        plan = structs.replace(self._baseline.plan, time_s=time_s, sequential=sequential)
        group = [self._rounds.new_job(each.changes, plan) for each in members]
        for index, (job, each) in enumerate(zip(group, members, strict=True)):
            job.index, job.measurement.folder = index, store.folder_name(index, job.measurement.label)
            raced, job.measurement.numerics = self._rounds.job(each.changes), each.numerics
            job.loads_ahead, job.needs, job.runs_apart = raced.loads_ahead, raced.needs, raced.runs_apart
        self._tuning.stage = "confirm"
        self._on.progress.save(group)
        return group

    def _measure_afresh(self, group: list[Job]) -> Edits | None:
        """The finalist runs as its patched copy, if that is sound. Gives the edits that were measured."""
        tuning, on, job = self._tuning, self._on, group[-1]
        deadline = self._started + tuning.time_s - tuning.reserved_s
        for each in group:
            on.open_log(each)
        self._checker.next_trials = lambda: [(x, x.start()) for _ in range(MIN_ROUNDS) for x in group]
        # A run that is resumed goes on as its rounds began.
        if len(group) > 1 and (on.progress.run.patched or not job.measurement.trials):
            try:
                if started := patching.try_out(group, job, self._rounds.job(tuning.leader).started, self._checker, on):
                    measure_group(group, on, partial(patching.require_sound, job), deadline)
                    patching.require_sound(job)
                    job.measurement.recipe = started.recipe
                    on.progress.update(group)
                    return started.edits
            except CannotEdit as error:
                patching.give_up(error, on)
                group[:] = self._fresh_jobs(self._leader)
        measure_group(group, on, deadline=deadline)
        return None

    def _confirm(self, group: list[Job]) -> None:
        tuning, run = self._tuning, self._on.progress.run
        if len(group) > 1:
            log.info("Confirming it in fresh rounds.")
        patch = self._measure_afresh(group)
        if any(job.measurement.status == "interrupted" for job in group):  # Every node was lost.
            return
        tuning.stage = "done"
        if len(group) == 1:
            return
        finalist, result = self._leader, run.results[1]
        found, problem = result.comparison, problem_of(group[1], finalist.changes, group[0].measurement)
        if found and found.verdict == "faster" and not problem:
            finalist.speedup, finalist.recipe = found.speedup, result.recipe
            if patch:
                patching.publish(patch, self._on)
            for setting in tuning.settings:
                if setting.outcome == "kept" and len(finalist.changes) == 1:
                    setting.speedup = found.speedup
            return
        if found and found.low and not problem:
            said = (
                f"Fresh rounds gave {found.speedup:.2f}x, with a 95% interval of {found.low:.2f} to {found.high:.2f}."
            )
            if found.unclear_because == "later_steps":
                said = f"The script's later steps differ from those that were timed. {found.note}"
            problem = "slower" if found.verdict == "slower" else "no_gain", said
        race.rule_out(finalist, {}, *problem or ("failed", "The fresh rounds gave no comparison with the baseline."))
        tuning.leader, tuning.finalist, run.patched = {}, finalist.changes, None
        conclude(tuning, self._tried)
        finalist.speedup = found.speedup if found else None
        folder = store.folder_of(run) / run.results.pop().folder
        with suppress(OSError):
            logs.append(folder.parent / LOG_FILE, (folder / store.LOG_FILE).read_bytes())
        shutil.rmtree(folder, ignore_errors=True)
        self._on.progress.update(group[:1])

    def _try_the_rest(self) -> None:
        """The time that the proof has left goes to the settings that are still untried. The answer stays."""
        tuning, had_their_try = self._tuning, list[Changes]()
        self._tick()
        while tuning.stage == "done" and (move := race.untried(tuning, self._tried, had_their_try)):
            kept = [each for each in tuning.settings if each.outcome == "kept"]
            finalists = [each for each in self._tried if each.changes in (tuning.leader, tuning.finalist)]
            figures: list[Setting | Tried] = [*kept, *finalists]
            proven = [(each, each.speedup) for each in figures]
            for member in move.members:
                self._rounds.try_again(member.changes, self._tried)
            self._take_round(move)
            had_their_try += [each.changes for each in move.members if each.blamed is not None]
            conclude(tuning, self._tried)
            for each, speedup in proven:
                each.speedup = speedup
            self._tick()
            if move.leader.blamed is not None:
                break


def _machine(site: Site) -> space.Cpu:
    cores = site.reserved_cores or site.call(host.usable_cores)
    return space.Cpu(cores, site.call(host.has_bf16), site.call(allocators.available))
