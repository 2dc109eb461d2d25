"""Time several configs in one running trial, which is switched between its turns."""

import math
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal, NamedTuple, cast

from profiler_kit.analysis.coverage import long_step_interval
from profiler_kit.analysis.summary import is_averaged
from profiler_kit.core import messages as m
from profiler_kit.core.config import Config
from profiler_kit.core.measurement import DATA, EPOCH_START, Block, Measurement
from profiler_kit.measure.schedule.turns import MAX_STEPS
from profiler_kit.measure.workers.processes import LocalWorker, WorkerFailed
from profiler_kit.measure.workers.sites import Worker

PATIENCE_S, SLOWEST = 30.0, 20
"""A turn is given up after this long, and so many times its expected length."""

WHOLE_EPOCH_S = 3.0
LONGEST_LEAD_S = 1.0
SETS_THE_PACE = 0.1
"""A loader that the step waits for beyond this share of its time has an empty queue."""


class Figures(NamedTuple):
    """Of one config's turn."""

    step_ms: float
    waiting: float
    """The share of the step that waits for data."""

    wall_s: float


class TurnFailed(Exception):
    """The trial has ended, since nothing that it did afterwards could be trusted."""

    def __init__(self, at: Literal["switch", "steps", "loss"], failure: m.Failed, now: Config, before: Config) -> None:
        self.at, self.failure, self.now, self.before = at, failure, now, before


class SwitchedTrial:
    def __init__(self, worker: Worker, closing: ExitStack, config: Config, baseline: Measurement) -> None:
        """`config` is what the worker was started with, and `baseline` says what the steps are like."""
        self._worker, self.close, self._baseline = cast(LocalWorker, worker), closing.close, baseline
        self._now = self._before = config
        self._step_ms: dict[str, float] = {}
        self._latest_ms = baseline.trials[-1].warm_up.step_ms
        self._interval = long_step_interval(baseline) or 1
        self._is_finite = all(block.finite for block in baseline.trials[-1].blocks)
        # A loader's spawned workers start the script anew.
        self._patience_s = (baseline.plan.timeout_s or PATIENCE_S) + baseline.trials[-1].start_s
        self._has_batches_ready = True
        self.rounds = 0

    def can_switch(self, configs: list[Config]) -> list[bool]:
        """Call it before any switch."""
        return self._worker.ask(m.CanSwitch(configs), m.Switchable).answers

    def take_round(
        self, configs: list[Config], turn_s: float, deadline: float, show: Callable[[float], None]
    ) -> list[Figures]:
        """The order is random and then mirrored, so that a steady drift falls on all alike.

        The mirrored half is left out if it would end after `deadline`, by `time.monotonic`.
        """
        order = random.sample(range(len(configs)), len(configs))
        turns, started = [list[Figures]() for _ in configs], time.monotonic()
        for done, index in enumerate([*order, *reversed(order)]):
            if done == len(order) and 2 * time.monotonic() - started > deadline:
                break
            show(done / (2 * len(order)))
            turns[index].append(self._turn(configs[index], turn_s))
        self.rounds += 1
        return [Figures(*map(statistics.fmean, zip(*own, strict=True))) for own in turns]

    def _turn(self, config: Config, turn_s: float) -> Figures:
        started, step_ms = time.monotonic(), self._step_ms.get(repr(config), self._latest_ms)
        self._worker.end_within(self._patience_s)
        at: Literal["switch", "steps", "loss"] = "switch"
        try:
            if config != self._now:
                self._before, self._now = self._now, config
                self._has_batches_ready &= config.workers == self._before.workers
                self._worker.ask(m.Switch(config), m.Switched)
            at = "steps"
            if repr(config) not in self._step_ms:  # Its first steps choose kernels, and it may be far slower.
                step_ms = max(step_ms, *self._steps(m.Time(1, 1, is_later=True), step_ms).step_ms())
            request, whole_epochs = self._size(config, step_ms, turn_s)
            block = self._steps(request, step_ms)
            if self._is_finite and not block.finite:
                at = "loss"
                raise WorkerFailed(m.Failed("error", "Its loss became NaN or infinite."))
        except WorkerFailed as error:
            self.close()
            raise TurnFailed(at, error.failure, config, self._before) from None
        step_ms, waiting = self._figures(block, whole_epochs)
        self._step_ms[repr(config)] = self._latest_ms = step_ms
        self._has_batches_ready = waiting < SETS_THE_PACE
        return Figures(step_ms, waiting, time.monotonic() - started)

    def _steps(self, request: m.Time, step_ms: float) -> Block:
        self._worker.end_within(self._patience_s + SLOWEST * (request.steps + request.lead_steps) * step_ms / 1000)
        return self._worker.ask(request, m.Timed).block

    def _size(self, config: Config, step_ms: float, turn_s: float) -> tuple[m.Time, bool]:
        """The turn, and whether it is of whole epochs."""
        facts = self._baseline.facts
        workers = (facts.loader.num_workers if config.workers is None else config.workers) or 0
        epoch = facts.epoch_steps or math.inf
        whole_epochs = bool(workers) and epoch * step_ms <= 1000 * WHOLE_EPOCH_S
        # A loader's workers deliver together, and a script may do some work only in every n-th step.
        unit = int(epoch) if whole_epochs else max(workers, self._interval)
        steps = self._baseline.plan.steps or max(1, min(math.ceil(1000 * turn_s / step_ms), MAX_STEPS // 20))
        # The step after a switch is dropped, and those that use up what the loader gained under a slower config.
        read_ahead = workers * (config.prefetch_factor or facts.loader.prefetch_factor or 2) * self._has_batches_ready
        lead = min(read_ahead, int(1000 * LONGEST_LEAD_S / step_ms)) + 1
        return m.Time(steps + -steps % unit, lead, is_later=True), whole_epochs

    def _figures(self, block: Block, whole_epochs: bool) -> tuple[float, float]:
        if not is_averaged(self._baseline, block):
            return statistics.median(block.step_ms()), 0.0
        # An epoch's start would fall into one config's turn and miss another's.
        starts_ms = 0.0 if whole_epochs else block.parts_ms.get(DATA, {}).get(EPOCH_START, 0.0)
        total_ms = max(1e-6, sum(block.step_ms()) - starts_ms)
        return total_ms / block.steps, min(0.99, max(0.0, sum(block.phase_ms.get(DATA, ())) - starts_ms) / total_ms)
