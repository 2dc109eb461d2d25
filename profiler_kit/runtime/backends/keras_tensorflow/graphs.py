"""Read a step's graph: its FLOPs, and the dtypes and layouts of its heavy operators."""

import math
import re
from collections import Counter
from typing import Any

_HEAVY = re.compile(r"Conv(?!ert)|MatMul|Einsum|RNN|LSTM|GRU|FFT|^(Stateless)?(While|If|Case)$")


class GraphCounts:
    def __init__(self, graph: Any) -> None:
        self.flops = 0
        self.left_out: set[str] = set()
        self.dtypes: Counter[str] = Counter()
        self.layouts: Counter[str] = Counter()
        self.xla_calls = 0
        self._walk(graph, graph.outputs)

    def _walk(self, graph: Any, outputs: list[Any]) -> None:
        for operator, used in _needed(outputs).items():
            if operator.type.endswith("PartitionedCall"):
                must = operator.node_def.attr.get("_XlaMustCompile")
                self.xla_calls += bool(must and must.b)
                inner = graph._get_function(operator.get_attr("f").name).graph
                self._walk(inner, [inner.outputs[index] for index in used])
            elif _HEAVY.search(operator.type):
                self._count(operator)

    def _count(self, operator: Any) -> None:
        try:
            self.flops += _flops(operator)
        except (TypeError, ValueError, NotImplementedError):  # A shape that only the run knows, or a loop.
            self.left_out.add(operator.type)
        if "T" in (attributes := operator.node_def.attr) and operator.outputs[0].dtype.is_floating:
            self.dtypes[operator.outputs[0].dtype.name] += 1
        if "data_format" in attributes and "Backprop" not in operator.type:
            self.layouts["channels_last" if attributes["data_format"].s.endswith(b"C") else "channels_first"] += 1


def _needed(outputs: list[Any]) -> dict[Any, set[int]]:
    """Each operator that these depend on, with which of its outputs. That leaves out the gradient of the inputs."""
    needed: dict[Any, set[int]] = {}
    waiting = list(outputs)
    while waiting:
        tensor = waiting.pop()
        if tensor.op not in needed:
            waiting += tensor.op.inputs
        needed.setdefault(tensor.op, set()).add(tensor.value_index)
    return needed


def _flops(operator: Any) -> int:
    kind, inputs, output = operator.type, operator.inputs, operator.outputs[0].shape
    if "Conv" in kind and "NN" not in kind:
        kernel = output if "BackpropFilter" in kind else inputs[1].shape
        result = inputs[2].shape if "Backprop" in kind else output
        # A kernel is [..., inputs, outputs], or for a depthwise one [..., channels, multiplier].
        return 2 * math.prod(result) * math.prod(kernel[: -2 if "Depthwise" in kind else -1])
    if kind.startswith(("MatMul", "BatchMatMul")):
        transposed = operator.get_attr("transpose_a" if kind == "MatMul" else "adj_x")
        return int(2 * math.prod(output) * inputs[0].shape[-2 if transposed else -1])
    if kind == "Einsum":
        sizes: dict[str, int] = {}
        terms = operator.get_attr("equation").decode().partition("->")[0].split(",")
        for term, tensor in zip(terms, inputs, strict=True):
            before, _, after = term.partition("...")
            shape, rest = list(tensor.shape), len(tensor.shape) - len(after)
            sizes |= dict(zip(before, shape, strict=False)) | dict(zip(after, shape[rest:], strict=True))
            sizes["..."] = max(sizes.get("...", 1), math.prod(shape[len(before) : rest]))
        return 2 * math.prod(sizes.values()) if len(terms) > 1 else 0
    raise NotImplementedError
