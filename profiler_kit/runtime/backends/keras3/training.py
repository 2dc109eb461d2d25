"""Turn a workload into a compiled Keras model and its data, so that the step is Keras's own `train_step`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, ProfkitError
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, checks, nests
from profiler_kit.runtime.backends.keras3.workloads import brings_its_loss, floating, is_array


class _WithLoss(keras.Model):
    """A model whose output is the workload's loss. It takes the batch's tensors as a flat list."""

    def __init__(self, model: Any, loss: Callable[[list[Any]], Any]) -> None:
        super().__init__(name="workload", dtype="float32", autocast=False)
        self.model, self.loss_of = model, loss

    def build(self, input_shape: Any) -> None:
        """The model inside is built by then."""

    def call(self, tensors: list[Any], training: bool | None = None) -> Any:
        return self.loss_of(tensors)  # Keras passes `training` on to the layers inside.

    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any) -> Any:
        return sum((ops.sum(ops.cast(extra, "float32")) for extra in self.losses), y_pred)


class Training:
    """A compiled Keras model, with the `data` that `train_step`, `loss` and `predict` take."""

    def __init__(self, workload: Workload, config: Config) -> None:
        self.workload, self.config, self.model = workload, config, workload.model
        self.own_loss = brings_its_loss(workload)
        self.own_step = (
            self.own_loss and not config.inference and type(self.model).train_step is not keras.Model.train_step
        )
        """Then `loss` is not what the step computes, and nothing may be concluded from it."""

        self.feed(workload.batch)
        self.trainer = self.model if self.own_loss else _WithLoss(self.model, self._workloads_loss)

    def feed(self, batch: Any) -> None:
        self.batch = nests.map_leaves(_tensor, batch, is_array)
        self.data = self.pack(nests.leaves(self.batch, is_array))

    def pack(self, tensors: list[Any]) -> Any:
        return nests.refill(self.batch, tensors, is_array) if self.own_loss else (list(tensors),)

    def _unpack(self, data: Any) -> Any:
        return data if self.own_loss else nests.refill(self.batch, data[0], is_array)

    def _workloads_loss(self, tensors: list[Any]) -> Any:
        loss = (self.workload.loss or _default_loss)(self.model, self._unpack((tensors,)))
        checks.check_loss(loss, is_tensor=ops.is_tensor(loss))
        return ops.cast(ops.reshape(loss, ()), "float32")

    def loss(self, data: Any, *, training: bool = True) -> Any:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        return self.trainer.compute_loss(x, y, self.trainer(x, training=training), weight)

    def predict(self, data: Any) -> Any:
        if own := self.workload.predict or self.workload.loss:
            return own(self.model, self._unpack(data))
        return self.model(keras.utils.unpack_x_y_sample_weight(data)[0] if self.own_loss else self._unpack(data))

    def build(self, without_gradients: Callable[[Any], Any]) -> None:
        """Make every weight, and the loss and metrics, which a compiler must not find half made."""
        if self.config.inference or self.own_step:
            if not self.model.built:
                with suppress(NotImplementedError):  # A model that is only a train_step has no `call`.
                    without_gradients(self.predict)(self.data)
            return
        if not self.own_loss:
            without_gradients(self._workloads_loss)(self.data[0])  # Outside Keras, which would reword its errors.
            without_gradients(self.trainer)(self.data[0])
            return

        def once(data: Any) -> None:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
            predicted = self.model(x)
            self.model.compute_loss(x, y, predicted, weight)
            self.model.compute_metrics(x, y, predicted, weight)

        without_gradients(once)(self.data)

    def add_optimizer(self) -> Any:
        weights = self.trainer.trainable_weights
        if not weights:
            raise NothingTrained("The model has no trainable weight. Try --inference.")
        optimizer = self._chosen(weights)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer = optimizer.inner_optimizer
        if self.workload.clip_grad_norm is not None:
            optimizer.global_clipnorm = self.workload.clip_grad_norm
        if self.config.uses_scaler:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        if self.own_loss:
            self.trainer.optimizer = optimizer
        else:
            self.trainer.compile(optimizer=optimizer, auto_scale_loss=False)
        if not (optimizer.built or self.own_step):  # A step of its own may train only some of them.
            optimizer.build(weights)
        return optimizer

    def _chosen(self, weights: list[Any]) -> Any:
        own = self.workload.optimizer or getattr(self.model, "optimizer", None)
        if self.config.optimizer or own is None:
            name, rate = OPTIMIZERS[self.config.optimizer or "sgd"]
            return getattr(keras.optimizers, name)(rate)
        optimizer = own(weights) if callable(own) else own
        if not isinstance(optimizer, keras.Optimizer):
            hint = "Write it like optimizer=lambda weights: keras.optimizers.AdamW()."
            raise ProfkitError(f"The workload's `optimizer` gave a {type(optimizer).__name__}.", hint)
        return optimizer


def _tensor(array: Any) -> Any:
    # NumPy's default would have a cast in every step, which no input pipeline leaves there.
    wide = isinstance(array, np.ndarray) and array.dtype == np.float64
    return ops.convert_to_tensor(array.astype("float32") if wide else array)


def _default_loss(model: Any, batch: Any) -> Any:
    output = model(batch)
    if isinstance(output, Mapping) and "loss" in output:
        return ops.mean(output["loss"])
    return checks.sum_of([ops.mean(ops.abs(ops.cast(tensor, "float32"))) for tensor in floating(output)])
