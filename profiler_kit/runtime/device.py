"""What the recorder needs from a framework's device. The defaults suit a CPU under any framework, or none."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from profiler_kit.core.messages import Trace, Traced


class NoTrace(Exception):
    """No trace can be taken. The message says why."""


class Tracer(Protocol):
    """A framework's profiler, which runs from when this is made."""

    steps: int
    """How many it must see, with any that only warm it up."""

    def new_range(self, name: str) -> AbstractContextManager[Any]: ...

    def end_step(self) -> None: ...

    def stop(self) -> None:
        """Stop the profiler. It may be called at any point."""

    def save(self) -> Traced: ...


@dataclass(frozen=True, kw_only=True)
class Device:
    is_gpu: bool = False
    gpu_ids: tuple[str, ...] = ()
    """Names under which the driver may know the GPU, best first."""

    new_event: Callable[[], Any] | None = None
    stream: Callable[[], Any] = lambda: None
    """Where to record the next event. None while none can be, as during the capture of a CUDA graph."""

    is_capturing: Callable[[], bool] = lambda: False
    """While a CUDA graph is captured, even asking about an event spoils it."""

    wait: Callable[[], object] | None = None
    """Returns once all queued work is done."""

    peak_memory: Callable[[], tuple[int | None, int | None]] = lambda: (None, None)
    """Allocated and reserved bytes."""

    allocated_bytes: Callable[[], int] | None = None
    reset_peak_memory: Callable[[], object] = lambda: None
    start_tracer: Callable[[Trace], Tracer] | None = None
    detaching_tracer: Callable[[], AbstractContextManager[None] | None] = lambda: None
    """A GPU's profiler slows the steps after its trace, unless the trace is taken within this. None where unsafe."""


def module_label(path: str, module: object) -> str:
    """The name of a layer's range in a trace."""
    # Profilers write names into their JSON unescaped, and TensorFlow's reads what follows a # as arguments.
    return re.sub(r'["#\\\x00-\x1f]', "_", f"module: {path}{' ' if path else ''}({type(module).__name__})")
