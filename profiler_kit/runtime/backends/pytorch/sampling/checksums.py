"""Checksums of samples, batches and datasets, which are equal in every process that holds equal values."""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from profiler_kit.runtime import reachable

MOST_DEPTH = 6
MOST_VALUES = 1 << 16
_SCALARS = (str, bytes, int, float, complex, type(None), np.generic)


def of_value(value: Any) -> int:
    return zlib.crc32(repr(list(_leaves(value, MOST_DEPTH))).encode())


def of_fields(sample: Any) -> tuple[int, ...]:
    if isinstance(sample, Mapping):
        return tuple(map(of_value, sample.values()))
    return tuple(map(of_value, sample)) if isinstance(sample, tuple) else (of_value(sample),)


def _leaves(value: Any, depth: int) -> Iterator[object]:
    if isinstance(value, _SCALARS):
        yield value
    elif isinstance(value, Tensor):
        yield from map(_of_tensor, value.unbind() if value.is_nested else [value])
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _leaves(value.tolist(), depth)
    elif hasattr(type(value), "__array_interface__"):  # An array or an image.
        yield (array := np.asarray(value)).shape, zlib.crc32(array.tobytes())
    elif not depth:
        return
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item, depth - 1)
    elif not callable(value):
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        yield from _leaves([*slots, *getattr(value, "__dict__", {}).values()], depth - 1)


def _of_tensor(tensor: Tensor) -> object:
    tensor = tensor.detach().as_subclass(Tensor)
    if tensor.is_sparse:
        return _of_tensor(tensor.coalesce().indices()), _of_tensor(tensor.coalesce().values())
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.to_dense().reshape(-1))
    return tuple(tensor.shape), zlib.crc32(flat.view(torch.uint8).numpy().tobytes())


def of_variables(variables: dict[str, Any]) -> dict[str, object]:
    """All that a worker's copy would miss a change of. Memory that the workers share is left out."""
    found: dict[str, object] = {}
    for name, value in reachable.walk(variables.items(), is_opaque):
        if isinstance(value, _SCALARS):
            found[name] = value if value == value else None
        elif isinstance(value, list | dict | deque | set):
            found[name] = len(value)
        elif type(value) is np.ndarray and _owns_memory(value) and not value.dtype.hasobject:
            found[name] = of_value(value.flat[:: (value.size // MOST_VALUES) | 1])
        elif isinstance(value, Tensor) and _is_private(value):
            found[name] = of_value(value.detach().view(-1)[:: (value.numel() // MOST_VALUES) | 1])
    return found


def _is_private(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_shared()


def _owns_memory(array: np.ndarray) -> bool:
    return array.base is None or (type(array.base) is np.ndarray and _owns_memory(array.base))


def is_opaque(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or type(value).__module__.startswith(("multiprocessing", "queue"))
