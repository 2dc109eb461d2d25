"""What all frameworks share in taking samples for the numerical check."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from profiler_kit.core.config import Config

FIRST_STEP_VALUES = 4096

Arrays = list[np.ndarray]
Measures = dict[str, Arrays]
"""The `outputs`, and in training the `loss` and `gradients`."""


def mantissa_bits(config: Config, bfloat16_products: bool, tf32_products: bool) -> int:
    if config.dtype == "bfloat16" or bfloat16_products:
        return 7
    if config.dtype == "float16" or tf32_products:
        return 10
    return 16  # Of float32's 23: another order of summation, or Winograd, may cost the rest.


def denormal_state(double: Callable[[np.ndarray], Any]) -> dict[str, bool]:
    """For the environment of a framework that has no switch: whether it flushes what `double` works on."""
    return {"flush_denormal": not np.asarray(double(np.ones(64, np.int32).view(np.float32))).view(np.int32).any()}


def loss_scales(config: Config) -> tuple[float, ...]:
    """As a gradient scaler would, use the first of these that does not overflow."""
    return (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0, 2.0**-4) if config.uses_scaler else (1.0,)


def stride_of(size: int, count: int) -> int:
    """For taking about `count` values. It shares no factor with the size, so that it does not keep to one column."""
    stride = size // count + 1
    while math.gcd(stride, size) > 1 and size:
        stride += 1
    return stride


def spread(array: np.ndarray) -> bytes:
    """Evenly spread values, scaled so that their norm stands for the whole array's."""
    stride = stride_of(array.size, FIRST_STEP_VALUES)
    return (np.asarray(array).flat[::stride] * math.sqrt(stride)).astype(np.float32).tobytes()
