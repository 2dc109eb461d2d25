"""The edits that give a loop of the user's own a GradScaler, which `--precision fp16` needs beside its autocast."""

import ast
import itertools
import re
from typing import Any

from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.facts import Place
from profiler_kit.runtime import functions, places
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.source_file import SourceFile, called, dotted

NAME = "grad_scaler"
CATCH = "The scaler skips updates while it finds its scale, also after a restart from a checkpoint."
_LEAVE = (ast.Break, ast.Continue, ast.Return, ast.Try)


class ScalerEdits:
    """For a loop with one backward and one optimizer. With more, only its author knows what to unscale when."""

    def __init__(self, script: FollowedScript) -> None:
        self._updates: set[Place | None] = set()
        """The user's calls of an optimizer's `step`. None is a library's."""

        script.before_updates(self._note)

    def _note(self, optimizer: Any, is_early: bool) -> None:
        if is_early:
            callers = (x for x in functions.frames() if places.package_of(x) not in ("torch", "profiler_kit"))
            caller = next(callers)
            self._updates.add(places.of_call(caller) if functions.is_users(caller.f_code.co_filename) else None)

    def add(self, editor: ScriptEditor, device: str) -> None:
        if len(self._updates) != 1 or len(editor.origins.optimizers) != 1 or not (place := next(iter(self._updates))):
            raise CannotEdit("fp16 needs a torch.amp.GradScaler, which is added only around one optimizer's own step")
        step = (file := editor.file(place.file)).call_at(place)
        calls = (call for each in editor.files_with(r"backward\(") for call in each.calls)
        backward, *others = [call for call in calls if called(call) == "backward"] or [step]
        others += [each for each in file.calls if each is not step and dotted(each.func) == dotted(step.func)]
        if others or not (called(backward) == "backward" and _is_plain(file, backward) and _is_plain(file, step)):
            raise CannotEdit(
                "fp16 needs a torch.amp.GradScaler, which is added only around one plain backward and step"
            )
        if editor.mentions(rf"GradScaler|\b{NAME}\b"):
            raise CannotEdit("the script has a GradScaler of its own, so look for its option")
        optimizer, updating = dotted(step.func).removesuffix(".step"), file.statement_of(step)
        if first := _first_to_see_gradients(editor, file, file.statement_of(backward), updating):
            editor.insert_before(file, first, [f"{NAME}.unscale_({optimizer})"])
        # Outside any function, since one that is called for each epoch would lose the scale.
        editor.at_start("torch", [f'{NAME} = torch.amp.GradScaler("{device}")'], file)
        loss = re.sub(r"\s*\.\s*backward\s*\(\s*\)\Z", "", file.text[file.start(backward) : file.end(backward)])
        loss = _unbracketed(loss)
        editor.replace(file, file.start(backward), file.end(backward), f"{NAME}.scale({loss}).backward()")
        editor.replace(file, file.start(step), file.end(step), f"{NAME}.step({optimizer})")
        editor.insert_after(file, updating, [f"{NAME}.update()"])
        editor.catch(CATCH)


def _unbracketed(code: str) -> str:
    """`(a + b)` without its brackets, but not `(a + b).sum()`."""
    return code[1:-1] if ast.parse(code, mode="eval").body.col_offset else code


def _is_plain(file: SourceFile, call: ast.Call) -> bool:
    """Whether it is a method's call without arguments, and a statement of that file by itself."""
    is_statement = isinstance(file.parents.get(call), ast.Expr)
    return is_statement and isinstance(call.func, ast.Attribute) and not (call.args or call.keywords)


def _first_to_see_gradients(
    editor: ScriptEditor, file: SourceFile, backward: ast.stmt, step: ast.stmt
) -> ast.stmt | None:
    """The statement before which to unscale them, if any comes between backward and the update, as clipping does."""
    later = (block := file.block_of(backward))[block.index(backward) + 1 :]
    if step not in later:  # Gradients that are still being added up must keep their scale.
        test = file.parents[step]
        if not (isinstance(test, ast.If) and test in later and step in test.body):
            raise CannotEdit(f"the update at {file.where(step)} does not follow backward in its block")
        if "grad" in "".join(map(ast.unparse, later[: later.index(test)])) or editor.mentions(r"\.grad\b"):
            raise CannotEdit("the script reads gradients that it is still adding up, and would see them scaled")
        later = test.body
    between = list(itertools.takewhile(lambda each: each is not step, later))
    if any(isinstance(node, _LEAVE) for each in between for node in ast.walk(each)):
        raise CannotEdit(f"the loop may leave out the update at {file.where(step)}, which a GradScaler must be told of")
    return between[0] if between else None
