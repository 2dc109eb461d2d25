"""What the worker needs from a framework. Each backend is a package that fits `Backend`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from profiler_kit.core.config import Config
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.messages import Effects, Machine, Trace
from profiler_kit.core.result import Numerics, PhaseEstimate, Status
from profiler_kit.core.workload import Workload

Mark = Callable[[], object]
Run = Callable[[Mark], None]
Build = Callable[[Config], Workload]

TRAINING = ("forward", "backward", "update")

OPTIMIZERS = {"sgd": ("SGD", 0.01), "adam": ("Adam", 1e-3), "adamw": ("AdamW", 1e-3)}
"""Each one's class, which has the same name in every framework, and its learning rate."""


class Clock(Protocol):
    def start(self, marks: int) -> Mark:
        """Wait for the device, and give the function that takes each of the next `marks` readings."""

    def stop(self) -> tuple[list[float], list[float] | None]:
        """The milliseconds between readings; on an accelerator, the host's too."""


@dataclass(frozen=True, slots=True)
class Health:
    """What happened in the steps since it was last asked for."""

    skipped: list[int]
    finite: bool
    compilations: int


class Step(Protocol):
    """A workload that is ready to run under one config."""

    phases: tuple[str, ...]
    clock: Clock
    min_warmup_steps: int
    gpu_ids: list[str]
    """Names under which the driver may know the GPU, best first."""

    @property
    def run(self) -> Callable[[Mark], None]:
        """Takes one step, and calls the mark at the end of each phase."""

    def feed(self, batch: Any) -> None:
        """Put another batch on the device, for the next step."""

    def health(self) -> Health: ...
    def parameters(self) -> int: ...
    def input_shapes(self) -> list[list[int]]: ...
    def samples_per_step(self) -> int | None: ...
    def recipe(self) -> list[str]: ...
    def reset_peak_memory(self) -> None: ...

    def peak_memory(self) -> tuple[int | None, int | None]:
        """Allocated and reserved bytes on an accelerator."""

    def read_back(self) -> Effects: ...

    def trace(self, run: Run, phases: tuple[str, ...], request: Trace, alive: Mark) -> None:
        """`run` is the step with whatever the loop puts before it."""


class WholeStep(Step, Protocol):
    """A step whose one phase is WHOLE_STEP."""

    def estimate_phases(self, alive: Mark) -> PhaseEstimate: ...


class Backend(Protocol):
    forkable: bool
    """Whether importing it starts no device and no thread pool, so that workers can be forked from it."""

    def describe(self) -> Machine: ...
    def validate(self, config: Config) -> None: ...

    def configure(self, config: Config, memory_limit_bytes: int | None) -> None:
        """Set what must be set before the model is built."""

    def as_workload(self, built: Any, config: Config) -> Workload: ...
    def prepare(self, workload: Workload, config: Config) -> Step: ...
    def check_numerics(self, build: Build, config: Config, alive: Mark) -> Numerics: ...

    def explain(self, error: BaseException, config: Config) -> tuple[Status, str] | None:
        """The status and message for an error that the framework is known to raise."""


def load(framework: str) -> Backend:
    backend: Any = importlib.import_module(f"{__name__}.{FRAMEWORKS[framework].backend}.backend")
    return backend
