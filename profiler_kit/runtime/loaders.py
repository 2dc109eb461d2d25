"""Read the settings of any framework's loader, and the sizes of its batches."""

from collections.abc import Mapping
from typing import Any

from profiler_kit.core.facts import Loader

_SETTINGS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")


def settings_of(loader: object) -> Loader:
    found = {name: getattr(loader, name, None) for name in _SETTINGS}
    counts: dict[str, Any] = {name: value for name, value in found.items() if isinstance(value, int)}
    return Loader(**counts)


def first_shape(batch: Any) -> tuple[int, ...]:
    return _first_array(batch)[0]


def _first_array(batch: Any) -> tuple[tuple[int, ...], int]:
    """Its shape, and the length of the list that holds it. This runs in every step, so it takes no other path."""
    length = 0
    while (shape := getattr(batch, "shape", None)) is None:
        if isinstance(batch, tuple | list) and batch:
            batch, length = batch[0], len(batch)
        elif isinstance(batch, Mapping) and batch:
            batch = next((part for part in batch.values() if hasattr(part, "shape")), next(iter(batch.values())))
        else:
            return (), length
    return tuple(shape) if getattr(shape, "rank", 0) is not None else (), length


class SampleCounter:
    """Counts the samples in each batch, since an epoch's last may be short. The first shows which axis has them."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._places: list[int] | None = None

    def count(self, batch: Any) -> int | None:
        """The samples in a batch, or None where the batches do not show it."""
        shape, length = _first_array(batch)
        # Time-major batches have their samples second, and a detector's are lists of images.
        sizes = (*(*shape, 0, 0)[:2], length)
        if self._places is None:
            self._places = [place for place, size in enumerate(sizes) if size == self._batch_size]
        return min(sizes[self._places[0]], self._batch_size) or None if self._places else None
