"""Record a few steps with Paddle's profiler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle.profiler import Profiler, ProfilerTarget, RecordEvent

from profiler_kit.core.messages import Trace, Traced
from profiler_kit.runtime.device import module_label


class PaddleTracer:
    new_range = staticmethod(RecordEvent)

    def __init__(self, on_gpu: bool, request: Trace) -> None:
        self.steps = self._left = request.steps
        self._on_gpu, self._request = on_gpu, request
        self._profiler = Profiler(
            targets=[ProfilerTarget.CPU, *([ProfilerTarget.GPU] if on_gpu else [])],
            on_trace_ready=lambda profiler: profiler.export(request.path, "json"),
            record_shapes=True,
        )
        self._profiler.start()

    def end_step(self) -> None:
        self._left -= 1
        if self._left:  # After the last step, this would open an empty one.
            self._profiler.step()

    def stop(self) -> None:
        if self._on_gpu:
            paddle.device.synchronize()
        self._profiler.stop()

    def save(self) -> Traced:
        # Paddle puts each event's length in its name, so no viewer can add them up until the file is converted.
        return Traced(Path(self._request.path).name, self._request.timed_step_ms)


@contextmanager
def layer_ranges(model: Any) -> Iterator[None]:
    open_ranges: list[Any] = []

    def enter(label: str) -> None:
        open_ranges.append(RecordEvent(label))
        open_ranges[-1].begin()

    with ExitStack() as hooks:
        for path, layer in model.named_sublayers(include_self=True):
            label = module_label(path, layer)
            hooks.callback(layer.register_forward_pre_hook(lambda *_, label=label: enter(label)).remove)
            hooks.callback(layer.register_forward_post_hook(lambda *_: open_ranges.pop().end()).remove)
        yield
