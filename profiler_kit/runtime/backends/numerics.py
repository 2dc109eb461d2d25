"""Judge whether a variant computes what the fp32 eager model does.

At random initialisation no fixed threshold works: sound bf16 gradients of ResNet-50 can be almost
unrelated to fp32's. So a control sets the yardstick: the fp32 model, on weights and inputs rounded to
the variant's precision. A sound variant errs about as much as the control, and a broken one far more.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.core.messages import Sampled

ROOM = 4.0
"""How many times the control's error a sound variant may have."""

BLIND = 0.9
"""A limit above this would pass a result of all zeros, whose relative error is 1."""

Arrays = list[np.ndarray]
Measures = dict[str, Arrays]
"""The `outputs`, and in training the `loss` and `gradients`."""

Judge = Callable[[Measures, Measures, Measures, int], Numerics]
SAMPLE_SIZE = 1024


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


def agree(first: Measures, second: Measures) -> bool:
    return not any(_error(first[name], second[name]) > 1e-5 for name in first if name != "gradients")


def random() -> Numerics:
    return Numerics(ok=None, message="The step is random even with dropout off, so no two runs agree.")


def not_finite() -> Numerics:
    return Numerics(ok=None, message="The fp32 model itself gives values that are not finite.")


def is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _norm(arrays: Arrays) -> float:
    return math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))


def _error(reference: Arrays, other: Arrays) -> float:
    if [array.shape for array in reference] != [array.shape for array in other]:
        return math.inf
    with np.errstate(all="ignore"):
        distance = math.hypot(*(_norm([a - b]) for a, b in zip(reference, other, strict=True)))
    return distance / (_norm(reference) or 1.0)


def judge(reference: Measures, control: Measures, variant: Measures, bits: int) -> Numerics:
    names = [name for name, arrays in reference.items() if _norm(arrays) > 0]
    errors = {name: _error(reference[name], variant[name]) for name in names}
    yardsticks = {name: max(_error(reference[name], control[name]), 2.0 ** -(bits - 1)) for name in names}
    # One number can land close by luck, so the loss borrows the outputs' yardstick. And a gradient jumps
    # when rounding flips a ReLU, which the control may have escaped: its error goes as the square root.
    forward = max((yardsticks[name] for name in names if name != "gradients"), default=0.0)
    if sum(array.size for array in reference.get("outputs", [])) < 16 and "outputs" in names:
        yardsticks["outputs"] = max(forward, yardsticks.get("gradients", 4 * forward))
    if "loss" in names:
        yardsticks["loss"] = max(forward, yardsticks.get("outputs", yardsticks.get("gradients", 0.0)))
    if "gradients" in names:
        yardsticks["gradients"] = max(yardsticks["gradients"], math.sqrt(forward) / 2)
    limits = {name: ROOM * yardsticks[name] for name in names}

    beyond = [name for name in names if not errors[name] <= limits[name]]
    blind = [name for name in names if not limits[name] < BLIND]
    if beyond:
        ok, message = False, "; ".join(_describe(name, errors[name], limits[name]) for name in beyond) + "."
    elif not set(names) - set(blind) - {"loss"}:
        ok, message = None, "Rounding alone changes this model's results so much that a fault could hide in it."
    else:
        ok, message = True, f"Rounding alone hides any fault in the {' and '.join(blind)}." if blind else ""
    return Numerics(
        ok=ok,
        message=message,
        errors={name: error if math.isfinite(error) else None for name, error in errors.items()},
        limits={name: limit for name, limit in limits.items() if math.isfinite(limit)},
    )


def sampled(measures: Measures, bits: int) -> Sampled:
    parts = {
        name: [each.flat[:: 1 + each.size // SAMPLE_SIZE].astype(np.float32).tobytes() for each in arrays]
        for name, arrays in measures.items()
    }
    return Sampled(parts, bits, draws_numbers=False)


def judge_samples(reference: Sampled, control: Sampled, variant: Sampled) -> Numerics:
    """Of a step that several processes took."""
    expected, rounded, found = [
        {name: [np.frombuffer(each, np.float32) for each in parts] for name, parts in sample.measures.items()}
        for sample in (reference, control, variant)
    ]
    if not all(map(is_finite, expected.values())):
        return Numerics(ok=None, message="The script itself gives values that are not finite in its first step.")
    return judge(expected, rounded, found, variant.bits)


def _describe(name: str, error: float, limit: float) -> str:
    if not math.isfinite(error):
        return f"{name} not finite, or of another shape"
    return f"{name} off by {error:.1%}, where rounding explains {limit:.2%}"
