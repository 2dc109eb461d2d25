"""How torch takes an axis. The transforms for a process are in `process.py`, and those for a model in `convert.py`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts


@dataclass
class Parts:
    """What a step is made of. Each transform changes its share."""

    model: nn.Module
    wrapped: Any = None
    """What the step calls, if that is not the model itself."""

    shared: nn.Module | None = None
    """The model under DistributedDataParallel."""

    autocast: AbstractContextManager[Any] | None = None
    batch_changes: list[Callable[[Tensor], Tensor]] = field(default_factory=list)


@dataclass
class Recipe:
    """Only what differs from a plain fp32 loop over `model`, `optimizer`, `inputs` and `targets`."""

    model: Any
    before: list[str] = field(default_factory=list)
    each_step: list[str] = field(default_factory=list)
    optimizer: Any = None


@dataclass(frozen=True)
class Transform:
    apply: Callable[[Config, Any], object]
    """It gets the `Parts`, unless it is for the whole process."""

    verify: Callable[[Config, Facts], Iterable[str]] = lambda config, facts: ()
    """From what was read back, each reason why the setting did not take effect."""

    write: Callable[[Config, Recipe], object] = lambda config, recipe: None
    """Adds the lines that do the same in the user's code."""

    state: Callable[[], Any] | None = None
    """Reads what the result's environment says of it."""
