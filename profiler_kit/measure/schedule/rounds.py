"""Run one round: a fresh trial of each config, with as many of them alive together as can be."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from msgspec import structs

from profiler_kit.analysis.summary import blocks_of, counted_steps
from profiler_kit.core import messages as m
from profiler_kit.core.measurement import Observation
from profiler_kit.measure.policies.compare import least_rounds, quickest_start_s, starting_s
from profiler_kit.measure.policies.long_trial import long_trial
from profiler_kit.measure.schedule import held, samples, turns
from profiler_kit.measure.schedule.inspection import count_more_steps, inspect
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.long_trials import LongTrials
from profiler_kit.measure.schedule.progress import Measuring
from profiler_kit.measure.schedule.trials import DoNotFit, FailedBesideOthers, LiveTrial, StartAgain, Trials
from profiler_kit.measure.subject import subject_of
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site, SiteLost
from profiler_kit.storage import store

MAX_AT_ONCE = 7
"""Candidates that are measured beside the baseline at once. With more, a turn is far from the one it is paired with."""

Budget = Callable[[], float]
"""How long to time each config. It is asked anew after a config fails, which may leave the rest more."""


class _LoadsAhead(Exception):
    """A loader would work ahead during the others' turns: it would slow them, and its own waits would vanish."""


class Rounds:
    """Remembers from round to round which configs of a group cannot be alive together."""

    def __init__(self, group: list[Job], on: Measuring, rough_s: float | None = None) -> None:
        """With `rough_s`, each config has that time in all, and the rounds only choose: they are no run's results."""
        self._group, self._on, self._is_rough = group, on, rough_s is not None
        subject, plan = subject_of(group[0].config), group[0].plan
        self._turns = subject.turns(group, rough_s or plan.time_s)
        left_out = {"power", "trace", "memory"} if self._is_rough else set() if plan.trace else {"trace"}
        self._inspections = subject.inspections - left_out
        self._at_once = MAX_AT_ONCE
        self._one_at_a_time = False
        self._long_trials: LongTrials | None = None
        self._start_together = self._are_held = False
        self.keep: Callable[[LiveTrial, ExitStack], object] | None = None
        """Takes over a trial that could go on after its round, with what ends it."""

    def starting_s(self, members: list[Job]) -> float:
        """What their next round should take before its timed steps."""
        starts = [quickest_start_s(job.measurement) for job in members]
        together_s = 0.0 if self._are_held else max(starts) if self._start_together else sum(starts)
        return sum(starting_s(job.measurement) for job in members) - sum(starts) + together_s

    def run_round(self, round_: int, members: list[Job], budget: Budget, site: Site) -> None:
        waiting, sittings = dict.fromkeys(members), []
        if not self._is_rough:
            planned = long_trial([job.measurement for job in members], round_, budget())
            self._long_trials = planned and LongTrials(planned)
        try:
            while any(not job.failed for job in waiting):
                baseline = next(job for job in self._group if not job.failed)
                first, rest = itertools.tee(job for job in waiting if job is not baseline and not job.failed)
                candidates = list(itertools.islice((job for job in rest if not job.runs_apart), self._at_once))
                jobs = [baseline, *(candidates or itertools.islice(first, 1))]
                sittings.append(next(self._on.sittings))
                if self._pair(jobs, round_, sittings[-1], budget, site):
                    for job in jobs:
                        waiting.pop(job, None)
        except SiteLost:
            _forget(self._group, sittings)
            raise

    def _pair(self, jobs: list[Job], round_: int, sitting: int, budget: Budget, site: Site) -> bool:
        """Measure a baseline with some candidates. False if they turn out not to go together."""
        ordered, apart = turns.order(jobs, round_), self._one_at_a_time or any(job.runs_apart for job in jobs[1:])
        for job in jobs[1:]:
            if job.runs_apart and Observation("back_to_back") not in job.measurement.observations:
                job.measurement.observations.append(Observation("back_to_back"))
        if len(jobs) > 1:
            self._start_ahead(ordered, round_, site)
        try:
            if not apart and len(jobs) > 1:  # What is known beforehand need not cost a start.
                _refuse_loaders(jobs, {job.config.workers for job in jobs} - {None})
            for together in [[job] for job in ordered] if apart else [ordered]:
                self._time(together, round_, sitting, budget, site)
            self._are_held = all(held.is_held(job, site) for job in jobs)
            return True
        except DoNotFit:
            held.give_up(jobs, site)
            _forget(jobs, [sitting])
            self._make_room(jobs[1:])
        except FailedBesideOthers as error:
            held.give_up(jobs, site)
            _forget(jobs, [sitting])
            self._try_alone(error, jobs[1:], site)
        except StartAgain:
            _forget(jobs, [sitting])
        except _LoadsAhead as what:
            _forget(jobs, [sitting])
            self._one_at_a_time = True
            self._note(
                f"The configs ran one after the other in each round, since {what} would go on loading while its own "
                "config was paused. That widens the intervals."
            )
        return False

    def _start_ahead(self, jobs: list[Job], round_: int, site: Site) -> None:
        """With those of the later rounds that are certain, if they are of the same configs."""
        is_whole = len(jobs) == len(self._group) and not self._is_rough
        later = least_rounds([job.measurement for job in jobs]) - round_ - 1 if is_whole else 0
        now: held.Wanted = [(job, job.start()) for job in jobs]
        if all(job.needs.start_cpu_s for job in jobs) and not self._are_held:
            self._on.progress.show_stage(None, "starting trials")
        held.start_together(site, now, now * later)
        self._start_together = all(held.is_held(job, site) for job in jobs)

    def _time(self, jobs: list[Job], round_: int, sitting: int, budget: Budget, site: Site) -> None:
        progress, budget_s = self._on.progress, budget()
        show = partial(progress.show_stage, round_ if jobs[0].plan.rounds or len(self._group) > 1 else None)
        self._has_neighbours()  # From here on, one that comes and goes counts too.
        with ExitStack() as workers:
            trials = Trials(site, workers, round_, sitting, show)
            for index, job in enumerate(jobs):
                trials.check_room(jobs[index:])
                trials.start(job, self._on_failed_start, self._turns.least_warmup())
                self._note_started(job)
                if len(jobs) > 1:
                    _refuse_loaders([job], {x.job.measurement.facts.loader.num_workers or 0 for x in trials.live})
            trials.check_room([])
            with trials.sampling_stacks():
                if trials.live:
                    trials.take_turns(self._turns.cycles(trials.live, round_, budget_s))
                if self._long_trials:
                    self._long_trials.run_on(trials, show)
            shared = self._has_neighbours()
            for live in trials.live:
                _refuse_untrained(live)
                if shared:
                    live.job.measurement.observations.append(Observation("concurrent_run"))
            if self.keep and not self._inspections and trials.live and not trials.live[0].has_ended:
                self.keep(trials.live[0], workers.pop_all())
                return
            if not self._is_rough:
                progress.save(self._group)
            # In the first round, so that a run that is cut short still has its traces.
            for live in trials.live:
                if not (self._is_rough or live.job.failed):
                    count_more_steps(live)
                if not (live.job.inspected or live.job.failed):
                    folder = store.folder_of(progress.run)
                    inspect(live, self._inspections, self._turns.solo_block_s, site, folder, show)
                    live.job.inspected = True

    def _note(self, text: str) -> None:
        if not self._is_rough:
            self._on.progress.note(text)

    def _note_started(self, job: Job) -> None:
        if not (started := job.started):
            return
        self._on.progress.run.environment |= started.versions
        for remark in started.remarks:
            self._note(remark)
        # Beside another count, the script's own is one of the values to compare. Beside `as-is` it is no change.
        left_alone = [name for name in started.unchanged if any(getattr(x.config, name) is None for x in self._group)]
        reasons = [Observation("setting_had_no_effect", name, started.unchanged[name]) for name in left_alone]
        samples.add_effects(job.measurement, reasons)

    def _has_neighbours(self) -> bool:
        return bool(self._on.neighbours and self._on.neighbours.seen())

    def _on_failed_start(self, error: WorkerFailed) -> None:
        if error.failure.only_ran_models and not all(job.config.inference for job in self._group):
            for job in self._group:
                job.config = structs.replace(job.config, inference=True)
            raise StartAgain
        self._refuse_bad_usage(error)

    def _refuse_bad_usage(self, error: WorkerFailed) -> None:
        """Some mistakes show only once the model is built. With other configs to measure, they are a row."""
        results = self._on.progress.run.results
        timed = any(map(blocks_of, results)) or any(blocks_of(job.measurement) for job in self._group)
        if not timed and len({(result.config.model, repr(result.config.args)) for result in results}) == 1:
            error.raise_if_bad_usage()

    def _try_alone(self, beside: FailedBesideOthers, candidates: list[Job], site: Site) -> None:
        """A config has failed only if it fails alone."""
        try:
            with beside.job.worker(site) as worker:
                worker.ask(beside.job.start(), m.Started)
                if beside.steps:
                    worker.ask(m.Time(beside.steps), m.Timed)
        except WorkerFailed as error:
            if error.failure.ended_after is None or error.failure.ended_after == beside.failure.ended_after:
                return beside.job.fail(beside.failure if error.failure.ended_after is not None else error.failure)
        if beside.failure.status == "out_of_memory":
            return self._make_room(candidates)
        for job in candidates:
            job.runs_apart = True
        self._note(f"{beside.job.measurement.label} ran alone, but not beside another trial: {beside.failure.message}")

    def _make_room(self, candidates: list[Job]) -> None:
        if len(candidates) > 1:
            self._at_once = 1
            self._note("The device cannot hold all configs together, so each was measured with the baseline alone.")
        else:
            candidates[0].runs_apart = True


def _refuse_loaders(jobs: list[Job], worker_counts: set[int | None]) -> None:
    """Loaders with other numbers of workers would take unequal shares of each other's turns."""
    what = next((job.loads_ahead for job in jobs if job.loads_ahead), None)
    if what or len(worker_counts) > 1:
        raise _LoadsAhead(what or "a loader")


def _forget(jobs: list[Job], sittings: list[int]) -> None:
    for job in jobs:
        job.measurement.trials = [trial for trial in job.measurement.trials if trial.sitting not in sittings]


def _refuse_untrained(live: LiveTrial) -> None:
    measurement = live.job.measurement
    if not counted_steps(measurement, live.trial.blocks) and not counted_steps(measurement):
        finite = all(block.finite for block in blocks_of(measurement))
        reason = "the gradient scaler skipped every update" if finite else "the loss is not finite"
        if not blocks_of(measurement):
            reason = "the script ended right after its warm-up. Give it more data or more epochs"
        live.job.fail(m.Failed("error", f"No step can be counted: {reason}."))
