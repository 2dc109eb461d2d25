"""The one recorder, with its stages: the first step, warm-up, timing and the trace.

A stage is a generator. It yields how many steps it wants, and a driver sends it those steps once they are taken.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from msgspec import Struct, structs

from profiler_kit.core import messages as m
from profiler_kit.core.measurement import OTHER, LiveMemory, Memory, WarmUp
from profiler_kit.core.work import Work
from profiler_kit.runtime import faults
from profiler_kit.runtime.clock import (
    OURS,
    VALIDATION,
    Clock,
    Reading,
    add_parts,
    device_ms,
    host_ms,
    step_only,
)
from profiler_kit.runtime.device import Device, NoTrace, Tracer
from profiler_kit.runtime.loader_memory import LoaderMemory
from profiler_kit.runtime.phase_spans import spans_of
from profiler_kit.runtime.telemetry import Telemetry

WINDOW_S = 0.05
"""Warm-up looks at windows of about this length, or of one step if that is longer."""

STILL_FALLING = 0.95
SETTLE_CAP_S = 5.0
MIN_WINDOWS = 2
# A scaler that starts at 65536 needs up to 16 halvings, and torch gives up after 8 recompilations.
TROUBLE_CAP_STEPS = 24
TROUBLE_CAP_S = 60.0


class Step(Struct):
    readings: list[Reading]
    skipped: Any = False
    """Whether the scaler left out the update. A tensor holds its value once the last mark is reached."""

    samples: float = math.nan
    compilations: int = 0
    tokens: int = 0
    inputs: tuple[Any, int] = ((), 0)
    """The fields of its `Inputs`."""

    number: int = 0
    """In a loop of the user's own, its count from 1."""


Outcome = TypeVar("Outcome")
Stage = Generator[int, list[Step], Outcome]
Agree = Callable[[Sequence[float]], Sequence[float]]


class Recorder:
    def __init__(self, send: Callable[[m.Message], object], *, watched: bool) -> None:
        """A `watched` loop is real training. It is never made to wait for its device, and may run for days."""
        self.clock, self._send, self._watched = Clock(), send, watched
        self.is_finite: Callable[[], bool] | None = None
        self.read_live: Callable[[], LiveMemory | None] = lambda: None
        self.add_work: Callable[[list[Step]], Work | None] = lambda steps: None
        self.loader_memory = LoaderMemory()
        self.before_release: Callable[[], None] = lambda: None
        """Called before a block's events go back to the clock."""

        self.latest: m.Timed | None = None
        self.loop_lines: set[tuple[str, int]] | None = None
        """In a loop of the user's own, whose stacks are sampled: the lines that hold the loop."""

        self.traced, self.reads_memory = False, True
        self._tracer: Tracer | None = None
        self._range = ExitStack()
        self._unread: deque[tuple[list[Step], m.Timed]] = deque()
        self._memory = Memory(rss_bytes=0)
        self.use(Device())

    def use(self, device: Device, limit_bytes: int | None = None) -> None:
        self.device, self.telemetry = device, Telemetry(device, limit_bytes)
        self.clock.use(device, may_wait=not self._watched)

    def wait(self) -> None:
        if self.device.wait and not self._watched:
            self.device.wait()

    def first_step(self) -> Stage[float]:
        readings = (yield 1)[0].readings
        self.wait()
        step_only(times := device_ms(readings) or host_ms(readings))
        return sum(times.values())

    def warm_up(self, first_step_ms: float, steps: int | None, least: int = 0, agree: Agree = list) -> Stage[WarmUp]:
        """`steps` steps, or else as many as it takes for the time to stop falling.

        Ranks must all take as many steps, so whatever decides goes through `agree`.
        """
        (first_step_ms,), started = agree([first_step_ms]), time.perf_counter()
        found, windows = WarmUp(first_step_ms=first_step_ms, steps=0, step_ms=first_step_ms), list[float]()
        while steps is None or found.steps < steps:
            # Windows start small, because the first step says little about the next.
            size = min(
                round(WINDOW_S * 1000 / max(found.step_ms, 1e-4)), 4 * found.steps, (steps or 1 << 30) - found.steps
            )
            found.steps += (size := len((yield from self.time(max(1, size), warming_up=True))))
            if not (self.latest and (block := self.latest.block).steps):
                continue  # A watched GPU has not got there yet.
            found.skipped_updates += len(block.skipped)
            found.compilations += block.compilations
            found.step_ms, elapsed_s, trouble = agree(
                [max(block.typical_ms(), 1e-4), time.perf_counter() - started, len(block.skipped) + block.compilations]
            )
            if steps is not None:
                continue
            if trouble:
                windows.clear()
                found.settled = False
                if found.steps >= TROUBLE_CAP_STEPS or elapsed_s > TROUBLE_CAP_S:
                    break
                continue
            if size * found.step_ms >= WINDOW_S * 1000 / 2:
                windows.append(found.step_ms)
            if len(windows) >= MIN_WINDOWS and found.steps >= least:
                found.settled = windows[-1] > STILL_FALLING * min(windows[:-1])
                if found.settled or (elapsed_s > SETTLE_CAP_S and len(windows) > MIN_WINDOWS):
                    break
        return found

    def time(self, count: int, lead_steps: int = 0, *, warming_up: bool = False) -> Stage[list[Step]]:
        """One block of consecutive steps, after some that are dropped. It is sent once the device has finished it."""
        self.wait()
        self.telemetry.start(energy=self._watched)
        lead = (yield lead_steps) if lead_steps else []
        self.telemetry.start_timed_steps()
        steps = yield count
        self.wait()
        block = self.telemetry.block()
        block.lead_steps, block.compilations = lead_steps, sum(step.compilations for step in lead)
        block.finite = self.telemetry.off_the_peak(self.is_finite) if self.is_finite else True
        block.live = None if warming_up else self.read_live()
        if self.reads_memory and not self.traced:  # The profiler's buffers would count.
            self._memory = self.telemetry.memory()
        work = None if warming_up else self.add_work(steps)
        block.workers = self.loader_memory.read()
        self._memory = structs.replace(self._memory, workers_bytes=self.loader_memory.peak_bytes)
        self._unread.append((steps, m.Timed(block, self._memory, warming_up, work)))
        self.send_finished(wait=not self._watched)
        return steps

    def send_finished(self, *, wait: bool) -> None:
        while self._unread:
            steps, timed = self._unread[0]
            if (event := steps[-1].readings[-1][2]) and not event.query():
                if not wait:
                    return
                event.synchronize()
            self._unread.popleft()
            self.before_release()
            self._add_steps(timed, steps)
            self.latest = timed
            self._send(timed)

    def _add_steps(self, timed: m.Timed, steps: list[Step]) -> None:
        block, kept, samples = timed.block, list[dict[str, float]](), 0.0
        numbered = []
        for step in steps:
            times, on_device = host_ms(step.readings), None
            validation_ms = step_only(times)
            if has_events := bool(step.readings[0][2] or step.readings[-1][2]):
                on_device = device_ms(step.readings)
                self.clock.release(step.readings)
            block.validation_ms += step_only(on_device) if on_device else validation_ms
            # Only sums and a sample are stored of a watched loop, so steps that do not count are left out here.
            if self._watched and (step.compilations or (has_events and on_device is None)):
                timed.compiled += 1
                continue
            if self._watched and step.skipped:
                timed.skipped += 1
                continue
            if step.skipped:
                block.skipped.append(len(kept))
            if on_device is not None:
                block.host_ms = {
                    phase: block.host_ms.get(phase, 0.0) + times.get(phase, 0.0) for phase in block.host_ms | times
                }
                times = on_device
            kept.append(times)
            block.compilations += step.compilations
            samples += step.samples
            if step.tokens:
                block.tokens = (block.tokens or 0) + step.tokens
            add_parts(step.readings, block)
            numbered.append((step.number, step.readings))
        block.samples = None if math.isnan(samples) else int(samples)
        block.host_ms = {str(phase): ms for phase, ms in block.host_ms.items()}  # Plain text, where it is a Part.
        for phase in map(str, dict.fromkeys(phase for times in kept for phase in times)):
            block.phase_ms[phase] = [times.get(phase, 0.0) for times in kept]
        if self.loop_lines is not None and numbered and not timed.warming_up:
            timed.spans = spans_of(numbered, self.loop_lines)
        if block.validation_ms or len(kept) < len(steps):
            block.energy_j = None
        if block.validation_ms or len(kept) < len(steps) or not self.reads_memory:  # Not of these steps alone.
            block.page_faults = None

    def trace(self, request: m.Trace, *, take_all_steps: bool = False) -> Stage[None]:
        """`traced` says afterwards whether it got to the end, or `stop_tracing` was called first."""
        if self.device.start_tracer is None:
            raise NoTrace("only torch and TensorFlow loops can be traced")
        tracer = self._tracer = self.device.start_tracer(request)
        opened = False

        def open_range(phase: str) -> None:
            nonlocal opened
            if phase == self.clock.phase == "forward" and opened:
                return  # Another model's share of it.
            opened = True
            self._range.close()
            if phase not in (OTHER, OURS, VALIDATION):
                self._range.enter_context(tracer.new_range(str(phase)))

        self.clock.tell(open_range)
        try:
            for _ in range(tracer.steps):
                yield 1
                self._send(m.Alive())
                if self._tracer:
                    tracer.end_step()
                elif not take_all_steps:
                    return
            whole = self._tracer is not None
        finally:
            self.stop_tracing()
        if whole:
            self._send(tracer.save())
            self.traced = True

    def stop_tracing(self) -> None:
        if tracer := self._tracer:
            self._tracer = None
            self.clock.tell(None)
            with faults.ignored():  # Then there is nothing to save, which is reported.
                self._range.close()
                tracer.stop()
