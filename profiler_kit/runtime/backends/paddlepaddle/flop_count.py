"""Count a Paddle step's FLOPs, from the static program of its forward pass."""

import math
import re
from collections.abc import Callable
from typing import Any

import paddle

from profiler_kit.runtime.backends import nests
from profiler_kit.runtime.backends.paddlepaddle.workloads import is_array

_HEAVY = re.compile(
    r"conv(?!ert)|matmul|mm$|^mv$|^dot$|(?<![a-z])linear(?!_interp)|^bilinear$|att(entio)?n|einsum|rnn|lstm|gru|fft|^(if|while)$"
)


def count(forward: Callable[[Any], Any], batch: Any, *, training: bool) -> tuple[int, list[str]]:
    """The FLOPs, and the operators that have no formula. Backward repeats a product for each input with a gradient."""

    def refill(tensors: list[Any]) -> Any:
        return nests.refill(batch, tensors, is_array)

    paddle.jit.not_to_static(refill)  # Paddle rewrites whatever the step calls, and breaks this.

    def step(tensors: list[Any]) -> Any:
        return forward(refill(tensors))

    static = paddle.jit.to_static(step, full_graph=True)
    program = static.get_concrete_program(nests.leaves(batch, is_array))[0].main_program
    flops, left_out = 0, set()
    for operator in program.global_block().ops:
        if not _HEAVY.search(name := operator.name().rpartition(".")[2]):
            continue
        if (one := _forward_flops(name, operator)) is None:
            left_out.add(name)
        else:
            flops += one * (1 + training * sum(not each.stop_gradient for each in operator.operands_source()[:2]))
    return flops, sorted(left_out)


def _forward_flops(name: str, operator: Any) -> int | None:
    if not re.fullmatch(r"(depthwise_)?conv[23]d(_transpose)?|matmul|bmm|linear(_v2)?", name):
        return None
    left, right, output = (list(each.shape) for each in (*operator.operands_source()[:2], operator.result(0)))
    if min(*left, *right, *output) < 0:
        return None
    if "conv" in name:
        return 2 * math.prod(left if "transpose" in name else output) * math.prod(right[1:])
    return int(2 * math.prod(output) * left[-2 if operator.attrs().get("transpose_x") else -1])
