"""Take a loop through its stages: the first step, warm-up, timing, the trace, and timing again."""

import math
import os
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from time import perf_counter_ns
from typing import Any

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.values import absolute_uri
from profiler_kit.runtime.clock import OURS, Marks, host_ms, step_only
from profiler_kit.runtime.drivers.outbox import Outbox, Step
from profiler_kit.runtime.drivers.runtime import NoTrace, Runtime, Tracer
from profiler_kit.runtime.loaders import read_ahead

WARM_UP_STEPS = 5
TRACE_AFTER_ON_CPU, TRACE_AFTER_ON_GPU = 10, 100
TRACE_ATTEMPTS = 3
MAX_CHUNK_STEPS, MAX_CHUNK_NS = 250, 10**9

Stage = Generator[None, None, Any]
"""Yields whenever it needs the loop to take more steps."""


class Recorder:
    def __init__(
        self, plan: Plan, trace: m.Trace, send: Callable[[m.Message], None], stop: Callable[[], None] | None = None
    ) -> None:
        """`stop` is called once `plan.steps` are timed."""
        self.marks = Marks()
        self.enter = self.marks.enter
        self.runtime = Runtime()
        self.loader: dict[str, Any] = {}
        self.batch_size: int | None = None
        self.steps_seen = 0
        self._plan, self._request, self._send, self._stop = plan, trace, send, stop
        # Ranks that stopped at different steps would leave each other waiting.
        self._in_lockstep = os.environ.get("WORLD_SIZE", "1") != "1"
        self._outbox = Outbox(send)
        self._steps: list[Step] = []
        self._graphs = self._timed = 0
        self._wanted, self._deadline_ns, self._alive_at_ns = 1, math.inf, 0
        self.due = self._enough = self._traced = self._finished = False
        self._tracer: Tracer | None = None
        self._no_trace: str | None = None
        self._trace_after = 0
        self._stages = self._all_stages()

    def use(self, runtime: Runtime) -> None:
        self.runtime, self._graphs = runtime, runtime.graphs()

    def end_step(self, samples: float, skipped: Any = False) -> None:
        """`samples` is NaN where a batch did not show its size."""
        marks, graphs = self.marks.cut(), self.runtime.graphs()
        self._steps.append(Step(marks, samples, skipped, graphs != self._graphs))
        self._graphs = graphs
        self.steps_seen += 1
        self.due = len(self._steps) >= self._wanted or marks[-1][1] > self._deadline_ns

    def attend(self) -> None:
        """Do what is due, off the clock. Call it between steps, where a profiler can start and the loop can end."""
        if not self.due:
            return
        previous, self.due = self.enter(OURS), False
        self._advance()
        self.enter(previous)
        if self._enough and self._stop:
            self._stop()

    def validated(self) -> None:
        """The loop has spent time on validation: what that compiled is no step's."""
        self._graphs = self.runtime.graphs()
        self.spoil_trace()
        self.alive()

    def alive(self) -> None:
        if (now := perf_counter_ns()) > self._alive_at_ns and self.steps_seen:
            self._alive_at_ns = now + MAX_CHUNK_NS
            self._tell(m.Alive())

    def spoil_trace(self, for_good: str | None = None) -> None:
        self._no_trace = self._no_trace or for_good
        if tracer := self._tracer:
            self._tracer = self.marks.on_phase = None
            with suppress(Exception):
                tracer.stop()

    def remark(self, text: str) -> None:
        self._tell(m.Remark(text))

    def finish(self) -> None:
        if self._finished:
            return
        self._finished = True
        if self._steps:
            self._advance()
        self.spoil_trace()
        self.runtime.close()
        with suppress(Exception):  # After a device error, the last events are never reached.
            self._outbox.flush(wait=True)
        if self._plan.trace and self._timed and not self._traced:
            early = f"the loop ended first. It starts after {self._trace_after} timed steps (--trace-after)"
            self.remark(f"No trace was captured: {self._no_trace or early}.")

    def _tell(self, message: m.Message) -> None:
        with suppress(OSError):
            self._send(message)

    def _advance(self) -> None:
        try:
            next(self._stages)
        except Exception as error:  # No fault of ours may end a training run.
            self.remark(f"profkit stopped measuring after step {self.steps_seen}: {type(error).__name__}: {error}")
            self.spoil_trace("measuring had stopped")
            self._enough, self._stages = self._plan.steps is not None, self._idle()
            self._steps = []
            next(self._stages)

    def _all_stages(self) -> Stage:
        plan, total = self._plan, self._plan.steps or math.inf
        self._begin()
        warm_up = max(WARM_UP_STEPS, 1 + read_ahead(self.loader)) if plan.warmup is None else plan.warmup
        yield from self._measure(warm_up, warming_up=True)
        if plan.trace:
            usual = (plan.steps or TRACE_AFTER_ON_GPU) if self.runtime.on_gpu else TRACE_AFTER_ON_CPU
            self._trace_after = int(min(plan.trace_after or usual, total))
            yield from self._measure(self._trace_after)
            profiled = yield from self._trace()
            if profiled and self.runtime.on_gpu:
                if total > self._timed:
                    self.remark("The steps after the trace are left out, as the profiler slows a GPU for good.")
                total = 0
            elif profiled and total > self._timed:
                yield from self._pass(1 + read_ahead(self.loader))
        yield from self._measure(total - self._timed)
        self._outbox.flush(wait=True)
        self._enough, self.marks.new_event = plan.steps is not None, None
        yield from self._idle()

    def _idle(self) -> Stage:
        while True:
            yield from self._take(2 if self._enough and self._stop else MAX_CHUNK_STEPS)
            self._tell(m.Alive())

    def _take(self, count: float) -> Generator[None, None, list[Step]]:
        """At least one step, and fewer than `count` only if they take long."""
        self._wanted, self._deadline_ns = int(count), perf_counter_ns() + MAX_CHUNK_NS
        yield
        steps, self._steps = self._steps, []
        return steps

    def _pass(self, count: int) -> Stage:
        while count > 0:
            count -= len((yield from self._take(count)))
        self._outbox.start_over()

    def _begin(self) -> None:
        step_only(times := host_ms(self._steps[0].marks))
        self._steps = []
        began = m.Began(sum(times.values()), applied=dict(self.loader), outer_run=_active_mlflow_run())
        self.runtime.describe(began)
        began.settings["batch_size"] = self.batch_size
        self._send(began)
        if self.runtime.new_event:
            self.marks.new_event = self.runtime.new_event
            self.marks.cut()
            self.enter(OURS)
        self._outbox.start_over()

    def _measure(self, count: float, *, warming_up: bool = False) -> Stage:
        size = 1  # Small at first, so that a loop that dies early has still sent something.
        while count > 0:
            steps = yield from self._take(min(size, count))
            size = min(2 * size, MAX_CHUNK_STEPS)
            if not self._traced:  # The profiler's buffers would count.
                self._outbox.read_memory(*self.runtime.peak_memory())
            self._outbox.add(steps, warming_up=warming_up)
            left_out = 0 if self._in_lockstep else sum(step.compiled or step.skipped is True for step in steps)
            count -= len(steps) if warming_up else len(steps) - left_out
            self._timed += 0 if warming_up else len(steps) - left_out

    def _trace(self) -> Generator[None, None, bool]:
        """Whether a profiler ran."""
        self._outbox.flush(wait=True)
        request, profiled = structs.replace(self._request, timed_step_ms=self._outbox.mean_ms), False
        for _ in range(1 if self._in_lockstep else TRACE_ATTEMPTS):
            if self._no_trace or self._finished:
                return profiled
            try:
                tracer = self._tracer = self.runtime.tracer(request)
                tracer.start()
                profiled, self.marks.on_phase = True, tracer.enter
                for _ in range(tracer.steps):
                    yield from self._take(1)
                    self._tell(m.Alive())
                    if self._tracer:
                        tracer.step()
                    elif not self._in_lockstep:
                        break
                if self._tracer:
                    self.spoil_trace()
                    tracer.save()
                    self._traced = True
                    self._send(m.Traced())
                    return True
            except Exception as error:
                self.spoil_trace(str(error) if isinstance(error, NoTrace) else f"{type(error).__name__}: {error}")
        self.spoil_trace("validation or a new epoch fell into every attempt. Try --trace-steps 1")
        return profiled


def _active_mlflow_run() -> tuple[str, str] | None:
    mlflow = sys.modules.get("mlflow")
    if not (active := mlflow and hasattr(mlflow, "active_run") and mlflow.active_run()) or mlflow is None:
        return None
    return absolute_uri(mlflow.get_tracking_uri()), active.info.run_id
