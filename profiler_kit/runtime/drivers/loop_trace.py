"""Trace a few steps of a loop that the user's code drives."""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.runtime import faults
from profiler_kit.runtime.device import NoTrace
from profiler_kit.runtime.recorder import Recorder, Stage

TRACE_AFTER_ON_CPU, TRACE_AFTER_ON_GPU = 10, 100
TRACE_ATTEMPTS = 3
CANNOT_DETACH = (
    "the GPU's profiler cannot be detached safely here, and would slow the rest of the training. "
    "To trace all the same, give --trace-after N"
)


class LoopTrace:
    def __init__(
        self,
        plan: Plan,
        request: m.Trace | None,
        recorder: Recorder,
        remark: Callable[[str], None],
        has_ended: Callable[[], bool],
    ) -> None:
        """`request` is a watched loop's. A trial's comes later, to `take`."""
        self._plan, self._request, self._recorder = plan, request, recorder
        self._remark, self._has_ended = remark, has_ended
        self._steps_before = 0
        self.in_lockstep = False
        """Whether there are other ranks, which must all trace the same steps."""

        self.obstacle: str | None = None
        """Why no trace can be taken."""

    def path(self) -> str | None:
        """In a folder of this process's own, since another may have the same rank."""
        if not self._request:
            return None
        folder, name = os.path.split(self._request.path)
        return os.path.join(folder, f"process-{os.getpid()}", name)

    def steps_before(self, total: float) -> int:
        """How many of the `total` steps to time before the trace."""
        plan = self._plan
        usual = (plan.steps or TRACE_AFTER_ON_GPU) if self._recorder.device.is_gpu else TRACE_AFTER_ON_CPU
        self._steps_before = int(min(plan.trace_after or usual, total))
        return self._steps_before

    def give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self._recorder.stop_tracing()

    def why_missing(self) -> str:
        early = f"the loop ended first. It starts after {self._steps_before} timed steps (--trace-after)"
        return self.obstacle or early

    def take_of_training(self, timed_step_ms: float | None, *, is_last: bool, ends_script: bool) -> Stage[None]:
        """Trace a watched loop. Unless asked to, this must not slow the training that goes on afterwards."""
        path, device = self.path(), self._recorder.device
        assert self._request and path
        with suppress(OSError):  # Saving the trace then says why it cannot.
            os.mkdir(os.path.dirname(path))
        request = structs.replace(self._request, path=path, timed_step_ms=timed_step_ms)
        if device.is_gpu and not (ends_script or self.obstacle or self._has_ended()):
            if detaching := device.detaching_tracer():
                with detaching:  # A trace that follows a detached one at once may lose its kernels, or crash.
                    yield from self.take(request, attempts=1)
                return
            if not self._plan.trace_after:
                self.give_up(CANNOT_DETACH)
            elif not is_last:
                self._remark(
                    "The GPU's profiler stays attached after the trace here, and may have slowed the later steps."
                )
        yield from self.take(request)

    def take(self, request: m.Trace, attempts: int = TRACE_ATTEMPTS) -> Stage[None]:
        for _ in range(1 if self.in_lockstep else attempts):
            try:
                if not (self.obstacle or self._has_ended() or self._recorder.traced):
                    yield from self._recorder.trace(request, take_all_steps=self.in_lockstep)
            except Exception as error:
                if faults.is_from_signal_handler(error):
                    raise
                self.give_up(str(error) if isinstance(error, NoTrace) else f"{type(error).__name__}: {error}")
        if not self._has_ended():
            self.give_up("validation, an export or a new epoch fell into every attempt. Try --trace-steps 1")
