"""Apply a config to a script from outside, with the transforms that workloads have, and verify each setting."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.config import Config, given_to_script
from profiler_kit.core.messages import Began, Warn
from profiler_kit.runtime import faults, functions
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.pytorch import nest, patches, replicas, tracing
from profiler_kit.runtime.backends.pytorch.hooks.first_step import FirstStep
from profiler_kit.runtime.backends.pytorch.hooks.memory_format import ScriptLayout
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models
from profiler_kit.runtime.backends.pytorch.script_counts import RUNS_COMPILED_CODE, ScriptCounts
from profiler_kit.runtime.backends.pytorch.settings import (
    checkpointing,
    compile,
    for_workloads,
    layout,
    loader as workers,
    optimizer as fusing,
    process,
    saving,
    switches,
)
from profiler_kit.runtime.backends.pytorch.settings.loss_scaling import Scaler
from profiler_kit.runtime.backends.pytorch.settings.recipes import Edits
from profiler_kit.runtime.backends.pytorch.settings.targets import Parts
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.patching import undo_on_failure

Function = Callable[..., Any]

_NARROW = {"bfloat16": "bf16", "float16": "fp16"}


class Settings:
    models: Models

    def __init__(self, steps: StepFinder, config: Config, rounded_to: int | None) -> None:
        """Made as torch is imported, before the hooks that time the script, so that they time these too."""
        self._loop, self._given, self._sets_threads = steps.loop, given_to_script(config), bool(config.threads)
        neutral = {name: AXES[name].reference for name in AXES if getattr(config, name) == AS_IS}
        self._config = structs.replace(config, **neutral, framework="torch", optimizer=None, script=None)
        self._counts, self._edits, self._first_steps = ScriptCounts(), Edits(), ExitStack()
        self._eager = self._our_autocast = self._keeps_gradients = self._is_replicated = False
        self._autocast_on: str | None = None
        """The device, while a model runs under our autocast."""

        self._own_autocast: tuple[str, str] | None = None
        self._cannot_scale: str | None = None
        self._compiled_calls = 0
        self._layout = ScriptLayout(self._config, steps.loop)
        self._missed: set[str] = set()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self.outside_models: str | None = None
        """A function that holds a part of the forward pass."""

        self._workers = None if config.workers is None else workers.Workers(config.workers)
        self._fuser = fusing.Fuser() if config.optimizer else None
        self._scaler = None
        if config.uses_scaler:
            self._scaler = Scaler(steps, self._weights, 2.0**16 if rounded_to is None else 2.0**10)
        self.first_step = None if rounded_to is None else FirstStep(self._config, rounded_to)
        if self._given:
            self._patch_torch()

    def apply_to_process(self) -> None:
        for name in ("flush_denormal", "set", *(["threads"] if self._sets_threads else [])):
            process.TRANSFORMS[name].apply(self._config, None)

    def _patch_torch(self) -> None:
        self._edits.note_places(self._first_steps)
        self._first_steps.callback(patches.patch("torch.autocast.__enter__", faults.observing(self._note_autocast)))
        if self._config.is_mixed:
            replicas.around_replicas(self._replicas_autocast)
        if self._config.memory_format == "channels_last":
            self._layout.patch_torch()
        if self._config.checkpointing == "on":
            saving.allow_checkpointing()
        if self._fuser:
            patches.require(patches.FUSING)
            patches.patch("torch.optim.Optimizer.__init__", faults.observing(self._new_optimizer))
            self._fuser.listen(self._first_steps)
        if self._fuser or self._config.memory_format == "channels_last":
            hook = torch._disable_dynamo(lambda optimizer, *_: self._before_update(optimizer))
            undo_on_failure(register_optimizer_step_pre_hook(hook).remove)

    def attach(self, models: Models) -> None:
        self.models = models
        models.on_new.append(self._adopt)
        models.on_missed = self._warn_of_missed
        if self.first_step:
            self.first_step.attach(models)

    def _weights(self) -> Iterator[Tensor]:
        for model in list(self.models.known.values()):
            if (module := model.module()) is not None:
                yield from module.parameters()

    def _note_autocast(self, original: Function, context: Any) -> Any:
        dtype = str(context.fast_dtype).removeprefix("torch.")
        steps = self.models.steps
        # A checkpoint enters our own autocast again during backward, which is not watched.
        trains = get_ident() == steps.thread and (torch.is_grad_enabled() or steps.inference)
        if context._enabled and dtype in _NARROW and trains and not (self._our_autocast or self._own_autocast):
            user = next((x for x in functions.frames() if functions.is_users(x.f_code.co_filename)), None)
            where = f" ({functions.place(user.f_code.co_filename, user.f_lineno)})" if user else ""
            self._own_autocast = _NARROW[dtype], where
        self._our_autocast = False
        return original(context)

    def _replicas_autocast(self) -> AbstractContextManager[Any]:
        device = self._autocast_on
        return torch.autocast(device, getattr(torch, self._config.dtype)) if device else nullcontext()

    def _new_optimizer(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        assert self._fuser
        self._fuser.made(optimizer)

    def _before_update(self, optimizer: Any) -> None:
        if optimizer not in self._stepped or self.models.steps.loop.steps_seen < 2:  # A model may be found late.
            self._stepped.add(optimizer)
            fusing.match_layouts(optimizer)
            if self._fuser:
                self._fuser.before_first_step(optimizer)
        elif self._loop.watched and self._layout.converted and any(x.get("fused") for x in optimizer.param_groups):
            fusing.match_layouts(optimizer)  # The script may have loaded a state, or swapped its weights.

    def _warn_of_missed(self, module: nn.Module) -> None:
        names = [name for name in self._given if name in ("precision", "memory_format", "compile", "checkpointing")]
        if names and (kind := type(module).__name__) not in self._missed:
            self._missed.add(kind)
            flags = " or ".join(f"--{name.replace('_', '-')}" for name in names)
            self._loop.tell(Warn(f"{kind} trains as the script wrote it, without {flags}."))

    def _adopt(self, model: Model, module: nn.Module) -> None:
        """This is before the model's first call. The transforms wait for it, since a lazy layer has no weights yet."""
        if self._config.uses_scaler and not self._cannot_scale:
            self._cannot_scale = _why_no_scaling(module)
        config, weight = self._config, next(module.parameters())
        if replicas.replicated_in(module):
            self._is_replicated = True  # A replica would run the checkpointed blocks of the first card.
        else:
            checkpointing.apply(config, Parts(module))
        if not (config.is_mixed or config.compiles or "memory_format" in self._given):
            return
        prepared: dict[str, Parts] = {}

        def around(plain: Function, *args: Any, **kwargs: Any) -> Any:
            if (parts := prepared.get(device := weight.device.type)) is None:
                if (own := model.module()) is None or any(map(nn.parameter.is_lazy, own.parameters())):
                    self.models.found_late = True
                    return plain(*args, **kwargs)
                try:
                    parts = prepared[device] = self._prepare(model, own, plain, device)
                except Exception as error:
                    faults.report(error)
                    checkpointing.undo(own)
                    self._warn_of_missed(own)
                    parts = prepared[device] = Parts(nn.Identity())
            return self._call(parts, plain, device, args, kwargs)

        model.around = around

    def _prepare(self, model: Model, module: nn.Module, plain: Function, device: str) -> Parts:
        config, parts = structs.replace(self._config, device=device), Parts(module, wrapped=plain)
        if next(module.parameters()).dtype == torch.float32 and not self._cannot_scale:
            for_workloads.TRANSFORMS["precision"].apply(config, parts)
        if config.compiles and not model.is_compiled:
            compile.apply(config, parts)
        else:
            parts.wrapped = None
        if "memory_format" in self._given:  # Last, as the one step that changes the model.
            self._layout.apply(parts)
        parts.model = nn.Identity()  # We must not keep the model alive.
        return parts

    def _call(self, parts: Parts, plain: Function, device: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if parts.batch_changes:
            args = [_with_images_converted(each, parts) for each in args]
            kwargs = {name: _with_images_converted(each, parts) for name, each in kwargs.items()}
        if parts.wrapped is not None and not self._eager:
            plain, self._compiled_calls = parts.wrapped, self._compiled_calls + 1
            replays = device == "cuda" and self._config.compile in compile.GRAPHED_MODES
            if replays and self.models.steps.backward_passes:
                self._keeps_gradients = True
                compile.keep_gradients(self._weights())
        if parts.autocast is None or torch.is_autocast_enabled(device):
            return plain(*args, **kwargs)
        if self._scaler:
            self._scaler.in_use = True
        self._our_autocast, self._autocast_on = True, device
        try:
            with parts.autocast:
                output = plain(*args, **kwargs)
        finally:
            self._autocast_on = None
        # The script's loss was written for float32, and some refuse anything else.
        narrow = getattr(torch, self._config.dtype)
        return nest.map_tensors(lambda tensor: tensor.float() if tensor.dtype == narrow else tensor, output)

    @contextmanager
    def inspecting(self, *, eager: bool) -> Iterator[None]:
        """One call of a model, with its operators counted. `eager` leaves out our own compiling."""
        self._eager = eager or not RUNS_COMPILED_CODE
        self._counts.missed_graphs |= not RUNS_COMPILED_CODE and bool(tracing.graphs()) and not self._compiled_calls
        with ExitStack() as stack:
            if self._given and not self._counts.missed_graphs:
                stack.enter_context(self._counts)
            try:
                yield
            finally:
                self._eager = False

    def end_survey(self) -> None:
        self._first_steps.close()

    def verify(self, began: Began, models: list[Model]) -> None:
        config = structs.replace(self._config, device=began.settings.device, inference=self.models.steps.inference)
        facts = began.facts
        facts.threads = torch.get_num_threads()
        facts.switches |= switches.read()
        if self._counts.all_dtypes:
            counted = self._counts.operators()
            facts.operators.dtypes, facts.operators.layouts = counted.dtypes, counted.layouts
        if config.compiles or tracing.graphs():
            facts.compiler = compile.compiler_state()
            facts.compiler.compile_s = sys.modules["torch._dynamo.utils"].calculate_time_spent()["total_wall_time"]
        began.environment = process.state()
        reasons = dict(self._without_effect(config, began, models))
        began.observations = [checks.no_effect(name, reason) for name, reason in reasons.items()]
        if self._workers and self._workers.own_counts == {config.workers}:
            began.unchanged["workers"] = f"The script already uses {config.workers} workers."
        effective = [name for name in self._given if name not in {*reasons, *began.unchanged}]
        dropped = sorted(self._workers.dropped) if self._workers else []
        began.recipe = self._edits.lines(
            config, effective, models, dropped, scaled=bool(self._scaler), in_use=facts.in_use or []
        )
        if self._keeps_gradients and "compile" in effective:
            began.recipe += compile.KEEP_GRADIENTS_LINES
        if self.outside_models and (config.is_mixed or config.compiles):
            said = f"A part of the forward pass is in {self.outside_models}, outside any module's call."
            began.remarks.append(f"{said} The settings do not reach that part.")

    def _without_effect(self, config: Config, began: Began, models: list[Model]) -> Iterator[tuple[str, str]]:
        """Of several reasons for one setting, the last is the most telling."""
        given, facts = self._given, began.facts
        for found in checks.without_effect(config, facts.operators.dtypes or {}, self._counts.layouts):
            if found.subject in given and not self._counts.missed_graphs:
                yield found.subject, found.reason
        transforms = for_workloads.TRANSFORMS | process.TRANSFORMS
        for name in ("precision", "checkpointing", "flush_denormal", "set"):
            for reason in transforms[name].verify(config, facts) if name in given else ():
                yield name, reason
        if config.precision in ("tf32", "fp32-strict") and "set" not in given:
            yield from (("precision", reason) for reason in transforms["set"].verify(config, facts))
        yield from (("workers", reason) for reason in workers.verify(config, facts.loader))
        if self._fuser:
            yield from (("optimizer", reason) for reason in self._fuser.verify(compiled=bool(tracing.graphs())))
        if self._compiled_calls and not facts.compiler.graphs:
            yield "compile", "Nothing was compiled, so this is an eager time."
        elif self._compiled_calls:
            yield from (("compile", reason) for reason in compile.verify(config, facts))
        if not models:
            what = "its compiled function calls the model" if tracing.graphs() else "no call of an nn.Module was seen"
            for name in ("precision", "memory_format", "compile"):
                value = getattr(config, name)
                changes = value not in (AXES[name].reference, "tf32", "fp32-strict")
                if name in given and (changes or (name == "compile" and tracing.graphs())):
                    yield name, f"--{name.replace('_', '-')} {value} cannot be applied to this script: {what}."
        if self._is_replicated and config.checkpointing == "on":
            yield "checkpointing", "--checkpointing was not applied: nn.DataParallel copies the blocks. Use --ranks."
        if self._cannot_scale:
            yield "precision", f"fp16 was not applied: {self._cannot_scale}. Try bf16."
        yield from self._scripts_own(config, began, models)

    def _scripts_own(self, config: Config, began: Began, models: list[Model]) -> Iterator[tuple[str, str]]:
        own = {}
        if self._own_autocast:
            own["precision"] = self._own_autocast[0], f"{self._own_autocast[0]} autocast{self._own_autocast[1]}"
        if (weights := began.settings.precision).endswith("-true") or weights == "fp64":
            own["precision"] = weights, f"weights in {weights.removesuffix('-true')}"
        if began.facts.operators.own_checkpoints:
            own["checkpointing"] = "on", "checkpointing"
        if self._layout.is_scripts_own:
            own["memory_format"] = "channels_last", "channels_last"
        if models and all(model.is_compiled for model in models):
            own["compile"] = "on", "torch.compile"
        for name, (value, words) in own.items():
            asked = getattr(config, name)
            if name in self._given and asked == value:
                yield name, f"The script already uses {words}."
            elif name in self._given:
                flag = f"--{name.replace('_', '-')}"
                yield name, f"The script overrides {flag} {asked} with its own {words}. Vary its option with --arg."


def _with_images_converted(value: Any, parts: Parts) -> Any:
    """Anything else stays the very object that the script passed, which the model may fill."""
    has_images = any(each.dim() in layout.CHANNELS_LAST for each in nest.tensors(value))
    return for_workloads.convert_batch(value, parts) if has_images else value


def _why_no_scaling(module: nn.Module) -> str | None:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return "profkit cannot scale the loss alike on several ranks"
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters()):
        return "the script's hooks on gradients would see them scaled"
    return None
