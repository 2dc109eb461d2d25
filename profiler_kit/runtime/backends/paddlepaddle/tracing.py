"""Record a few steps with Paddle's profiler."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle.profiler import Profiler, ProfilerTarget, RecordEvent

from profiler_kit.core.messages import Trace
from profiler_kit.runtime.backends import Mark
from profiler_kit.runtime.backends.ranges import module_label, run_in_phases
from profiler_kit.traces.reading import read_trace
from profiler_kit.traces.to_chrome import write_chrome


def capture(
    run: Callable[[Mark], None], phases: tuple[str, ...], model: Any, on_gpu: bool, request: Trace, alive: Mark
) -> None:
    """A `model` gets a range around each of its layers."""
    with tempfile.TemporaryDirectory() as folder, _layer_ranges(model):
        path = Path(folder, "trace.json")
        with Profiler(
            targets=[ProfilerTarget.CPU, *[ProfilerTarget.GPU] * on_gpu],
            on_trace_ready=lambda profiler: profiler.export(str(path), "json"),
            record_shapes=True,
        ) as profiler:
            for index in range(request.steps):
                if index:  # After the last step, this would open an empty one.
                    profiler.step()
                run_in_phases(run, phases, RecordEvent)
                alive()
            if on_gpu:
                paddle.device.synchronize()
        # Paddle puts each event's length in its name, so that no viewer can add them up.
        write_chrome(read_trace(path), Path(request.path), {"profkit": {"timed_step_ms": request.timed_step_ms}})


@contextmanager
def _layer_ranges(model: Any) -> Iterator[None]:
    open_ranges: list[Any] = []

    def enter(label: str) -> None:
        open_ranges.append(RecordEvent(label))
        open_ranges[-1].begin()

    with ExitStack() as hooks:
        for path, layer in model.named_sublayers(include_self=True) if model is not None else ():
            label = module_label(path, layer)
            hooks.callback(layer.register_forward_pre_hook(lambda *_, label=label: enter(label)).remove)
            hooks.callback(layer.register_forward_post_hook(lambda *_: open_ranges.pop().end()).remove)
        yield
