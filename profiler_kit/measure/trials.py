"""Trials that are alive together and take turns, with only one computing at a time."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec import structs

from profiler_kit.core import messages as m, nvml
from profiler_kit.core.config import SEEN_IN_SCRIPTS, UNKNOWN
from profiler_kit.core.measurement import SCRIPT_STEPS, Trial
from profiler_kit.measure import host, samples, turns
from profiler_kit.measure.jobs import Job
from profiler_kit.measure.processes import WorkerFailed
from profiler_kit.measure.sites import Site, Worker

GPU_SHARE = 0.8
"""On a fuller card, the search for kernels starts to pass over the fast ones that need room."""

SCRIPT_MIN_STEPS = 4
"""The first step, two to warm up, and one to time."""

log = logging.getLogger(__name__)


class DoNotFit(Exception):
    """These trials cannot be on the device together. `suspect` ran out, and may not fit alone either."""

    def __init__(self, suspect: Job | None = None) -> None:
        self.suspect = suspect


@dataclass(eq=False)
class LiveTrial:
    job: Job
    worker: Worker
    trial: Trial
    step_ms: float
    steps: int = 0
    has_ended: bool = False
    """Whether it is a script that came to its end."""


class Trials:
    def __init__(self, site: Site, workers: ExitStack, round_: int, sitting: int, shown_round: int | None) -> None:
        """The workers end when `workers` closes."""
        self._site, self._workers = site, workers
        self._round, self._sitting, self._shown_round = round_, sitting, shown_round
        self.live: list[LiveTrial] = []
        self._cards = site.call(nvml.card_states)
        self._exclusive: set[str] = set()
        """The devices that a trial holds and that admit no second one."""

    def start(self, job: Job, on_failure: Callable[[WorkerFailed], None], least_warmup: int = 0) -> None:
        """Start a fresh process, build the model in it and warm it up."""
        on_cpu = job.measurement.config.device in ("cpu", UNKNOWN)
        guess = job.needs_bytes or max((each.job.needs_bytes for each in self.live), default=0)
        if self.live and on_cpu and self._site.call(host.free_memory_bytes) < 1.2 * guess:
            raise DoNotFit
        if self.live and job.config.device in self._exclusive:
            raise DoNotFit
        show_stage(self._shown_round, f"{'compiling' if job.config.compiles else 'warming up'} {job.measurement.label}")
        asked_at, worker = time.time(), None
        try:
            worker = self._workers.enter_context(job.worker(self._site))
            began = worker.ask(structs.replace(job.start(), least_warmup=least_warmup), m.Began)
        except WorkerFailed as error:
            if worker:
                worker.close()
            if _shorten_warm_up(job, error.failure):
                return self.start(job, on_failure, least_warmup)
            on_failure(error)
            self._fail(job, error, alone=not self.live)
            return
        samples.add_facts(job.measurement, began)
        job.began, card = began, nvml.state_of(began.gpu_ids, self._cards)
        samples.add_other_programs(job.measurement, card)
        if card and card.exclusive:
            self._exclusive.add(job.config.device)
        if job.config.script:
            _add_what_the_script_chose(job, began)
        trial = Trial(
            round=self._round,
            sitting=self._sitting,
            start_s=began.built_at - asked_at - began.build_s,
            build_s=began.build_s,
            warm_up=began.warm_up,
            node=self._site.node,
        )
        job.measurement.trials.append(trial)
        job.loads_ahead = began.loads_ahead
        assert began.memory
        # TensorFlow does not say what it reserves, and its pool grows by doubling.
        needs = (
            began.memory.reserved_bytes
            or 2 * (began.memory.allocated_bytes or 0)
            or job.config.ranks * began.memory.rss_bytes
        )
        job.needs_bytes = max(job.needs_bytes, needs)
        self.live.append(LiveTrial(job, worker, trial, began.warm_up.step_ms))
        free = min(filter(None, [job.device_memory_bytes, card.free_bytes if card else None]), default=float("inf"))
        room = job.plan.memory_limit_bytes or GPU_SHARE * free
        sharing = [
            each.job.needs_bytes
            for each in self.live
            if each.job.measurement.config.device == job.measurement.config.device
        ]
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

    def take_equal_turns(self, steps: int, lead_steps: int) -> None:
        """For scripts, which must all take the same steps."""
        for each in self.live:
            each.trial.took_turns = len(self.live) > 1
        first, alone, pace = self.live[0], len(self.live) == 1, statistics.fmean(each.step_ms for each in self.live)
        on_gpu = first.job.measurement.config.device not in ("cpu", UNKNOWN)
        turn_s = turns.GPU_BLOCK_S if on_gpu else turns.SOLO_BLOCK_S if alone else turns.SCRIPT_TURN_S
        size = max(1, min(round(1000 * turn_s / pace), steps // turns.MIN_STEPS))
        if alone and first.job.loads_ahead:  # Its loader would gain on it in each pause between two blocks.
            size = max(1, round(1000 * turns.LOADER_BLOCK_S / pace))
        for cycle in itertools.count():
            if not (live := [each for each in self.live if each.steps < steps]) or any(x.has_ended for x in live):
                break
            show_stage(self._shown_round, "timing", live[0].steps / steps)
            for each in turns.order(live, cycle + self._round):
                self._turn(each, min(size, steps - each.steps), 0 if cycle else lead_steps)
        for each in self.live:
            samples.count_work(each.job.measurement)

    def _turn(self, live: LiveTrial, steps: int, lead_steps: int) -> float:
        if len(self.live) > 1 and any(_threads(other.job) > 1 for other in self.live):
            time.sleep(turns.PAUSE_S)
        try:
            timed = live.worker.ask(m.Time(steps, lead_steps), m.Timed)
        except WorkerFailed as error:
            if error.failure.ended_after is not None:
                live.has_ended = True
                live.job.measurement.applied = live.job.measurement.applied | {SCRIPT_STEPS: error.failure.ended_after}
                return 0.0
            self._fail(live.job, error, alone=len(self.live) == 1)
            live.worker.close()
            self.live.remove(live)
            return 0.0
        samples.add_block(live.job.measurement, live.trial, timed.block)
        live.trial.memory = timed.memory
        live.steps += timed.block.steps
        live.step_ms = statistics.median(block.typical_ms() for block in live.trial.blocks[-9:])
        return timed.block.wall_s

    def _fail(self, job: Job, error: WorkerFailed, *, alone: bool) -> None:
        if error.failure.status == "out_of_memory" and not alone:
            raise DoNotFit(job)
        job.fail(error.failure)


def _threads(job: Job) -> int:
    return int(job.config.threads or job.measurement.applied.get("threads", 2)) * job.config.ranks


def _shorten_warm_up(job: Job, failure: m.Failed) -> bool:
    """Whether a script that ended during its warm-up is worth another try."""
    if not (steps := failure.ended_after):
        return False
    if steps < SCRIPT_MIN_STEPS or job.warmup:
        failure.hint = f"A trial needs at least {SCRIPT_MIN_STEPS}: give it more data or more epochs."
        return False
    job.warmup = max(2, steps // 4)
    return True


def _add_what_the_script_chose(job: Job, began: m.Began) -> None:
    seen = {name: began.settings[name] for name in SEEN_IN_SCRIPTS if name in began.settings}
    job.measurement.config = structs.replace(job.measurement.config, **seen)
    job.measurement.device_name = began.device_name or host.cpu_name()
    job.device_memory_bytes = began.device_memory_bytes
    samples.add_effects(job.measurement, began.observations)


def show_stage(round_: int | None, text: str, done: float | None = None) -> None:
    """`round_` is None where there is only one. `done` is the share of the timing that is over."""
    stage = text if round_ is None else f"round {round_ + 1}: {text}"
    facts = {"stage": stage, "later_round": bool(round_), "timing": done is not None}
    log.debug("%s", stage if done is None else f"{stage}, {min(1, done):.0%}", extra=facts)
