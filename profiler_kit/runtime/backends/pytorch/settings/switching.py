"""Switch a running workload or script from one config to another. Its timings only choose: see `tune`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import structs
from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.runtime import patching
from profiler_kit.runtime.backends.pytorch.settings import table
from profiler_kit.runtime.backends.pytorch.settings.running import FIRST_SCALE, Running
from profiler_kit.runtime.backends.pytorch.settings.running_loaders import RunningLoaders
from profiler_kit.runtime.faults import Function

if TYPE_CHECKING:
    from profiler_kit.runtime.backends.pytorch.hooks.models import Model
    from profiler_kit.runtime.backends.pytorch.hooks.passes import TorchHooks

Wrappers = list[Callable[[nn.Module], Function]]


class Switcher:
    def __init__(self, running: Running, device: str) -> None:
        self._running, self._device = running, device
        self._applied: dict[str, tuple[Any, ExitStack, Wrappers]] = {}
        """By setting: its value, what undoes it, and its wrapper for the models if it has one."""

    def _changes(self, config: Config) -> dict[str, Any]:
        first = self._running.config
        return {name: value for name, value in structs.asdict(config).items() if value != getattr(first, name)}

    def can_switch(self, config: Config) -> bool:
        on_device = structs.replace(config, device=self._device)
        for name in self._changes(config):
            if not ((setting := table.SETTINGS.get(name)) and setting.switch):
                return False
            try:
                if not config.script:
                    setting.check(on_device)
                if not setting.can_switch(on_device, self._running):
                    return False
            except Unsupported:  # A fresh trial says so.
                return False
        return True

    def switch(self, config: Config) -> None:
        """A setting that stays is left alone, since a layout or a loader takes time to change."""
        changes, applied = self._changes(config), self._applied
        for name in [name for name in reversed(applied) if name not in changes or changes[name] != applied[name][0]]:
            applied.pop(name)[1].close()
        for name, setting in table.SETTINGS.items():
            if name in changes and name not in applied and setting.switch:
                with patching.undone_by(undo := ExitStack()):
                    wrapper = undo.enter_context(
                        setting.switch(structs.replace(config, device=self._device), self._running)
                    )
                applied[name] = changes[name], undo, [wrapper] if wrapper else []
        self._running.wrap_calls([each for name in table.SETTINGS if name in applied for each in applied[name][2]])
        self._running.loaders.refresh()


class RunningScript:
    def __init__(self, hooks: "TorchHooks", config: Config, optimizers: Callable[[], list[Any]]) -> None:
        self._hooks, self.config, self.optimizers = hooks, config, optimizers
        self._arounds: dict[Model, Function | None] = {}
        self.loaders = RunningLoaders(hooks.batches.training_epochs)

    def models(self) -> list[nn.Module]:
        return [module for model in self._hooks.models.known.values() if (module := model.module()) is not None]

    def wrap_calls(self, wrappers: Wrappers) -> None:
        for model in self._hooks.models.known.values():
            model.around = self._arounds.setdefault(model, model.around)
            for make in wrappers if (module := model.module()) is not None else ():
                assert module is not None
                model.around = partial(_nested, make(module), model.around)

    @contextmanager
    def scaling_loss(self) -> Iterator[None]:
        from profiler_kit.runtime.backends.pytorch.settings.loss_scaling import Scaler

        # It has not seen the optimizers being made, so after an overflow they get gradients of zero.
        Scaler(self._hooks.steps, self._hooks.models.weights, FIRST_SCALE).in_use = True
        yield


def _nested(outer: Function, inner: Function | None, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    return outer(partial(inner, call) if inner else call, *args, **kwargs)
