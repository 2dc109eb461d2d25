"""Complete what a builder returned: a batch for a bare model, and the default loss and optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, ProfkitError, Unsupported
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, checks
from profiler_kit.runtime.backends.nests import call
from profiler_kit.runtime.backends.pytorch import nest


def as_workload(built: Any, config: Config) -> Workload:
    model = checks.model_of(built, config, nn.Module)
    if isinstance(built, Workload):
        return built
    if config.input_shape is None:
        raise checks.no_batch(config)
    return Workload(model=model, batch=torch.randn(config.samples, *config.input_shape))


def forward_of(workload: Workload, *, inference: bool) -> Callable[[Any, Any], Any]:
    if inference:
        return workload.predict or workload.loss or call
    return workload.loss or default_loss


def default_loss(model: Any, batch: Any) -> Tensor:
    output = call(model, batch)
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(own, Tensor) and (own.dim() == 0 or own is not output):
        return own if own.dim() == 0 else own.mean()
    # Every head takes part, so that backward covers it. Absolute values keep the gradients bounded.
    terms = [tensor.abs().mean(dtype=torch.float32) for tensor in nest.floating(output)]
    if not terms:
        raise NothingTrained("The model returned no floating tensor to make a loss from. Give it a `loss`.")
    return sum(terms[1:], terms[0])


def optimizer_of(workload: Workload, model: nn.Module, name: str | None) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise NothingTrained("The model has no parameter that requires a gradient. Try --inference.")
    if name is None and isinstance(workload.optimizer, torch.optim.Optimizer):
        return workload.optimizer
    if name is None and workload.optimizer is not None:
        optimizer = workload.optimizer(parameters)
        if not hasattr(optimizer, "param_groups"):
            raise ProfkitError(
                f"The workload's `optimizer` gave a {type(optimizer).__name__}.",
                "Write it like optimizer=lambda parameters: torch.optim.AdamW(parameters).",
            )
        return optimizer
    kind, _, fused = (name or "sgd").partition("-")
    class_name, rate = OPTIMIZERS[kind]
    try:
        return getattr(torch.optim, class_name)(parameters, lr=rate, fused=True if fused else None)
    except RuntimeError as error:
        raise Unsupported(f"{name} cannot run here: {error}") from error
