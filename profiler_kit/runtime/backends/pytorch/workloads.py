"""Complete what a builder returned: a batch for a bare model, and the default loss and optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, ProfkitError
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, checks
from profiler_kit.runtime.backends.nests import call, within_objects
from profiler_kit.runtime.backends.pytorch import nest


def as_workload(built: Any, config: Config) -> Workload:
    model = checks.model_of(built, config, nn.Module)
    if isinstance(built, Workload):
        return built
    if config.input_shape is None:
        raise checks.no_batch(config)
    return Workload(model=model, batch=torch.randn(config.samples, *config.input_shape))


def forward_of(workload: Workload, *, inference: bool) -> Callable[[Any, Any], Any]:
    run = (lambda model, batch: model(batch)) if _is_one_argument(workload) else call
    if inference:
        return workload.predict or workload.loss or run
    return workload.loss or (lambda model, batch: default_loss(run(model, batch)))


def _is_one_argument(workload: Workload) -> bool:
    """Whether the batch is a named tuple to pass whole, as it is unless its fields are the model's arguments."""
    if not (fields := getattr(workload.batch, "_fields", None)):
        return False
    parameters = inspect.signature(workload.model.forward).parameters.values()
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return sum(each.default is each.empty for each in named) < 2 and not set(fields) <= {each.name for each in named}


def default_loss(output: Any) -> Tensor:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(own, Tensor) and (own.dim() == 0 or own is not output):
        return own if own.dim() == 0 else own.mean()
    # Every head takes part, so that backward covers it. Absolute values keep the gradients bounded.
    heads = nest.floating(within_objects(output, lambda part: isinstance(part, Tensor)))
    return checks.sum_of([tensor.abs().mean(dtype=torch.float32) for tensor in heads])


def trainable(model: nn.Module) -> list[nn.Parameter]:
    if not (parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]):
        raise NothingTrained("The model has no parameter that requires a gradient. Try --inference.")
    return parameters


def own_optimizer(workload: Workload, model: nn.Module) -> Any:
    parameters = trainable(model)
    if workload.optimizer is None:
        return torch.optim.SGD(parameters, lr=OPTIMIZERS["sgd"][1])
    is_made = isinstance(workload.optimizer, torch.optim.Optimizer)
    optimizer = workload.optimizer if is_made else workload.optimizer(parameters)
    if not hasattr(optimizer, "param_groups"):
        hint = "Write it like optimizer=lambda parameters: torch.optim.AdamW(parameters)."
        raise ProfkitError(f"The workload's `optimizer` gave a {type(optimizer).__name__}.", hint)
    return optimizer
