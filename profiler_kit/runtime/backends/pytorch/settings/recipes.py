"""What to change in a script so that it has a config's settings, and where."""

import linecache
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from profiler_kit.core.config import Config
from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch import patches, replicas
from profiler_kit.runtime.backends.pytorch.hooks.models import Model
from profiler_kit.runtime.backends.pytorch.settings import checkpointing, layout, process, trainers
from profiler_kit.runtime.backends.pytorch.settings.compile import BACKWARD_LINES
from profiler_kit.runtime.backends.pytorch.settings.targets import Recipe
from profiler_kit.runtime.faults import observing

Place = tuple[str, int]

_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?=(?!=)")
MOST_MODELS, MOST_PLACES = 4, 12
_FUSED_AND_MIXED = {"optimizer", "precision"}
_OF_A_MODEL = {"memory_format", "checkpointing", "compile"}


class Edits:
    def __init__(self) -> None:
        self._modules: dict[int, list[Place]] = {}
        self._optimizers: dict[Place, str] = {}
        self._loaders: dict[Place, None] = {}
        self._by_hugging_face: set[str] = set()
        """The classes of the optimizers and loaders that its trainer made from its own options."""

    def note_places(self, stack: ExitStack) -> None:
        """Until `stack` closes, note the user's lines that make modules, optimizers and loaders."""
        for kind in ("nn.Module", "optim.Optimizer", "utils.data.DataLoader"):
            stack.callback(patches.patch(f"torch.{kind}.__init__", observing(self._note)))

    def _note(self, original: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        users = (each for each in functions.frames() if functions.is_users(each.f_code.co_filename))
        places = [(each.f_code.co_filename, each.f_lineno) for each in users if not _initialises(each, made)]
        if isinstance(made, nn.Module):
            self._modules[id(made)] = places[:4]
        elif _is_by_hugging_face(made):
            self._by_hugging_face.add(type(made).__name__)
        elif places and isinstance(made, DataLoader):
            self._loaders[places[0]] = None
        elif places:
            self._optimizers[places[0]] = type(made).__name__
        original(made, *args, **kwargs)

    def lines(
        self,
        config: Config,
        settings: list[str],
        models: list[Model],
        dropped: list[str],
        *,
        scaled: bool,
        in_use: Collection[str],
    ) -> list[str]:
        """`settings` are those that took effect, and `dropped` the loader's options that need workers.

        `in_use` are the settings that the step ran with, whether they are the script's or ours.
        """
        start = Recipe(None)
        for name in ("flush_denormal", "set"):
            if name in settings or (name == "set" and "precision" in settings):
                process.TRANSFORMS[name].write(config, start)
        lines = ["# at the start of the script", *start.before] if start.before else []
        settings = [name for name in settings if _changes(config, name)]
        if config.is_mixed and {"precision", "compile"} <= {*settings} and not config.inference and BACKWARD_LINES:
            lines += [*([] if lines else ["# at the start of the script"]), *BACKWARD_LINES]
        is_lightning = bool(models and models[0].libraries & trainers.LIGHTNING)
        may_not_clip = is_lightning and {*in_use} >= _FUSED_AND_MIXED and _FUSED_AND_MIXED & {*settings}
        if models:
            trainers_lines, settings = self._trainers_lines(config, settings, models[0], dropped)
            lines += trainers_lines
        for model in models[:MOST_MODELS]:
            lines += self._model_lines(config, settings, model)
        if len(models) > MOST_MODELS and _OF_A_MODEL & set(settings):
            lines.append(f"# and the same for the other {len(models) - MOST_MODELS} modules that the loop calls")
        if "precision" in settings:
            lines += _autocast_lines(config, models, scaled=scaled)
        for place, kind in list(self._optimizers.items())[:MOST_MODELS] if "optimizer" in settings else ():
            lines += [f"# {functions.place(*place)}", f"{kind}(..., fused=True)"]
        if may_not_clip:
            lines += ["# after the optimizer is made, so that Lightning can clip", trainers.CLIPPING_LINE]
        if "workers" in settings and self._loaders:
            where = ", ".join(functions.place(*place) for place in list(self._loaders)[:3])
            lines.append(f"# {where}{''.join(f', without {name}' for name in dropped)}")
            lines.append(f"DataLoader(..., num_workers={config.workers})")
        return lines

    def _trainers_lines(
        self, config: Config, settings: list[str], model: Model, dropped: list[str]
    ) -> tuple[list[str], list[str]]:
        """With the settings that the trainer has no option for."""
        call, options, lines = "Trainer", {}, []
        if "transformers" in model.libraries:
            call = "TrainingArguments"
            options = trainers.hugging_face(config, model, self._by_hugging_face, dropped)
        elif model.libraries & trainers.LIGHTNING:
            options = trainers.lightning(config)
        if given := [option for name, option in options.items() if name in settings]:
            lines = [f"# {trainers.find(call, model)}", f"{call}(..., {', '.join(given)})"]
        rest = [name for name in settings if name not in options]
        if "optimizer" in rest and self._by_hugging_face - {"DataLoader"}:
            lines += trainers.fused_lines(model)
        return lines, rest

    def _model_lines(self, config: Config, settings: list[str], model: Model) -> Iterator[str]:
        if (module := model.module()) is None or not _OF_A_MODEL & set(settings):
            return
        name, where = model.name, f"where {model.name} is made"
        inner = getattr(module, "module", module) if "compile" not in settings else module
        for place in self._modules.get(id(inner), ()):
            if assigned := _ASSIGNMENT.match(linecache.getline(*place)):
                name, where = assigned[1], f"{functions.place(*place)}, after {assigned[1]} is made"
                break
        yield f"# {where}"
        recipe = Recipe(module)
        for setting, write in (("memory_format", layout.write), ("checkpointing", checkpointing.write)):
            if setting in settings:
                write(config, recipe)
        # A convolution gives its weights' layout, so the inputs need no line.
        yield from (re.sub(r"\bmodel\b", name, line.removeprefix("model = ")) for line in recipe.before)
        if "compile" in settings:
            mode = "" if config.compile == "on" else f'mode="{config.compile}"'
            arguments = ", ".join(filter(None, [f"{name}.forward", mode]))
            yield (
                f"{name}.forward = torch.compile({arguments})" if model.is_called_by_name else f"{name}.compile({mode})"
            )


def _initialises(frame: Any, made: object) -> bool:
    code = frame.f_code
    return code.co_name == "__init__" and bool(code.co_argcount) and frame.f_locals.get(code.co_varnames[0]) is made


def _is_by_hugging_face(made: object) -> bool:
    stack = (each for each in functions.frames() if not (functions.is_ours(each.f_code) or _initialises(each, made)))
    maker = next(stack)
    if maker.f_globals.get("__name__") != "transformers.trainer":
        return False
    return isinstance(made, DataLoader) or not getattr(maker.f_locals.get("self"), "optimizer_cls_and_kwargs", None)


def _changes(config: Config, name: str) -> bool:
    """Whether the setting needs more than a line at the script's start."""
    needs = {"precision": config.is_mixed, "memory_format": config.memory_format == "channels_last"}
    return (needs | {"compile": config.compiles, "optimizer": True, "workers": True, "checkpointing": True}).get(
        name, False
    )


def _autocast_lines(config: Config, models: list[Model], *, scaled: bool) -> list[str]:
    device = torch.device(config.device).type
    places = sorted({place for model in models for place in model.called_at})
    files: dict[str, list[str]] = {}
    for file, line in places[:MOST_PLACES]:
        files[file] = [*files[file], str(line)] if file in files else [functions.place(file, line)]
    where = "; ".join(map(", ".join, files.values()))
    several = len(places) > 1
    lines = [
        f"# {where}{', ' if where else ''}around {'each' if several else 'the'} model's call",
        f'with torch.autocast("{device}", dtype=torch.{config.dtype}):',
        f"    output = {models[0].name if models and not several else 'model'}(...)",
        "output = output.float()  # or each of several outputs",
    ]
    for kind in sorted({type(each).__name__ for model in models for each in replicas.replicated_in(model.module())}):
        lines.append("# before the loop, since nn.DataParallel's threads would run any autocast in float16")
        lines.append(f'{kind}.forward = torch.autocast("{device}", dtype=torch.{config.dtype})({kind}.forward)')
    if scaled and not config.inference:
        lines += ["# before the loop", f'scaler = torch.amp.GradScaler("{device}")', "# for backward and the update"]
        lines += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return lines
