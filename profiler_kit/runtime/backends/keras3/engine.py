"""What a Keras step needs from the framework beneath it."""

from collections.abc import Callable
from typing import Any, Protocol

from profiler_kit.core.messages import Effects, Trace
from profiler_kit.runtime.backends import Clock, Mark
from profiler_kit.runtime.backends.ranges import Range

Forward = Callable[[Any], tuple[Any, list[Any]]]
"""From the data to the loss, and the model's outputs."""


class Engine(Protocol):
    clock: Clock
    gpu_ids: list[str]
    can_mark: bool
    """Whether the clock can be read inside a step without changing the step."""

    @property
    def new_range(self) -> Range: ...

    def train_function(self, trainer: Any) -> Callable[[Any], Any]:
        """The trainer's own step, as `fit` runs it."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def without_gradients(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...

    def differentiated(self, forward: Forward, weights: list[Any], scale: float) -> Callable[[Any], Any]:
        """Compiled, from the data to what `forward` gives and the gradients of `scale` times the loss."""

    def graphs(self) -> int:
        """How many were compiled so far."""

    def reset_peak_memory(self) -> None: ...
    def peak_memory(self) -> tuple[int | None, int | None]: ...
    def recipe(self) -> list[str]: ...

    def read_back(self, forward: Forward, data: Any, weights: list[Any], samples: int | None) -> Effects:
        """With no `weights`, of inference."""

    def capture(self, run: Callable[[Mark], None], phases: tuple[str, ...], request: Trace, alive: Mark) -> None: ...
