"""Loss scaling for `--precision fp16`, in a script that has no scaler.

It trains as torch's GradScaler does: an optimizer whose gradients have overflowed skips its update, and the scale is
halved once for that iteration. Gradients are unscaled as each backward ends, so the script's clipping and logging see
their true values.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from profiler_kit.core import messages as m
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.hooks.updates import leaves_of
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.patching import wrapped

GROWTH_INTERVAL = 2000
MIN_SCALE = 1.0
"""GradScaler has none. After a stretch of bad batches, its gradients can underflow to zero for good."""

WINDOW = 40
"""More than half of so many iterations is more than the 16 that the first fall of the scale can take."""

MOSTLY_SKIPPED = (
    "With --precision fp16, {} of the last {} updates were skipped because the gradients were not finite, so the model "
    "is hardly learning. Train in bf16 or fp32."
)


class _Overflow(BaseException):
    """Leaves an optimizer's step from within its closure."""


class Scaler:
    def __init__(self, steps: StepFinder, weights: Callable[[], Iterable[Tensor]], scale: float) -> None:
        self.scale, self._steps, self._weights = scale, steps, weights
        self.in_use = self.script_scales = self._running = self._updating = False
        self._overflowed = WeakIdKeyDictionary()
        """The leaves whose gradients did. It is noted after backward, since clipping may make them finite."""

        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # An iteration ends, as with `GradScaler.update`, once each expected optimizer has stepped.
        self._expected: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._skipped = self._lowers_scale = self._awaits_step = self._warned = False
        self._good_iterations = 0
        self._latest: deque[bool] = deque(maxlen=WINDOW)
        patches.require(patches.SCALING)
        patches.patch("torch.autograd._engine_run_backward", self._backward)
        patches.patch("torch.amp.GradScaler.scale", self._note_own)
        patches.patch("torch.optim.Optimizer._patch_step_function", self._new_optimizer)

    def _note_own(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self.script_scales |= scaler.is_enabled()
        return original(scaler, *args, **kwargs)

    def _new_optimizer(self, original: Function, optimizer: Optimizer) -> None:
        """Wrap a class's `step` before torch puts its hooks around it, since no hook can cancel a step."""
        self._optimizers.add(optimizer)
        self._expected.add(optimizer)
        if not getattr((kind := type(optimizer)).step, "hooked", False):
            kind.step = wrapped(kind.step, self._step)  # type: ignore[method-assign]
        original(optimizer)

    def _backward(self, original: Function, outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.in_use or self.script_scales or self._running or not kwargs.get("accumulate_grad"):
            return original(outputs, seeds, *args, **kwargs)
        self._forget_cleared()
        if self._stepped and self._stepped >= self._expected:
            self._end_iteration()
        # The graph does not show the weights inside a reentrant checkpoint, and the models do not hold every leaf.
        leaves = list({id(each): each for each in (*self._weights(), *leaves_of(outputs))}.values())
        if accumulated := _gradients(leaves):
            torch._foreach_mul_(accumulated, self.scale)  # A power of two loses nothing.
        self._running = True
        try:
            return original(outputs, tuple(seed * self.scale for seed in seeds), *args, **kwargs)
        finally:
            self._running = False
            self._unscale([each for each in leaves if each.grad is not None])

    def _forget_cleared(self) -> None:
        for leaf in list(self._overflowed):
            if not any(each.any() for each in _gradients([leaf])):
                del self._overflowed[leaf]
        if self._awaits_step and not self._overflowed:  # The script saw the overflow, and left out the update itself.
            self._awaits_step = False
            self._skip()
            self._end_iteration()

    def _unscale(self, leaves: list[Tensor]) -> None:
        overflowed = []
        if not _unscale(_gradients(leaves), self.scale):
            overflowed = [leaf for leaf in leaves if not _gradients([leaf])[0].isfinite().all()]
        if not overflowed and self._optimizers:
            return
        held = {id(weight) for optimizer in self._optimizers for weight in _weights_of(optimizer)}
        if held.isdisjoint(map(id, leaves)):
            # An update that is written by hand cannot be skipped, so it gets gradients of zero.
            if overflowed:
                torch._foreach_zero_(_gradients(leaves))
                self._skip()
            self._end_iteration()
            return
        for leaf in overflowed:
            if id(leaf) in held:
                self._overflowed[leaf] = self._awaits_step = True
            else:
                _gradients([leaf])[0].zero_()
                self._lowers_scale = True

    def _step(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self.script_scales or self._updating:  # A subclass may call its parent's step.
            return original(optimizer, *args, **kwargs)
        self._begin_update(optimizer)
        self._updating = True
        try:
            if args and callable(args[0]):
                return self._with_closure(lambda it: original(optimizer, it, *args[1:], **kwargs), optimizer, args[0])
            if callable(closure := kwargs.get("closure")):
                return self._with_closure(
                    lambda it: original(optimizer, **kwargs | {"closure": it}), optimizer, closure
                )
            return None if self._must_skip(optimizer) else original(optimizer, *args, **kwargs)
        finally:
            self._updating = False
            self._end_update(optimizer)

    def _with_closure(self, step: Function, optimizer: Optimizer, closure: Function) -> Any:
        """Lightning runs backward inside the step. L-BFGS and SAM run it again once they have moved the weights."""
        losses, weights = [], _weights_of(optimizer)
        versions = [each._version for each in weights]
        if self._has_overflowed(optimizer):  # Before the optimizer can read them. The closure may clear them.
            with torch.enable_grad():
                losses.append(closure())
            if self._must_skip(optimizer):
                return losses[0]

        def checked() -> Any:
            loss = losses.pop() if losses else closure()
            if self._has_overflowed(optimizer) and versions == [each._version for each in weights]:
                self._skip()
                raise _Overflow(loss)
            while self._has_overflowed(optimizer):  # It is too late to skip the update.
                torch._foreach_zero_(_gradients(weights))
                self._awaits_step = False
                if self.scale == MIN_SCALE:
                    self._skip()
                    break
                self.scale /= 2
                loss = closure()
            return loss

        try:
            return step(checked)
        except _Overflow as overflow:
            return overflow.args[0]

    @torch.compiler.disable
    def _begin_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped:  # So the others do not step in every iteration.
            self._expected = self._stepped.copy()
            self._end_iteration()

    @torch.compiler.disable
    def _end_update(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        self._awaits_step = False

    def _has_overflowed(self, optimizer: Optimizer) -> bool:
        return bool(self._overflowed) and any(each in self._overflowed for each in _weights_of(optimizer))

    @torch.compiler.disable
    def _must_skip(self, optimizer: Optimizer) -> bool:
        if overflowed := self._has_overflowed(optimizer):
            self._skip()
        return overflowed

    def _skip(self) -> None:
        self._steps.loop.updates_skipped += not self._skipped
        self._skipped = self._lowers_scale = self._steps.update_skipped = True

    def _end_iteration(self) -> None:
        self._good_iterations = 0 if self._lowers_scale else self._good_iterations + 1
        if self._lowers_scale:
            self.scale = max(self.scale / 2, MIN_SCALE)
        elif self._good_iterations % GROWTH_INTERVAL == 0:
            self.scale *= 2
        self._latest.append(self._skipped)
        self._skipped = self._lowers_scale = False
        self._stepped.clear()
        if (skipped := sum(self._latest)) > WINDOW / 2 and not self._warned:
            self._steps.loop.tell(m.Warn(MOSTLY_SKIPPED.format(skipped, len(self._latest))))
        self._warned = skipped > (0 if self._warned else WINDOW / 2)


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _gradients(leaves: Iterable[Tensor]) -> list[Tensor]:
    """The leaves' gradients, as dense real tensors outside any graph."""
    found = [grad.detach() for each in leaves if (grad := each.grad) is not None]
    dense = [grad._values() if grad.is_sparse else grad for grad in found]
    return [torch.view_as_real(grad) if grad.is_complex() else grad for grad in dense]


def _unscale(gradients: list[Tensor], scale: float) -> bool:
    """Unscale with GradScaler's own kernel, and give whether all are finite. That waits for a GPU."""
    groups, found = defaultdict(list), []
    for each in gradients:
        groups[each.device, each.dtype].append(each)
    for (device, dtype), group in groups.items():
        if dtype == torch.bfloat16:  # The kernel for GPUs lacks this type.
            torch._foreach_mul_(group, 1 / scale)
            found.append(torch.nn.utils.get_total_norm(group, torch.inf).isfinite().logical_not())
            continue
        found.append(torch.zeros((), dtype=torch.float32, device=device))
        torch._amp_foreach_non_finite_check_and_unscale_(group, found[-1], torch.full_like(found[-1], 1 / scale))
    return not any(found)
