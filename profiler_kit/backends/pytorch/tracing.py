"""Record a few steps with torch.profiler."""

import json
import os
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from profiler_kit.backends import Mark
from profiler_kit.backends.ranges import run_in_phases
from profiler_kit.messages import Trace


def capture(
    run: Callable[[Mark], None],
    phases: tuple[str, ...],
    device: torch.device,
    request: Trace,
    alive: Mark,
) -> None:
    on_gpu, steps = device.type == "cuda", request.steps
    with profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])],
        # The profiler can miss kernels at its start, so its first step is not kept.
        schedule=schedule(wait=0, warmup=1, active=steps, repeat=1),
        record_shapes=True,
        profile_memory=True,
        with_stack=request.with_stack,
    ) as profiler:
        for index in range(steps + 1):
            if index == steps:
                profiler.add_metadata_json("profkit", json.dumps({"timed_step_ms": request.timed_step_ms}))
            run_in_phases(run, phases, record_function)
            if on_gpu and index in (0, steps):
                # The trace then holds the kernels of the kept steps: all of them, and no others.
                torch.cuda.synchronize(device)
            profiler.step()
            alive()
    partial = f"{request.path}.partial.gz"
    profiler.export_chrome_trace(partial)
    os.replace(partial, request.path)
