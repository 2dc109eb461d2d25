"""Measure a baseline and its candidates in rounds, each with fresh processes."""

import itertools
import logging
import time
from collections.abc import Callable

from profiler_kit import messages as m
from profiler_kit import store
from profiler_kit.analysis import intervals
from profiler_kit.analysis.comparison import compare_group, round_ratios
from profiler_kit.analysis.findings import diagnose
from profiler_kit.analysis.summary import blocks_of, counted_steps, summarize
from profiler_kit.config import MIN_ROUNDS
from profiler_kit.finding import Finding
from profiler_kit.records import Numerics, Run
from profiler_kit.running import turns
from profiler_kit.running.jobs import Job
from profiler_kit.running.neighbours import Neighbours
from profiler_kit.running.processes import Launchers, WorkerFailed
from profiler_kit.running.sitting import Crowded, Sitting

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


class Rounds:
    def __init__(
        self, run: Run, group: list[Job], launchers: Launchers, save: Callable[[], None], neighbours: Neighbours
    ) -> None:
        self._run, self._group, self._launchers, self._save = run, group, launchers, save
        self._plan = group[0].plan
        self._company = MAX_COMPANY
        self._apart: set[Job] = set()
        self._neighbours = neighbours
        # A run that is resumed takes its last round again, which may have been cut short.
        self._first_round = max((trial.round for job in group for trial in job.result.trials), default=0)
        self._inspected = set(group) if self._first_round else set()
        self._sittings = itertools.count(1 + max((t.sitting for r in run.results for t in r.trials), default=0))
        self._budget_s = self._plan.time_s / (self._plan.rounds or ROUNDS_IN_BUDGET)

    @property
    def _alive(self) -> list[Job]:
        return [job for job in self._group if not job.failed]

    def measure(self) -> None:
        try:
            for round_ in itertools.count(self._first_round):
                if not (members := self._members(round_)):
                    break
                self._round(round_, members)
                if round_ == 0:
                    self._check_numerics()
                    self._announce_the_rest()
            for job in self._alive:
                job.result.status = "ok"
            self._note_limits()
        finally:
            self._summarize()

    def _members(self, round_: int) -> list[Job]:
        alive, plan = self._alive, self._plan
        if round_ < (plan.rounds or (MIN_ROUNDS if len(alive) > 1 else 1)):
            return alive
        if plan.rounds or plan.steps or len(alive) < 2:
            return []
        ratios = {job: list(round_ratios(alive[0].result, job.result).values()) for job in alive[1:]}
        found = {job: intervals.paired(ratios[job], len(ratios)) for job in ratios if ratios[job]}
        members = [alive[0], *intervals.widest(found, plan.tolerance)]
        # Where starting is costly, as with a compiler, spare budget goes into fewer and longer rounds.
        left_s = (plan.time_s * len(alive) - self._spent_s(alive)) / len(members)
        starting_s = sum(map(_starting_s, members)) / len(members)
        shortest_s = max(plan.time_s / ROUNDS_IN_BUDGET, turns.MIN_STEPS * max(map(_step_s, members)))
        self._budget_s = min(left_s, max(plan.time_s / ROUNDS_IN_BUDGET, starting_s))
        return members if len(members) > 1 and left_s > shortest_s / 2 and round_ < 4 * ROUNDS_IN_BUDGET else []

    def _round(self, round_: int, members: list[Job]) -> None:
        waiting = list(members)
        while waiting := [job for job in waiting if not job.failed]:
            baseline = self._alive[0]
            candidates = [job for job in waiting if job is not baseline]
            company = [job for job in candidates if job not in self._apart][: self._company] or candidates[:1]
            jobs = turns.order([baseline, *company], round_)
            number = next(self._sittings)
            try:
                for together in [[job] for job in jobs] if self._apart.intersection(company) else [jobs]:
                    self._sit(together, round_, number)
            except Crowded as crowded:
                self._make_room(company, crowded.suspect)
            else:
                waiting = [job for job in waiting if job not in jobs]

    def _sit(self, jobs: list[Job], round_: int, number: int) -> None:
        plan = self._plan
        where = f"round {round_ + 1}: " if plan.rounds or len(self._group) > 1 else ""
        self._neighbours.seen()
        with Sitting(self._launchers, round_, number, where) as sitting:
            for job in jobs:
                sitting.seat(job, self._refuse_bad_usage)
            single = len(self._alive) == 1 and not plan.rounds and round_ == 0
            budget_s = plan.time_s if single else self._budget_s
            sitting.take_turns(
                budget_s, plan.steps, max(turns.MIN_STEPS, int(turns.MAX_STEPS * budget_s / plan.time_s))
            )
            shared = self._neighbours.seen()
            for seat in sitting.seats:
                _refuse_untrained(seat.job)
                seat.job.result.observed += [CONCURRENT] * (shared and CONCURRENT not in seat.job.result.observed)
            self._summarize()
            # In the first round, so that a run that is cut short still has its traces.
            for seat in sitting.seats:
                if seat.job not in self._inspected and not seat.job.failed:
                    self._inspected.add(seat.job)
                    sitting.inspect(seat, store.folder_of(self._run))

    def _refuse_bad_usage(self, error: WorkerFailed) -> None:
        """Some mistakes show only once the model is built. With other configs to measure, they are a row."""
        if len({(result.config.model, repr(result.config.args)) for result in self._run.results}) == 1 and not any(
            blocks_of(result) for result in self._run.results
        ):
            error.raise_if_bad_usage()

    def _make_room(self, company: list[Job], suspect: Job | None) -> None:
        if suspect:
            # A config is out of memory only if it fails alone.
            try:
                with suspect.worker(self._launchers) as worker:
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
        for job in self._alive:
            if job.config.is_reference:
                continue
            log.debug("checking the numerics of %s", job.result.label)
            try:
                with job.worker(self._launchers) as worker:
                    job.result.numerics = worker.ask(m.CheckNumerics(job.source, job.config), m.Checked).numerics
            except WorkerFailed as error:
                lead = "" if error.failure.status == "unsupported" else "It failed to run: "
                job.result.numerics = Numerics(ok=None, message=job.scrub(f"{lead}{error}"))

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
        self._save()


def _refuse_untrained(job: Job) -> None:
    result = job.result
    if not counted_steps(result):
        finite = all(block.finite for block in blocks_of(result))
        reason = "the gradient scaler skipped every update" if finite else "the loss is not finite"
        job.fail(m.Failed("error", f"No step can be counted: {reason}."))


def _step_s(job: Job) -> float:
    return job.result.trials[-1].warm_up.step_ms / 1000


def _starting_s(job: Job) -> float:
    trial = job.result.trials[-1]
    warm_up = trial.warm_up
    return trial.start_s + trial.build_s + (warm_up.first_step_ms + warm_up.steps * warm_up.step_ms) / 1000
