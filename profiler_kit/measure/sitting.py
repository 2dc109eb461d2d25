"""A sitting: trials that are alive together and take turns, with only one computing at a time."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from profiler_kit.analysis.summary import ENERGY_MIN_WINDOW_S
from profiler_kit.core import messages as m
from profiler_kit.core.finding import Finding
from profiler_kit.core.result import WHOLE_STEP, Trial
from profiler_kit.measure import turns
from profiler_kit.measure.jobs import Job
from profiler_kit.measure.processes import WorkerFailed
from profiler_kit.measure.sites import Site, Worker
from profiler_kit.storage import store

GPU_SHARE = 0.8
"""On a fuller card, the search for kernels starts to pass over the fast ones that need room."""

log = logging.getLogger(__name__)


class Crowded(Exception):
    """These trials do not fit in memory together. `suspect` ran out, and may not fit alone either."""

    def __init__(self, suspect: Job | None = None) -> None:
        self.suspect = suspect


@dataclass(eq=False)
class Seat:
    job: Job
    worker: Worker
    trial: Trial
    step_ms: float
    steps: int = 0


class Sitting:
    def __init__(self, site: Site, round_: int, number: int, where: str) -> None:
        self._site = site
        self._round, self._number, self._where = round_, number, where
        self._workers = ExitStack()
        self.seats: list[Seat] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._workers.close()

    def seat(self, job: Job, on_failure: Callable[[WorkerFailed], None]) -> None:
        """Start a fresh process, build the model in it and warm it up."""
        on_cpu = job.config.device == "cpu"
        guess = job.needs_bytes or max((seat.job.needs_bytes for seat in self.seats), default=0)
        if self.seats and on_cpu and self._site.free_memory_bytes() < 1.2 * guess:
            raise Crowded
        log.debug(
            "%s%s %s", self._where, "warming up" if job.config.compile == "off" else "compiling", job.result.label
        )
        asked_at, worker = time.time(), None
        try:
            worker = self._workers.enter_context(job.worker(self._site))
            ready = worker.ask(m.Start(job.source, job.config, job.plan.warmup, job.plan.memory_limit_bytes), m.Ready)
        except WorkerFailed as error:
            if worker:
                worker.close()
            on_failure(error)
            self._fail(job, error, alone=not self.seats)
            return
        result = job.result
        result.parameters, result.input_shapes, result.recipe = ready.parameters, ready.input_shapes, ready.recipe
        result.samples_per_step, result.tokens_per_step = ready.samples_per_step, ready.tokens_per_step
        trial = Trial(
            round=self._round,
            sitting=self._number,
            start_s=ready.built_at - asked_at - ready.build_s,
            build_s=ready.build_s,
            warm_up=ready.warm_up,
            node=self._site.node,
        )
        result.trials.append(trial)
        if ready.loader is not None:
            job.has_loader = True
            result.applied |= ready.loader
        needs = ready.memory.reserved_bytes or job.config.ranks * ready.memory.rss_bytes
        job.needs_bytes = max(job.needs_bytes, needs)
        self.seats.append(Seat(job, worker, trial, ready.warm_up.step_ms))
        room = job.plan.memory_limit_bytes or GPU_SHARE * (job.device_memory_bytes or float("inf"))
        sharing = [seat.job.needs_bytes for seat in self.seats if seat.job.config.device == job.config.device]
        if len(sharing) > 1 and sum(sharing) > room:
            raise Crowded

    def take_turns(self, budget_s: float, steps: int | None, max_steps: int) -> None:
        """Time `steps` steps of each trial, or else about `budget_s` of each."""
        for seat in self.seats:
            seat.trial.took_turns = len(self.seats) > 1
        spent_s = 0.0
        for cycle in itertools.count():
            seats = list(self.seats)
            if not seats:
                return
            done = max(seat.steps for seat in seats)
            enough = cycle >= turns.MIN_STEPS and (spent_s >= budget_s or done >= max_steps)
            diverged = len(seats) == 1 and cycle and not seats[0].trial.blocks[-1].finite
            if (done >= steps if steps else enough) or (diverged and not seats[0].job.config.inference):
                return
            log.debug("%stiming, %.0f%%", self._where, 100 * min(1, done / steps if steps else spent_s / budget_s))
            on_gpu = [seat.job.config.device != "cpu" for seat in seats]
            sizes = turns.sizes([seat.step_ms for seat in seats], on_gpu, float("inf") if steps else budget_s)
            if steps:
                count = min(steps - done, max(1, steps // turns.MIN_STEPS), *(size for size, _ in sizes))
                sizes = [(count, lead) for _, lead in sizes]
            # A loader's workers deliver together, and a turn that takes a batch of each holds its share of the waits.
            if workers := seats[0].job.result.applied.get("num_workers"):
                count, lead = sizes[0]
                sizes = [(min(count + -count % workers, steps - done if steps else max_steps + workers), lead)]
            for seat, (count, lead) in turns.order(list(zip(seats, sizes, strict=True)), cycle + self._round):
                spent_s += self._turn(seat, count, lead) / len(seats)

    def _turn(self, seat: Seat, steps: int, lead_steps: int) -> float:
        if len(self.seats) > 1 and any(other.job.config.threads * other.job.config.ranks > 1 for other in self.seats):
            time.sleep(turns.PAUSE_S)
        try:
            timed = seat.worker.ask(m.Time(steps, lead_steps), m.Timed)
        except WorkerFailed as error:
            self._fail(seat.job, error, alone=len(self.seats) == 1)
            seat.worker.close()
            self.seats.remove(seat)
            return 0.0
        seat.trial.blocks.append(timed.block)
        seat.trial.memory = timed.memory
        seat.steps += steps
        seat.step_ms = statistics.median(block.typical_ms() for block in seat.trial.blocks[-9:])
        return timed.block.wall_s

    def _fail(self, job: Job, error: WorkerFailed, *, alone: bool) -> None:
        if error.failure.status == "out_of_memory" and not alone:
            raise Crowded(job)
        job.fail(error.failure)

    def inspect(self, seat: Seat, folder: Path) -> None:
        """Once all timing is over: read back what ran, and trace. A failure here costs no timing."""
        job, result, worker = seat.job, seat.job.result, seat.worker
        if seat.trial.took_turns and seat.trial.blocks[-1].gpu and job.plan.time_s >= ENERGY_MIN_WINDOW_S:
            self._attempt(job, "The GPU's power was not read", lambda: self._run_alone(seat))

        def read_back() -> None:
            effects = worker.ask(m.ReadBack(), m.Effects)
            result.applied |= effects.applied
            result.observed += effects.findings
            result.flops_per_step, result.flops_left_out = effects.flops_per_step, effects.flops_left_out

        def trace() -> None:
            path = str(folder / result.folder / store.TRACE_FILE)
            xspace = str(folder / result.folder / store.XSPACE_FILE)
            worker.ask(m.Trace(path, xspace, job.plan.trace_steps, job.plan.with_stack, result.typical_ms), m.Traced)
            result.trace = path

        def estimate() -> None:
            result.phase_estimate = worker.ask(m.EstimatePhases(), m.Estimated).estimate

        with worker:
            if WHOLE_STEP in seat.trial.blocks[-1].phase_ms:
                log.debug("%sestimating the phases of %s", self._where, result.label)
                self._attempt(job, "The phases were not estimated", estimate)
            # Before the read-back, whose eager pass would disturb a compiled model's state.
            if job.plan.trace:
                log.debug("%stracing %s", self._where, result.label)
                self._attempt(job, "No trace was captured", trace)
            log.debug("%sreading back %s", self._where, result.label)
            self._attempt(job, "FLOPs, dtypes and layouts were not read back", read_back)

    def _run_alone(self, seat: Seat) -> None:
        blocks = seat.job.result.solo_blocks
        count = turns.sizes([seat.step_ms], [True], float("inf"))[0][0]
        while not blocks or blocks[-1].ended_at - blocks[0].ended_at < ENERGY_MIN_WINDOW_S:
            blocks.append(seat.worker.ask(m.Time(count), m.Timed).block)

    def _attempt(self, job: Job, loss: str, action: Callable[[], None]) -> None:
        try:
            action()
        except WorkerFailed as error:
            job.result.observed.append(Finding("not_inspected", job.scrub(f"{loss}: {error}")))
