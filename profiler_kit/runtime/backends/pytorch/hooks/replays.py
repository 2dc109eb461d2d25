"""A CUDA graph that a script captured around a whole step runs no Python. Each of its replays is a step."""

import weakref
from threading import get_ident
from typing import Any

from profiler_kit.core.measurement import WHOLE_STEP
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.faults import observing
from profiler_kit.runtime.recorder import Step


def follow_replays(steps: StepFinder) -> None:
    loop, seen_before = steps.loop, 0
    captured: weakref.WeakKeyDictionary[Any, tuple[int, Step]] = weakref.WeakKeyDictionary()

    def begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen_before
        seen_before = loop.steps_seen
        loop.between_steps()  # Nothing can be done from here until the capture ends.
        loop.observer.discard_flop_count()
        loop.recorder.stop_tracing()
        return original(graph, *args, **kwargs)

    def end(original: Any, graph: Any) -> Any:
        if not steps.marked:
            captured[graph] = loop.steps_seen - seen_before, loop.latest_step
        return original(graph)

    def replay(original: Any, graph: Any) -> Any:
        count, step = captured.get(graph, (0, loop.latest_step))
        if not count or get_ident() != steps.thread:
            return original(graph)
        loop.observer.discard_flop_count()  # A replay runs no operator that could be counted.
        loop.clock.mark(WHOLE_STEP)
        original(graph)
        calls, nodes = step.inputs
        loop.inputs.calls, loop.inputs.nodes = count * list(calls), count * nodes
        loop.end_step(count * step.samples, tokens=count * step.tokens)
        steps.begin_step()
        loop.between_steps()

    for name, around in (("capture_begin", begin), ("capture_end", end), ("replay", replay)):
        patches.patch(f"torch.cuda.CUDAGraph.{name}", observing(around))
