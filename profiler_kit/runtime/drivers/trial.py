"""A script as a trial. It blocks between two steps until the parent asks for more."""

import math
import os
import statistics
import sys
import time
from typing import Any, cast

from profiler_kit.core import messages as m
from profiler_kit.core.errors import OutOfMemory, ProfkitError
from profiler_kit.core.measurement import DATA, WarmUp
from profiler_kit.core.wall_time import COLLECTIONS
from profiler_kit.runtime.clock import device_ms, host_ms, step_only
from profiler_kit.runtime.drivers import switching
from profiler_kit.runtime.drivers.outbox import Outbox
from profiler_kit.runtime.drivers.user_loop import WARM_UP_STEPS, UserLoop
from profiler_kit.runtime.recorder import Stage
from profiler_kit.runtime.sandbox import trackers

MORE_COUNTS = 8
SETS_THE_PACE = 0.03
"""A loader that the step waits for beyond this share of its time would gain by working during another's turn."""


class TrialLoop(UserLoop):
    watched = False

    def __init__(self, request: m.Watch, outbox: Outbox) -> None:
        self._outbox, self._watch, self._checks_numerics = outbox, request, request.sampling is not None
        self._start_cpu_s: float | None = None
        self._switcher: Any = None
        self._remarks: list[str] = []
        self._speaks_at = self._collected_s = 0.0
        self._has_slack = False
        """Until the first turn: whether a full queue of the loader would outlast the steps that are dropped."""

        super().__init__(request.plan, None, outbox.send)
        self.recorder.is_finite = lambda: self.observer.is_finite()
        self.due = True

    def between_steps(self) -> None:
        """The first call comes before the first step, where a trial that was started with others waits its turn."""
        if self._start_cpu_s is not None:
            return super().between_steps()
        self._start_cpu_s = time.process_time()
        if self._watch.holds:
            self._send(m.Held())
            final = cast(m.Watch, self._outbox.receive())
            self._watch.least_warmup, self._watch.forward_bounds = final.least_warmup, final.forward_bounds
            self.clock.readings.clear()
        self.due = False

    def end_step(self, samples: float, skipped: Any = False, tokens: int = 0) -> None:
        if self._start_cpu_s is None:  # No hook came before it.
            self._start_cpu_s, self._watch.holds = math.inf, False
        super().end_step(samples, skipped, tokens)

    def _collecting_s(self) -> float:
        return sum(each.seconds for each in self.ledger.collections.costs() if each.name == COLLECTIONS)

    def _pass_on(self, message: m.Message) -> None:
        if isinstance(message, m.Timed):
            message.block.collecting_ms = round(1000 * (self._collecting_s() - self._collected_s), 3)
        super()._pass_on(message)

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def only_ran_models(self) -> bool:
        """A trial cannot forget its steps. If no training follows, the parent starts it again, for inference."""
        super().only_ran_models()
        if (now := time.monotonic()) > self._speaks_at:
            waits = self._may_yet_train()
            self._speaks_at = now + 0.25 if waits else math.inf
            self.tell(m.Alive() if waits else m.Failed("error", "It trained nothing.", only_ran_models=True))
        return False

    def restart(self) -> None:
        self.fail(
            "It began to train, and was being timed as inference. Leave out --inference, or give a longer --timeout."
        )

    def fail(self, message: str) -> None:
        self.tell(m.Failed("error", message))
        os._exit(1)

    def give_up(self, error: Exception) -> None:
        if isinstance(error, ProfkitError):
            self.tell(m.Failed("error", error.message, bad_usage=True, hint=error.hint))
        if isinstance(error, OutOfMemory):
            self.tell(m.Failed("out_of_memory", f"{error}."))
        self.fail(f"profkit could not go on after step {self.steps_seen}: {type(error).__name__}: {error}")

    def _all_stages(self) -> Stage[None]:
        if self._checks_numerics:
            yield from self._sample()
        else:
            yield from self._warm_up()
        while not self._finished:
            match request := self._outbox.receive():
                case m.Time():
                    if self._has_slack and request.lead_steps >= self.loader.read_ahead:
                        self.observer.empty_queue()  # It has filled again, while the trial waited for its first turn.
                    self._collected_s, self._has_slack = self._collecting_s(), False
                    self.recorder.add_work = (lambda steps: None) if request.is_later else self.work.add_block
                    yield from self.recorder.time(request.steps, request.lead_steps)
                case m.CanSwitch() | m.Switch():
                    self._switcher = self._switcher or self.observer.switcher()
                    self._send(switching.answer(request, self._switcher))
                case m.CountFlops():
                    yield from self._count_more()
                case m.Trace():
                    yield from self.trace.take(request)
                    if not (self.recorder.traced or self._finished):
                        self._send(m.Failed("error", f"{self.trace.obstacle}."))
        yield 1

    def _count_more(self) -> Stage[None]:
        """Where the timed steps differ from the one that was counted. Ranks must all take as many steps."""
        for _ in range(MORE_COUNTS):
            if not self._finished and (self._in_lockstep or (self.work.needs_counts and self.work.can_count)):
                yield from self.work.count(1)
                self._send(m.Alive())
        if not self._finished:
            self._send(m.Counted(self.work.so_far()))

    def _sample(self) -> Stage[None]:
        yield 1
        sampler = self.observer.sampler()
        if sampler is None:
            self.tell(m.Failed("unsupported", "Only a torch script can be checked."))
            os._exit(1)
        while not (self._finished or sampler.after_step(is_last=False)):
            self._send(m.Alive())
            yield 1
        # An epoch that was cut short may well make a script fail. Its steps until then still count.
        error = getattr(sys, "last_value", None) if self._finished else None
        self._send(m.Sampled(sampler.sample(has_ended=self._finished, raised=error and type(error).__name__)))

    def finish(self) -> None:
        if self._checks_numerics and self.steps_seen and not self._finished:
            self._finished = True
            self._advance()
        super().finish()

    def _warm_up(self) -> Stage[None]:
        """A set number of steps, so that all configs time the same stretch of the script, on every rank."""
        started = yield from self._first_step(self._plan.memory_limit_bytes)
        self.ledger.collections.start()
        started.built_at = time.time() - started.warm_up.first_step_ms / 1000
        yield from self._survey(started, 1)
        counted = yield from self.work.count_in_warm_up(
            started, 2 if self._plan.warmup is None else min(2, self._plan.warmup - 2)
        )
        # The queue has filled during these slow steps. Where the loader only just sets the pace, it would take
        # hundreds of steps to run empty, and they would show no wait.
        self.observer.empty_queue()
        wanted = (
            max(WARM_UP_STEPS, self._watch.least_warmup, 1 + counted + self.loader.read_ahead)
            if self._plan.warmup is None
            else self._plan.warmup
        )
        steps = yield from self.recorder.time(max(1, wanted - 1 - counted), warming_up=True)
        if self._finished:
            return
        # Workers deliver together, so as many steps hold one wait.
        workers = self.loader.num_workers or 0
        latest = [step.readings for step in steps[-max(workers, len(steps) // 2) :]]
        # The host may run far ahead of a GPU, which then sets the pace.
        paced = [device_ms(readings) or host_ms(readings) for readings in latest]
        for times in paced:
            step_only(times)
        step_ms = max(1e-3, statistics.fmean(sum(times.values()) for times in paced))
        started.warm_up = WarmUp(
            first_step_ms=started.warm_up.first_step_ms, steps=1 + counted + len(steps), step_ms=step_ms
        )
        self._complete(started)
        wait_ms = statistics.fmean(host_ms(each).get(DATA, 0.0) for each in latest)
        wait_ms += started.facts.epoch_start_ms_per_step()
        unseen, self._has_slack = self.observer.loads_unseen(), bool(workers) and wait_ms < step_ms / 2
        started.loads_ahead = "a loader" if workers and wait_ms > SETS_THE_PACE * step_ms else unseen
        started.start_cpu_s = None if unseen or self._start_cpu_s == math.inf else self._start_cpu_s
        started.memory = self.recorder.telemetry.memory()
        self.recorder.telemetry.reset_memory()
        started.remarks += self._remarks + trackers.remarks()
        self._send(started)
