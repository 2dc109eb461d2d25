"""`--anomaly-detection off`: keep a script from switching autograd's anomaly detection on."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.mistakes import anomaly
from profiler_kit.runtime.backends.pytorch.mistakes.switched_on import on_switching_on
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.source_file import SourceFile, called

NAME = "anomaly_detection"
CATCH = "A NaN in backward will then raise no error."
FIRST_STEPS = 2
_SWITCHES = ("detect_anomaly", "set_detect_anomaly", "set_anomaly_enabled")


class WithoutAnomalyDetection:
    def __init__(self, script: FollowedScript) -> None:
        self._script = script
        patches.patch(anomaly.SETTER, _stay_off)
        on_switching_on(anomaly.SETTER, torch.is_anomaly_enabled, self._note)

    def _note(self, by_library: bool) -> None:
        script = self._script
        if script.steps.loop.steps_seen < FIRST_STEPS or NAME not in script.taken_out:
            script.take_out(NAME, anomaly.switched_on_at(by_library))

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if torch.is_anomaly_enabled():
            yield "--anomaly-detection off was asked for, but the script switches it on in a way that profkit missed."
        elif NAME not in self._script.taken_out:
            yield "--anomaly-detection off changed nothing: the script's first steps do not use anomaly detection."

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        if not (places := self._script.taken_out[NAME]):
            raise CannotEdit("a library switches it on")
        for place in places:
            file = editor.file(place.file)
            _take_out(editor, file, file.node_at(place))
        editor.catch(CATCH)


def _is_switch(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and called(node) in _SWITCHES


def _take_out(editor: ScriptEditor, file: SourceFile, node: ast.Call | ast.keyword | ast.With) -> None:
    if isinstance(node, ast.keyword):
        return editor.set_value(file, node.value, False)
    statement = file.statement_of(node)
    call = node.items[0].context_expr if isinstance(node, ast.With) else node
    call = choice if isinstance(choice := file.parents[call], ast.IfExp) else call
    if isinstance(call, ast.IfExp) and _is_switch(call.body) != _is_switch(call.orelse):
        if argument := editor.argument_for(call.test, _is_switch(call.orelse)):
            return editor.give_argument(argument)
        other = call.orelse if _is_switch(call.body) else call.body
        return editor.replace(file, file.start(call), file.end(call), file.text[file.start(other) : file.end(other)])
    if not (isinstance(call, ast.Call) and _is_switch(call)):
        raise CannotEdit(f"a library switches it on, for {file.where(node)}")
    block = file.parents[statement]
    conditions = [*call.args[:1], *([block.test] if isinstance(block, ast.If) and block.body == [statement] else [])]
    is_global = not isinstance(statement, ast.With)
    if is_global and (argument := next(filter(None, (editor.argument_for(x, False) for x in conditions)), None)):
        editor.give_argument(argument)
    elif not isinstance(statement, ast.With):
        editor.remove_call(file, call)
    elif call.args and not isinstance(call.args[0], ast.Constant) and called(call) != "detect_anomaly":
        editor.set_value(file, call.args[0], False)
    else:
        editor.dissolve(file, statement)


def _stay_off(original: Function, mode: Any, *args: Any, **kwargs: Any) -> None:
    original(False, *args, **kwargs)


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    setter, wanted = patches.get(anomaly.SETTER), (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())

    def note(original: Function, mode: bool, check_nan: bool = True) -> None:
        nonlocal wanted
        wanted = mode, check_nan

    setter(False)
    patches.patch(anomaly.SETTER, note)
    yield
    setter(*wanted)


SETTING = TorchSetting(
    shows=lambda config, facts: facts.mistakes.anomaly_detection is None,
    in_script=WithoutAnomalyDetection,
    switch=switch,
)
