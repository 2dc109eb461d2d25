"""Walk a batch or an output: any nest of tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Test = Callable[[Any], bool]


def map_leaves(change: Callable[[Any], Any], nest: Any, is_leaf: Test) -> Any:
    """A copy of the nest, of the same types, with each leaf changed."""
    if is_leaf(nest):
        return change(nest)
    if isinstance(nest, Mapping):
        mapping = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, value in nest.items():
            mapping[key] = map_leaves(change, value, is_leaf)
        return mapping
    if isinstance(nest, tuple | list):
        items = [map_leaves(change, item, is_leaf) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if _is_dataclass(nest):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(record, field.name, map_leaves(change, getattr(nest, field.name), is_leaf))
        return record
    return nest


def refill(nest: Any, new: list[Any], is_leaf: Test) -> Any:
    """The nest with these leaves in place of its own."""
    remaining = list(new)
    return map_leaves(lambda _: remaining.pop(0), nest, is_leaf)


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


def leaves(nest: Any, is_leaf: Test) -> list[Any]:
    return [part for part in parts(nest) if is_leaf(part)]


def within_objects(nest: Any, is_leaf: Test, depth: int = 3) -> list[Any]:
    """The leaves, with those that other objects hold, such as a distribution's."""
    found = []
    for part in parts(nest):
        if is_leaf(part):
            found.append(part)
        elif depth and hasattr(part, "__dict__") and not (callable(part) or isinstance(part, Mapping)):
            found += within_objects(vars(part), is_leaf, depth - 1)
    return list({id(each): each for each in found}.values())


def shapes(nest: Any) -> list[list[int]]:
    return [list(part.shape) for part in parts(nest) if hasattr(part, "shape") and hasattr(part, "dtype")]


def call(model: Any, batch: Any) -> Any:
    if isinstance(batch, tuple):
        return model(*batch)
    return model(**batch) if isinstance(batch, Mapping) else model(batch)


def samples_in(batch: Any, shapes: list[list[int]], batch_size: int) -> int | None:
    """The batch size, unless the batch plainly has another."""
    lengths = [len(part) for part in parts(batch) if isinstance(part, list)]
    lengths += [int(part.batch_sizes[0]) for part in parts(batch) if hasattr(part, "batch_sizes")]  # Packed sequences.
    # Time-major batches have their samples second.
    seen = not shapes or batch_size in lengths or any(batch_size in shape[:2] for shape in shapes)
    return batch_size if seen else None


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
