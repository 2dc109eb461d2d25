"""Trials that are alive together and take turns, with only one computing at a time."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from profiler_kit.core import messages as m
from profiler_kit.core.measurement import Trial
from profiler_kit.measure import host, samples, turns
from profiler_kit.measure.jobs import Job
from profiler_kit.measure.processes import WorkerFailed
from profiler_kit.measure.sites import Site, Worker

GPU_SHARE = 0.8
"""On a fuller card, the search for kernels starts to pass over the fast ones that need room."""

log = logging.getLogger(__name__)


class DoNotFit(Exception):
    """These trials do not fit in memory together. `suspect` ran out, and may not fit alone either."""

    def __init__(self, suspect: Job | None = None) -> None:
        self.suspect = suspect


@dataclass(eq=False)
class LiveTrial:
    job: Job
    worker: Worker
    trial: Trial
    step_ms: float
    steps: int = 0


class Trials:
    def __init__(self, site: Site, workers: ExitStack, round_: int, sitting: int, shown_round: int | None) -> None:
        """The workers end when `workers` closes."""
        self._site, self._workers = site, workers
        self._round, self._sitting, self._shown_round = round_, sitting, shown_round
        self.live: list[LiveTrial] = []

    def start(self, job: Job, on_failure: Callable[[WorkerFailed], None]) -> None:
        """Start a fresh process, build the model in it and warm it up."""
        on_cpu = job.config.device == "cpu"
        guess = job.needs_bytes or max((each.job.needs_bytes for each in self.live), default=0)
        if self.live and on_cpu and self._site.call(host.free_memory_bytes) < 1.2 * guess:
            raise DoNotFit
        show_stage(
            self._shown_round, f"{'warming up' if job.config.compile == 'off' else 'compiling'} {job.measurement.label}"
        )
        asked_at, worker = time.time(), None
        try:
            worker = self._workers.enter_context(job.worker(self._site))
            began = worker.ask(m.Start(job.source, job.config, job.plan.warmup, job.plan.memory_limit_bytes), m.Began)
        except WorkerFailed as error:
            if worker:
                worker.close()
            on_failure(error)
            self._fail(job, error, alone=not self.live)
            return
        samples.add_facts(job.measurement, began)
        trial = Trial(
            round=self._round,
            sitting=self._sitting,
            start_s=began.built_at - asked_at - began.build_s,
            build_s=began.build_s,
            warm_up=began.warm_up,
            node=self._site.node,
        )
        job.measurement.trials.append(trial)
        job.has_loader = began.has_loader
        assert began.memory
        needs = began.memory.reserved_bytes or job.config.ranks * began.memory.rss_bytes
        job.needs_bytes = max(job.needs_bytes, needs)
        self.live.append(LiveTrial(job, worker, trial, began.warm_up.step_ms))
        room = job.plan.memory_limit_bytes or GPU_SHARE * (job.device_memory_bytes or float("inf"))
        sharing = [each.job.needs_bytes for each in self.live if each.job.config.device == job.config.device]
        if len(sharing) > 1 and sum(sharing) > room:
            raise DoNotFit

    def take_turns(self, budget_s: float, steps: int | None, max_steps: int) -> None:
        """Time `steps` steps of each trial, or else about `budget_s` of each."""
        for each in self.live:
            each.trial.took_turns = len(self.live) > 1
        spent_s = 0.0
        for cycle in itertools.count():
            live = list(self.live)
            if not live:
                return
            done = max(each.steps for each in live)
            enough = cycle >= turns.MIN_STEPS and (spent_s >= budget_s or done >= max_steps)
            diverged = len(live) == 1 and cycle and not live[0].trial.blocks[-1].finite
            if (done >= steps if steps else enough) or (diverged and not live[0].job.config.inference):
                return
            show_stage(self._shown_round, "timing", done / steps if steps else spent_s / budget_s)
            on_gpu = [each.job.config.device != "cpu" for each in live]
            sizes = turns.sizes([each.step_ms for each in live], on_gpu, float("inf") if steps else budget_s)
            if steps:
                count = min(steps - done, max(1, steps // turns.MIN_STEPS), *(size for size, _ in sizes))
                sizes = [(count, lead) for _, lead in sizes]
            # A loader's workers deliver together, and a turn that takes a batch of each holds its share of the waits.
            if workers := live[0].job.measurement.applied.get("num_workers"):
                count, lead = sizes[0]
                sizes = [(min(count + -count % workers, steps - done if steps else max_steps + workers), lead)]
            for each, (count, lead) in turns.order(list(zip(live, sizes, strict=True)), cycle + self._round):
                spent_s += self._turn(each, count, lead) / len(live)

    def _turn(self, live: LiveTrial, steps: int, lead_steps: int) -> float:
        if len(self.live) > 1 and any(other.job.config.threads * other.job.config.ranks > 1 for other in self.live):
            time.sleep(turns.PAUSE_S)
        try:
            timed = live.worker.ask(m.Time(steps, lead_steps), m.Timed)
        except WorkerFailed as error:
            self._fail(live.job, error, alone=len(self.live) == 1)
            live.worker.close()
            self.live.remove(live)
            return 0.0
        live.trial.blocks.append(timed.block)
        live.trial.memory = timed.memory
        live.steps += steps
        live.step_ms = statistics.median(block.typical_ms() for block in live.trial.blocks[-9:])
        return timed.block.wall_s

    def _fail(self, job: Job, error: WorkerFailed, *, alone: bool) -> None:
        if error.failure.status == "out_of_memory" and not alone:
            raise DoNotFit(job)
        job.fail(error.failure)


def show_stage(round_: int | None, text: str, done: float | None = None) -> None:
    """`round_` is None where there is only one. `done` is the share of the timing that is over."""
    stage = text if round_ is None else f"round {round_ + 1}: {text}"
    facts = {"stage": stage, "later_round": bool(round_), "timing": done is not None}
    log.debug("%s", stage if done is None else f"{stage}, {min(1, done):.0%}", extra=facts)
