"""What the worker needs from a framework. Each has a folder, whose `backend` module fits `Backend`."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from profiler_kit.core.config import Config
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.measurement import PhaseEstimate, Status
from profiler_kit.core.messages import Effects, Machine, MemoryRead
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.device import Device

Mark = Callable[[str], object]
"""Begins the phase of that name."""

Alive = Callable[[], object]
"""Tells the parent that a long request is getting on."""

Build = Callable[[Config], tuple[Workload, Callable[[], Any] | None]]
"""Gives the workload, and the function that gives its next batch if it has a loader."""


OPTIMIZERS = {"sgd": ("SGD", 0.01), "adam": ("Adam", 1e-3), "adamw": ("AdamW", 1e-3)}
"""Each one's class, which has the same name in every framework, and its learning rate."""


class PreparedStep(Protocol):
    """A workload that is ready to run under one config."""

    batch: Any
    device: Device
    min_warmup_steps: int

    @property
    def run(self) -> Callable[[Mark], Any]:
        """Takes one step, marks the start of each phase, and gives whether the update was skipped."""

    def feed(self, batch: Any) -> None:
        """Put another batch on the device, for the next step."""

    def is_finite(self) -> bool:
        """Whether the latest loss or outputs are finite."""

    def graphs(self) -> int:
        """How many graphs were compiled so far."""

    def parameters(self) -> int: ...
    def trained_parameters(self) -> int: ...
    def recipe(self) -> list[str]: ...
    def read_back(self) -> Effects: ...
    def read_memory(self) -> MemoryRead: ...

    def layer_ranges(self) -> AbstractContextManager[Any]:
        """A context in which each layer's call shows in a trace."""


def take_step(step: Any, batches: int, mark: Mark, before_each: Callable[[], object] = lambda: None) -> Any:
    """Run one step of so many batches. Only a backend that supports `--accumulate` gets more than one."""
    for _ in range(batches - 1):
        before_each()
        step.accumulate(mark)
    before_each()
    return step.run(mark)


class WholeStep(PreparedStep, Protocol):
    """A step whose one phase is WHOLE_STEP."""

    def estimate_phases(self, alive: Alive) -> PhaseEstimate: ...


class Backend(Protocol):
    forkable: bool
    """Whether importing it starts no device and no thread pool, so that workers can be forked from it."""

    def describe(self) -> Machine: ...
    def given(self, config: Config) -> dict[str, Any]:
        """The config's `--set` values, checked."""

    def configure(self, config: Config, memory_limit_bytes: int | None) -> None:
        """Set what must be set before the model is built."""

    def as_workload(self, built: Any, config: Config) -> Workload: ...
    def prepare(self, workload: Workload, config: Config) -> PreparedStep: ...
    def sample(self, build: Build, config: Config, sampling: Sampling, alive: Alive) -> TrainingSample:
        """For the numerical check."""

    def explain(self, error: BaseException, config: Config) -> tuple[Status, str] | None:
        """The status and message for an error that the framework is known to raise."""


def load(framework: str) -> Backend:
    backend: Any = importlib.import_module(f"{__name__}.{FRAMEWORKS[framework].backend}.backend")
    return backend
