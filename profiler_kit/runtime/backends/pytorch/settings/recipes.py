"""Recipes: the lines that give the user's code a config's settings. A script's also say where each line goes."""

import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from profiler_kit.core import facts
from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.hooks.models import Model
from profiler_kit.runtime.faults import observing

Place = tuple[str, int]

_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?=(?!=)")
MOST_MODELS = 4


@dataclass
class Recipe:
    """The lines that differ from a plain fp32 loop over `model`, `optimizer`, `inputs` and `targets`."""

    model: Any
    before: list[str] = field(default_factory=list)
    each_step: list[str] = field(default_factory=list)
    optimizer: Any = None
    outputs: str = "model(inputs)"


class Origins:
    """The user's lines that make modules, optimizers and loaders, noted until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self.modules: dict[int, list[Place]] = {}
        self.optimizers: dict[Place, str] = {}
        self.loaders: dict[Place, None] = {}
        self.by_hugging_face: set[str] = set()
        """The classes of the optimizers and loaders that Hugging Face's trainer made from its own options."""

        for kind in ("nn.Module", "optim.Optimizer", "utils.data.DataLoader"):
            stack.callback(patches.patch(f"torch.{kind}.__init__", observing(self._note)))

    def _note(self, original: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        users = (each for each in functions.frames() if functions.is_users(each.f_code.co_filename))
        places = [(each.f_code.co_filename, each.f_lineno) for each in users if not _initialises(each, made)]
        if isinstance(made, nn.Module):
            self.modules[id(made)] = places[:4]
        elif _is_by_hugging_face(made):
            self.by_hugging_face.add(type(made).__name__)
        elif places and isinstance(made, DataLoader):
            self.loaders[places[0]] = None
        elif places:
            self.optimizers[places[0]] = type(made).__name__
        original(made, *args, **kwargs)


def _initialises(frame: Any, made: object) -> bool:
    code = frame.f_code
    return code.co_name == "__init__" and bool(code.co_argcount) and frame.f_locals.get(code.co_varnames[0]) is made


def _is_by_hugging_face(made: object) -> bool:
    stack = (each for each in functions.frames() if not (functions.is_ours(each.f_code) or _initialises(each, made)))
    maker = next(stack)
    if maker.f_globals.get("__name__") != "transformers.trainer":
        return False
    return isinstance(made, DataLoader) or not getattr(maker.f_locals.get("self"), "optimizer_cls_and_kwargs", None)


class ScriptRecipe(Recipe):
    """A script's edits. `before` goes at the script's start, and the lines of `after` name their own places."""

    def __init__(self, origins: Origins, models: list[Model], settings: list[str], in_use: list[str]) -> None:
        """`settings` are ours that took effect. `in_use` are those that the step ran with, ours or the script's."""
        super().__init__(None)
        self.origins, self.models, self.settings, self._in_use = origins, models, settings, in_use
        libraries = models[0].libraries if models else set()
        self.is_hugging_face = "transformers" in libraries
        self.is_lightning = bool(libraries & {"lightning", "pytorch_lightning"})
        self.trainer_options = dict.fromkeys(("precision", "optimizer"), "")
        """By setting, in this order. Give one only if it does just what the setting did, and no more."""

        self.trainer_lines: list[str] = []
        self.for_each_model: list[Callable[[Model, nn.Module, str], list[str]]] = []
        """Each gets the name that the script has for the model."""

        self.needs_outer_model = False
        """Whether those lines are for a wrapper such as DistributedDataParallel, and not the module within."""

        self.after: list[str] = []

    def take_out(self, what: str, places: list[facts.Place], catch: str) -> None:
        where = f"{', '.join(map(str, places))}: " if places else ""
        self.after += [f"# {where}take out {what}", f"# {catch}"]

    def give_loaders(self, name: str, value: object, catch: str) -> None:
        """Add an argument of the DataLoaders, or Hugging Face's option for it."""
        if self.is_hugging_face and "DataLoader" in self.origins.by_hugging_face:
            self.trainer_options[name] = f"dataloader_{name}={value}"
            self.trainer_lines.append(f"# {catch}")
        elif places := [functions.place(*place) for place in list(self.origins.loaders)[:3]]:
            self.after += [f"# {', '.join(places)}", f"# {catch}", f"DataLoader(..., {name}={value})"]

    def let_lightning_clip(self) -> None:
        """Add the line without which Lightning refuses to clip a fused optimizer's gradients in mixed precision."""
        if self.is_lightning and {"optimizer", "precision"} <= {*self._in_use}:
            self.after.append("# after the optimizer is made, so that Lightning can clip")
            self.after.append("optimizer._step_supports_amp_scaling = False")

    def place_of(self, call: str) -> str:
        """Where the file that starts the training calls this."""
        for file in self.models[0].user_files:
            for number, line in enumerate(linecache.getlines(file), 1):
                if re.search(rf"^[^#]*{call}\(", line):
                    return functions.place(file, number)
        return f"in your {call}"

    def lines(self) -> Iterator[str]:
        if self.before:
            yield from ("# at the start of the script", *self.before)
        if options := ", ".join(filter(None, self.trainer_options.values())):
            call = "TrainingArguments" if self.is_hugging_face else "Trainer"
            yield from (f"# {self.place_of(call)}", f"{call}(..., {options})")
        yield from self.trainer_lines
        for model in self.models[:MOST_MODELS] if self.for_each_model else ():
            if (module := model.module()) is not None:
                name, where = self._variable(model, module)
                yield from (f"# {where}", *(line for each in self.for_each_model for line in each(model, module, name)))
        if len(self.models) > MOST_MODELS and self.for_each_model:
            yield f"# and the same for the other {len(self.models) - MOST_MODELS} modules that the loop calls"
        yield from self.after

    def _variable(self, model: Model, module: nn.Module) -> tuple[str, str]:
        """The name that the script gives the model, and where."""
        made = module if self.needs_outer_model else getattr(module, "module", module)
        for place in self.origins.modules.get(id(made), ()):
            if assigned := _ASSIGNMENT.match(linecache.getline(*place)):
                return assigned[1], f"{functions.place(*place)}, after {assigned[1]} is made"
        return model.name, f"where {model.name} is made"
