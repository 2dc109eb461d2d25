"""`--optimizer`: another optimizer for a workload, or the fused form of a workload's or a script's own."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn, optim

from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.core.workload import Workload
from profiler_kit.runtime import faults
from profiler_kit.runtime.backends import OPTIMIZERS
from profiler_kit.runtime.backends.pytorch import patches, tracing
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.layout import match_layouts
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting
from profiler_kit.runtime.backends.pytorch.settings.sharding import is_sharded
from profiler_kit.runtime.backends.pytorch.workloads import own_optimizer, trainable
from profiler_kit.runtime.faults import Function

_KERNELS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def can_fuse(optimizer: Any) -> bool:
    """Whether torch has a fused form of it. A subclass with a `step` of its own would ignore the setting."""
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    known = owner in (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad) or (
        owner.__module__.startswith("torch.optim") and isinstance(optimizer, optim.Adam)
    )
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    return known and not optimizer.defaults.get("differentiable") and all(x.is_floating_point() for x in weights)


def fuse(optimizer: Any) -> None:
    """Fuse the optimizer in place, so that it keeps its learning rate, its groups and all else."""
    for weight, state in optimizer.state.items():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].to(weight.device, torch.float32)
    match_layouts(optimizer)
    # Last, so that a failure above leaves it unfused.
    _let_it_unscale(optimizer)
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)


def _let_it_unscale(optimizer: Any) -> None:
    """Let the optimizer unscale gradients itself, except under Lightning, which would then refuse to clip them."""
    optimizer._step_supports_amp_scaling = not sys.modules.keys() & {"lightning.pytorch", "pytorch_lightning"}


def _named_optimizer(name: str, own: Any, model: nn.Module) -> Any:
    """The optimizer of that name. If the workload's has the same class, its learning rate and groups are kept."""
    kind, _, fused = name.partition("-")
    make, rate = getattr(torch.optim, OPTIMIZERS[kind][0]), OPTIMIZERS[kind][1]
    groups, how = trainable(model), {"fused": True if fused else None, "foreach": None}
    if type(own) is make:
        groups, rate = [group | how for group in own.param_groups], own.defaults["lr"]
    try:
        return make(groups, lr=rate, **how)
    except RuntimeError as error:
        raise Unsupported(f"{name} cannot run here: {error}") from error


def optimizer_of(workload: Workload, config: Config, model: nn.Module) -> Any:
    is_stale = is_sharded(config) and isinstance(workload.optimizer, torch.optim.Optimizer)
    optimizer = None if is_stale else own_optimizer(workload, model)
    if config.optimizer and config.optimizer != "fused":
        return _named_optimizer(config.optimizer, optimizer, model)
    if optimizer is None:
        raise Unsupported("FSDP replaces the weights. Give the workload's `optimizer` as a function of them.")
    if config.optimizer == "fused":
        if optimizer.defaults.get("fused") or not can_fuse(optimizer):
            reason = "is fused already" if optimizer.defaults.get("fused") else "has no fused form"
            raise Unsupported(f"The workload's {type(optimizer).__name__} {reason}.")
        fuse(optimizer)
    return optimizer


def write(config: Config, recipe: Recipe) -> None:
    if config.optimizer == "fused" and recipe.optimizer:
        recipe.before.append(f"optimizer = torch.optim.{type(recipe.optimizer).__name__}(..., fused=True)")
    elif config.optimizer and not config.inference:
        kind, _, fused = config.optimizer.partition("-")
        name, rate = OPTIMIZERS[kind]
        rate = recipe.optimizer.defaults["lr"] if recipe.optimizer else rate
        recipe.before.append(f"optimizer = torch.optim.{name}(model.parameters(), lr={rate}{fused and ', fused=True'})")


class ScriptOptimizer:
    def __init__(self, script: FollowedScript) -> None:
        self.own: weakref.WeakSet[Any] = weakref.WeakSet()
        self.fused: weakref.WeakSet[Any] = weakref.WeakSet()
        self.used: dict[str, bool] = {}
        """Each kind of optimizer that took a step, and whether the script itself had fused it."""

        self._kernel_ran = False
        patches.require(patches.FUSING)
        patches.patch("torch.optim.Optimizer.__init__", faults.observing(self._note_made))
        script.before_updates(self._before_update)
        self._kernel_patches = script.first_steps.enter_context(ExitStack())
        for name in _KERNELS:
            self._kernel_patches.callback(patches.patch(f"torch.{name}", self._note_kernel))

    def _note_made(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if optimizer.defaults.get("fused"):
            self.own.add(optimizer)
        elif can_fuse(optimizer):
            self.fused.add(optimizer)
            _let_it_unscale(optimizer)  # A scaler reads this before the first step.

    def _before_update(self, optimizer: Any, is_early: bool) -> None:
        """Fuse it only now, because loading a checkpoint would undo that."""
        if not is_early:
            return
        kind = type(optimizer).__name__
        self.used[kind] = self.used.get(kind, True) and optimizer in self.own
        if optimizer not in self.fused:
            return
        try:
            fuse(optimizer)
        except Exception as error:
            faults.report(error)
            optimizer._step_supports_amp_scaling = bool(optimizer.defaults.get("fused"))
            self.fused.discard(optimizer)

    def _note_kernel(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._kernel_ran = True
        self._kernel_patches.close()
        return original(*args, **kwargs)

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if not self.used:
            yield "--optimizer fused changed nothing: no torch.optim optimizer takes a step."
        elif all(self.used.values()):
            yield "The script already uses a fused optimizer."
        elif not self.fused:
            yield f"--optimizer fused changed nothing: torch has no fused form of {' or '.join(self.used)}."
        elif not (self._kernel_ran or tracing.graphs()):
            yield "--optimizer fused was asked for, but no fused kernel ran."

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        editor.check_lightning_can_clip()
        by_trainer = editor.origins.by_hugging_face - {"DataLoader"}
        if editor.is_hugging_face and "AdamW" in by_trainer:
            return editor.give_trainer("optim", "adamw_torch_fused")
        fused = [
            made for made in editor.origins.optimizers if made.optimizer and (made.optimizer() or self) in self.fused
        ]
        if by_trainer or not fused:
            raise CannotEdit("a library makes the optimizer")
        for made in fused:
            call = (file := editor.file(made.place.file)).call_at(made.place)
            if not made.takes(call, "fused"):
                raise CannotEdit(f"a library makes the optimizer, for {file.where(call)}")
            editor.set_keyword(file, call, "fused", True)
            if any(each.arg == "foreach" for each in call.keywords):  # torch refuses the two together.
                editor.set_keyword(file, call, "foreach", None)


def shows(config: Config, facts: Facts) -> bool:
    return "optimizer" in (facts.in_use or ())


def _to_fuse(running: Running) -> list[Any]:
    return [each for each in running.optimizers() if can_fuse(each) and not each.defaults.get("fused")]


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    optimizers = _to_fuse(running)
    groups = [group for each in optimizers for group in (each.defaults, *each.param_groups)]
    before = [{name: group.get(name) for name in ("fused", "foreach")} for group in groups]
    for optimizer in optimizers:
        fuse(optimizer)
    yield
    for group, own in zip(groups, before, strict=True):
        group.update(own)
    for optimizer in optimizers:
        optimizer._step_supports_amp_scaling = False
        for state in optimizer.state.values() if not optimizer.defaults.get("capturable") else ():
            if isinstance(state.get("step"), torch.Tensor):  # On a GPU, each update would wait to read it.
                state["step"] = state["step"].cpu()


SETTING = TorchSetting(
    write=write,
    shows=shows,
    in_script=ScriptOptimizer,
    switch=switch,
    can_switch=lambda config, running: (
        config.optimizer == "fused" and not running.config.optimizer and bool(_to_fuse(running))
    ),
)
