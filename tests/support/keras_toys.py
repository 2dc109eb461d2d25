"""Tiny Keras workloads. Only workers import this file, each under its own backend."""

import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from profiler_kit import Workload


class Calls(layers.Layer):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def call(self, x):
        changed = self.action(x)
        return x if changed is None else changed

    def compute_output_shape(self, shape):
        return shape


def _net(shape, *extra):
    axis = -1 if keras.config.image_data_format() == "channels_last" else 1
    body = [layers.Conv2D(8, 3, padding="same", name="conv"), layers.BatchNormalization(axis), layers.ReLU(), *extra]
    return keras.Sequential([keras.Input(shape), *body, layers.GlobalAveragePooling2D(), layers.Dense(10, name="head")])


def convnet(batch_size, memory_format, fault="none", gain=1.0):
    def strike(x):
        if fault == "memory":
            return x + ops.sum(ops.tile(x, (1 << 10, 1 << 10, 1 << 10, 1 << 10)))
        if fault == "raise":
            raise ValueError("my own bug")
        if fault == "wrong_in_bf16" and "bfloat16" in str(x.dtype):
            return x * 0
        return x * float("nan") if fault == "nan" else x

    def loss(model, batch):
        return gain * keras.losses.SparseCategoricalCrossentropy(from_logits=True)(batch[1], model(batch[0]))

    shape = (8, 8, 3) if memory_format == "channels_last" else (3, 8, 8)
    model = _net(shape, Calls(strike))
    model.trainable = fault != "frozen"
    return Workload(
        model=model,
        batch=(np.random.randn(batch_size, *shape), np.random.randint(10, size=batch_size)),
        loss=loss,
        predict=lambda model, batch: model(batch[0]),
    )


def compiled():
    model = _net((8, 8, 3))
    model.compile(keras.optimizers.RMSprop(), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return model


@dataclass
class Pair:
    left: np.ndarray
    right: np.ndarray


def sleeper(batch_size, forward_ms=0.0, update_ms=0.0):
    class Slow(keras.optimizers.SGD):
        def apply(self, *args):
            time.sleep(update_ms / 1000)
            return super().apply(*args)

    return Workload(
        model=keras.Sequential([layers.Dense(2), Calls(lambda _: time.sleep(forward_ms / 1000))]),
        batch=Pair(np.ones((batch_size, 2)), np.ones((batch_size, 2))),
        loss=lambda model, batch: ops.mean(model(batch.left + batch.right)),
        optimizer=lambda weights: Slow(),
    )


def noting_weights(batch_size, folder):
    """Saves the first kernel as each update finds it."""

    class Noting(keras.optimizers.SGD):
        def apply(self, gradients, trainable_variables):
            with Path(folder, keras.mixed_precision.global_policy().name).open("a") as out:
                out.write(" ".join(map(str, trainable_variables[0].numpy().ravel())) + "\n")
            return super().apply(gradients, trainable_variables)

    model = keras.Sequential([layers.Dense(4), layers.Dense(2)])
    return Workload(model=model, batch=np.random.randn(batch_size, 4), optimizer=lambda weights: Noting())


def two_heads():
    inputs = {"ids": keras.Input((5,), dtype="int32"), "size": keras.Input((3,))}
    words = layers.GlobalAveragePooling1D()(layers.Embedding(7, 4, mask_zero=True)(inputs["ids"]))
    both = layers.Concatenate()([words, layers.Normalization()(inputs["size"])])
    model = keras.Model(inputs, {"kind": layers.Dense(3)(both), "box": layers.Dense(2)(both)})
    model.compile("adam", {"kind": keras.losses.SparseCategoricalCrossentropy(True), "box": "mse"})
    return model


def own_step(batch_size):
    import tensorflow as tf

    class Own(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = ops.mean(self(x) ** 2) + ops.mean(self(-x) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    model = Own([layers.Dense(2)])
    model.compile("adam")
    return Workload(model=model, batch=np.ones((batch_size, 3)))
