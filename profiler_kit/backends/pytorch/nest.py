"""Walk nests of tensors: tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(change: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """A copy of the nest, of the same types, with each tensor changed."""
    if isinstance(nest, Tensor):
        return change(nest)
    if isinstance(nest, PackedSequence):
        # Its batch sizes must stay on the CPU.
        rest = map_tensors(change, (nest.sorted_indices, nest.unsorted_indices))
        return PackedSequence(change(nest.data), nest.batch_sizes, *rest)
    if isinstance(nest, Mapping):
        mapping = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, value in nest.items():
            mapping[key] = map_tensors(change, value)
        return mapping
    if isinstance(nest, tuple | list):
        items = [map_tensors(change, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if _is_dataclass(nest):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(record, field.name, map_tensors(change, getattr(nest, field.name)))
        return record
    return nest


def parts(nest: Any) -> Iterator[Any]:
    """The nest itself and everything in it."""
    yield nest
    children: Any = ()
    if isinstance(nest, Mapping):
        children = nest.values()
    elif isinstance(nest, tuple | list):
        children = nest
    elif _is_dataclass(nest):
        children = [getattr(nest, field.name) for field in dataclasses.fields(nest)]
    for child in children:
        yield from parts(child)


def tensors(nest: Any) -> list[Tensor]:
    return [part for part in parts(nest) if isinstance(part, Tensor)]


def floating(nest: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(nest) if tensor.is_floating_point() and tensor.numel()]


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
