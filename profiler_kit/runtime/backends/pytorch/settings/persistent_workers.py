"""`--persistent-workers`: whether every DataLoader that has workers keeps them between epochs."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts, Loader
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.loader import can_switch
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH_OF_ON = (
    "The workers keep their memory, and miss later changes to the dataset. "
    "From the second epoch on, a seeded run shuffles differently, so its losses differ."
)
CATCH_OF_OFF = "Each epoch then starts its workers again."


def install(config: Config) -> None:
    """Call it before `--workers` is applied, so that it sees their final number."""
    signature = inspect.signature(DataLoader.__init__)

    def make(original: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        given["persistent_workers"] = config.persistent_workers == "on" and given.get("num_workers", 0) > 0
        original(given.pop("self"), **given)

    if config.persistent_workers:
        patches.patch("torch.utils.data.DataLoader.__init__", make)


def verify(config: Config, loader: Loader) -> Iterator[str]:
    if config.persistent_workers and not loader.num_workers:
        yield "--persistent-workers changed nothing: the steps' batches come from no DataLoader with workers."


def write(config: Config, recipe: Recipe) -> None:
    if config.persistent_workers:
        recipe.before.append(f"loader = DataLoader(..., persistent_workers={config.persistent_workers == 'on'})")


class ScriptPersistence:
    def __init__(self, script: FollowedScript) -> None:
        install(script.config)

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        return verify(config, facts.loader)

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        if config.persistent_workers == "on":
            editor.give_loaders("persistent_workers", True, without_workers=False)
        else:
            editor.give_loaders("persistent_workers", False)
        editor.catch(CATCH_OF_ON if config.persistent_workers == "on" else CATCH_OF_OFF)


def shows(config: Config, facts: Facts) -> bool:
    return bool(facts.loader.persistent_workers) == (config.persistent_workers == "on")


SETTING = TorchSetting(
    write=write,
    shows=shows,
    in_script=ScriptPersistence,
    switch=lambda config, running: running.loaders.changed(persistent_workers=config.persistent_workers == "on"),
    can_switch=lambda config, running: config.persistent_workers is not None and can_switch(config, running),
)
