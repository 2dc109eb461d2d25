"""`--prefetch-factor`: how many batches each worker of every DataLoader loads ahead."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.loader import can_switch
from profiler_kit.runtime.backends.pytorch.settings.running_loaders import TORCHS_PREFETCH_FACTOR
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH = "Each batch that waits takes shared memory."


class Prefetching:
    """Make it before `--workers` is applied, so that it sees their final number."""

    def __init__(self, script: FollowedScript) -> None:
        self._script, self._signature = script, inspect.signature(DataLoader.__init__)
        self._own: set[int] = set()
        patches.patch("torch.utils.data.DataLoader.__init__", self._make)

    def _make(self, original: Any, *args: Any, **kwargs: Any) -> None:
        given = self._signature.bind(*args, **kwargs).arguments
        if given.get("num_workers", 0) > 0:
            self._own.add(given.get("prefetch_factor") or TORCHS_PREFETCH_FACTOR)
            given["prefetch_factor"] = self._script.config.prefetch_factor
        original(given.pop("self"), **given)

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if not facts.loader.num_workers:
            yield "--prefetch-factor changed nothing: the steps' batches come from no DataLoader with workers."
        elif (found := facts.loader.prefetch_factor) != config.prefetch_factor:
            yield f"--prefetch-factor {config.prefetch_factor} was asked for, but the loader's own code set {found}."
        elif self._own == {found}:
            self._script.started.unchanged["prefetch_factor"] = f"The script's prefetch_factor is already {found}."

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        editor.give_loaders("prefetch_factor", config.prefetch_factor, without_workers=None)
        editor.catch(CATCH)


def shows(config: Config, facts: Facts) -> bool:
    return facts.loader.prefetch_factor == config.prefetch_factor


SETTING = TorchSetting(
    shows=shows,
    in_script=Prefetching,
    switch=lambda config, running: running.loaders.changed(prefetch_factor=config.prefetch_factor),
    can_switch=lambda config, running: config.prefetch_factor is not None and can_switch(config, running),
)
