"""Walk nests of torch tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from profiler_kit.runtime.backends import nests


def map_tensors(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    def change_leaf(leaf: Tensor | PackedSequence) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        # Its batch sizes must stay on the CPU.
        rest = map_tensors(change, (leaf.sorted_indices, leaf.unsorted_indices))
        return PackedSequence(change(leaf.data), leaf.batch_sizes, *rest)

    return nests.map_leaves(change_leaf, nest, lambda part: isinstance(part, Tensor | PackedSequence))


def tensors(nest: Any) -> list[Tensor]:
    return nests.leaves(nest, lambda part: isinstance(part, Tensor))


def floating(nest: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(nest) if tensor.is_floating_point() and tensor.numel()]
