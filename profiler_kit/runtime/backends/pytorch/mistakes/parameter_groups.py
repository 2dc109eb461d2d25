"""What an optimizer pays for parameter groups that could be one."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from profiler_kit.core.facts import ParameterGroups, Place
from profiler_kit.runtime import places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.mistakes.replay import least_ms
from profiler_kit.runtime.faults import Function, observing

MANY = 8


class GroupTimer:
    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[Any, Place | None] = weakref.WeakKeyDictionary()

    def start(self, first_steps: ExitStack) -> None:
        """Its patch lasts until `first_steps` closes."""
        first_steps.callback(patches.patch("torch.optim.Optimizer.add_param_group", observing(self._adding)))

    def _adding(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if len(optimizer.param_groups) == MANY:
            self._places[optimizer] = places.of_call(places.users_frame())

    def found(self, stepped: Iterable[Any]) -> ParameterGroups | None:
        """Only torch's own optimizers are timed: another's step may draw random numbers, or talk to other ranks."""
        own = [each for each in stepped if each in self._places and type(each).__module__.startswith("torch.optim.")]
        if not own:
            return None
        optimizer = max(own, key=lambda each: len(each.param_groups))
        merged: dict[str, dict[str, Any]] = {}
        for group in optimizer.param_groups:
            settings = repr([group.get(name) for name in (*optimizer.defaults, "initial_lr", "lr_scale")])
            merged.setdefault(settings, group | {"params": []})["params"] += group["params"]
        if 2 * len(merged) > len(optimizer.param_groups):
            return None
        extra_ms = _update_ms(optimizer, optimizer.param_groups) - _update_ms(optimizer, merged.values())
        return ParameterGroups(self._places[optimizer], len(optimizer.param_groups), len(merged), round(extra_ms, 3))


def _update_ms(optimizer: Any, groups: Iterable[dict[str, Any]]) -> float:
    """An update of a stand-in with one element for each weight. What a group adds does not depend on their size."""
    kind = type(optimizer)
    stand_in: Any = object.__new__(kind)  # Neither this nor the unwrapped step calls any hook.
    stand_in.defaults, stand_in.state = optimizer.defaults, defaultdict(dict)
    with torch.inference_mode(False), torch.no_grad():
        stand_in.param_groups = [
            group | {"params": [_tiny(each) for each in group["params"] if each.requires_grad]} for group in groups
        ]
        step = inspect.unwrap(kind.step)
        return least_ms(lambda: step(stand_in), optimizer.param_groups[0]["params"][0].device, runs=4)


def _tiny(weight: torch.Tensor) -> nn.Parameter:
    tiny = nn.Parameter(torch.ones((1,) * weight.dim(), dtype=weight.dtype, device=weight.device))
    tiny.grad = torch.ones_like(tiny)
    return tiny
