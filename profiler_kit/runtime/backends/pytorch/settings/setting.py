"""What a setting's module provides, and the values that it works on."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.faults import Function

MakeWrapper = Callable[[nn.Module], Function]


@dataclass
class Parts:
    """What a workload's step is made of."""

    model: nn.Module
    wrapped: Any = None
    """What the step calls, if that is not the model itself."""

    shared: nn.Module | None = None
    """The model under DistributedDataParallel."""

    autocast: AbstractContextManager[Any] | None = None
    batch_changes: list[Callable[[Tensor], Tensor]] = field(default_factory=list)


class ScriptSetting(Protocol):
    """A setting in one script. It patches torch as it is made."""

    def verify(self, config: Config, facts: Facts) -> Iterable[str]:
        """Each reason why the setting did not take effect. The last one is reported."""

    def edit(self, config: Config, editor: ScriptEditor) -> object:
        """Add its edits to the script, or raise CannotEdit. It is called only if the setting took effect."""


@dataclass(frozen=True, kw_only=True)
class TorchSetting:
    check: Callable[[Config], object] = lambda config: None
    """Raises Unsupported where a workload cannot have the setting."""

    apply_to_process: Callable[[Config], object] | None = None
    """A setting that has this works in a script as it does in a workload."""

    apply_to_model: Callable[[Config, Parts], object] | None = None
    verify: Callable[[Config, Facts], Iterable[str]] = lambda config, facts: ()
    """Each reason why the setting did not take effect."""

    write: Callable[[Config, Recipe], object] = lambda config, recipe: None
    """Adds the lines that do the same in a workload's loop."""

    shows: Callable[[Config, Facts], bool] | None = None
    """Whether a script's patched copy has the setting. Without this, `verify` decides."""

    in_script: Callable[[FollowedScript], ScriptSetting] | None = None
    """Without this or `apply_to_process`, the setting is refused for a script."""

    switch: Callable[[Config, Running], AbstractContextManager[MakeWrapper | None]] | None = None
    """Applies the setting between two steps, and undoes it on exit. Without this, `tune` starts a trial for it.

    Its patches are undone for it. It may give what makes a `wrapper(call, *args, **kwargs)` for each model.
    """

    can_switch: Callable[[Config, Running], bool] = lambda config, running: True
    """Whether `switch` gives this training what a fresh trial would."""

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        """For a setting of the whole process, a script gets the same lines as a workload."""
        self.write(config, recipe := Recipe(None))
        if recipe.before:
            editor.at_start("torch", recipe.before)
