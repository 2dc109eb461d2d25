"""The control of the numerical check: the baseline, disturbed by as much rounding as a config has."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends import numerics
from profiler_kit.runtime.backends.pytorch import nest, patches
from profiler_kit.runtime.backends.pytorch.settings import switches


def mantissa_bits(config: Config, settings: dict[str, Any]) -> int:
    device, level = torch.device(config.device), settings.get("matmul_precision", "highest")
    narrow = level != "highest" and switches.narrow_matmul_exists(device, level)
    on_gpu = device.type == "cuda"  # There, `medium` is TF32 too.
    tf32_convolutions = (
        on_gpu and settings.get("cudnn.allow_tf32", True) and switches.narrow_matmul_exists(device, "high")
    )
    return numerics.mantissa_bits(config, narrow and level == "medium" and not on_gpu, narrow or tf32_convolutions)


def bits_of(dtype: torch.dtype) -> int:
    return round(-math.log2(torch.finfo(dtype).eps))


def rounded(tensor: Tensor, bits: int) -> Tensor:
    """A tensor that has no more bits than that loses one, or a script's own autocast would leave nothing to round."""
    if tensor.is_mps:  # It has no frexp.
        return rounded(tensor.cpu(), bits).to(tensor.device)
    mantissa, exponent = torch.frexp(tensor.float())
    steps = 2.0 ** (min(bits, bits_of(tensor.dtype) - 1) + 1)
    result = torch.ldexp((mantissa * steps).round() / steps, exponent).to(tensor.dtype)
    return torch.empty_like(tensor).copy_(torch.where(result.isfinite(), result, tensor))


class _RoundWithGradient(torch.autograd.Function):
    """Rounds a tensor, and its gradient too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, bits: int) -> Tensor:
        return rounded(tensor, bits)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.bits = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return round_all(gradient, ctx.bits), None


def round_all(value: Any, bits: int) -> Any:
    """Each plain floating tensor of a nest."""

    def can_round(tensor: Tensor) -> bool:
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        return is_dense and tensor.is_floating_point()

    if not any(map(can_round, nest.tensors(value))):
        return value
    return nest.map_tensors(
        lambda tensor: _RoundWithGradient.apply(tensor, bits) if can_round(tensor) else tensor, value
    )


def round_in_layers(bits: int, undo: ExitStack) -> None:
    """Round what goes into and out of each layer that has weights.

    What a model computes between its layers stays exact. So a config that loses precision there, as in position
    angles, errs more than the control.
    """

    def has_weights(module: nn.Module) -> bool:
        return not torch.compiler.is_compiling() and next(module.parameters(recurse=False), None) is not None

    def before(module: nn.Module, args: Any) -> Any:
        return round_all(args, bits) if has_weights(module) and next(module.children(), None) is None else None

    def after(module: nn.Module, args: Any, output: Any) -> Any:
        return round_all(output, bits) if has_weights(module) else None

    undo.enter_context(patches.before_any_module(before))
    undo.enter_context(patches.after_any_module(after))
