"""`--gc-collect off` and `--empty-cache off`: skip the calls that a script's own code makes in its loop."""

import sys
from collections.abc import Iterable
from functools import partial
from types import CodeType, FrameType
from typing import Any

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import EMPTY_CACHE, GC_COLLECT
from profiler_kit.runtime import faults, functions, places
from profiler_kit.runtime.backends.pytorch.mistakes.clean_ups import patch_calls
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import ScriptRecipe
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting
from profiler_kit.runtime.faults import Function

LONGEST_INTERVAL = 100
"""In steps. A rarer call costs little, and may free a whole model, as between two folds."""

_WORDS = {
    GC_COLLECT: ("gc.collect() in the loop", "Objects in reference cycles will then live longer."),
    EMPTY_CACHE: ("empty_cache() in the loop", "torch will then keep more GPU memory reserved."),
}


class WithoutCalls:
    """A call is in the loop once its line has made it in two steps. One that handles an exception always runs."""

    def __init__(self, name: str, script: FollowedScript) -> None:
        self._name, self._script = name, script
        self._last_step: dict[tuple[CodeType, int], int] = {}
        self._in_loop: set[tuple[CodeType, int]] = set()
        patch_calls(name, self._call)

    def _call(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        caller = next((each for each in functions.frames() if not functions.is_ours(each.f_code)), None)
        if caller and sys.exception() is None and faults.guarded(self._is_in_loop)(caller):
            return 0 if self._name == GC_COLLECT else None
        return original(*args, **kwargs)

    def _is_in_loop(self, caller: FrameType) -> bool:
        key, steps = (caller.f_code, caller.f_lasti), self._script.steps
        if key not in self._in_loop and steps.furthest and functions.is_users(caller.f_code.co_filename):
            step = steps.loop.steps_seen
            if 0 < step - self._last_step.get(key, step) <= LONGEST_INTERVAL:
                self._in_loop.add(key)
                self._script.take_out(self._name, places.of_call(caller))
            self._last_step[key] = step
        return key in self._in_loop

    def verify(self, config: Config, facts: Facts) -> Iterable[str]:
        return ()  # A call in every tenth step has yet to show.

    def write(self, config: Config, recipe: ScriptRecipe) -> None:
        what, catch = _WORDS[self._name]
        recipe.take_out(what, self._script.taken_out.get(self._name, []), catch)


GC_COLLECT_SETTING = TorchSetting(in_script=partial(WithoutCalls, GC_COLLECT))
EMPTY_CACHE_SETTING = TorchSetting(in_script=partial(WithoutCalls, EMPTY_CACHE))
