"""What a recorder needs from the loop's framework. As it stands, it suits a loop in any or none."""

import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from profiler_kit.core.config import UNKNOWN
from profiler_kit.core.messages import Began, Trace
from profiler_kit.core.result import OTHER, PHASES
from profiler_kit.runtime.backends.ranges import Range

QUEUED = (
    "The device works through a queue, and these are the host's times. The mean step holds, but a phase may be "
    "charged for work that an earlier one queued."
)


class NoTrace(Exception):
    """Why none can be taken."""


class Tracer(Protocol):
    steps: int
    """How many it must see, with any that only warm it up."""

    def start(self) -> None: ...
    def enter(self, phase: str) -> None: ...
    def step(self) -> None: ...

    def stop(self) -> None:
        """May be called at any point, and again."""

    def save(self) -> None: ...


class PhaseRanges:
    """Keeps one profiler range open, that of the current phase."""

    def __init__(self, new_range: Range) -> None:
        self._new_range, self._open = new_range, ExitStack()

    def enter(self, phase: str) -> None:
        self._open.close()
        if phase in PHASES and phase != OTHER:
            self._open.enter_context(self._new_range(phase))


class Runtime:
    new_event: Callable[[], Any] | None = None
    """Set by `describe`, on a GPU whose events can time a phase."""

    def __init__(self) -> None:
        self.on_gpu = False

    def describe(self, began: Began) -> None:
        """Fill in what the first step has shown."""
        began.environment["python"] = platform.python_version()
        began.settings = dict.fromkeys(("framework", "device", "precision", "memory_format", "compile"), UNKNOWN)
        if "jax" in sys.modules or "paddle" in sys.modules:
            began.remarks.append("These are the host's times. On a GPU, wait for it at the end of each phase.")

    def graphs(self) -> int:
        """A number that moves whenever something is compiled."""
        return 0

    def peak_memory(self) -> tuple[int | None, int | None]:
        return None, None

    def tracer(self, request: Trace) -> Tracer:
        raise NoTrace("only torch and TensorFlow loops can be traced")

    def close(self) -> None:
        """Undo whatever was put into the framework."""
