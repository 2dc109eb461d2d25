"""The numerical check for torch, which converts one model from the reference to the variant."""

import copy
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.runtime.backends import Alive, Build, numerics
from profiler_kit.runtime.backends.numerics import Arrays, Judge, Measures
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.settings import compile, for_workloads, switches, table
from profiler_kit.runtime.backends.pytorch.workloads import forward_of


def check_numerics(build: Build, config: Config, alive: Alive, judge: Judge = numerics.judge) -> Numerics:
    workload = build(config)
    model, batch = for_workloads.place(workload, config)
    forward = forward_of(workload, inference=config.inference)
    own_knobs = switches.read()
    variant_knobs = own_knobs | switches.wanted(config)
    table.apply_to_process(config.reference())

    def measure(
        model: Any, batch: Any, context: AbstractContextManager[Any], scale: float = 1.0, passes: int = 1
    ) -> Measures:
        alive()
        model.zero_grad()
        if compile.uses_cuda_graphs(config):
            torch.compiler.cudagraph_mark_step_begin()
        for _ in range(passes):  # On one batch, whose gradients they must add up to.
            found = _measure(forward, model, batch, context, scale, passes, training=not config.inference)
        return found

    switches.apply(switches.STRICT)
    # oneDNN's BatchNorm has no backward in eval mode.
    frozen = (_DropoutNd,) if config.memory_format == "mkldnn" else (_DropoutNd, _BatchNorm)
    for module in model.modules():
        if isinstance(module, frozen):
            module.eval()
    _calibrate(model, lambda: forward(model, batch))
    reference = _repeatable(model, lambda: measure(model, batch, nullcontext()))
    if reference is None:
        return numerics.random()
    if not all(map(numerics.is_finite, reference.values())):
        return numerics.not_finite()

    bits = mantissa_bits(config, variant_knobs)
    # Rounded in place and restored, because `forward` may refer to this very model.
    weights = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.data = rounded(parameter.data, bits)
    control = measure(model, nest.map_tensors(lambda tensor: rounded(tensor, bits), batch), nullcontext())
    model.load_state_dict(weights)

    switches.apply(variant_knobs)
    table.apply_to_process(config)
    parts = for_workloads.convert(model, config)
    batch = for_workloads.convert_batch(batch, parts)
    for _ in range(2 * compile.uses_cuda_graphs(config)):  # A graph warms up and is recorded before its replays.
        measure(parts.wrapped, batch, parts.autocast or nullcontext())
    for scale in numerics.loss_scales(config):
        variant = measure(parts.wrapped, batch, parts.autocast or nullcontext(), scale, min(config.accumulate, 4))
        if numerics.is_finite(variant.get("gradients", [])):
            break
    return judge(reference, control, variant, bits)


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def _measure(
    forward: Callable[[Any, Any], Any],
    model: Any,
    batch: Any,
    context: AbstractContextManager[Any],
    scale: float,
    passes: int,
    *,
    training: bool,
) -> Measures:
    outputs: Arrays = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.extend(_copy(tensor) for tensor in nest.floating(output))

    batch = nest.map_tensors(torch.clone, batch)  # The model may write to its input.
    # On a compiled model the hook sits on the wrapper, outside the graph.
    hook = nullcontext() if isinstance(model, torch.jit.ScriptModule) else model.register_forward_hook(keep)
    with hook, torch.set_grad_enabled(training), context:
        result = forward(model, batch)
    if not training:
        return {"outputs": outputs or [_copy(tensor) for tensor in nest.floating(result)]}
    (result * scale / passes).backward()
    gradients = [
        _copy(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad) / scale
        for parameter in model.parameters()
        if parameter.requires_grad
    ]
    return {"loss": [_copy(result)], "outputs": outputs, "gradients": gradients}


def _copy(tensor: Tensor) -> np.ndarray:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[operator, unused-ignore]
    return whole.detach().to_dense().to("cpu", torch.float32, copy=True).numpy()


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
        seed(0)
        first = measure()
        seed(1)
        return first if numerics.agree(first, measure()) else None

    if found := twice():
        return found
    model.eval()
    try:
        return twice()
    except Exception:
        return None  # Detectors, for one, give no loss in eval mode.


def mantissa_bits(config: Config, settings: dict[str, Any]) -> int:
    device, level = torch.device(config.device), settings.get("matmul_precision", "highest")
    narrow = level != "highest" and switches.narrow_matmul_exists(device, level)
    on_gpu = device.type == "cuda"  # There, `medium` is TF32 too.
    tf32_convolutions = (
        on_gpu and settings.get("cudnn.allow_tf32", True) and switches.narrow_matmul_exists(device, "high")
    )
    return numerics.mantissa_bits(config, narrow and level == "medium" and not on_gpu, narrow or tf32_convolutions)


def rounded(tensor: Tensor, bits: int) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    if tensor.is_mps:  # It has no frexp.
        return rounded(tensor.cpu(), bits).to(tensor.device)
    mantissa, exponent = torch.frexp(tensor)
    steps = 2.0 ** (bits + 1)
    return torch.where(tensor.isfinite(), torch.ldexp((mantissa * steps).round() / steps, exponent), tensor)
