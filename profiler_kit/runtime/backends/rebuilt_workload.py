"""Sample a workload for the numerical check, where precision and layout are fixed when the model is built."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from msgspec import structs

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.runtime.backends import Alive, numerics
from profiler_kit.runtime.backends.numerics import Arrays, Measures


class CheckedWorkload(Protocol):
    """A workload under one config, with dropout off and BatchNorm frozen. Floating arrays are float32."""

    def weights(self) -> Arrays: ...
    def inputs(self) -> Arrays: ...
    def load(self, weights: Arrays, inputs: Arrays) -> None: ...

    def calibrate(self) -> None:
        """Scale BatchNorm to this batch, without centring it."""

    def measure(self, loss_scale: float) -> Measures: ...


def sample(
    subject: Callable[[Config], CheckedWorkload], config: Config, sampling: Sampling, alive: Alive
) -> TrainingSample:
    """Of the first step. Each config gets the weights and inputs of the plain build, which is seeded."""
    plain_config = structs.replace(config.reference(), precision="fp32-strict")
    plain = subject(plain_config)
    plain.calibrate()
    weights, inputs, draws_numbers = plain.weights(), plain.inputs(), False
    if bits := sampling.rounded_to:
        plain.load([_rounded(each, bits) for each in weights], [_rounded(each, bits) for each in inputs])
    measured = plain.measure(1.0)
    alive()
    if config != plain_config:
        outputs = measured["outputs"]
        del plain
        measured = _measure_variant(subject(config), config, weights, inputs, alive)
        if len(measured["outputs"]) == len(outputs):
            measured["outputs"] = list(map(_in_layout_of, measured["outputs"], outputs))
    elif not bits:
        pairs = zip(measured["outputs"], plain.measure(1.0)["outputs"], strict=True)
        draws_numbers = not all(np.allclose(*pair, equal_nan=True) for pair in pairs)

    narrow = config.precision != "fp32-strict" and config.device.startswith("cuda")
    in_bfloat16 = config.device == "cpu" and config.set.get("matmul_precision") == "medium"
    return TrainingSample(
        bits=numerics.mantissa_bits(config, in_bfloat16, narrow),
        first_step={name: list(map(numerics.spread, arrays)) for name, arrays in measured.items()},
        draws_numbers=draws_numbers,
    )


def _measure_variant(
    variant: CheckedWorkload, config: Config, weights: Arrays, inputs: Arrays, alive: Alive
) -> Measures:
    theirs = variant.inputs()
    inputs = list(map(_in_layout_of, inputs, theirs))
    if _shapes(weights + inputs) != _shapes(variant.weights() + theirs):
        raise Unsupported("The builder makes weights or inputs of other shapes for this config.")
    variant.load(weights, inputs)
    for scale in numerics.loss_scales(config):
        alive()
        measured = variant.measure(scale)
        if all(np.isfinite(each).all() for each in measured.get("gradients", [])):
            break
    return measured


def _shapes(arrays: Arrays) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _in_layout_of(array: np.ndarray, other: np.ndarray) -> np.ndarray:
    if array.shape == other.shape or array.ndim < 3:
        return array
    moved = (np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1))
    return next((np.ascontiguousarray(each) for each in moved if each.shape == other.shape), array)


def _rounded(array: np.ndarray, bits: int) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    mantissa, exponent = np.frexp(array)
    return np.asarray(np.ldexp(np.round(mantissa * 2.0 ** (bits + 1)), exponent - bits - 1), array.dtype)
