"""What a Keras step needs from the framework beneath it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from profiler_kit.core.messages import Effects
from profiler_kit.runtime.device import Device

Forward = Callable[[Any], tuple[Any, list[Any]]]
"""From the data to the loss, and the model's outputs."""


class Engine(Protocol):
    device: Device
    can_mark: bool
    """Whether the clock can be read inside a step without changing the step."""

    def new_range(self, name: str) -> AbstractContextManager[Any]: ...

    def train_function(self, trainer: Any) -> Callable[[Any], Any]:
        """The trainer's own step, as `fit` runs it."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def without_gradients(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...

    def differentiated(self, forward: Forward, weights: list[Any], scale: float) -> Callable[[Any], Any]:
        """Compiled, from the data to what `forward` gives and the gradients of `scale` times the loss."""

    def graphs(self) -> int:
        """How many were compiled so far."""

    def recipe(self) -> list[str]: ...

    def read_back(self, forward: Forward, data: Any, weights: list[Any]) -> Effects:
        """With no `weights`, of inference."""
