"""A wait for a queue before the model has run is a wait for data, as with a thread that prefetches batches."""

import multiprocessing.queues
import queue
from threading import get_ident
from typing import Any

from profiler_kit.core.measurement import DATA, OTHER
from profiler_kit.runtime import faults
from profiler_kit.runtime.drivers.steps import WAITING, StepFinder
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.patching import patch


def follow_queues(steps: StepFinder) -> None:
    clock = steps.loop.clock

    def as_data(original: Function, *args: Any, **kwargs: Any) -> Any:
        clock.limit()
        clock.mark(DATA)
        try:
            return original(*args, **kwargs)
        finally:
            clock.mark(OTHER)

    def get(original: Function, box: Any, block: bool = True, timeout: float | None = None) -> Any:
        if get_ident() == steps.thread and block and steps.furthest and steps.state is WAITING and clock.phase == OTHER:
            return faults.observe(as_data, original, box, block, timeout)
        return original(box, block, timeout)

    for kind in (queue.Queue, multiprocessing.queues.Queue):
        patch(kind, "get", get)
