"""`--precision`: autocast, weights in 16 bits, and TF32. `loss_scaling.py` has the scaler for a script's fp16."""

import ast
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from profiler_kit.core.axes import AS_IS
from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts, Place
from profiler_kit.runtime import faults, functions
from profiler_kit.runtime.backends.pytorch import nest, patches, replicas
from profiler_kit.runtime.backends.pytorch.hooks.models import Model
from profiler_kit.runtime.backends.pytorch.settings import switches
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.scaler_edits import ScalerEdits
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import MakeWrapper, Parts, TorchSetting
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.source_file import called, dotted

_NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_SWITCHED = ("tf32", "fp32-strict")
_SCALED_UPDATE = ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]


def check(config: Config) -> None:
    on_gpu = config.device.startswith("cuda")
    if on_gpu and config.dtype == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Unsupported("This GPU has no bfloat16 arithmetic. Try fp16.")


def _autocast(config: Config) -> torch.autocast:
    return torch.autocast(torch.device(config.device).type, dtype=getattr(torch, config.dtype))


def _code(config: Config) -> tuple[str, str]:
    """What makes the autocast, and the line that makes the scaler."""
    device = torch.device(config.device).type
    return f'torch.autocast("{device}", dtype=torch.{config.dtype})', f'scaler = torch.amp.GradScaler("{device}")'


def apply(config: Config, parts: Parts) -> None:
    """Set autocast up, or cast the weights and inputs. Integer tensors, such as token ids, keep their type."""
    dtype = getattr(torch, config.dtype)
    if config.is_mixed:
        parts.autocast = _autocast(config)
    elif config.precision.endswith("-true"):
        parts.model.to(dtype)
        parts.batch_changes.append(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if config.precision in _SWITCHED and not switches.narrow_matmul_exists(torch.device(config.device), "high"):
        yield f"{config.precision} is the same as fp32 here: this device has no TF32 arithmetic."


def write(config: Config, recipe: Recipe) -> None:
    if config.precision.endswith("-true"):
        recipe.before.append(f"model = model.to(torch.{config.dtype})")
        recipe.each_step.append(f"inputs = inputs.to(torch.{config.dtype})  # floating inputs only")


def write_passes(config: Config, recipe: Recipe) -> None:
    """The lines of forward and backward, which follow those of all settings."""
    autocast, scaler = _code(config)
    forward = f"outputs = {recipe.outputs}" if config.inference else f"loss = criterion({recipe.outputs}, targets)"
    if config.is_mixed:
        recipe.each_step += [f"with {autocast}:", f"    {forward}"]
    elif recipe.outputs != Recipe.outputs:
        recipe.each_step.append(forward)
    if config.uses_scaler:
        recipe.before.append(scaler)
        recipe.each_step += _SCALED_UPDATE


class ScriptPrecision:
    def __init__(self, script: FollowedScript) -> None:
        self._script, self._entering_ours = script, False
        self._running: Config | None = None
        """With the device, while a model runs under our autocast."""

        self._own_autocast: tuple[str, str] | None = None
        self._cannot_scale: str | None = None
        self._scaler = None
        self._narrow_outputs = weakref.WeakKeyDictionary[Model, bool | tuple[bool, ...]]()
        script.first_steps.callback(patches.patch("torch.autocast.__enter__", faults.observing(self._note_autocast)))
        if script.config.uses_scaler:
            # Only here, because it imports the compiler, which a launcher would pay a second for.
            from profiler_kit.runtime.backends.pytorch.settings.loss_scaling import Scaler

            self._scaler = Scaler(
                script.steps, lambda: script.models.weights(), 2.0**10 if script.checks_numerics else 2.0**16
            )
            script.on_new_model.append(self._check_scaling)
            self._scaler_edits = ScalerEdits(script)
        if script.config.is_mixed:
            replicas.around_replicas(lambda: _autocast(self._running) if self._running else nullcontext())
            script.wrappers.append(self._wrapper)

    def _note_autocast(self, original: Function, context: Any) -> Any:
        steps, name = self._script.steps, _NARROW.get(context.fast_dtype)
        # A checkpoint enters our own autocast again during backward, which is not watched.
        trains = get_ident() == steps.thread and (torch.is_grad_enabled() or steps.inference)
        if context._enabled and name and trains and not (self._entering_ours or self._own_autocast):
            user = next((x for x in functions.frames() if functions.is_users(x.f_code.co_filename)), None)
            where = f" ({functions.place(user.f_code.co_filename, user.f_lineno)})" if user else ""
            self._own_autocast = name, f"{name} autocast{where}"
        self._entering_ours = False
        return original(context)

    def _check_scaling(self, module: nn.Module) -> None:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._cannot_scale = "profkit cannot scale the loss alike on several ranks"
        elif any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters()):
            self._cannot_scale = "the script's hooks on gradients would see them scaled"

    def _wrapper(self, config: Config, model: Model, module: nn.Module, plain: Function) -> Function | None:
        if next(module.parameters()).dtype != torch.float32 or self._cannot_scale:
            return None
        autocast, narrow = _autocast(config), getattr(torch, config.dtype)

        is_first = True

        def under_autocast(call: Function, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            if torch.is_autocast_enabled(config.device):
                return call(*args, **kwargs)
            if self._scaler:
                self._scaler.in_use = True
            self._entering_ours, self._running = True, config
            try:
                with autocast:
                    output = call(*args, **kwargs)
            finally:
                self._running = None
            if is_first:
                self._narrow_outputs[model], is_first = _narrow_parts(output, narrow), False
            return _widened(output, narrow)

        return under_autocast

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        script = self._script
        yield from verify(config, facts)
        if config.precision in _SWITCHED and not config.set:
            yield from switches.verify(config, facts)
        if config.is_mixed:
            yield from script.out_of_reach("precision")
        if self._cannot_scale:
            yield f"fp16 was not applied: {self._cannot_scale}. Try bf16."
        if (weights := script.started.settings.precision).endswith("-true") or weights == "fp64":
            yield script.has_its_own("precision", weights, f"weights in {weights.removesuffix('-true')}")
        elif self._own_autocast:
            yield script.has_its_own("precision", *self._own_autocast)

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        if not config.is_mixed:
            return None if "set" in editor.settings else switches.SETTING.edit(config, editor)
        editor.check_lightning_can_clip()
        replicated = {type(each).__name__ for model in editor.models for each in replicas.replicated_in(model.module())}
        if replicated:
            raise CannotEdit(f"nn.DataParallel's threads need an autocast within {min(replicated)}.forward")
        takes_it = not (config.precision == "fp16" and config.device == "cpu")  # There, neither trainer runs fp16.
        if takes_it and editor.is_hugging_face:
            return editor.give_trainer(config.precision, True)
        if takes_it and editor.is_lightning:
            return editor.give_trainer("precision", f"{config.precision.lstrip('fp')}-mixed")
        if config.uses_scaler:
            self._scaler_edits.add(editor, torch.device(config.device).type)
        for model in editor.models:
            if not model.called_at or not all(model.called_at.values()):
                raise CannotEdit(f"a library calls {model.name}")
            for place in model.called_at:
                _put_under_autocast(editor, place, _code(config)[0], self._narrow_outputs.get(model, False))


def _widened(output: Any, narrow: torch.dtype) -> Any:
    """The script's loss was written for float32, and some refuse anything else."""
    return nest.map_tensors(lambda tensor: tensor.float() if tensor.dtype == narrow else tensor, output)


def _narrow_parts(output: Any, narrow: torch.dtype) -> bool | tuple[bool, ...]:
    """Whether an output is a tensor of that type. For a tuple, whether each item is."""
    if isinstance(output, tuple | list):
        return tuple(getattr(each, "dtype", None) == narrow for each in output)
    return getattr(output, "dtype", None) == narrow


def _put_under_autocast(editor: ScriptEditor, place: Place, autocast: str, narrow: bool | tuple[bool, ...]) -> None:
    call = (file := editor.file(place.file)).call_at(place)
    statement = file.statement_of(call)
    is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return | ast.Expr)
    runs_later = any(isinstance(each, ast.Lambda) for each in file.around(call))
    # Backward must run outside it, and a `yield` would leave it on for the caller.
    does_more = any(
        isinstance(each, ast.Yield) or (isinstance(each, ast.Call) and called(each) in ("backward", "grad", "step"))
        for each in ast.walk(statement)
    )
    if runs_later or does_more or not is_simple:
        raise CannotEdit(f"{file.where(call)} does more than the forward pass, which needs a statement of its own")
    editor.need(file, "torch", statement)
    editor.wrap(file, statement, f"with {autocast}:")
    if narrow is True:
        editor.replace(file, file.end(call), file.end(call), ".float()")
    elif narrow and isinstance(statement, ast.Assign) and statement.value is call:
        names = map(dotted, getattr(statement.targets[0], "elts", ()))
        cast = [name for name, is_narrow in zip(names, narrow, strict=False) if is_narrow and name.strip("_")]
        editor.insert_after(file, statement, [f"{name} = {name}.float()" for name in cast])


def shows(config: Config, facts: Facts) -> bool:
    return "precision" in (facts.in_use or ()) if config.is_mixed else not any(switches.verify(config, facts))


@contextmanager
def switch(config: Config, running: Running) -> Iterator[MakeWrapper | None]:
    def under_autocast(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        with _autocast(config):
            output = call(*args, **kwargs)
        return _widened(output, getattr(torch, config.dtype))

    with (
        switches.switched(switches.IMPLIED.get(config.precision, {})),
        running.scaling_loss() if config.uses_scaler else nullcontext(),
    ):
        yield (lambda module: under_autocast) if config.is_mixed else None


def can_switch(config: Config, running: Running) -> bool:
    if running.config.precision not in (AS_IS, "fp32") or not switches.can_switch(config, running):
        return False
    if not config.is_mixed:
        return config.precision in _SWITCHED and not any(verify(config, Facts()))
    # Ranks must agree on the scale, and L-BFGS takes none.
    if config.uses_scaler and (dist.is_initialized() or torch.optim.LBFGS in map(type, running.optimizers())):
        return False
    types = {weight.dtype for model in running.models() for weight in model.parameters() if weight.is_floating_point()}
    return types == {torch.float32}


SETTING = TorchSetting(
    check=check,
    apply_to_model=apply,
    verify=verify,
    write=write,
    shows=shows,
    in_script=ScriptPrecision,
    switch=switch,
    can_switch=can_switch,
)
