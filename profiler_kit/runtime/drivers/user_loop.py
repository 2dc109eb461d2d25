"""A loop of the user's own. It takes steps when it likes, and lends the recorder a moment between them."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter_ns
from typing import Any

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan, read_ahead
from profiler_kit.core.measurement import WarmUp
from profiler_kit.core.values import absolute_uri
from profiler_kit.runtime.clock import OURS
from profiler_kit.runtime.device import Device, NoTrace
from profiler_kit.runtime.drivers.observer import Observer
from profiler_kit.runtime.recorder import Recorder, Stage, Step

WARM_UP_STEPS = 5
TRACE_AFTER_ON_CPU, TRACE_AFTER_ON_GPU = 10, 100
TRACE_ATTEMPTS = 3
MAX_BLOCK_STEPS, MAX_BLOCK_NS = 250, 10**9


class UserLoop:
    def __init__(
        self, plan: Plan, trace: m.Trace, send: Callable[[m.Message], None], stop: Callable[[], None] | None = None
    ) -> None:
        """`stop` is called once `plan.steps` are timed."""
        self._plan, self._request, self._send, self._stop = plan, trace, send, stop
        self.recorder = Recorder(self._pass_on, watched=True)
        self.clock, self.observer = self.recorder.clock, Observer()
        self.loader: dict[str, Any] = {}
        self.batch_size: int | None = None
        self.steps_seen = 0
        # Ranks that stopped at different steps would leave each other waiting.
        self._in_lockstep = os.environ.get("WORLD_SIZE", "1") != "1"
        self._steps: list[Step] = []
        self._graphs = self._timed = self._alive_at_ns = self._trace_after = self._sent_steps = 0
        self._sent_ms = 0.0
        self.due = self._enough = self._finished = False
        self._no_trace: str | None = None
        self._stages = self._all_stages()
        self._wanted, self._deadline_ns = next(self._stages), 0

    def observe(self, observer: Observer) -> None:
        self.observer, self._graphs = observer, observer.graphs()

    def end_step(self, samples: float, skipped: Any = False) -> None:
        """`samples` is NaN where a batch did not show its size."""
        readings, graphs = self.clock.cut(), self.observer.graphs()
        self._steps.append(Step(readings, skipped, samples, graphs - self._graphs))
        self._graphs = graphs
        self.steps_seen += 1
        self.due = len(self._steps) >= self._wanted or readings[-1][1] > self._deadline_ns

    def between_steps(self) -> None:
        """Do what is due, off the clock. Call it where a profiler can start and the loop can end."""
        if not self.due:
            return
        previous, self.due = self.clock.phase, False
        self.clock.mark(OURS)
        self._advance()
        self.clock.mark(previous)
        if self._enough and self._stop:
            self._stop()

    def validated(self) -> None:
        """The loop has spent time on validation: what that compiled is no step's."""
        self._graphs = self.observer.graphs()
        self.recorder.stop_tracing()
        self.alive()

    def alive(self) -> None:
        if (now := perf_counter_ns()) > self._alive_at_ns and self.steps_seen:
            self._alive_at_ns = now + MAX_BLOCK_NS
            self._tell(m.Alive())

    def give_up_tracing(self, reason: str) -> None:
        self._no_trace = self._no_trace or reason
        self.recorder.stop_tracing()

    def remark(self, text: str) -> None:
        self._tell(m.Remark(text))

    def finish(self) -> None:
        if self._finished:
            return
        self._finished = True
        if self._steps:
            self._advance()
        self.recorder.stop_tracing()
        self.observer.close()
        with suppress(Exception):  # After a device error, the last events are never reached.
            self.recorder.send_finished(wait=True)
        if self._plan.trace and self._timed and not self.recorder.traced:
            early = f"the loop ended first. It starts after {self._trace_after} timed steps (--trace-after)"
            self._tell(m.Untraced(self._no_trace or early))

    def _pass_on(self, message: m.Message) -> None:
        if isinstance(message, m.Timed) and not message.warming_up:
            self._sent_steps += message.block.steps
            self._sent_ms += sum(map(sum, message.block.phase_ms.values()))
        self._send(message)

    def _tell(self, message: m.Message) -> None:
        with suppress(OSError):
            self._send(message)

    def _advance(self) -> None:
        """A stage gets fewer steps than it wanted only if they take long."""
        steps, self._steps = self._steps, []
        try:
            self._wanted = self._stages.send(steps)
        except Exception as error:  # No fault of ours may end a training run.
            self.remark(f"profkit stopped measuring after step {self.steps_seen}: {type(error).__name__}: {error}")
            self.give_up_tracing("measuring had stopped")
            self._stages = self._idle()
            self._wanted = next(self._stages)
        self._deadline_ns = perf_counter_ns() + MAX_BLOCK_NS

    def _all_stages(self) -> Stage[None]:
        plan, recorder, total = self._plan, self.recorder, self._plan.steps or math.inf
        self._begin(first_step_ms := (yield from recorder.first_step()))
        warm_up = max(WARM_UP_STEPS, 1 + read_ahead(self.loader)) if plan.warmup is None else plan.warmup
        yield from recorder.warm_up(first_step_ms, warm_up)
        if plan.trace:
            usual = (plan.steps or TRACE_AFTER_ON_GPU) if recorder.device.is_gpu else TRACE_AFTER_ON_CPU
            self._trace_after = int(min(plan.trace_after or usual, total))
            yield from self._time_until(self._trace_after)
            if (yield from self._trace()) and total > self._timed:
                if recorder.device.is_gpu:
                    self.remark("The steps after the trace are left out, as the profiler slows a GPU for good.")
                    total = 0
                else:
                    left_out = 1 + read_ahead(self.loader)
                    while left_out > 0:
                        left_out -= len((yield left_out))
        yield from self._time_until(total)
        recorder.send_finished(wait=True)
        self.clock.use(Device())
        yield from self._idle()

    def _idle(self) -> Stage[None]:
        self._enough = self._plan.steps is not None
        while True:
            yield 2 if self._enough and self._stop else MAX_BLOCK_STEPS
            self._tell(m.Alive())

    def _begin(self, first_step_ms: float) -> None:
        warm_up = WarmUp(first_step_ms=first_step_ms, steps=0, step_ms=first_step_ms)
        began = m.Began(warm_up=warm_up, applied=dict(self.loader), outer_run=_active_mlflow_run())
        self.recorder.use(self.observer.describe(began))
        began.settings["batch_size"] = self.batch_size
        self._send(began)
        if self.recorder.device.new_event:  # The step under way began without one.
            self.clock.cut()
            self.clock.mark(OURS)

    def _time_until(self, total: float) -> Stage[None]:
        size = 1  # Small at first, so that a loop that dies early has still sent something.
        while self._timed < total:
            steps = yield from self.recorder.time(int(min(size, total - self._timed)))
            size = min(2 * size, MAX_BLOCK_STEPS)
            self._timed += sum(self._in_lockstep or not (step.compilations or step.skipped is True) for step in steps)

    def _trace(self) -> Stage[bool]:
        """Whether a profiler ran."""
        self.recorder.send_finished(wait=True)
        mean_ms = self._sent_ms / self._sent_steps if self._sent_steps else None
        request, seen = structs.replace(self._request, timed_step_ms=mean_ms), self.steps_seen
        for _ in range(1 if self._in_lockstep else TRACE_ATTEMPTS):
            try:
                if not (self._no_trace or self._finished or self.recorder.traced):
                    yield from self.recorder.trace(request, take_all_steps=self._in_lockstep)
            except Exception as error:
                self.give_up_tracing(str(error) if isinstance(error, NoTrace) else f"{type(error).__name__}: {error}")
        if not self._finished:
            self.give_up_tracing("validation or a new epoch fell into every attempt. Try --trace-steps 1")
        return self.steps_seen > seen


def _active_mlflow_run() -> tuple[str, str] | None:
    mlflow = sys.modules.get("mlflow")
    if not (active := mlflow and hasattr(mlflow, "active_run") and mlflow.active_run()) or mlflow is None:
        return None
    return absolute_uri(mlflow.get_tracking_uri()), active.info.run_id
