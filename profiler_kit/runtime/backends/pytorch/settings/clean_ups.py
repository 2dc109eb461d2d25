"""`--gc-collect off` and `--empty-cache off`: skip the calls that a script's own code makes in its loop."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import EMPTY_CACHE, GC_COLLECT
from profiler_kit.runtime import faults, functions, places
from profiler_kit.runtime.backends.pytorch.mistakes.clean_ups import in_place_of, patch_calls
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.source_file import FUNCTIONS, LOOPS, dotted

LONGEST_INTERVAL = 100
"""In steps. A rarer call costs little, and may free a whole model, as between two folds."""

_STEPS = ("forward", "training_step", "on_train_batch_end", "on_step_end", "compute_loss")
_CALLS = {
    GC_COLLECT: (["gc.collect"], "Objects in reference cycles will then live longer."),
    EMPTY_CACHE: (["torch.cuda.empty_cache"], "torch will then keep more GPU memory reserved."),
}


def _unless(is_skipped: Function, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    caller = next((each for each in functions.frames() if not functions.is_ours(each.f_code)), None)
    if caller and sys.exception() is None and is_skipped(caller):
        return 0 if name == GC_COLLECT else None
    return original(*args, **kwargs)


@contextmanager
def _switch(name: str, config: Config, running: Running) -> Iterator[None]:
    in_place_of[name] = partial(_unless, lambda caller: functions.is_users(caller.f_code.co_filename), name)
    yield
    del in_place_of[name]


class WithoutCalls:
    """A call is in the loop once its line has made it in two steps. One that handles an exception always runs."""

    def __init__(self, name: str, script: FollowedScript) -> None:
        self._name, self._script = name, script
        self._last_step: dict[tuple[CodeType, int], int] = {}
        self._in_loop: set[tuple[CodeType, int]] = set()
        patch_calls(name, partial(_unless, faults.guarded(self._is_in_loop), name))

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

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        names, catch = _CALLS[self._name]
        seen = [(editor.file(place.file), place) for place in self._script.taken_out.get(self._name, [])]
        calls = [(file, file.call_at(place)) for file, place in seen]
        for file, loop in editor.loops()[-1:]:
            calls += [(file, call) for call in _at_intervals(loop) if dotted(call.func) in names]
        if not calls:
            raise CannotEdit("the first steps make no such call")
        for file, call in calls:
            holder = next((each for each in file.around(call) if isinstance(each, (*LOOPS, *FUNCTIONS))), None)
            if (
                isinstance(holder, FUNCTIONS)
                and holder.name not in _STEPS
                and editor.mentions(rf"\b{holder.name}\b") > 2
            ):
                raise CannotEdit(f"it is in {holder.name}(), which is called from elsewhere too")
            editor.remove_call(file, call)
        editor.catch(catch)


def _at_intervals(loop: ast.stmt) -> Iterator[ast.Call]:
    """The calls under a test such as `step % 10 == 0`, which the first steps have not reached."""
    for node in ast.walk(loop):
        match node:
            case ast.If(test=ast.Compare(left=ast.BinOp(op=ast.Mod(), right=ast.Constant(int(steps))))):
                statements = node.body if steps <= LONGEST_INTERVAL else []
                yield from (x.value for x in statements if isinstance(x, ast.Expr) and isinstance(x.value, ast.Call))


GC_COLLECT_SETTING = TorchSetting(in_script=partial(WithoutCalls, GC_COLLECT), switch=partial(_switch, GC_COLLECT))
EMPTY_CACHE_SETTING = TorchSetting(in_script=partial(WithoutCalls, EMPTY_CACHE), switch=partial(_switch, EMPTY_CACHE))
