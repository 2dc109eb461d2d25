"""`--gc-freeze on`: Python's garbage collector leaves alone all that exists when the first model is called."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH = "What exists by then is never freed if it is in a reference cycle."


class Freezing:
    def __init__(self, script: FollowedScript) -> None:
        self._script, self._has_frozen = script, False
        script.on_new_model.append(self._freeze)

    def _freeze(self, module: nn.Module) -> None:
        if not self._has_frozen:
            self._has_frozen = True
            gc.collect()  # Else the garbage so far would stay.
            gc.freeze()

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if not self._has_frozen:
            yield "--gc-freeze on cannot be applied to this script: no call of an nn.Module was seen."
        elif not gc.get_freeze_count():
            yield "The script overrides --gc-freeze on with its own gc.unfreeze()."

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        editor.before_loop("gc", ["gc.collect()", "gc.freeze()  # later collections skip all that exists by now"])
        editor.catch(CATCH)


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    gc.freeze()
    yield
    gc.unfreeze()


SETTING = TorchSetting(shows=lambda config, facts: gc.get_freeze_count() > 0, in_script=Freezing, switch=switch)
