"""Segmentation with MobileNetV3-Small and a Lite R-ASPP head, in Keras."""

from typing import Any

import keras
import numpy as np
from keras import layers

from profiler_kit import ProfkitError, Workload

from .keras_images import channel_axis, classes_last, classify, laid_out


def lraspp(shape: tuple[int, ...], classes: int, alpha: float, width: int = 128) -> Any:
    backbone = keras.applications.MobileNetV3Small(laid_out(shape), alpha, include_top=False, weights=None)
    fine = backbone.get_layer("expanded_conv_2_add").output  # An eighth of the input's size.
    coarse = backbone.output  # A thirty-second.

    features = layers.ReLU()(
        layers.BatchNormalization(axis=channel_axis())(layers.Conv2D(width, 1, use_bias=False)(coarse))
    )
    gate = layers.Conv2D(width, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(coarse))
    context = layers.UpSampling2D(4, interpolation="bilinear")(layers.Multiply()([features, gate]))
    logits = layers.Add()([layers.Conv2D(classes, 1)(context), layers.Conv2D(classes, 1)(fine)])
    logits = layers.UpSampling2D(8, interpolation="bilinear")(logits)
    return keras.Model(backbone.input, classes_last(logits), name="lraspp")


def build(
    batch_size: int,
    memory_format: str,
    input_shape: tuple[int, ...] = (3, 256, 256),
    num_classes: int = 4,
    alpha: float = 0.75,
) -> Workload:
    if len(input_shape) != 3 or any(size % 32 for size in input_shape[1:]):
        raise ProfkitError(
            f"lraspp cannot take the input shape {','.join(map(str, input_shape))}.",
            "Give the channels, then 2 sizes that are multiples of 32.",
        )
    images = np.random.uniform(0, 255, (batch_size, *input_shape))
    return classify(lraspp(input_shape, num_classes, alpha), images, keras.optimizers.Adam(1e-3))
