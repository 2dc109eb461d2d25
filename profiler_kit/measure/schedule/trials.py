"""Trials that are alive together and take turns, with only one computing at a time."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from profiler_kit.core import messages as m, nvml
from profiler_kit.core.config import SEEN_IN_SCRIPTS
from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import Trial
from profiler_kit.measure.schedule import held, room, samples, turns
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.stacks.sampler import StackSampler, rate_for
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site, Worker

SCRIPT_MIN_STEPS = 4
"""The first step, two to warm up, and one to time."""


class DoNotFit(Exception):
    """These trials cannot be on the device together."""


class FailedBesideOthers(Exception):
    """The others may be the cause: they hold memory, and perhaps a port or a lock that the script wants."""

    def __init__(self, job: Job, failure: m.Failed, steps: int) -> None:
        """`steps` is how many it was to have taken in all, or 0 if it failed before they were timed."""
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

    sampler: StackSampler | None = None
    sandbox_s: float = 0.0
    needs_reads_supervised: bool = False
    needs_counts: bool = False
    """Whether its timed steps differ from the one whose FLOPs it has counted."""

    @property
    def wall_s(self) -> float:
        return sum(block.wall_s for block in self.trial.blocks)


class Turn(NamedTuple):
    live: LiveTrial
    steps: int
    lead_steps: int
    """These run first, and are dropped."""


Cycles = Iterator[tuple[float, list[Turn]]]
"""For each cycle, the share of the timing that is over, and a turn for each trial."""


class StartAgain(Exception):
    """A script has shown that its trials must be started in another way."""


class Trials:
    def __init__(self, site: Site, workers: ExitStack, round_: int, sitting: int, show: Callable[..., None]) -> None:
        """The workers end when `workers` closes."""
        self._site, self._workers = site, workers
        self._round, self._sitting, self._show = round_, sitting, show
        self.live: list[LiveTrial] = []
        self._cards = held.cards_before(site)

    def check_room(self, waiting: list[Job]) -> None:
        """Raise DoNotFit unless these can be started beside the live ones, as far as is known."""
        free_bytes = self._site.call(host.free_memory_bytes)
        waiting = [job for job in waiting if not held.is_held(job, self._site)]
        if not room.fit_together([each.job for each in self.live], waiting, self._cards, free_bytes):
            raise DoNotFit

    def start(self, job: Job, on_failure: Callable[[WorkerFailed], None], least_warmup: int = 0) -> None:
        """Start a fresh process, build the model in it and warm it up."""
        free_bytes = self._site.call(host.free_memory_bytes)
        self._show(f"{'compiling' if job.config.compiles else 'warming up'} {job.measurement.label}")
        request = structs.replace(job.start(), least_warmup=least_warmup, forward_bounds=self._forward_bounds(job))
        try:
            worker, started, asked_at = held.ask_first(job, self._site, self._workers, request, m.Started)
        except WorkerFailed as error:
            if _shorten_warm_up(job, error.failure):
                return self.start(job, on_failure, least_warmup)
            on_failure(error)
            self._fail(job, error, alone=not self.live)
            return
        job.check_resumed(started)
        if started.code and not job.config.revision:  # Another commit runs from an export, which git knows nothing of.
            job.measurement.code = started.code
        samples.add_facts(job.measurement, started)
        job.started = started
        samples.add_other_programs(job.measurement, nvml.state_of(started.gpu_ids, self._cards))
        if started.settings:
            _add_what_the_script_chose(job, started)
        trial = Trial(
            round=self._round,
            sitting=self._sitting,
            start_s=started.built_at - asked_at - started.build_s,
            build_s=started.build_s,
            warm_up=started.warm_up,
            node=self._site.node,
        )
        job.measurement.trials.append(trial)
        job.loads_ahead = started.loads_ahead
        room.note_needs(job, started, free_bytes - self._site.call(host.free_memory_bytes))
        self.live.append(LiveTrial(job, worker, trial, started.warm_up.step_ms))

    def _forward_bounds(self, job: Job) -> m.ForwardBounds | None:
        """As the job's earlier trials had them, or else another trial of the same code and arguments."""
        code = attrgetter("model", "revision", "args", "env", "inference")
        alike = [job, *(each.job for each in self.live if code(each.job.config) == code(job.config))]
        return next((each.started.forward_bounds for each in alike if each.started), None)

    def take_turns(self, cycles: Cycles) -> None:
        for each in self.live:
            each.trial.took_turns = len(self.live) > 1
        for cycle, (share, members) in enumerate(cycles):
            self._show("timing", share)
            for turn in turns.order(members, cycle + self._round):
                self._turn(*turn)

    @contextmanager
    def sampling_stacks(self) -> Iterator[None]:
        """Of the trials that are scripts. All samplers run during every turn, so that they slow each trial alike."""
        for each in self.live:
            if (started := each.job.started) and started.pid:
                each.sampler = StackSampler(
                    started.pid, rate_for(started) // ((len(self.live) + 1) // 2), each.job.source.edits
                )
        samplers = [(each, each.sampler) for each in self.live if each.sampler]
        try:
            for _, sampler in samplers:
                sampler.has_started.wait()
            yield
        finally:
            for _, sampler in samplers:
                sampler.stop()
            for each, sampler in samplers:
                sampler.finish()
                samples.add_trials_lines(each.job.measurement, each.trial, sampler)

    def pause(self) -> None:
        """Before a turn, let the last one's threads go to sleep."""
        if len(self.live) > 1 and any(_threads(other.job) > 1 for other in self.live):
            time.sleep(turns.PAUSE_S)

    def _turn(self, live: LiveTrial, steps: int, lead_steps: int) -> None:
        self.pause()
        try:
            timed = live.worker.ask(m.Time(steps, lead_steps), m.Timed)
        except WorkerFailed as error:
            if error.failure.ended_after is not None:
                live.has_ended = True
                live.job.measurement.facts |= Facts(script_steps=error.failure.ended_after)
                return
            alone = len(self.live) == 1 and not self._site.held
            taken = live.trial.warm_up.steps + sum(block.lead_steps for block in live.trial.blocks) + live.steps
            self._fail(live.job, error, alone=alone, steps=taken + lead_steps + steps)
            live.worker.close()
            self.live.remove(live)
            return
        samples.add_block(live.job.measurement, live.trial, timed.block)
        live.trial.memory = timed.memory
        samples.add_work(live.job.measurement, timed.work)
        live.needs_counts = bool(timed.work and timed.work.needs_counts)
        if live.sampler:
            live.sampler.add(timed.spans)
        if timed.facts:
            live.job.measurement.facts |= timed.facts
        live.steps += timed.block.steps
        live.sandbox_s, live.needs_reads_supervised = live.sandbox_s + timed.sandbox_s, timed.needs_reads_supervised
        live.step_ms = statistics.median(block.typical_ms() for block in live.trial.blocks[-9:])

    def _fail(self, job: Job, error: WorkerFailed, *, alone: bool, steps: int = 0) -> None:
        failure, out_of_time = error.failure, job.deadline and time.monotonic() > job.deadline
        if not (alone or out_of_time or failure.bad_usage or failure.status == "unsupported"):
            raise FailedBesideOthers(job, failure, steps)
        job.fail(failure)


def _threads(job: Job) -> int:
    return (job.config.threads or job.measurement.facts.threads or 2) * job.measurement.config.ranks


def _shorten_warm_up(job: Job, failure: m.Failed) -> bool:
    """Whether a script that ended during its warm-up is worth another try."""
    if not (steps := failure.ended_after):
        return False
    if steps < SCRIPT_MIN_STEPS or job.warmup:
        failure.hint = f"A trial needs at least {SCRIPT_MIN_STEPS}: give it more data or more epochs."
        return False
    job.warmup = max(2, steps // 4)
    return True


def _add_what_the_script_chose(job: Job, started: m.Started) -> None:
    seen = {name: value for name, value in started.settings.config_fields().items() if name in SEEN_IN_SCRIPTS}
    job.measurement.config = structs.replace(job.measurement.config, **seen, ranks=started.ranks)
    job.measurement.device_name = started.device_name or host.cpu_name()
    job.device_memory_bytes = started.device_memory_bytes
    samples.add_effects(job.measurement, started.observations)
