"""Check that a variant computes what the fp32 eager model does.

At random initialisation no fixed threshold works: sound bf16 gradients of ResNet-50 can be almost
unrelated to fp32's. So a control sets the yardstick: the fp32 model, on weights and inputs rounded to
the variant's precision. A sound variant errs about as much as the control, and a broken one far more.
"""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from profiler_kit.backends import Mark
from profiler_kit.backends.pytorch import convert, knobs, machine, nest
from profiler_kit.backends.pytorch.workloads import forward_of
from profiler_kit.config import Config
from profiler_kit.records import Numerics
from profiler_kit.workload import Workload

ROOM = 4.0
"""How many times the control's error a sound variant may have."""

BLIND = 0.9
"""A limit above this would pass a result of all zeros, whose relative error is 1."""

Measures = dict[str, list[Tensor]]

_STRICT = {"matmul_precision": "highest", "cudnn.allow_tf32": False}


def check_numerics(workload: Workload, config: Config, alive: Mark) -> Numerics:
    model, batch = convert.place(workload, config)
    forward = forward_of(workload, inference=config.inference)
    own_knobs = {name: value for name, value in knobs.read().items() if value is not None}
    variant_knobs = own_knobs | knobs.wanted(config)

    def measure(model: Any, batch: Any, context: AbstractContextManager[Any], scale: float = 1.0) -> Measures:
        alive()
        return _measure(forward, model, batch, context, scale, training=not config.inference)

    knobs.apply(_STRICT)
    # oneDNN's BatchNorm has no backward in eval mode.
    frozen = (_DropoutNd,) if config.memory_format == "mkldnn" else (_DropoutNd, _BatchNorm)
    for module in model.modules():
        if isinstance(module, frozen):
            module.eval()
    _calibrate(model, lambda: forward(model, batch))
    reference = _repeatable(model, lambda: measure(model, batch, nullcontext()))
    if reference is None:
        return Numerics(ok=None, message="The step is random even with dropout off, so no two runs agree.")
    if not all(map(_is_finite, reference.values())):
        return Numerics(ok=None, message="The fp32 model itself gives values that are not finite.")

    bits = _mantissa_bits(config, variant_knobs)
    # Rounded in place and restored, because `forward` may refer to this very model.
    weights = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.data = _rounded(parameter.data, bits)
    control = measure(model, nest.map_tensors(lambda tensor: _rounded(tensor, bits), batch), nullcontext())
    model.load_state_dict(weights)

    knobs.apply(variant_knobs)
    model, batch = convert.convert(model, batch, config)
    runnable = convert.compiled(model, config)
    # As the gradient scaler would, use the largest scale that does not overflow.
    for scale in (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0, 2.0**-4) if convert.uses_scaler(config) else (1.0,):
        variant = measure(runnable, batch, convert.autocast(config), scale)
        if _is_finite(variant.get("gradients", [])):
            break
    return _judge(reference, control, variant, bits)


def _measure(
    forward: Callable[[Any, Any], Any],
    model: Any,
    batch: Any,
    context: AbstractContextManager[Any],
    scale: float,
    *,
    training: bool,
) -> Measures:
    outputs: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.extend(_copy(tensor) for tensor in nest.floating(output))

    model.zero_grad()
    batch = nest.map_tensors(torch.clone, batch)  # The model may write to its input.
    # On a compiled model the hook sits on the wrapper, outside the graph.
    hook = nullcontext() if isinstance(model, torch.jit.ScriptModule) else model.register_forward_hook(keep)
    with hook, torch.set_grad_enabled(training), context:
        result = forward(model, batch)
    if not training:
        return {"outputs": outputs or [_copy(tensor) for tensor in nest.floating(result)]}
    (result * scale).backward()
    gradients = [
        _copy(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad) / scale
        for parameter in model.parameters()
        if parameter.requires_grad
    ]
    return {"loss": [_copy(result)], "outputs": outputs, "gradients": gradients}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.float32, copy=True)


def _calibrate(model: nn.Module, run: Callable[[], Any]) -> None:
    """Scale BatchNorm to this batch. With fresh statistics, deep models' outputs vanish or overflow.

    The mean stays in. Taking it off magnifies rounding at every layer: sound bf16 outputs of ResNet-50 are
    then 56% off instead of 0.7%, and any fault could hide behind that.
    """
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    if not norms:
        return

    def remember(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if norm.running_mean is not None:
            norm.running_mean.zero_()
            norm.running_var.fill_(inputs[0].float().square().mean())

    hooks = [norm.register_forward_pre_hook(remember) for norm in norms]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()


def _repeatable(model: nn.Module, measure: Callable[[], Measures]) -> Measures | None:
    """Measure with randomness off, staying in training mode if that is enough: it may take other paths."""

    def twice() -> Measures | None:
        machine.seed(0)
        first = measure()
        machine.seed(1)
        second = measure()
        random = any(_error(first[name], second[name]) > 1e-5 for name in first if name != "gradients")
        return None if random else first

    if found := twice():
        return found
    model.eval()
    try:
        return twice()
    except Exception:
        return None  # Detectors, for one, give no loss in eval mode.


def _mantissa_bits(config: Config, settings: dict[str, Any]) -> int:
    device, level = torch.device(config.device), settings.get("matmul_precision", "highest")
    narrow = level != "highest" and knobs.narrow_matmul_exists(device, level)
    if convert.dtype_of(config) == torch.bfloat16 or (narrow and level == "medium"):
        return 7
    tf32_convolutions = device.type == "cuda" and settings.get("cudnn.allow_tf32", True)
    if convert.dtype_of(config) == torch.float16 or narrow or tf32_convolutions:
        return 10
    return 16  # Of float32's 23: another order of summation, or Winograd, may cost the rest.


def _rounded(tensor: Tensor, bits: int) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    mantissa, exponent = torch.frexp(tensor)
    steps = 2.0 ** (bits + 1)
    return torch.where(tensor.isfinite(), torch.ldexp((mantissa * steps).round() / steps, exponent), tensor)


def _is_finite(tensors: list[Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) for tensor in tensors))


def _error(reference: list[Tensor], other: list[Tensor]) -> float:
    if [tensor.shape for tensor in reference] != [tensor.shape for tensor in other]:
        return math.inf
    distance = math.hypot(*(_norm([a - b]) for a, b in zip(reference, other, strict=True)))
    return distance / (_norm(reference) or 1.0)


def _judge(reference: Measures, control: Measures, variant: Measures, bits: int) -> Numerics:
    names = [name for name, tensors in reference.items() if _norm(tensors) > 0]
    errors = {name: _error(reference[name], variant[name]) for name in names}
    yardsticks = {name: max(_error(reference[name], control[name]), 2.0 ** -(bits - 1)) for name in names}
    # One number can land close by luck, so the loss borrows the outputs' yardstick. And a gradient jumps
    # when rounding flips a ReLU, which the control may have escaped: its error goes as the square root.
    forward = max((yardsticks[name] for name in names if name != "gradients"), default=0.0)
    if sum(tensor.numel() for tensor in reference.get("outputs", [])) < 16 and "outputs" in names:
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


def _describe(name: str, error: float, limit: float) -> str:
    if not math.isfinite(error):
        return f"{name} not finite, or of another shape"
    return f"{name} off by {error:.1%}, where rounding explains {limit:.2%}"
