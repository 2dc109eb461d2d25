"""A wait for a queue or a future before the model has run is a wait for data, as with a thread that prefetches."""

import multiprocessing.queues
import queue
from concurrent.futures import Future
from threading import get_ident
from typing import Any

from profiler_kit.core.measurement import DATA, OTHER
from profiler_kit.runtime import faults
from profiler_kit.runtime.drivers.steps import WAITING, StepFinder
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.loaders import first_shape
from profiler_kit.runtime.patching import patch


def follow_queues(steps: StepFinder) -> None:
    clock = steps.loop.clock

    def as_data(original: Function, source: Any, *args: Any, **kwargs: Any) -> Any:
        clock.limit()
        clock.mark(DATA)
        item = None
        try:
            return (item := original(source, *args, **kwargs))
        finally:
            if isinstance(source, Future) and not first_shape(item):  # It was other work, such as saving.
                clock.rename(OTHER)
            clock.mark(OTHER)

    def waiting(original: Function, *args: Any, **kwargs: Any) -> Any:
        if get_ident() == steps.thread and steps.furthest and steps.state is WAITING and clock.phase == OTHER:
            blocks = isinstance(args[0], Future) or kwargs.get("block", args[1] if args[1:] else True)
            return faults.observe(as_data, original, *args, **kwargs) if blocks else original(*args, **kwargs)
        return original(*args, **kwargs)

    for owner, name in ((queue.Queue, "get"), (multiprocessing.queues.Queue, "get"), (Future, "result")):
        patch(owner, name, waiting)
