"""Follow a script's updates: an optimizer's, in or after backward, and those that are written by hand."""

import functools
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from profiler_kit.core.measurement import OTHER
from profiler_kit.runtime.backends.pytorch.hooks.inputs import InputHooks
from profiler_kit.runtime.backends.pytorch.hooks.models import Models
from profiler_kit.runtime.clock import Part
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.faults import Function, observed

MAX_OPTIMIZERS = 100
"""Some loops make one for each step, or for each parameter."""

PROBED_WEIGHTS = 32
AGREEING_STEPS = 3


class UpdateHooks:
    def __init__(
        self, loop: UserLoop, steps: StepFinder, models: Models, inputs: InputHooks, after_update: Callable[[], None]
    ) -> None:
        self._loop, self._clock, self._steps, self._models = loop, loop.clock, steps, models
        self._inputs, self._after_update = inputs, after_update
        self.on_new_optimizer: Callable[[Any], None] = lambda optimizer: None
        self.on_weights: Callable[[list[torch.Tensor]], None] = lambda weights: None
        self.trained: set[int] = set()
        self.optimizers_made = self.has_ranks = False
        self.by_hand: ByHand | None = None
        self._phases: dict[int, Part] = {}
        self._names: dict[int, tuple[str, str]] = {}
        self._backward_phases: dict[int, Part] = {}
        self._depth = 0
        self._skipped: Any = False
        self._in_backward = self._updated_in_backward = self._passed_since_update = False
        clipping = (f"torch.nn.utils.{x}clip_grad_{by}_" for x in ("", "clip_grad.") for by in ("norm", "value"))
        self.hooks: dict[str, Function] = {
            **dict.fromkeys(clipping, self._part_of_update),
            "torch.optim.Optimizer.__init__": self._making,
            "torch.optim.Optimizer.zero_grad": self._zeroing,
            "torch.amp.GradScaler.unscale_": self._part_of_update,
            "torch.amp.GradScaler.step": self._scaling,
        }

    def _making(self, original: Function, *args: Any, **kwargs: Any) -> None:
        self.optimizers_made = True
        self.by_hand = self._steps.has_updated = None
        self._steps.after_backward_comes = OTHER
        original(*args, **kwargs)
        if self._steps.is_setting_up():  # Validation may come before the first update.
            self.trained.update(id(each) for group in args[0].param_groups for each in group["params"])
            self._clock.skip()  # Any loader or model until now was only tried. The first step is still to come.
            self._clock.readings.clear()

    def _zeroing(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self._steps.backward_passes and get_ident() == self._steps.thread:
            self._inputs.start_over()
        return self._as_update(original, args, kwargs)

    def _part_of_update(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        return self._as_update(original, args, kwargs)

    def _as_update(self, original: Function, args: Any, kwargs: Any) -> Any:
        if get_ident() != self._steps.thread or self._steps.furthest != "backward":
            return original(*args, **kwargs)
        previous = self._clock.phase
        self._clock.mark("update")
        try:
            return original(*args, **kwargs)
        finally:
            self._clock.mark(previous)

    def before_backward(self, outputs: Any) -> None:
        self._depth, self._in_backward = 0, True  # No hook says that an update has raised.
        if not (self.optimizers_made or self._phases or self.by_hand) and (weights := leaves_of(outputs)):
            self.by_hand = ByHand(self._steps, weights)
            self._steps.has_updated = self.by_hand.has_updated
            self.trained.update(map(id, weights))
            self.on_weights(weights)

    def after_backward(self) -> None:
        self._in_backward, self._passed_since_update = False, True
        if self._updated_in_backward:
            self._updated_in_backward = False
            if not self._steps.marked:
                self._steps.end_step()

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_ident() != self._steps.thread:
            if self._in_backward:
                self._within_backward(optimizer, "update")
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        if id(optimizer) not in self._phases:
            self._meet(optimizer)
        self._skipped = self._passed_since_update = False
        if not self._steps.counts_each_pass and (backward := self._backward_phases.get(id(optimizer))):
            self._clock.name_all("backward", backward)
        several = len(self._phases) > 1
        self._steps.before_update(optimizer, self._phases.get(id(optimizer), "update") if several else "update")
        # Lightning and L-BFGS run forward and backward inside the update.
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed(args[1]), *args[2:]), kwargs
        if kwargs and callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._followed(kwargs["closure"])}
        return None

    def _within_backward(self, optimizer: Any, phase: str) -> None:
        self._updated_in_backward, self._passed_since_update = True, False
        if not self._loop.steps_seen and id(optimizer) not in self._phases:
            self._meet(optimizer)
        if not self._clock.on_phase:  # On a GPU this is another thread, which cannot close backward's range.
            self._clock.mark(phase)

    def _meet(self, optimizer: Any) -> None:
        if len(self._phases) >= MAX_OPTIMIZERS:
            return
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        self.trained |= own
        models, kind = ", ".join(self._models.holding(own)[:3]), type(optimizer).__name__
        self._names[id(optimizer)] = models, kind
        # A model's line holds its update too, unless several optimizers share it.
        for key, (trains, kind) in self._names.items():
            is_alone = sum(other == trains for other, _ in self._names.values()) == 1
            self._phases[key] = Part("update", trains if trains and is_alone else f"{trains} {kind}".strip())
        if models:
            self._backward_phases[id(optimizer)] = Part("backward", models)
        if self._phases.keys() - {id(optimizer)} and self._passed_since_update and models:
            self._steps.counts_each_pass = False  # This optimizer has backward passes of its own.
        self.on_new_optimizer(optimizer)
        self.has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def _followed(self, closure: Function) -> Function:
        return functools.wraps(closure)(observed(closure, self._closure))

    def _closure(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        phase = self._clock.phase
        self._clock.mark(OTHER)
        depth, self._depth = self._depth, 0
        loss = original(*args, **kwargs)
        self._depth = depth
        self._inputs.start_over(in_closure=True)
        self._steps.before_update(None, phase)
        return loss

    def after(self, optimizer: Any, args: Any = None, kwargs: Any = None) -> None:
        if get_ident() != self._steps.thread or not self._depth:
            if self._in_backward:
                self._within_backward(optimizer, "backward")
            return
        self._depth -= 1
        if self._depth:
            # A fused optimizer is always called, and skips on the device.
            found_inf = getattr(optimizer, "found_inf", None)
            if found_inf is not None and found_inf.is_cuda:
                self._skipped = found_inf.to("cpu", non_blocking=True)
            else:
                self._skipped = bool(found_inf)
            return
        self._steps.after_update(optimizer, self._skipped)
        self._after_update()

    def _scaling(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if get_ident() != self._steps.thread or self._depth or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        self.before(optimizer, (), {})
        self._skipped = True  # Unless the optimizer's own hook says otherwise.
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        except BaseException:
            self._depth = 0
            raise
        self.after(optimizer)
        return result


class ByHand:
    """Detects hand-written updates by reading the weights. That waits for a GPU, so it only learns a step's length."""

    def __init__(self, steps: StepFinder, weights: list[torch.Tensor]) -> None:
        self._steps, self._weights = steps, weights[:: 1 + len(weights) // PROBED_WEIGHTS]
        self._before: list[list[float]] = []
        self._before = self.read()
        self._lengths: list[int] = []

    def read(self) -> list[list[float]]:
        if any(weight.is_cuda for weight in self._weights) and torch.cuda.is_current_stream_capturing():
            return self._before  # Reading would spoil the capture of a CUDA graph.
        rows = (weight.detach() for weight in self._weights if weight.numel() and weight.layout == torch.strided)
        return [row[(0,) * (row.dim() - 1)].flatten()[:64].nan_to_num().tolist() for row in rows]

    def has_updated(self) -> bool:
        passes, lengths = self._steps.backward_passes, self._lengths
        if len(lengths) == AGREEING_STEPS and len(set(lengths)) == 1:
            return passes >= lengths[0]
        if (now := self.read()) == self._before:
            return False
        self._before, self._lengths = now, [*lengths, passes][-AGREEING_STEPS:]
        return True


def leaves_of(outputs: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors that backward gives a gradient."""
    waiting = [node for each in outputs if (node := getattr(each, "grad_fn", None))]
    seen, leaves = set(waiting), []
    while waiting:
        node = waiting.pop()
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        for other, _ in node.next_functions:
            if other is not None and other not in seen:
                seen.add(other)
                waiting.append(other)
    return leaves
