"""Trials that are alive together and take turns, with only one computing at a time."""

import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from msgspec import structs

from profiler_kit.core import messages as m, nvml
from profiler_kit.core.config import SEEN_IN_SCRIPTS
from profiler_kit.core.loaders import epoch_steps
from profiler_kit.core.measurement import SCRIPT_STEPS, Trial
from profiler_kit.measure.schedule import room, samples, turns
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site, Worker

SCRIPT_MIN_STEPS = 4
"""The first step, two to warm up, and one to time."""

log = logging.getLogger(__name__)


class DoNotFit(Exception):
    """These trials cannot be on the device together."""


class FailedBesideOthers(Exception):
    """The others may be the cause: they hold memory, and perhaps a port or a lock that the script wants."""

    def __init__(self, job: Job, failure: m.Failed, steps: int) -> None:
        """`steps` is how many it was to have taken since its warm-up."""
        self.job, self.failure, self.steps = job, failure, steps


@dataclass(eq=False)
class LiveTrial:
    job: Job
    worker: Worker
    trial: Trial
    step_ms: float
    steps: int = 0
    has_ended: bool = False
    """Whether it is a script that came to its end."""

    sandbox_s: float = 0.0
    needs_reads_supervised: bool = False

    @property
    def sandbox_share(self) -> float:
        return self.sandbox_s / (sum(block.wall_s for block in self.trial.blocks) or math.inf)


class Trials:
    def __init__(self, site: Site, workers: ExitStack, round_: int, sitting: int, shown_round: int | None) -> None:
        """The workers end when `workers` closes."""
        self._site, self._workers = site, workers
        self._round, self._sitting, self._shown_round = round_, sitting, shown_round
        self.live: list[LiveTrial] = []
        self._cards = site.call(nvml.card_states)

    def check_room(self, waiting: list[Job]) -> None:
        """Raise DoNotFit unless these can be started beside the live ones, as far as is known."""
        free_bytes = self._site.call(host.free_memory_bytes)
        if not room.fit_together([each.job for each in self.live], waiting, self._cards, free_bytes):
            raise DoNotFit

    def start(self, job: Job, on_failure: Callable[[WorkerFailed], None], least_warmup: int = 0) -> None:
        """Start a fresh process, build the model in it and warm it up."""
        free_bytes = self._site.call(host.free_memory_bytes)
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
        job.began = began
        samples.add_other_programs(job.measurement, nvml.state_of(began.gpu_ids, self._cards))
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
        room.note_needs(job, began, free_bytes - self._site.call(host.free_memory_bytes))
        self.live.append(LiveTrial(job, worker, trial, began.warm_up.step_ms))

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
        size = self._equal_turn_steps(steps)
        # A GPU's first step starts on an empty queue, so nothing of it overlaps with the host's work.
        drained = int(any(each.job.on_gpu for each in self.live))
        for cycle in itertools.count():
            if not (live := [each for each in self.live if each.steps < steps]) or any(x.has_ended for x in live):
                break
            show_stage(self._shown_round, "timing", live[0].steps / steps)
            for each in turns.order(live, cycle + self._round):
                self._turn(each, min(size, steps - each.steps), max(drained, 0 if cycle else lead_steps))
        for each in self.live:
            samples.count_work(each.job.measurement)

    def _equal_turn_steps(self, steps: int) -> int:
        first, alone, pace = self.live[0].job, len(self.live) == 1, statistics.fmean(x.step_ms for x in self.live)
        if any(each.job.on_gpu for each in self.live):
            # The dropped steps must not upset the share of what comes at an interval: the user's, whose multiple
            # --steps may be, an epoch's start, or a delivery from the loader's workers.
            turn_s, loader = (
                turns.LONGEST_TURN_S if first.plan.steps else turns.GPU_SCRIPT_TURN_S,
                first.measurement.applied,
            )
            unit = epoch if (epoch := epoch_steps(loader)) and not steps % epoch else loader.get("num_workers") or 1
            return unit * math.ceil(max(turns.MIN_STEPS, 1000 * turn_s / pace) / unit)
        if alone and first.loads_ahead:  # Its loader would gain on it in each pause between two blocks.
            return max(1, round(1000 * turns.LOADER_BLOCK_S / pace))
        turn_s = turns.SOLO_BLOCK_S if alone else turns.SCRIPT_TURN_S
        return max(1, min(round(1000 * turn_s / pace), steps // turns.MIN_STEPS))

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
            self._fail(live.job, error, alone=len(self.live) == 1, steps=live.steps + steps)
            live.worker.close()
            self.live.remove(live)
            return 0.0
        samples.add_block(live.job.measurement, live.trial, timed.block)
        live.trial.memory = timed.memory
        live.steps += timed.block.steps
        live.sandbox_s, live.needs_reads_supervised = live.sandbox_s + timed.sandbox_s, timed.needs_reads_supervised
        live.step_ms = statistics.median(block.typical_ms() for block in live.trial.blocks[-9:])
        return timed.block.wall_s

    def _fail(self, job: Job, error: WorkerFailed, *, alone: bool, steps: int = 0) -> None:
        failure, out_of_time = error.failure, job.deadline and time.monotonic() > job.deadline
        if not (alone or out_of_time or failure.bad_usage or failure.status == "unsupported"):
            raise FailedBesideOthers(job, failure, steps)
        job.fail(failure)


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
