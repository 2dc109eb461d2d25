"""The numerical check for frameworks in which precision and layout are fixed when the model is built."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from msgspec import structs

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.runtime.backends import Alive, numerics
from profiler_kit.runtime.backends.numerics import Arrays, Judge, Measures


class CheckedWorkload(Protocol):
    """A workload under one config, with dropout off and BatchNorm frozen. Floating arrays are float32."""

    def weights(self) -> Arrays: ...
    def inputs(self) -> Arrays: ...
    def load(self, weights: Arrays, inputs: Arrays) -> None: ...

    def calibrate(self) -> None:
        """Scale BatchNorm to this batch, without centring it."""

    def measure(self, loss_scale: float) -> Measures: ...


def check(subject: Callable[[Config], CheckedWorkload], config: Config, alive: Alive, judge: Judge) -> Numerics:
    plain = subject(structs.replace(config.reference(), precision="fp32-strict"))
    plain.calibrate()
    weights, inputs = plain.weights(), plain.inputs()
    reference = plain.measure(1.0)
    alive()
    if not numerics.agree(reference, plain.measure(1.0)):
        return numerics.random()
    if not all(map(numerics.is_finite, reference.values())):
        return numerics.not_finite()

    narrow = config.precision != "fp32-strict" and config.device.startswith("cuda")
    bits = numerics.mantissa_bits(
        config, config.device == "cpu" and config.set.get("matmul_precision") == "medium", narrow
    )
    plain.load([_rounded(each, bits) for each in weights], [_rounded(each, bits) for each in inputs])
    control = plain.measure(1.0)
    del plain
    alive()

    variant = subject(config)
    theirs = variant.inputs()
    inputs = list(map(_in_layout_of, inputs, theirs))
    if _shapes(weights + inputs) != _shapes(variant.weights() + theirs):
        return Numerics(ok=None, message="The builder makes weights or inputs of other shapes for this config.")
    variant.load(weights, inputs)
    for scale in numerics.loss_scales(config):
        alive()
        measured = variant.measure(scale)
        if numerics.is_finite(measured.get("gradients", [])):
            break
    if len(measured["outputs"]) == len(reference["outputs"]):
        measured["outputs"] = list(map(_in_layout_of, measured["outputs"], reference["outputs"]))
    return judge(reference, control, measured, bits)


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
