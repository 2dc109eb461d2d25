"""The edits that torch's settings share: to a script's models, its loaders, and its trainer's options."""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterator

from torch import nn

from profiler_kit.core.edits import Argument, CannotEdit
from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch.hooks.models import Model
from profiler_kit.runtime.backends.pytorch.settings.origins import Origins
from profiler_kit.runtime.editor import Editor
from profiler_kit.runtime.source_file import FUNCTIONS, LOOPS, SourceFile, called, dotted

_RETURN_SELF = ("to", "cuda", "cpu", "float", "train", "eval", "apply", "requires_grad_")
_DRAWS_WEIGHTS = r"\.apply$|init|reset_parameters|(?:normal|uniform)_$"
_BEFORE_WORKERS = 5
"""DataLoader's arguments before `num_workers`."""


class ScriptEditor(Editor):
    def __init__(self, origins: Origins, models: list[Model], settings: list[str], in_use: list[str]) -> None:
        """`settings` are ours that took effect. `in_use` are those that the step ran with, ours or the script's."""
        self._stack = [(each.f_code.co_filename, each.f_lineno) for each in functions.frames()][::-1]
        imported = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
        paths = (each for each in (*(file for file, _ in self._stack), *imported) if isinstance(each, str))
        super().__init__([each for each in paths if _is_editable(each)])
        self.origins, self.models, self.settings, self.in_use = origins, models, settings, in_use
        libraries = models[0].libraries if models else set()
        self.is_hugging_face = "transformers" in libraries
        self.is_lightning = bool(libraries & {"lightning", "pytorch_lightning"}) and not self.is_hugging_face

    def _running(self) -> list[tuple[SourceFile, ast.stmt]]:
        """The user's statements around the step, from the outside in."""
        held = [(self.file(file), line) for file, line in self._stack if _is_editable(file)]
        return [(file, each) for file, line in held for each in file.statements_at(line)]

    def loops(self) -> list[tuple[SourceFile, ast.stmt]]:
        return [each for each in self._running() if isinstance(each[1], LOOPS)]

    def before_loop(self, module: str, lines: list[str]) -> None:
        """Before the outermost loop around the steps, so that they run once. A trainer's call stands in for it."""
        starts = self.loops() or (self._running()[-1:] if self.is_hugging_face or self.is_lightning else [])
        if not starts:
            raise CannotEdit("the training loop is a library's")
        file, statement = starts[0]
        self.need(file, module, statement)
        self.insert_before(file, statement, lines)

    def after_each_model(self, lines: Callable[[nn.Module, str], list[str]], *, outer: bool = False) -> None:
        """`lines` gets the script's name for it. `outer` means a wrapper, such as DistributedDataParallel, itself."""
        for model in self.models:
            if (module := model.module()) is None or not lines(module, ""):
                continue
            module = module if outer else getattr(module, "module", module)
            file, statement = self._assignment(model, module)
            new = lines(module, dotted(statement.targets[0]))
            if any("torch." in line for line in new):
                self.need(file, "torch", statement)
            self.insert_after(file, self._last_to_build(file, statement), new)

    def _last_to_build(self, file: SourceFile, made: ast.Assign) -> ast.stmt:
        """The statements that follow may add layers, or draw weights, which a layout would put in another order."""
        last: ast.stmt = made
        name, block, running = dotted(made.targets[0]), file.block_of(made), {each for _, each in self._running()}
        for statement in block[block.index(made) + 1 :]:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement
            if statement in running or dotted(target) == name:
                break
            target = target.value if isinstance(target, ast.Subscript) else target
            nodes = [] if isinstance(statement, (*FUNCTIONS, ast.ClassDef)) else list(ast.walk(statement))
            draws = any(isinstance(x, ast.Call) and re.search(_DRAWS_WEIGHTS, dotted(x.func)) for x in nodes)
            if dotted(target).startswith(f"{name}.") or (draws and name in map(dotted, nodes)):
                last = statement
        return last

    def _assignment(self, model: Model, module: nn.Module) -> tuple[SourceFile, ast.Assign]:
        """The statement that first gives the model a name."""
        for call in self.origins.modules.get(id(module), ()):
            file = self.file(call.place.file)
            node: ast.AST = file.call_at(call.place)
            while isinstance(method := file.parents[node], ast.Attribute) and method.attr in _RETURN_SELF:
                node = file.parents[method]
            if isinstance(statement := file.parents[node], ast.Return):
                continue
            if not (isinstance(statement, ast.Assign) and (name := dotted(statement.targets[0]))):
                break
            # A library's call may have made the model and returned something else, such as a trainer.
            held = call.variables.get(name, module)
            is_model = isinstance(held, nn.Module) and module in held.modules()
            is_trainers = self.is_lightning or self.is_hugging_face
            is_factory = called(file.call_at(call.place)).startswith(("from_", "create_", "get_"))
            if is_model and (call.is_direct or name in call.variables or is_factory or not is_trainers):
                return file, statement
            break
        raise CannotEdit(f"no line of yours makes {model.name} and gives it a name")

    def give_loaders(
        self, name: str, value: object, *, without_workers: object = ..., datasets: set[int] | None = None
    ) -> None:
        """Give the DataLoaders an argument, or only those of the datasets with these ids.

        `without_workers` is its value in a loader that has none, for an argument that needs workers.
        """
        if "workers" in self.left_out:
            raise CannotEdit("it goes with --workers")
        if self.is_hugging_face and "DataLoader" in self.origins.by_hugging_face:
            return self.give_trainer(f"dataloader_{name}", value)
        edited = False
        loaders = (each for each in self.origins.loaders if datasets is None or each.dataset in datasets)
        for loader in (each for each in loaders if each.workers or without_workers is ...):
            call = (file := self.file(loader.place.file)).call_at(loader.place)
            given = {each.arg: each.value for each in call.keywords}
            if None in given and name not in given and (argument := self._unpacked_option(file, name, value)):
                self.give_argument(argument)
                edited = True
                continue
            if name not in given and not (loader.takes(call, name) and len(call.args) <= _BEFORE_WORKERS):
                continue  # Such as Accelerate's copy of the script's loader.
            code, count = None, given.get("num_workers")
            if None in given and not count and without_workers is not ...:
                raise _may_have_no_workers(file.where(call), name)
            if count and without_workers is not ... and ("workers" not in self.settings or self.argument_for(count, 1)):
                # Another run, or a later loader from this line, may have no workers.
                if text := dotted(count):
                    code = f"{text} > 0" if value is True else f"{value} if {text} else {without_workers}"
                elif not isinstance(count, ast.Constant):
                    raise _may_have_no_workers(file.where(count), name)
            self.set_keyword(file, call, name, value, code)
            edited = True
        if not edited:
            raise CannotEdit(f"a library makes the DataLoader, and no call of yours has {name}=")

    def _unpacked_option(self, file: SourceFile, name: str, value: object) -> Argument | None:
        """For a call with `**options`: the one option of the script from which its file takes that argument."""
        values = [each.value for each in file.nodes if isinstance(each, ast.keyword) and each.arg == name]
        for each in (each for each in file.nodes if isinstance(each, ast.Dict)):
            values += [x for key, x in zip(each.keys, each.values, strict=True) if getattr(key, "value", None) == name]
        found = {self.argument_for(each, value) for each in values} - {None}
        return found.pop() if len(found) == 1 else None

    def give_trainer(self, name: str, value: object) -> None:
        """Set an option of Lightning's Trainer or of Hugging Face's TrainingArguments."""
        if self.is_hugging_face:
            kinds = set(_subclasses(sys.modules["transformers"].TrainingArguments))
            parser, flags = "HfArgumentParser|TrlParser", (f"--{name}", f"--{name.replace('_', '-')}")
        else:
            kinds, parser, flags = {"Trainer"}, "LightningCLI", (f"--trainer.{name}",) * 2
        calls = [(file, call) for file in self.files_with("|".join(kinds)) for call in file.calls]
        calls = [(file, x) for file, x in calls if called(x) in kinds and dotted(x.func) != "transformers.Trainer"]
        running = {file for file, _ in self._running()}
        is_parsed = any(re.search(parser, file.text) for file in running)
        calls = [(file, call) for file, call in calls if file in running] or ([] if is_parsed else calls)
        if len(calls) == 1:
            self.set_keyword(*calls[0], name, value)
        elif not calls and value is not None and self.mentions(parser):
            self.give_argument(Argument(flags, (flags[0], str(value))))
        else:
            raise CannotEdit("no one call of yours sets the trainer's options")

    def check_lightning_can_clip(self) -> None:
        clips = self.mentions("gradient_clip_val") or "gradient_clip_val" in " ".join(sys.argv)
        if self.is_lightning and {"optimizer", "precision"} <= {*self.in_use} and clips:
            raise CannotEdit("Lightning refuses to clip a fused optimizer's gradients in mixed precision")


def _is_editable(file: str) -> bool:
    return file.endswith(".py") and functions.is_users(file) and os.path.isfile(file)


def _subclasses(kind: type[object]) -> Iterator[str]:
    yield kind.__name__
    for each in kind.__subclasses__():
        yield from _subclasses(each)


def _may_have_no_workers(where: str, name: str) -> CannotEdit:
    return CannotEdit(f"{where} may give a loader no workers, and it would then refuse {name}")
