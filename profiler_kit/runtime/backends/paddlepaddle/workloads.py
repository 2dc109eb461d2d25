"""Complete what a builder returned, and put it in the config's precision and compile mode."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle

from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, ProfkitError
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, checks, nests
from profiler_kit.runtime.backends.paddlepaddle import switches


def is_array(value: Any) -> bool:
    return isinstance(value, paddle.Tensor | np.ndarray)


def floating(nest: Any) -> list[Any]:
    return [tensor for tensor in nests.leaves(nest, is_array) if paddle.is_floating_point(tensor)]


def as_workload(built: Any, config: Config) -> Workload:
    model = checks.model_of(built, config, paddle.nn.Layer)
    if isinstance(built, Workload):
        return built
    if config.input_shape is None:
        raise checks.no_batch(config)
    return Workload(model=model, batch=paddle.randn(checks.laid_out(config.input_shape, config)))


def as_tensors(batch: Any) -> Any:
    def tensor(array: np.ndarray) -> Any:
        return paddle.to_tensor(array.astype("float32") if array.dtype == np.float64 else array)

    return nests.map_leaves(tensor, batch, lambda part: isinstance(part, np.ndarray))


def forward_of(workload: Workload, config: Config) -> Callable[[Any, Any], Any]:
    if config.inference:
        return workload.predict or workload.loss or nests.call
    return workload.loss or _default_loss


def _default_loss(model: Any, batch: Any) -> Any:
    output = nests.call(model, batch)
    if isinstance(output, Mapping) and "loss" in output:
        return output["loss"].mean()
    return checks.sum_of(
        [(tensor.abs() if tensor.ndim else tensor).astype("float32").mean() for tensor in floating(output)]
    )


def optimizer_of(workload: Workload, config: Config) -> Any:
    parameters = [parameter for parameter in workload.model.parameters() if not parameter.stop_gradient]
    if not parameters:
        raise NothingTrained("The model has no trainable parameter. Try --inference.")
    if config.optimizer or workload.optimizer is None:
        name, rate = OPTIMIZERS[config.optimizer or "sgd"]
        optimizer = getattr(paddle.optimizer, name)(rate, parameters=parameters)
    else:
        optimizer = workload.optimizer(parameters) if callable(workload.optimizer) else workload.optimizer
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        hint = "Write it like optimizer=lambda parameters: paddle.optimizer.Adam(parameters=parameters)."
        raise ProfkitError(f"The workload's `optimizer` gave a {type(optimizer).__name__}.", hint)
    if workload.clip_grad_norm is not None:
        optimizer._grad_clip = paddle.nn.ClipGradByGlobalNorm(workload.clip_grad_norm)
    return optimizer


def amp_level(config: Config) -> str | None:
    return None if config.dtype == "float32" else "O1" if config.is_mixed else "O2"


def uses_scaler(config: Config) -> bool:
    """Whether the loss is scaled. Under O2 the optimizer keeps float32 weights, so it is there too."""
    return config.dtype == "float16" and bool(config.loss_scaling) and not config.inference


def autocast(config: Config) -> Callable[[], AbstractContextManager[Any]]:
    if (level := amp_level(config)) is None:
        return nullcontext
    lists = switches.amp_lists(config)
    return lambda: paddle.amp.auto_cast(level=level, dtype=config.dtype, **lists)


def convert(model: Any, optimizer: Any, config: Config) -> None:
    if amp_level(config) == "O2":
        paddle.amp.decorate(model, optimizer, level="O2", dtype=config.dtype, master_weight=True)
    if config.compile != "off":
        # As one graph: the default falls back to the dynamic graph without a word.
        paddle.jit.to_static(model, build_strategy=switches.build_strategy(config), full_graph=True)
