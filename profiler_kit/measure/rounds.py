"""Measure a baseline and its candidates in rounds, each with fresh processes."""

import itertools
import logging
import time
from collections.abc import Iterator
from functools import partial

from profiler_kit.analysis import intervals
from profiler_kit.analysis.comparison import compare_group, round_ratios, sittings_of
from profiler_kit.analysis.findings import diagnose
from profiler_kit.analysis.summary import blocks_of, counted_steps, summarize
from profiler_kit.core import messages as m
from profiler_kit.core.config import MIN_ROUNDS
from profiler_kit.core.finding import Finding
from profiler_kit.core.result import Numerics, Run, Trial
from profiler_kit.measure import turns
from profiler_kit.measure.jobs import Job
from profiler_kit.measure.neighbours import Neighbours
from profiler_kit.measure.processes import WorkerFailed
from profiler_kit.measure.progress import Progress
from profiler_kit.measure.sites import NoSiteLeft, Site, SiteLost, Sites
from profiler_kit.measure.sitting import Crowded, Sitting
from profiler_kit.storage import store

ROUNDS_IN_BUDGET = 10
"""A round takes this share of the budget. The five that every config gets leave half of it to spare."""

MAX_COMPANY = 7
"""Candidates that sit with the baseline at once. With more, a turn is far from the one it is paired with."""

CONCURRENT = Finding(
    "concurrent_run",
    "Another profkit run was measuring on this machine at the same time, and each may have slowed the other. "
    "Run them one after the other.",
)

log = logging.getLogger(__name__)


class _LoadsAhead(Exception):
    """A loader would work ahead during the others' turns: it would slow them, and its own waits would vanish."""


class Rounds:
    def __init__(
        self,
        run: Run,
        group: list[Job],
        sites: Sites,
        sittings: Iterator[int],
        progress: Progress,
        neighbours: Neighbours | None,
    ) -> None:
        self._run, self._group, self._sites, self._progress = run, group, sites, progress
        self._plan = group[0].plan
        self._company = MAX_COMPANY
        self._apart: set[Job] = set()
        self._neighbours = neighbours
        # A run that is resumed takes its last round again, which may have been cut short.
        taken = {trial.round for job in group for trial in job.result.trials}
        self._first_round = max(0, next(round_ for round_ in itertools.count() if round_ not in taken) - 1)
        self._inspected = set(group) if self._first_round else set()
        self._sittings = sittings
        self._alone = False
        self._budget_s = self._plan.time_s / (self._plan.rounds or ROUNDS_IN_BUDGET)

    @property
    def _alive(self) -> list[Job]:
        return [job for job in self._group if not job.failed]

    def measure(self) -> None:
        try:
            start = self._first_round
            if start == 0:
                self._take(0)
                self._check_numerics()
                self._announce_the_rest()
            # These depend on no result, so a cluster takes them side by side.
            certain = range(max(start, 1), self._plan.rounds or (MIN_ROUNDS if len(self._alive) > 1 else 1))
            self._sites.each(self._take, certain)
            for round_ in itertools.count(max(start, certain.stop)):
                if not self._take(round_):
                    break
            for job in self._alive:
                job.result.status, job.result.message = "ok", None
            self._note_limits()
        except NoSiteLeft:
            for job in self._alive:
                job.result.message = f"Every reserved node was lost. `profkit run --resume {self._run.id}` goes on."
        finally:
            self._summarize()
            self._progress.keep()

    def _take(self, round_: int) -> bool:
        if members := self._members(round_):
            self._sites.use(partial(self._round, round_, members))
        return bool(members)

    def _members(self, round_: int) -> list[Job]:
        alive, plan = self._alive, self._plan
        if round_ < (plan.rounds or (MIN_ROUNDS if len(alive) > 1 else 1)):
            return alive
        if plan.rounds or plan.steps or len(alive) < 2:
            return []
        sittings = sittings_of(alive[0].result)
        ratios = {job: list(round_ratios(alive[0].result, job.result, sittings).values()) for job in alive[1:]}
        found = {job: intervals.paired(ratios[job], len(ratios)) for job in ratios if ratios[job]}
        members = [alive[0], *intervals.widest(found, plan.tolerance)]
        # Where starting is costly, as with a compiler, spare budget goes into fewer and longer rounds.
        left_s = (plan.time_s * len(alive) - self._spent_s(alive)) / len(members)
        starting_s = sum(map(_starting_s, members)) / len(members)
        shortest_s = max(plan.time_s / ROUNDS_IN_BUDGET, turns.MIN_STEPS * max(map(_step_s, members)))
        self._budget_s = min(left_s, max(plan.time_s / ROUNDS_IN_BUDGET, starting_s))
        return members if len(members) > 1 and left_s > shortest_s / 2 and round_ < 4 * ROUNDS_IN_BUDGET else []

    def _round(self, round_: int, members: list[Job], site: Site) -> None:
        waiting, numbers = dict.fromkeys(members), []
        try:
            while any(not job.failed for job in waiting):
                baseline = next(job for job in self._group if not job.failed)
                candidates = (job for job in waiting if job is not baseline and not job.failed)
                first, together = itertools.tee(candidates)
                company = list(itertools.islice((job for job in together if job not in self._apart), self._company))
                company = company or list(itertools.islice(first, 1))
                numbers.append(next(self._sittings))
                if self._meet(baseline, company, round_, numbers[-1], site):
                    for job in (baseline, *company):
                        waiting.pop(job, None)
        except SiteLost:
            _forget(self._group, numbers)
            raise

    def _meet(self, baseline: Job, company: list[Job], round_: int, number: int, site: Site) -> bool:
        """False if they turn out not to go together, and must be seated anew."""
        jobs = turns.order([baseline, *company], round_)
        try:
            for together in [[job] for job in jobs] if self._alone or self._apart.intersection(company) else [jobs]:
                self._sit(together, round_, number, site)
        except Crowded as crowded:
            _forget(jobs, [number])
            self._make_room(company, crowded.suspect, site)
        except _LoadsAhead:
            _forget(jobs, [number])
            self._alone = True
            self._note("The configs ran one after the other in each round: a loader would work ahead during turns.")
        else:
            return True
        return False

    def _sit(self, jobs: list[Job], round_: int, number: int, site: Site) -> None:
        plan = self._plan
        where = f"round {round_ + 1}: " if plan.rounds or len(self._group) > 1 else ""
        self._has_neighbours()
        with Sitting(site, round_, number, where) as sitting:
            for job in jobs:
                sitting.seat(job, self._refuse_bad_usage)
                if job.has_loader and len(jobs) > 1:
                    raise _LoadsAhead
            single = not plan.rounds and round_ == 0 and len(jobs) == 1 and len(self._alive) == 1
            budget_s = plan.time_s if single else self._budget_s
            sitting.take_turns(
                budget_s, plan.steps, max(turns.MIN_STEPS, int(turns.MAX_STEPS * budget_s / plan.time_s))
            )
            shared = self._has_neighbours()
            for seat in sitting.seats:
                _refuse_untrained(seat.job, seat.trial)
                seat.job.result.observed += [CONCURRENT] * (shared and CONCURRENT not in seat.job.result.observed)
            self._progress.keep(self._summarize)
            # In the first round, so that a run that is cut short still has its traces.
            for seat in sitting.seats:
                if seat.job not in self._inspected and not seat.job.failed:
                    summarize(seat.job.result)
                    sitting.inspect(seat, store.folder_of(self._run))
                    self._inspected.add(seat.job)

    def _has_neighbours(self) -> bool:
        return bool(self._neighbours and self._neighbours.seen())

    def _refuse_bad_usage(self, error: WorkerFailed) -> None:
        """Some mistakes show only once the model is built. With other configs to measure, they are a row."""
        if len({(result.config.model, repr(result.config.args)) for result in self._run.results}) == 1 and not any(
            blocks_of(result) for result in self._run.results
        ):
            error.raise_if_bad_usage()

    def _make_room(self, company: list[Job], suspect: Job | None, site: Site) -> None:
        if suspect:
            # A config is out of memory only if it fails alone.
            try:
                with suspect.worker(site) as worker:
                    worker.ask(m.Start(suspect.source, suspect.config, 3, self._plan.memory_limit_bytes), m.Ready)
            except WorkerFailed as error:
                suspect.fail(error.failure)
                return
        if len(company) > 1:
            self._company = 1
            self._note("The configs do not fit in memory together, so each took turns with the baseline alone.")
        else:
            self._apart.update(company)
            company[0].result.observed.append(
                Finding(
                    "back_to_back",
                    "This config and the baseline do not fit in memory together, so they ran one after the other "
                    "in each round. Drift in the machine widens its interval.",
                )
            )

    def _check_numerics(self) -> None:
        if len(self._group) < 2 or not self._plan.numerics:
            return
        variants = [job for job in self._alive if not job.config.is_reference]
        self._sites.each(lambda job: self._sites.use(partial(_check_numerics, job)), variants)

    def _announce_the_rest(self) -> None:
        alive, plan = self._alive, self._plan
        if len(alive) < 2:
            return
        rounds = (plan.rounds or MIN_ROUNDS) - 1
        # A compiled trial starts much faster from the cache than it did cold.
        starting_s = sum(_starting_s(job) / (4 if job.result.compile_s else 1) for job in alive)
        least_s = rounds * (starting_s + self._spent_s(alive))
        spare_s = 0 if plan.rounds or plan.steps else plan.time_s * len(alive) - MIN_ROUNDS * self._spent_s(alive)
        until = time.strftime("%H:%M:%S", time.localtime(time.time() + least_s + 1.3 * max(0, spare_s)))
        log.info("First round done; the rest should end by about %s.", until)

    def _note_limits(self) -> None:
        alive, plan = self._alive, self._plan
        if alive and self._group[0].failed:
            self._note(f"The baseline, {self._group[0].result.label}, failed; {alive[0].result.label} stands in.")
        spent_s = self._spent_s(alive)
        if len(alive) > 1 and not (plan.steps or plan.rounds) and spent_s > 1.25 * plan.time_s * len(alive):
            self._note(
                f"A comparison needs {MIN_ROUNDS} rounds of {turns.MIN_STEPS} steps. That took "
                f"{spent_s / len(alive):.3g} s a config, over the --time of {plan.time_s:g} s."
            )

    def _note(self, text: str) -> None:
        if text not in self._run.notes:
            self._run.notes.append(text)

    def _spent_s(self, jobs: list[Job]) -> float:
        return sum(block.wall_s for job in jobs for block in blocks_of(job.result))

    def _summarize(self) -> None:
        run, members = self._run, [job.index for job in self._group]
        for job in self._group:
            summarize(job.result)
            job.result.findings = diagnose(job.result, run.environment["logical_cores"])
        best = compare_group(run.results, members)
        run.best = [other for other in run.best if other.baseline not in members] + ([best] if best else [])


def _forget(jobs: list[Job], sittings: list[int]) -> None:
    for job in jobs:
        job.result.trials = [trial for trial in job.result.trials if trial.sitting not in sittings]


def _check_numerics(job: Job, site: Site) -> None:
    log.debug("checking the numerics of %s", job.result.label)
    try:
        with job.worker(site) as worker:
            job.result.numerics = worker.ask(m.CheckNumerics(job.source, job.config), m.Checked).numerics
    except WorkerFailed as error:
        lead = "" if error.failure.status == "unsupported" else "It failed to run: "
        job.result.numerics = Numerics(ok=None, message=job.scrub(f"{lead}{error}"))


def _refuse_untrained(job: Job, latest: Trial) -> None:
    result = job.result
    if not counted_steps(result, latest.blocks) and not counted_steps(result):
        finite = all(block.finite for block in blocks_of(result))
        reason = "the gradient scaler skipped every update" if finite else "the loss is not finite"
        job.fail(m.Failed("error", f"No step can be counted: {reason}."))


def _step_s(job: Job) -> float:
    return job.result.trials[-1].warm_up.step_ms / 1000


def _starting_s(job: Job) -> float:
    trial = job.result.trials[-1]
    warm_up = trial.warm_up
    return trial.start_s + trial.build_s + (warm_up.first_step_ms + warm_up.steps * warm_up.step_ms) / 1000
