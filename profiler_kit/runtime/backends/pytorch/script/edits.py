"""What to change in a script so that it has a config's settings, and where."""

import linecache
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from profiler_kit.core.config import Config
from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch import checkpointing, layout, process
from profiler_kit.runtime.backends.pytorch.compiling import BACKWARD_LINES
from profiler_kit.runtime.backends.pytorch.script.models import Model
from profiler_kit.runtime.backends.pytorch.transform import Recipe
from profiler_kit.runtime.patching import patch

Place = tuple[str, int]

_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?=(?!=)")
MOST_MODELS, MOST_PLACES = 4, 12
_OF_A_MODEL = {"memory_format", "checkpointing", "compile"}


class Edits:
    def __init__(self) -> None:
        self._modules: dict[int, list[Place]] = {}
        self._optimizers: dict[Place, str] = {}
        self._loaders: dict[Place, None] = {}

    def note_places(self, stack: ExitStack) -> None:
        """Until `stack` closes, note the user's lines that make modules, optimizers and loaders."""
        for kind in (nn.Module, torch.optim.Optimizer, DataLoader):
            stack.callback(patch(kind, "__init__", self._note))

    def _note(self, original: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        users = (each for each in functions.frames() if functions.is_users(each.f_code.co_filename))
        places = [(each.f_code.co_filename, each.f_lineno) for each in users if not _initialises(each, made)]
        if isinstance(made, nn.Module):
            self._modules[id(made)] = places[:4]
        elif places and isinstance(made, DataLoader):
            self._loaders[places[0]] = None
        elif places:
            self._optimizers[places[0]] = type(made).__name__
        original(made, *args, **kwargs)

    def lines(
        self, config: Config, settings: list[str], models: list[Model], dropped: list[str], *, scaled: bool
    ) -> list[str]:
        """`settings` are those that took effect, and `dropped` the loader's options that need workers."""
        start = Recipe(None)
        for name in ("flush_denormal", "set"):
            if name in settings or (name == "set" and "precision" in settings):
                process.TRANSFORMS[name].write(config, start)
        lines = ["# at the start of the script", *start.before] if start.before else []
        settings = [name for name in settings if _changes(config, name)]
        libraries = models[0].libraries if models else set()
        if "transformers" in libraries and (options := _hugging_face_options(config, settings)):
            lines += [f"# {_find('TrainingArguments', models)}", f"TrainingArguments(..., {', '.join(options)})"]
            settings = [name for name in settings if name == "memory_format"]
        if libraries & {"lightning", "pytorch_lightning"} and "precision" in settings:
            lines += [
                f"# {_find('Trainer', models)}",
                f'Trainer(..., precision="{config.precision.lstrip("fp")}-mixed")',
            ]
            settings.remove("precision")
        for model in models[:MOST_MODELS]:
            lines += self._model_lines(config, settings, model)
        if len(models) > MOST_MODELS and _OF_A_MODEL & set(settings):
            lines.append(f"# and the same for the other {len(models) - MOST_MODELS} modules that the loop calls")
        if "precision" in settings:
            lines += _autocast_lines(config, models, scaled=scaled, compiled="compile" in settings)
        for place, kind in list(self._optimizers.items())[:MOST_MODELS] if "optimizer" in settings else ():
            lines += [f"# {functions.place(*place)}", f"{kind}(..., fused=True)"]
        if "workers" in settings and self._loaders:
            where = ", ".join(functions.place(*place) for place in list(self._loaders)[:3])
            lines.append(f"# {where}{''.join(f', without {name}' for name in dropped)}")
            lines.append(f"DataLoader(..., num_workers={config.workers})")
        return lines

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


def _changes(config: Config, name: str) -> bool:
    """Whether the setting needs more than a line at the script's start."""
    needs = {"precision": config.is_mixed, "memory_format": config.memory_format == "channels_last"}
    return (needs | {"compile": config.compiles, "optimizer": True, "workers": True, "checkpointing": True}).get(
        name, False
    )


def _autocast_lines(config: Config, models: list[Model], *, scaled: bool, compiled: bool) -> list[str]:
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
    if compiled and not config.inference and BACKWARD_LINES:
        lines += ["# at the start of the script", *BACKWARD_LINES]
    if scaled and not config.inference:
        lines += ["# before the loop", f'scaler = torch.amp.GradScaler("{device}")', "# for backward and the update"]
        lines += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return lines


def _hugging_face_options(config: Config, settings: list[str]) -> list[str]:
    options = {
        "precision": f"{config.precision}=True",
        "compile": "torch_compile=True" if config.compile == "on" else f'torch_compile_mode="{config.compile}"',
        "optimizer": 'optim="adamw_torch_fused"',
        "checkpointing": "gradient_checkpointing=True",
        "workers": f"dataloader_num_workers={config.workers}",
    }
    return [option for name, option in options.items() if name in settings]


def _find(call: str, models: list[Model]) -> str:
    """Where the file that starts the training calls this."""
    for file in models[0].user_files:
        for number, line in enumerate(linecache.getlines(file), 1):
            if re.search(rf"^[^#]*{call}\(", line):
                return functions.place(file, number)
    return f"in your {call}"
