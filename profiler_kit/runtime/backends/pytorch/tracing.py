"""Trace the steps of the measuring loop."""

import torch
from torch.profiler import record_function

from profiler_kit.core.messages import Trace
from profiler_kit.runtime.backends import Mark, Run
from profiler_kit.runtime.backends.ranges import run_in_phases
from profiler_kit.runtime.backends.torch_tracing import Recording


def capture(run: Run, phases: tuple[str, ...], device: torch.device, request: Trace, alive: Mark) -> None:
    with Recording(device, request, memory=True) as recording:
        for _ in range(request.steps + 1):
            run_in_phases(run, phases, record_function)
            recording.step()
            alive()
    recording.save()
