"""The FLOPs and bytes of one call of a torch operator, from the inputs that its trace records."""

import json
import math
import re
from collections.abc import Callable
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

_PRECISIONS = {"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16"}
_SIZES = {
    "float": 4, "double": 8, "c10::Half": 2, "c10::BFloat16": 2, "long int": 8, "long": 8, "int": 4, "short int": 2,
    "bool": 1, "unsigned char": 1, "signed char": 1,
}  # fmt: skip


class Input(NamedTuple):
    shape: list[int]
    type: str
    value: str
    """Of a number or a list of them, where that is recorded."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """0 for what is no tensor."""
        return self.elements * _SIZES.get(self.type, 0)


class OperatorWork(NamedTuple):
    flops: int
    bytes: int
    precision: str
    """Of a matrix product, convolution or attention. The others do not run on tensor cores, and give fp32."""

    sizes: tuple[int, ...] = ()
    """The lengths that tensor cores want to be multiples of 8."""


def _product(inputs: list[Input]) -> OperatorWork:
    *bias, left, right = (each for each in inputs if each.shape)
    outputs, inner = math.prod(left.shape[:-1]) * right.shape[-1], left.shape[-1]
    moved = sum(each.bytes for each in (*bias, left, right)) + outputs * _SIZES[left.type]
    return OperatorWork(outputs * (2 * inner + len(bias)), moved, _PRECISIONS[left.type], (inner, right.shape[-1]))


def _numbers(value: str, length: int) -> list[int]:
    numbers: list[int] = json.loads(value)
    return numbers * length if len(numbers) == 1 else numbers


def _one_convolution(image: Input, weight: Input, outputs: int, *, transposed: bool) -> OperatorWork:
    flops = 2 * (image.elements if transposed else outputs) * math.prod(weight.shape[1:])
    return OperatorWork(flops, image.bytes + weight.bytes + outputs * _SIZES[image.type], _PRECISIONS[image.type])


def _convolution(inputs: list[Input]) -> OperatorWork:
    image, weight = inputs[:2]
    transposed, groups = inputs[6].value == "True", int(inputs[8].value)
    settings = (_numbers(inputs[at].value, len(weight.shape) - 2) for at in (3, 4, 5, 7))
    lengths = [
        (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1
        if transposed
        else (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, stride, padding, dilation, extra in zip(
            image.shape[2:], weight.shape[2:], *settings, strict=True
        )
    ]
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    return _one_convolution(image, weight, image.shape[0] * channels * math.prod(lengths), transposed=transposed)


def _convolution_backward(inputs: list[Input]) -> OperatorWork:
    """A convolution of its own for each gradient that is wanted. A model's first layer wants none for its input."""
    gradient, image, weight = inputs[:3]
    one = _one_convolution(image, weight, gradient.elements, transposed=inputs[7].value == "True")
    passes = sum(json.loads(inputs[10].value.lower())[:2])
    return one._replace(flops=passes * one.flops, bytes=passes * one.bytes)


def _attention(inputs: list[Input]) -> OperatorWork:
    query, key, value = inputs[:3]
    rows = math.prod(query.shape[:-1])
    flops = 2 * rows * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    # In every kernel's arguments, `is_causal` is the first switch after the rate of dropout.
    values = dropwhile(lambda text: "." not in text, (each.value for each in inputs))
    is_causal = next((text for text in values if text in ("True", "False")), "") == "True"
    if is_causal and query.shape[-2] == key.shape[-2]:
        flops //= 2
    moved = query.bytes + key.bytes + value.bytes + rows * value.shape[-1] * _SIZES[query.type]
    return OperatorWork(flops, moved, _PRECISIONS[query.type])


def _attention_backward(inputs: list[Input]) -> OperatorWork:
    """Without the scores that it computes again."""
    forward = _attention(inputs[1:])
    return forward._replace(flops=2 * forward.flops, bytes=2 * forward.bytes)


def _read(inputs: list[Input]) -> int:
    return sum(each.bytes for each in inputs)


def _elementwise(inputs: list[Input]) -> OperatorWork:
    tensors = [each for each in inputs if each.bytes]
    count = math.prod(np.broadcast_shapes(*(each.shape for each in tensors)))
    # A Python number comes as a tensor without dimensions, and does not widen the result.
    size = max(_SIZES[each.type] for each in [x for x in tensors if x.shape] or tensors)
    return OperatorWork(count, _read(tensors) + count * size, "fp32")


def _like_first(inputs: list[Input]) -> OperatorWork:
    return OperatorWork(inputs[0].elements, _read(inputs) + inputs[0].bytes, "fp32")


def _reduction(inputs: list[Input]) -> OperatorWork:
    return OperatorWork(inputs[0].elements, inputs[0].bytes, "fp32")


def _overwriting(inputs: list[Input]) -> OperatorWork:
    return OperatorWork(0, _read(inputs), "fp32")


_ELEMENTWISE = (
    "add|sub|rsub|mul|div|neg|pow|sqrt|rsqrt|exp|log|abs|reciprocal|lerp|addcmul|addcdiv|where|masked_fill|clamp"
    "|clamp_min|clamp_max|relu|gelu|silu|sigmoid|tanh|hardtanh|hardswish|hardsigmoid|leaky_relu|elu|threshold"
)
_ATTENTION = "_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?"
_FORMULAS: dict[str, Callable[[list[Input]], OperatorWork]] = {
    "mm|addmm|bmm|baddbmm": _product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    _ATTENTION: _attention,
    f"{_ATTENTION}_backward": _attention_backward,
    f"({_ELEMENTWISE})(_|_backward)?": _elementwise,
    "((native|cudnn|miopen)_(batch|layer|group)_norm|_fused_rms_norm)(_backward)?": _like_first,
    "_(log_)?softmax(_backward_data)?|native_dropout(_backward)?": _like_first,
    "sum|mean|amax|amin|var|linalg_vector_norm": _reduction,
    "copy_|fill_|zero_": _overwriting,
}


def formula_of(name: str) -> Callable[[list[Input]], OperatorWork] | None:
    return next((each for names, each in _FORMULAS.items() if re.fullmatch(f"aten::({names})", name)), None)


def work_of(name: str, recorded: tuple[bytes, bytes, bytes]) -> tuple[list[list[int]], OperatorWork] | None:
    """An operator's FLOPs and bytes, with its tensors' shapes. None where the trace says too little."""
    try:
        shapes, types, values = (json.loads(text or b"[]") for text in recorded)
        inputs = list(map(Input, shapes, types, values or [""] * len(types)))
        formula = formula_of(name)
        if not formula or not all(type(size) is int and 0 <= size < 1 << 40 for x in inputs for size in x.shape):
            return None
        work = formula(inputs)
    except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError, RecursionError):
        return None
    fits = 0 <= work.flops < 1 << 63 and 0 < work.bytes < 1 << 63
    return ([each.shape for each in inputs if each.shape], work) if fits else None
