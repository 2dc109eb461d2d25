"""Watch one eager pass operator by operator: its FLOPs, and the dtypes and layouts that really ran."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from profiler_kit.core.facts import Operators
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.dispatch import OperatorMode, name_of, recomputing
from profiler_kit.runtime.backends.pytorch.foreign_kernels import ForeignKernels
from profiler_kit.runtime.backends.pytorch.settings.layout import CHANNELS_LAST

# Operators whose work grows only as their tensors do, beyond those that torch tags so. Any other that has no formula
# makes the count a lower bound.
_CHEAP = re.compile(
    r"norm|pool|upsample|grid_sampler|pad|softmax|loss|entropy|dropout|embedding|index|scatter|gather|masked|select"
    r"|slice|copy|clone|view|split|cat$|stack|fill|zero|empty|ones|full|arange|linspace|^eye|rand|scalar|fresh|resize"
    r"|foreach|^_fused_(adam|sgd|adagrad)|^_amp_|assert|sort|topk|kthvalue|median|unique|bincount|bucketize|^cum|^hist"
    r"|^(nan)?(sum|mean|prod|var|std|a?max|a?min|aminmax|arg(max|min)|all|any|logsumexp|count_nonzero|equal)(_mean)?$"
    r"|^tri[ul]|^diag|^trace|flip|roll|repeat|unfold|shuffle|im2col|col2im|^take|^put|^set_|^_?is_|^sym_|_cell|^to_"
    r"|^_to_|pack|nested|sparse_coo|coalesce|reorder|flatten|reshape|transpose|stream|pin|size|^_?p?relu|floor_divide"
    r"|^(threshold|hard|gelu|silu|elu|leaky|mish|softplus|softshrink|log_sigmoid|glu|rrelu|abs|clamp|where|isin)"
    r"|^(complex|polar|lift|detach|alias|squeeze|unsqueeze|as_strided|nms|roi_|promote_types)"
)
_CHEAP_TAGS = {torch.Tag.pointwise, torch.Tag.inplace_view}
_RANDOM = re.compile(r"(bernoulli|normal|uniform|exponential|multinomial|poisson|cauchy|geometric)_?")
_CHEAP_NAMESPACES = ("prim", "prims", "profiler", "c10d", "_c10d_functional", "_dtensor", "fsdp")
_DENSE = (torch.strided, torch._mkldnn)  # type: ignore[attr-defined]
_ATTENTION_KERNELS = {
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_flash_attention_for_cpu": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_safe_softmax": "math",  # That kernel is made of other operators, and nothing else uses this one.
}
_OUR_CHECKPOINTS = f"{__package__}.settings.checkpointing"  # Importing it would import the compiler.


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


def _grouped_product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    """A mixture of experts. Offsets divide one axis among the groups, so each row meets one matrix."""
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1
    return 2 * groups * math.prod(left.shape[-2:]) * right.shape[-1]


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, needed: list[bool], **_: Any) -> int:
    return 2 * grad.numel() * weight.shape[1] * sum(needed[:2])


def _recurrent(x: Tensor, weights: list[Tensor]) -> int:
    """Every position of every sequence meets each weight matrix once."""
    return 2 * math.prod(x.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _trilinear(*args: Any, **_: Any) -> int:
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, added in zip(shapes, args[3:6], strict=True):
        for axis in sorted(added):
            shape.insert(axis, 1)
    return 2 * math.prod(map(max, *shapes))


_FORMULAS: dict[str, Callable[..., int]] = {
    "convolution_backward": _convolution_backward,
    "mkldnn_convolution": _product,
    "mkldnn_linear": _product,
    "mkldnn_linear_backward": _linear_backward,
    "mv": lambda matrix, *_, **__: 2 * matrix.numel(),
    "addmv": lambda bias, matrix, *_, **__: 2 * matrix.numel(),
    "dot": lambda vector, *_, **__: 2 * vector.numel(),
    "addmm_": lambda _, left, right, *__, **___: 2 * left.numel() * right.shape[-1],
    "addbmm": lambda _, left, right, *__, **___: 2 * left.numel() * right.shape[-1],
    "_trilinear": _trilinear,
    "_grouped_mm": _grouped_product,
    "_scaled_grouped_mm": _grouped_product,
    "grouped_mm_fallback": _grouped_product,  # Hugging Face's, where torch has no kernel.
    "grouped_mm_fallback_backward": lambda *args, **_: 2 * _grouped_product(*args),
    "mkldnn_rnn_layer": lambda x, first, second, *_, **__: _recurrent(x, [first, second]),
    "mkldnn_rnn_layer_backward": lambda x, first, second, *_, **__: 2 * _recurrent(x, [first, second]),
}
for _kernel in ("_cudnn_rnn", "miopen_rnn"):
    _FORMULAS[_kernel] = lambda x, weights, *_, **__: _recurrent(x, weights)
    _FORMULAS[f"{_kernel}_backward"] = lambda x, weights, *_, **__: 2 * _recurrent(x, weights)
for _kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
    _FORMULAS[f"_scaled_dot_product_{_kernel}"] = _attention
    _FORMULAS[f"_scaled_dot_product_{_kernel}_backward"] = _attention_backward


class OperatorCounts(OperatorMode):
    def __init__(self, counts_now: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self._counts_now = counts_now
        self._foreign = ForeignKernels()
        self._flops: Counter[tuple[str, str]] = Counter()
        """By dtype and kind of operator."""

        self._cards: set[torch.device] = set()
        self.left_out: set[str] = set()
        self.heavy_dtypes: Counter[str] = Counter()
        self.all_dtypes: Counter[str] = Counter()
        self.layouts: Counter[str] = Counter()
        self.attention_kernels: Counter[str] = Counter()
        self.has_own_checkpoints = self.packs_sequences = False

    def see(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        self.left_out |= self._foreign.read_by(func, args, kwargs)
        if not self._counts_now():
            return
        self._foreign.note_output(func, output)
        results, name = nest.floating(output), name_of(func)
        formula = _FORMULAS.get(name) or flop_registry.get(getattr(func, "overloadpacket", None))
        self.packs_sequences |= name in ("_pack_padded_sequence", "_nested_tensor_from_mask")
        heavy = bool(formula) or not _is_cheap(func, name)
        if heavy and (callers := recomputing()):
            self.has_own_checkpoints |= _OUR_CHECKPOINTS not in callers
            return
        if kernel := _ATTENTION_KERNELS.get(name):
            self.attention_kernels[kernel] += 1
        is_dense = all(each.layout in _DENSE and not each.is_nested for each in nest.tensors(args)) if heavy else True
        if formula and is_dense:
            flops = int(formula(*args, **kwargs, out_val=output))
            operand = (nest.floating(args) or nest.tensors(args))[0]
            kind = "convolutions" if "conv" in name else "recurrent" if "rnn" in name else "products"
            self._flops[str(operand.dtype).removeprefix("torch."), kind] += flops
            if operand.device.type != "cpu":
                self._cards.add(operand.device)
        elif heavy:
            self.left_out.add(f"{func.namespace}::{name}{'' if is_dense else ' (sparse or nested)'}")
        if results:
            dtype = str(results[0].dtype).removeprefix("torch.")
            self.all_dtypes[dtype] += 1
            if heavy:
                self.heavy_dtypes[dtype] += 1
            if heavy and "backward" not in name and (layout := _layout(results[0], "conv" in name)):
                self.layouts[layout] += 1

    def add(self, other: "OperatorCounts") -> None:
        self._flops += other._flops
        self._cards |= other._cards
        self.left_out |= other.left_out
        self.heavy_dtypes += other.heavy_dtypes
        self.all_dtypes += other.all_dtypes
        self.layouts += other.layouts
        self.attention_kernels += other.attention_kernels

    @property
    def flops(self) -> int:
        return self._flops.total()

    def operators(self) -> Operators:
        shares: dict[str, dict[str, float]] = {}
        for (dtype, kind), flops in (+self._flops).items():
            shares.setdefault(dtype, {})[kind] = flops / self.flops
        return Operators(
            dtypes=dict(self.heavy_dtypes or self.all_dtypes),
            layouts=dict(self.layouts),
            attention_kernels=dict(self.attention_kernels) or None,
            flop_shares=shares or None,
            cards=len(self._cards) if len(self._cards) > 1 else None,
        )


@cache
def _is_cheap(func: Any, name: str) -> bool:
    if func.namespace in _CHEAP_NAMESPACES:
        return True
    if func.namespace not in ("aten", "torchvision"):
        return False
    if func.is_view or _CHEAP_TAGS.intersection(func.tags) or _RANDOM.fullmatch(name):
        return True
    return bool(_CHEAP.search(name)) and not re.search("mm|matmul|conv(?!ert)|attention|^linalg_(?!vector)", name)


def _layout(output: Tensor, convolution: bool) -> str | None:
    if output.is_mkldnn:
        return "mkldnn"
    if not convolution or output.dim() not in CHANNELS_LAST:
        return None
    first, last = output.is_contiguous(), output.is_contiguous(memory_format=CHANNELS_LAST[output.dim()])
    # With one channel or one pixel, both layouts are the same bytes.
    return None if first == last else "channels_last" if last else "channels_first"
