"""Find what a training changes: weights, buffers, and other copies of the weights, such as an EMA."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from profiler_kit.core.training_sample import Kind, Values
from profiler_kit.runtime import functions, reachable
from profiler_kit.runtime.backends.numerics import FIRST_STEP_VALUES, stride_of

STATE_VALUES = 512

Named = dict[str, tuple[Kind, Tensor]]


def spread(tensor: Tensor, count: int = FIRST_STEP_VALUES) -> bytes:
    """Evenly spread values, scaled so that their norm stands for the whole tensor's."""
    values = getattr(tensor, "_local_tensor", tensor).detach()
    values = (values.to_padded_tensor(0.0) if values.is_nested else values.to_dense()).flatten()
    values = torch.view_as_real(values.resolve_conj()).flatten() if values.is_complex() else values
    stride = stride_of(values.numel(), count)
    return (values[::stride].to("cpu", torch.float32) * math.sqrt(stride)).numpy().tobytes()


class Snapshots:
    def __init__(self) -> None:
        self._gradients: dict[str, np.ndarray] = {}

    def note_gradient(self, name: str, gradient: Tensor) -> None:
        sizes = np.nan_to_num(np.abs(np.frombuffer(spread(gradient, STATE_VALUES), np.float32)), posinf=0.0)
        known = self._gradients.get(name, sizes)
        self._gradients[name] = np.maximum(known, sizes) if known.shape == sizes.shape else sizes

    def take(self, tensors: Named) -> dict[str, Values]:
        return {
            name: Values(
                kind,
                spread(tensor, STATE_VALUES),
                torch.finfo(tensor.dtype if tensor.is_floating_point() else torch.float32).eps,
                self._gradients[name].tobytes() if name in self._gradients else b"",
            )
            for name, (kind, tensor) in tensors.items()
            if not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized)
        }


def of_model(name: str, model: nn.Module) -> Named:
    found: Named = {f"{name}.{key}": ("buffers", each) for key, each in model.named_buffers()}
    for key, weight in model.named_parameters():
        found[f"{name}.{key}"] = "weights" if weight.requires_grad else "copies", weight
    return found


def attributes_of(name: str, model: nn.Module) -> Named:
    """The numbers and tensors that a model's inner modules keep beside their buffers, such as a count of calls."""
    found: Named = {}
    for path, module in model.named_modules(prefix=name):
        is_own = module is not model and not type(module).__module__.startswith("torch.")
        for key, value in list(vars(module).items()) if is_own else ():
            if type(value) in (int, float) or (type(value) is Tensor and value.is_floating_point()):
                # A tensor that is left over from `vmap` or a CUDA graph cannot be read.
                with suppress(RuntimeError, ValueError, OverflowError):
                    values = torch.as_tensor(value).detach().flatten()[:STATE_VALUES]
                    found[f"{path}.{key}"] = "attributes", values.to("cpu", torch.float32)
    return found


def with_others(known: Named, roots: Iterable[tuple[str, Any]]) -> Named:
    """Add the other modules and weights that these variables lead to, and each tensor that has a weight's shape."""
    found, loose = dict(known), {}
    seen = {id(tensor) for _, tensor in known.values()}
    for name, value in reachable.walk(roots, _is_leaf):
        if isinstance(value, nn.Module):
            new = {key: each for key, each in of_model(name, value).items() if id(each[1]) not in seen}
            found |= new
            seen.update(id(tensor) for _, tensor in new.values())
        elif isinstance(value, Tensor) and value.is_floating_point() and value.is_leaf and not value.is_nested:
            loose[name] = value
    loose = {name: each for name, each in loose.items() if id(each) not in seen and not nn.parameter.is_lazy(each)}
    if not known:  # A model made of bare tensors.
        found |= {name: ("weights", each) for name, each in loose.items() if each.requires_grad}
    weights = [each for kind, each in found.values() if kind == "weights" and not nn.parameter.is_lazy(each)]
    shapes = {each.shape for each in weights if each.numel() > 1} | {(sum(each.numel() for each in weights),)}
    gradients = {id(each.grad) for each in weights}
    for name, each in loose.items():
        if isinstance(each, nn.Parameter):
            found.setdefault(name, ("weights", each))
        elif each.shape in shapes and id(each) not in gradients:
            found.setdefault(name, ("copies", each))
    return found


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor | torch.optim.Optimizer | DataLoader | Dataset) or type(
        value
    ).__module__.startswith(("profiler_kit.", "torch._"))


def script_variables() -> Iterator[tuple[str, Any]]:
    """The script's globals, the locals of the user's running functions, and the trainer that runs them."""
    yield from list(vars(sys.modules["__main__"]).items())
    for frame in reversed(list(functions.frames())):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if functions.is_users(frame.f_code.co_filename):
            yield from list(frame.f_locals.items())
        elif package not in ("torch", "profiler_kit") and "self" in frame.f_code.co_varnames[:1]:
            yield type(owner := frame.f_locals.get("self")).__name__, owner
