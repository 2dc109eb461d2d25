"""Loss scaling for `--precision fp16`, in a script that has no scaler.

Gradients are unscaled as each backward ends, so the script's clipping, logging and updates see their true values.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from profiler_kit.runtime.backends.pytorch.script.updates import leaves_of
from profiler_kit.runtime.patching import patch

GROWTH_INTERVAL = 2000


class Scaler:
    def __init__(self, weights: Callable[[], Iterable[torch.Tensor]], scale: float = 2.0**16) -> None:
        self.scale, self._weights = scale, weights
        self.in_use = self.script_scales = self._running = False
        self._good_passes = 0
        patch(torch.autograd, "_engine_run_backward", self._backward)
        patch(torch.amp.GradScaler, "scale", self._note_own)

    def _note_own(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self.script_scales |= scaler.is_enabled()
        return original(scaler, *args, **kwargs)

    def _backward(self, original: Any, outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.in_use or self.script_scales or self._running or not kwargs.get("accumulate_grad"):
            return original(outputs, seeds, *args, **kwargs)
        # The graph does not show the weights inside a reentrant checkpoint, and the models do not hold every leaf.
        leaves = {id(each): each for each in (*self._weights(), *leaves_of(outputs))}
        _multiply(leaves.values(), self.scale)  # What is accumulated so far. A power of two loses nothing.
        self._running = True
        try:
            return original(outputs, tuple(seed * self.scale for seed in seeds), *args, **kwargs)
        finally:
            self._running = False
            self._unscale(list(leaves.values()))

    def _unscale(self, leaves: list[torch.Tensor]) -> None:
        gradients = _multiply(leaves, 1 / self.scale)
        if not gradients or torch.nn.utils.get_total_norm(gradients).isfinite():
            self._good_passes += 1
            self.scale *= 1 if self._good_passes % GROWTH_INTERVAL else 2
        else:  # The script's update cannot be skipped from here, so it gets gradients of zero.
            torch._foreach_zero_(gradients)
            self.scale, self._good_passes = self.scale / 2, 0


@torch.no_grad()
def _multiply(leaves: Iterable[torch.Tensor], factor: float) -> list[torch.Tensor]:
    gradients = [grad._values() if grad.is_sparse else grad for each in leaves if (grad := each.grad) is not None]
    if gradients:
        torch._foreach_mul_(gradients, factor)
    return gradients
