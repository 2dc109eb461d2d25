"""`--optimizer fused` for a script's or a workload's own optimizers, and their state in the layout of their weights."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import optim

from profiler_kit.runtime import faults
from profiler_kit.runtime.backends.pytorch import patches

_KERNELS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def can_fuse(optimizer: Any) -> bool:
    """A subclass with a `step` of its own would ignore the setting."""
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    known = owner in (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad) or (
        owner.__module__.startswith("torch.optim") and isinstance(optimizer, optim.Adam)
    )
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    return known and not optimizer.defaults.get("differentiable") and all(x.is_floating_point() for x in weights)


def fuse(optimizer: Any) -> None:
    """In place, so that it keeps its learning rate, its groups and all else."""
    for weight, state in optimizer.state.items():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].to(weight.device, torch.float32)
    match_layouts(optimizer)
    # Last, so that a failure above leaves it unfused.
    _let_it_unscale(optimizer)
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)


def _let_it_unscale(optimizer: Any) -> None:
    """In mixed precision, Lightning refuses to clip the gradients of an optimizer that unscales them itself."""
    optimizer._step_supports_amp_scaling = not sys.modules.keys() & {"lightning.pytorch", "pytorch_lightning"}


class Fuser:
    def __init__(self) -> None:
        self.own: weakref.WeakSet[Any] = weakref.WeakSet()
        self.fused: weakref.WeakSet[Any] = weakref.WeakSet()
        self.used: dict[str, bool] = {}
        """Each kind of optimizer that took a step, and whether the script itself had fused it."""

        self._kernel_ran = False

    def made(self, optimizer: Any) -> None:
        if optimizer.defaults.get("fused"):
            self.own.add(optimizer)
        elif can_fuse(optimizer):
            self.fused.add(optimizer)
            _let_it_unscale(optimizer)  # A scaler reads this before the first step.

    def before_first_step(self, optimizer: Any) -> None:
        """Only now, because loading a checkpoint would undo it."""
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

    def listen(self, stack: ExitStack) -> None:
        def note(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._kernel_ran = True
            undo.close()
            return original(*args, **kwargs)

        undo = stack.enter_context(ExitStack())
        for name in _KERNELS:
            undo.callback(patches.patch(f"torch.{name}", note))

    def verify(self, *, compiled: bool) -> Iterator[str]:
        if not self.used:
            yield "--optimizer fused changed nothing: no torch.optim optimizer takes a step."
        elif all(self.used.values()):
            yield "The script already uses a fused optimizer."
        elif not self.fused:
            yield f"--optimizer fused changed nothing: torch has no fused form of {' or '.join(self.used)}."
        elif not (self._kernel_ran or compiled):
            yield "--optimizer fused was asked for, but no fused kernel ran."


def match_layouts(optimizer: Any) -> None:
    """A fused update goes by memory order. State in another layout than its weight would be wrong, in silence."""
    for weight, state in optimizer.state.items():
        for name, value in state.items() if isinstance(state, dict) and isinstance(weight, torch.Tensor) else ():
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
            if is_dense and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value)
