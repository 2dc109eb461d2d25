"""The recipe that the Keras image models share. They are built for their layout, which Keras keeps as a global."""

from typing import Any

import keras
import numpy as np

from profiler_kit import Workload


def channel_axis() -> int:
    return -1 if keras.config.image_data_format() == "channels_last" else 1


def laid_out(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[1:], shape[0]) if channel_axis() == -1 else tuple(shape)


def classes_last(logits: Any) -> Any:
    """Where Keras's losses look for them."""
    return logits if channel_axis() == -1 else keras.layers.Permute((2, 3, 1))(logits)


def classify(model: Any, images: np.ndarray, optimizer: Any) -> Workload:
    """Cross-entropy on random labels, one for each sample or pixel. `images` have their channels first."""
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    *pixels, classes = model.output_shape[1:]
    labels = np.random.randint(classes, size=(len(images), *pixels), dtype="int32")
    inputs = np.ascontiguousarray(np.moveaxis(images, 1, channel_axis()), "float32")
    return Workload(model=model, batch=(inputs, labels))
