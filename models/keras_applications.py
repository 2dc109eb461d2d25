"""Any classifier of `keras.applications`."""

from typing import Any

import keras
import numpy as np

from profiler_kit import ProfkitError, Workload

from .keras_images import channel_axis, classify, laid_out


def build(
    batch_size: int,
    name: str,
    memory_format: str,
    input_shape: tuple[int, ...] | None = None,
    num_classes: int = 1000,
    **options: Any,
) -> Workload:
    if input_shape is None and name.startswith("MobileNetV3"):  # The only ones with no size of their own.
        input_shape = (3, 224, 224)
    constructor = getattr(keras.applications, name)
    options |= {"weights": None, "classes": num_classes, "classifier_activation": None}
    try:
        model = constructor(input_shape=input_shape and laid_out(input_shape), **options)
    except ValueError as error:
        if "nput size must be at least" not in str(error):
            raise
        raise ProfkitError(f"{name}: {str(error).partition(';')[0]}.", "Give a larger --input-shape.") from None
    images = np.random.standard_normal((batch_size, *model.input_shape[1:]))
    return classify(model, np.moveaxis(images, channel_axis(), 1), keras.optimizers.SGD(0.01))
