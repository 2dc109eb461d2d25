"""What a user hands to profkit: a model with its batch, loss and optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One training step's ingredients. profkit moves, casts and compiles them."""

    model: Any

    batch: Any = None
    """Any nest of tensors, tuples, lists, mappings and dataclasses."""

    batches: Iterable[Any] | None = None
    """In place of `batch`: a loader, read over and over. The wait for it is then timed, as the phase `data`."""

    loss: Callable[[Any, Any], Any] | None = None
    """`loss(model, batch)`, given the model as profkit prepared it.

    Without it the model is called on the batch (a tuple as arguments, a mapping as keywords), and the
    loss is the `loss` that it returns, or else a scalar made from all its floating outputs.
    """

    optimizer: Callable[[Any], Any] | None = None
    """`optimizer(parameters)`. The default is SGD at 0.01."""

    clip_grad_norm: float | None = None

    predict: Callable[[Any, Any], Any] | None = None
    """`predict(model, batch)` is the step under `--inference`. Without it, `loss` is called."""

    tokens_per_step: int | None = None
    """Set this to get tokens per second."""
