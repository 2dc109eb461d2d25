"""`--workers`: `num_workers` of every DataLoader, changed as it is made."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts, Loader
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.running_loaders import NEED_WORKERS
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH = "A seeded run may then draw other random numbers, and log other losses."


class Workers:
    """Patches DataLoader. For a workload, the backend makes this before the build, and the worker calls `verify`."""

    def __init__(self, count: int) -> None:
        self._count, self._signature = count, inspect.signature(DataLoader.__init__)
        self.own_counts: set[int] = set()
        self.dropped: set[str] = set()
        patches.patch("torch.utils.data.DataLoader.__init__", self._make)

    def _make(self, original: Any, *args: Any, **kwargs: Any) -> None:
        given = self._signature.bind(*args, **kwargs).arguments
        self.own_counts.add(given.get("num_workers", 0))
        given["num_workers"] = self._count
        if not self._count:
            self.dropped.update(name for name in NEED_WORKERS if given.pop(name, None))
        original(given.pop("self"), **given)


def verify(config: Config, loader: Loader) -> Iterator[str]:
    if config.workers is None or loader.num_workers == config.workers:
        return
    if loader.num_workers is None:
        yield "--workers changed nothing: the steps' batches come from no DataLoader."
    else:
        yield f"--workers {config.workers} was asked for, but the loader's own code set {loader.num_workers}."


def write(config: Config, recipe: Recipe) -> None:
    if config.workers is not None:
        recipe.before.append(f"loader = DataLoader(..., num_workers={config.workers})")


class ScriptLoader:
    def __init__(self, script: FollowedScript) -> None:
        self._script, self._workers = script, Workers(script.config.workers or 0)

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if self._workers.own_counts == {config.workers}:
            self._script.started.unchanged["workers"] = f"The script already uses {config.workers} workers."
        return verify(config, facts.loader)

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        editor.give_loaders("num_workers", config.workers)
        for name in sorted(self._workers.dropped):
            editor.give_loaders(name, NEED_WORKERS[name])
        editor.catch(CATCH)


def can_switch(config: Config, running: Running) -> bool:
    """For any setting of a loader."""
    return bool(running.loaders.epochs())


SETTING = TorchSetting(
    write=write,
    shows=lambda config, facts: not any(verify(config, facts.loader)),
    in_script=ScriptLoader,
    switch=lambda config, running: running.loaders.changed(num_workers=config.workers),
    can_switch=lambda config, running: config.workers is not None and can_switch(config, running),
)
