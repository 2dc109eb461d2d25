"""A Keras workload as the numerical check needs it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import nests
from profiler_kit.runtime.backends.keras3.layers import intercepted, named_layers
from profiler_kit.runtime.backends.keras3.step import Engine
from profiler_kit.runtime.backends.keras3.training import Training
from profiler_kit.runtime.backends.keras3.workloads import floating, is_array
from profiler_kit.runtime.backends.numerics import Arrays, Measures


class CheckedKerasWorkload:
    def __init__(self, workload: Workload, config: Config, engine: Engine) -> None:
        self._config, self._engine = config, engine
        self._training = Training(workload, config)
        if self._training.own_step:
            raise Unsupported("The model has a train_step of its own, which the check cannot take apart.")
        self._training.build(engine.without_gradients)
        self._model, self._data = workload.model, self._training.data
        self._outputs: list[Any] = []

    def weights(self) -> Arrays:
        return list(map(_array, self._model.weights))

    def inputs(self) -> Arrays:
        return list(map(_array, nests.leaves(self._data, is_array)))

    def load(self, weights: Arrays, inputs: Arrays) -> None:
        for weight, value in zip(self._model.weights, weights, strict=True):
            weight.assign(ops.cast(value, weight.dtype))
        given = zip(inputs, nests.leaves(self._data, is_array), strict=True)
        self._data = self._training.pack([ops.cast(value, tensor.dtype) for value, tensor in given])

    def calibrate(self) -> None:
        def remember(norm: Any, call: Callable[..., Any], inputs: Any, **kwargs: Any) -> Any:
            norm.moving_mean.assign(ops.zeros_like(norm.moving_mean))
            norm.moving_variance.assign(ops.ones_like(norm.moving_variance) * ops.mean(ops.square(inputs)))
            return call(inputs, **kwargs)

        norms = [layer for _, layer in named_layers(self._model) if isinstance(layer, keras.layers.BatchNormalization)]
        with intercepted(norms, remember):
            self._engine.without_gradients(self._forward)(self._data)

    def _forward(self, data: Any) -> tuple[Any, list[Any]]:
        self._outputs.clear()
        if self._config.inference:
            result = self._training.predict(data)
            return result, self._outputs[:] or floating(result)
        return self._training.loss(data, training=False), self._outputs[:]

    def _keep(self, model: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        self._outputs += floating(output)
        return output

    def measure(self, loss_scale: float) -> Measures:
        engine, weights = self._engine, self._model.trainable_weights
        with intercepted([self._model], self._keep):
            if self._config.inference:
                outputs = engine.without_gradients(engine.compiled(lambda data: self._forward(data)[1]))(self._data)
                return {"outputs": list(map(_array, outputs))}
            (loss, outputs), gradients = engine.differentiated(self._forward, weights, loss_scale)(self._data)
        return {
            "loss": [_array(loss)],
            "outputs": list(map(_array, outputs)),
            "gradients": [
                np.zeros(weight.shape, "float32") if each is None else _array(each) / loss_scale
                for each, weight in zip(gradients, weights, strict=True)
            ],
        }


def _array(value: Any) -> np.ndarray:
    tensor = ops.convert_to_tensor(getattr(value, "value", value) if isinstance(value, keras.Variable) else value)
    is_float = "float" in keras.backend.standardize_dtype(tensor.dtype)
    return np.array(ops.convert_to_numpy(ops.cast(tensor, "float32") if is_float else tensor))
