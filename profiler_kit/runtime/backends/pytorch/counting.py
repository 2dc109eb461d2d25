"""Watch one eager pass operator by operator: its FLOPs, and the dtypes and layouts that really ran."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.layout import CHANNELS_LAST

# Operators whose work is matrix products. One of these without a formula makes the count a lower bound.
_HEAVY = re.compile(
    r"conv(?!ert)|mm(_|$)|matmul|(?<![a-z])linear|attention|transformer|rnn|lstm|gru|fft|linalg_(?!vector)"
)
_NOT_HEAVY = re.compile(r"upsample|_cell|gamm|flatten_weight")
_LIGHT_NAMESPACES = ("aten", "prim", "prims", "profiler")


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    # torch's own formula ignores groups, and is ten times too high on MobileNetV2.
    transposed, needed = rest[4], rest[7]
    forward = 2 * (x if transposed else grad).numel() * math.prod(weight.shape[1:])
    return forward * sum(needed[:2])


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _attention_backward(grad: Tensor, *args: Any, **_: Any) -> int:
    # Fused kernels also recompute the scores. That is left out, so the count does not depend on the kernel.
    return 2 * _attention(*args)


def _product(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return 2 * out_val.numel() * math.prod(weight.shape[1:])


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, needed: list[bool], **_: Any) -> int:
    return 2 * grad.numel() * weight.shape[1] * sum(needed[:2])


_FORMULAS: dict[str, Callable[..., int]] = {
    "convolution_backward": _convolution_backward,
    "mkldnn_convolution": _product,
    "mkldnn_linear": _product,
    "mkldnn_linear_backward": _linear_backward,
    "mv": lambda matrix, *_, **__: 2 * matrix.numel(),
    "addmv": lambda bias, matrix, *_, **__: 2 * matrix.numel(),
}
for _kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
    _FORMULAS[f"_scaled_dot_product_{_kernel}"] = _attention
    _FORMULAS[f"_scaled_dot_product_{_kernel}_backward"] = _attention_backward


class OperatorCounts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.left_out: set[str] = set()
        self.heavy_dtypes: Counter[str] = Counter()
        self.all_dtypes: Counter[str] = Counter()
        self.layouts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        results = nest.floating(output)
        name = func.overloadpacket.__name__
        formula = _FORMULAS.get(name) or flop_registry.get(func.overloadpacket)
        heavy = bool(formula or (_HEAVY.search(name) and not _NOT_HEAVY.search(name)))
        if formula:
            self.flops += formula(*args, **kwargs, out_val=output)
        elif heavy or func.namespace not in _LIGHT_NAMESPACES:
            self.left_out.add(f"{func.namespace}::{name}")
        if results:
            dtype = str(results[0].dtype).removeprefix("torch.")
            self.all_dtypes[dtype] += 1
            if heavy:
                self.heavy_dtypes[dtype] += 1
            if heavy and "backward" not in name and (layout := _layout(results[0], "conv" in name)):
                self.layouts[layout] += 1
        return output


def _layout(output: Tensor, convolution: bool) -> str | None:
    if output.is_mkldnn:
        return "mkldnn"
    if not convolution or output.dim() not in CHANNELS_LAST:
        return None
    first, last = output.is_contiguous(), output.is_contiguous(memory_format=CHANNELS_LAST[output.dim()])
    # With one channel or one pixel, both layouts are the same bytes.
    return None if first == last else "channels_last" if last else "channels_first"
