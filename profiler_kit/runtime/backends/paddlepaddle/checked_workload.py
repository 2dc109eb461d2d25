"""A Paddle workload as the numerical check needs it."""

from typing import Any

import numpy as np
import paddle

from profiler_kit.core.config import Config
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import Alive, Build, nests, rebuilt_workload
from profiler_kit.runtime.backends.numerics import Arrays, Measures
from profiler_kit.runtime.backends.paddlepaddle import workloads


def sample(build: Build, config: Config, sampling: Sampling, alive: Alive) -> TrainingSample:
    return rebuilt_workload.sample(
        lambda config: CheckedPaddleWorkload(build(config)[0], config), config, sampling, alive
    )


class CheckedPaddleWorkload:
    def __init__(self, workload: Workload, config: Config) -> None:
        self._config, self._model, self._batch = config, workload.model, workloads.as_tensors(workload.batch)
        self._forward = workloads.forward_of(workload, config)
        self._norms = [layer for layer in self._model.sublayers() if hasattr(layer, "_variance")]
        # In eval mode a static graph has no backward, so only the layers that need it are put there.
        (self._model.eval if config.inference else self._model.train)()
        for layer in self._model.sublayers():
            if "Dropout" in type(layer).__name__:
                layer.p = 0.0
        for norm in self._norms:
            norm._use_global_stats = True
        workloads.convert(self._model, None, config)

    def weights(self) -> Arrays:
        return list(map(_array, self._model.state_dict().values()))

    def inputs(self) -> Arrays:
        return list(map(_array, nests.leaves(self._batch, workloads.is_array)))

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        for weight, value in zip(self._model.state_dict().values(), weights, strict=True):
            weight.set_value(paddle.to_tensor(value).astype(weight.dtype))
        self._batch = nests.refill(self._batch, list(map(paddle.to_tensor, inputs)), workloads.is_array)

    def calibrate(self) -> None:
        def remember(norm: Any, inputs: tuple[Any, ...]) -> None:
            norm._mean.set_value(paddle.zeros_like(norm._mean))
            norm._variance.set_value(paddle.ones_like(norm._variance) * inputs[0].square().mean())

        hooks = [norm.register_forward_pre_hook(remember) for norm in self._norms]
        with paddle.no_grad():
            self._forward(self._model, self._batch)
        for hook in hooks:
            hook.remove()

    def measure(self, loss_scale: float) -> Measures:
        outputs: Arrays = []
        hook = self._model.register_forward_post_hook(
            lambda layer, inputs, output: outputs.extend(map(_array, workloads.floating(output)))
        )
        with paddle.set_grad_enabled(not self._config.inference), workloads.autocast(self._config)():
            result = self._forward(self._model, self._batch)
        hook.remove()
        if self._config.inference:
            return {"outputs": outputs or list(map(_array, workloads.floating(result)))}
        self._model.clear_gradients()
        (result * loss_scale).backward()
        gradients = [
            np.zeros(each.shape, "float32") if each.grad is None else _array(each.grad) / loss_scale
            for each in self._model.parameters()
            if not each.stop_gradient
        ]
        return {"loss": [_array(result)], "outputs": outputs, "gradients": gradients}


def _array(tensor: Any) -> np.ndarray:
    return np.array((tensor.astype("float32") if paddle.is_floating_point(tensor) else tensor).numpy())
