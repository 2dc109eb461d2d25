"""Follow what a script gives its models: the shapes of each call, and the samples and tokens of each batch."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from profiler_kit.core.facts import Place
from profiler_kit.runtime import places
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, first_input
from profiler_kit.runtime.backends.pytorch.padding import PaddingCount
from profiler_kit.runtime.drivers.steps import StepFinder

MOST_CALLS = 10_000
"""In one step. A loop whose steps are never found must not fill the memory."""


class InputHooks:
    def __init__(self, steps: StepFinder) -> None:
        self._steps, self._inputs = steps, steps.loop.inputs
        self._next_node = torch._C._autograd._get_sequence_nr
        self.padding = PaddingCount()
        self.tokens_given_at: Place | None = None
        self._latest: tuple[Any, int] = (lambda: None), 0
        """The latest pass's first input, weakly, and its version."""

        self._is_constant = False
        """Whether this step began with the last one's input, as a benchmark's does. Its passes then add up."""

        self._only_probed = self._starts_over = self._in_closure = False

    def before_model(self, model: Model, args: Any, kwargs: dict[str, Any], with_gradients: bool) -> None:
        steps, inputs = self._steps, self._inputs
        if len(args) == 1 and not kwargs and type(first := args[0]) is Tensor and not first.is_nested:
            shapes: tuple[Any, ...] = (shape := first.shape,)
        else:
            first, shape, shapes = None, None, tuple(_shapes((*args, *kwargs.values())))
        if len(inputs.calls) < MOST_CALLS:
            inputs.calls.append(((model.name, with_gradients), model.batch_axis or 0, shapes))
        if inputs.first_node is None:
            inputs.first_node = self._next_node()
        if not (steps.wants_inputs and (with_gradients or steps.inference)):
            return
        first = first_input(args, kwargs) if first is None else first
        if self._repeats_a_pass(first):
            steps.wants_inputs = False
            return
        samples, tokens = model.measure(first, shape)
        steps.inputs(samples, tokens)
        if tokens and self.padding.wants_batch:
            self.tokens_given_at = self.tokens_given_at or places.of_call(places.users_frame())
            self.padding.hold(first, model.batch_axis or 0, model.padding_id, args, kwargs)

    def _repeats_a_pass(self, first: Any) -> bool:
        """Whether this pass is over the batch of the one before. Passes that it replaces are forgotten."""
        steps, is_same = self._steps, False
        if isinstance(first, Tensor) and not first.is_inference():
            is_same = self._latest[0]() is first and self._latest[1] == first._version
            self._latest = weakref.ref(first), first._version
        starts_over, self._starts_over = self._starts_over, False
        if not steps.backward_passes:
            self._is_constant = is_same
        elif starts_over or self._only_probed:
            steps.forget_inputs(only_last=not starts_over, batches_too=starts_over and self._in_closure)
        else:
            return is_same and not self._is_constant
        return False

    def before_compiled(self, first: Any) -> None:
        """Of a compiled function, inside which no model's call shows."""
        if len(self._inputs.calls) < MOST_CALLS and (shapes := tuple(_shapes((first,)))):
            self._inputs.calls.append(("compiled", 0, shapes))

    def before_backward(self, wanted: Any) -> None:
        """`wanted` are the only tensors that get a gradient, if any are named."""
        # As in the search for an adversarial example.
        self._only_probed = bool(wanted) and not any(isinstance(each, torch.nn.Parameter) for each in wanted)
        self._inputs.trained(self._next_node())

    def start_over(self, *, in_closure: bool = False) -> None:
        """The gradients so far are thrown away, so another pass in this step does not accumulate."""
        self._in_closure, self._starts_over = in_closure or (self._starts_over and self._in_closure), True


def _shapes(values: Any) -> list[Any]:
    """A list of like tensors, such as a detector's images, counts as one of its length and their mean size."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append((value.numel(),) if value.is_nested else value.shape)
        elif value is None or type(value) in (bool, int, float, str):
            continue
        elif isinstance(value, Mapping):
            found += _shapes(value.values())
        elif isinstance(value, list | tuple) and (inner := _shapes(value)):
            is_batch = isinstance(value, list) and len(inner) > 1 and all(len(each) == 3 for each in inner)
            found += [(len(inner), sum(each.numel() for each in inner) // len(inner))] if is_batch else inner
    return found
