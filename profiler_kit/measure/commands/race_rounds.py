"""Take the rounds of `tune`'s race, in one running trial or in fresh ones, and record what each config showed."""

import math
import time
from contextlib import ExitStack
from functools import partial

from profiler_kit.analysis.comparison import log_step_ms, round_ratios
from profiler_kit.analysis.summary import blocks_of, summarize
from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.core.measurement import DATA, Measurement
from profiler_kit.core.search import Changes, Outcome, Starts, Tried, Tuning, differing, label, unswitched
from profiler_kit.measure.policies import budget, race, space
from profiler_kit.measure.policies.compare import quickest_start_s, starting_s
from profiler_kit.measure.schedule import held
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.progress import Measuring
from profiler_kit.measure.schedule.rounds import Rounds
from profiler_kit.measure.schedule.switching import SwitchedTrial, TurnFailed
from profiler_kit.measure.schedule.trials import LiveTrial
from profiler_kit.measure.subject import subject_of
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site
from profiler_kit.storage import store

LOG_FILE = "search.log"
WAITS_FOR_DATA = 0.02
GIVEN_UP = "Its trial was given up, to keep to --time."


class RaceRounds:
    def __init__(self, tuning: Tuning, baseline: Job, on: Measuring) -> None:
        self._tuning, self._baseline, self._on = tuning, baseline, on
        self.jobs: dict[str, Job] = {}
        self._running: SwitchedTrial | None = None
        tuning.running = None

    def job(self, changes: Changes) -> Job:
        if (key := _key(changes)) not in self.jobs:
            self.jobs[key] = job = self.new_job(changes, self._baseline.plan)
            job.log, job.needs = store.folder_of(self._on.progress.run) / LOG_FILE, self._baseline.needs
        return self.jobs[key]

    def new_job(self, changes: Changes, plan: Plan) -> Job:
        first = self._baseline
        config, known = first.config.with_settings(changes), first.measurement
        measurement = Measurement(
            config=known.config.with_settings(changes),
            plan=plan,
            label=f"{known.label} {label(changes)}" if changes else known.label,
            device_name=known.device_name,
            code=known.code,
        )
        job = Job(config, subject_of(config).source_like(first, config), measurement, first.device_memory_bytes)
        job.call, job.first_environment = first.call, first.first_environment
        job.warmup, job.supervises_reads, job.starts_alone = first.warmup, first.supervises_reads, first.starts_alone
        return job

    def time_baseline(self) -> Tried:
        """A script's trial is kept running, for the rounds that switch it."""
        free = self._on.sites.use(held.free_memory)
        job = self._baseline
        job.measurement.trials, job.inspected = [], False
        self._take_fresh([first := Tried(config=job.measurement.config)], 0, keeps=True)
        if cpu_s := job.needs.start_cpu_s:
            start_s, together = job.needs.start_s, held.most_together([job], free)
            self._tuning.starts = Starts(together, start_s, min(cpu_s, start_s), host.usable_cores())
        return first

    def find_switchable(self, site: Site) -> None:
        """Call it once the settings are chosen."""
        tuning, job = self._tuning, self._baseline
        is_torch = job.measurement.config.framework == DEFAULT_FRAMEWORK
        # A cluster lends a node for one round, and a script that has ended in its first has too few steps.
        for setting in tuning.settings if is_torch and not (site.node or job.measurement.facts.script_steps) else ():
            setting.is_switched = not setting.name.startswith(("arg.", "env.", "allocator", "compile"))
        if self._running:
            self._ask_what_switches({})
        elif any(each.is_switched for each in tuning.settings):
            self._start({}, site)

    def take(self, move: race.Race, number: int) -> None:
        now = time.monotonic()
        if move.is_switched:
            self._on.sites.use(partial(self._take_switched, move, number, now + max(move.limits_s)))
            return
        self.stop()
        self.job(move.leader.changes).deadline = None
        for each, limit_s in zip(move.members, move.limits_s, strict=True):
            self.job(each.changes).deadline = now + limit_s if each.changes else None
        # Learning it from their trials would cost a second start.
        if move.leader.waiting > WAITS_FOR_DATA and (move.leader.config.workers or self._baseline.loads_ahead):
            self.job(move.leader.changes).loads_ahead = "a loader"
        self._take_fresh([move.leader, *move.members], number)

    def try_again(self, changes: Changes, tried: list[Tried]) -> None:
        """Forget that any of these settings was given up."""
        for each in tried:
            if each.outcome == "out_of_time" and each.blamed and not differing(each.blamed, changes):
                each.blamed = each.message = None
                self.jobs.pop(_key(each.changes), None)

    def stop(self) -> None:
        """End the running trial, whose memory a fresh one may need."""
        if self._running:
            self._running.close()
        self._running = self._tuning.running = None

    def _take_fresh(self, members: list[Tried], number: int, *, keeps: bool = False) -> None:
        """The leader comes first."""
        jobs, timing_s = [self.job(each.changes) for each in members], budget.timing_s(self._tuning)
        rounds = Rounds(jobs, self._on, rough_s=4 * timing_s)
        rounds.keep = self._keep if keeps else None
        self._on.sites.use(partial(rounds.run_round, number, jobs, lambda: timing_s))
        for each, job in zip(members, jobs, strict=True):
            ratio = round_ratios(jobs[0].measurement, job.measurement).get(number)
            if problem := problem_of(job, each.changes, self._baseline.measurement):
                race.rule_out(each, {} if job is jobs[0] else members[0].changes, *problem)
                idle = _without_effect(job, each.changes, self._baseline.measurement)
                named = {x: value for x, value in each.changes.items() if x.partition(".")[0] in idle or x in idle}
                each.blamed = named or each.blamed
            elif ratio is not None:
                self._record(each, job.measurement, number, ratio)
            elif not jobs[0].failed:
                race.rule_out(each, members[0].changes, "failed", "No step of it could be held against the leader's.")

    def _record(self, each: Tried, measurement: Measurement, number: int, ratio: float) -> None:
        trial, summary = measurement.trials[-1], summarize(measurement)
        compile_s, each.waiting = summary.compile_s, space.share(summary, DATA)
        # The first trial under an allocator waits for the framework's import, and later ones are forked.
        once_s = max(0.0, quickest_start_s(measurement) - quickest_start_s(self._baseline.measurement))
        if len(measurement.trials) == 1 and compile_s and not measurement.facts.compiler.compile_cache_hits:
            each.compile_s = compile_s
            once_s += (1 - budget.CACHED) * compile_s * budget.has_compile_cache(measurement.config)
        each.config, each.recipe = measurement.config, measurement.recipe
        race.take_round(each, number, ratio, math.exp(log_step_ms(measurement, trial.blocks) or 0.0))
        each.starting_s, each.only_switched = starting_s(measurement) - once_s, False
        each.timed_s = sum(block.wall_s for block in trial.blocks)

    def _keep(self, live: LiveTrial, closing: ExitStack) -> None:
        self._running = SwitchedTrial(live.worker, closing, live.job.config, live.job.measurement)
        self._tuning.running = {}

    def _start(self, changes: Changes, site: Site) -> None:
        self.stop()
        held.drop(site)
        job, closing = self.job(changes), ExitStack()
        job.deadline = None
        self._on.progress.show_stage(None, f"warming up {job.measurement.label}")
        try:
            worker = held.ask_first(job, site, closing, job.start(), m.Started)[0]
        except WorkerFailed:
            closing.close()
            return self._never_switch()
        self._running = SwitchedTrial(worker, closing, job.config, self._baseline.measurement)
        self._tuning.running = changes
        self._ask_what_switches(changes)

    def _ask_what_switches(self, changes: Changes) -> None:
        assert self._running
        settings = [each for each in self._tuning.settings if each.is_switched]
        configs = [self._baseline.config.with_settings(changes | {each.name: each.value}) for each in settings]
        try:
            for setting, answer in zip(settings, self._running.can_switch(configs), strict=True):
                setting.is_switched = answer
        except WorkerFailed:
            self._never_switch()

    def _never_switch(self, changes: Changes | None = None) -> None:
        """Leave these settings to fresh trials, or all."""
        self.stop()
        for each in self._tuning.settings:
            each.is_switched &= bool(changes) and (each.name, each.value) not in (changes or {}).items()

    def _take_switched(self, move: race.Race, number: int, deadline: float, site: Site) -> None:
        tuning, leader, members = self._tuning, move.leader, [move.leader, *move.members]
        if tuning.running != (fixed := unswitched(leader.changes, tuning)):
            self._start(fixed, site)
        if not (running := self._running) or any(unswitched(each.changes, tuning) != fixed for each in members):
            return  # The policy chooses again, with what is now known.
        configs, started = [self._baseline.config.with_settings(each.changes) for each in members], time.monotonic()
        show = partial(self._on.progress.show_stage, number, "timing")
        try:
            found = running.take_round(configs, budget.turn_s(tuning), deadline, show)
        except TurnFailed as error:
            self.stop()
            if error.failure.ended_after is None:
                self._blame(error, {repr(x): each for x, each in zip(configs, members, strict=True)}, leader)
            elif not running.rounds:
                self._never_switch()  # The script is too short for even one round.
            return
        finally:
            tuning.switching_s += time.monotonic() - started
        for each, (step_ms, waiting, wall_s) in zip(members, found, strict=True):
            if not each.timed_s:
                each.starting_s, each.timed_s, each.only_switched = leader.starting_s, leader.timed_s, True
            race.take_round(each, number, math.log(found[0].step_ms / step_ms), step_ms)
            each.waiting, each.turns_s = waiting, 2 * wall_s

    def _blame(self, error: TurnFailed, members: dict[str, Tried], leader: Tried) -> None:
        """A config fails by its own steps. Where the switching may be the cause, a fresh trial has to tell."""
        now, failure = members[repr(error.now)], error.failure
        own = differing(now.changes, leader.changes)
        if own and failure.status == "timeout":
            race.rule_out(now, leader.changes, "out_of_time", GIVEN_UP)
        elif "precision" in own and error.at == "loss":
            race.rule_out(now, leader.changes, "numerics_differ", failure.message)
        elif len(own) == 1 and error.at == "steps" and failure.status != "out_of_memory":
            race.rule_out(now, leader.changes, "failed", failure.message)
        else:
            before = differing(error.before.settings(), error.now.settings())
            suspects = own or before | differing(error.now.settings(), error.before.settings())
            is_known = any(x.is_switched and (x.name, x.value) in suspects.items() for x in self._tuning.settings)
            self._never_switch(suspects if is_known else None)


def _key(changes: Changes) -> str:
    return repr(sorted(changes.items()))


def is_late(job: Job) -> bool:
    return job.deadline is not None and time.monotonic() >= job.deadline


def _without_effect(job: Job, changes: Changes, baseline: Measurement) -> dict[str, str | None]:
    """The reason, for each of the changed settings that did not take effect."""
    names = {*changes, *(name.partition(".")[0] for name in changes)}
    # A script that overrides the baseline's value has not been compared with that value either.
    seen = job.measurement.observations + (baseline.observations if traits_of(job.config).may_override_settings else [])
    return {x.subject: x.reason for x in seen if x.kind == "setting_had_no_effect" and x.subject in names}


def problem_of(job: Job, changes: Changes, baseline: Measurement) -> tuple[Outcome, str | None] | None:
    """Why a config that has had its trial cannot be the winner."""
    measurement = job.measurement
    unread = [x.reason for x in measurement.observations if (x.kind, x.subject) == ("not_inspected", "read_back")]
    if (measurement.status == "timeout" or unread) and is_late(job):
        return "out_of_time", GIVEN_UP
    if job.failed:
        return "unsupported" if measurement.status == "unsupported" else "failed", measurement.message
    for reason in _without_effect(job, changes, baseline).values():
        return "unsupported", reason
    if unread and changes and changes != {"allocator": measurement.environment.get("allocator")}:
        return "failed", f"Whether it took effect could not be read back: {unread[0]}"
    if _is_finite(baseline) and not _is_finite(measurement):
        return "numerics_differ", "Its loss became NaN or infinite."
    return None


def _is_finite(measurement: Measurement) -> bool:
    return all(block.finite for block in blocks_of(measurement))
