"""A training that is under way, as a setting sees it when it is switched between two steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch.settings.running_loaders import RunningLoaders
from profiler_kit.runtime.faults import Function


class Running(Protocol):
    config: Config
    """What it was started with."""

    loaders: RunningLoaders

    def models(self) -> list[nn.Module]: ...
    def optimizers(self) -> list[Any]: ...

    def wrap_calls(self, wrappers: list[Callable[[nn.Module], Function]]) -> None:
        """For each model, each gives a `wrapper(call, *args, **kwargs)`. They replace those of the last call."""

    def scaling_loss(self) -> AbstractContextManager[object]:
        """With a gradient scaler, for fp16."""


FIRST_SCALE = 2.0**10
"""From torch's own 65536, the first updates would be skipped and look cheap."""
