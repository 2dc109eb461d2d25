"""The U-Net of `unet.py`, layer for layer, in Keras."""

from typing import Any

import keras
import numpy as np
from keras import layers

from profiler_kit import ProfkitError, Workload

from .keras_images import channel_axis, classes_last, classify, laid_out


def block(x: Any, width: int, name: str) -> Any:
    for index in range(2):
        x = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"{name}_conv{index}")(x)
        x = layers.BatchNormalization(channel_axis(), momentum=0.9, epsilon=1e-5, name=f"{name}_norm{index}")(x)
        x = layers.ReLU(name=f"{name}_relu{index}")(x)
    return x


def unet(shape: tuple[int, ...], classes: int, width: int, levels: int) -> Any:
    x = images = keras.Input(laid_out(shape))
    widths, skips = [width * 2**level for level in range(levels)], []
    for level, size in enumerate(widths):
        skips.append(block(x, size, f"encoder{level}"))
        x = layers.MaxPooling2D(2, name=f"pool{level}")(skips[-1])
    x = block(x, 2 * widths[-1], "bottom")
    for level, size in enumerate(reversed(widths)):
        up = layers.Conv2DTranspose(size, 2, strides=2, name=f"up{level}")(x)
        x = block(layers.Concatenate(channel_axis(), name=f"join{level}")([skips.pop(), up]), size, f"decoder{level}")
    return keras.Model(images, classes_last(layers.Conv2D(classes, 1, name="head")(x)), name="unet")


def build(
    batch_size: int,
    memory_format: str,
    input_shape: tuple[int, ...] = (3, 128, 128),
    width: int = 64,
    levels: int = 4,
    num_classes: int = 2,
) -> Workload:
    if len(input_shape) != 3 or any(size % 2**levels for size in input_shape[1:]):
        raise ProfkitError(
            f"This U-Net cannot take the input shape {','.join(map(str, input_shape))}.",
            f"Give the channels, then 2 sizes that are multiples of {2**levels}.",
        )
    images = np.random.standard_normal((batch_size, *input_shape))
    return classify(unet(input_shape, num_classes, width, levels), images, keras.optimizers.SGD(0.01))
