"""A workload's `batches`, one epoch after another."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from profiler_kit.core.errors import ProfkitError
from profiler_kit.runtime import loaders
from profiler_kit.runtime.backends import nests

_END = object()
MOST_COUNTED = 16


class Feeder:
    def __init__(self, batches: Iterable[Any], batch_size: int) -> None:
        own = getattr(batches, "batch_size", None)
        self.own_batch_size = own if isinstance(own, int) and own != batch_size else None
        """Set where the loader goes by another than the config's."""

        self.batches, self._counter = batches, loaders.SampleCounter(self.own_batch_size or batch_size)
        self.settings = loaders.settings_of(batches)
        self.sizes: list[int | None] = []
        """The samples in each batch, since the list was last cleared."""

        self._shapes: dict[int | None, object] = {}
        self._shapes_differ = False
        self._unlike: list[Any] = []
        started = time.perf_counter()
        try:
            self.epoch = iter(batches)
        except TypeError:
            if hasattr(batches, "__iter__"):
                raise
            hint = "Give a DataLoader, a tf.data.Dataset, a list or a generator."
            raise ProfkitError(f"The workload's `batches` is a {type(batches).__name__}.", hint) from None
        self.first = self.next()
        self.first_size = self.sizes[0]
        with suppress(TypeError, ValueError, RuntimeError):  # It may have no length.
            self.settings.epoch_batches = len(batches)  # type: ignore[arg-type]
            self.settings.epoch_start_ms = round(1000 * (time.perf_counter() - started), 1)

    def next(self) -> Any:
        if (batch := next(self.epoch, _END)) is _END:
            self.epoch = iter(self.batches)
            if (batch := next(self.epoch, _END)) is _END:
                hint = "Give an iterable that can be read again, such as a DataLoader, or an endless generator."
                raise ProfkitError("The workload's `batches` ran out.", hint)
        self.sizes.append(size := self._counter.count(batch))
        if not self._shapes_differ:
            self._shapes_differ = self._shapes.setdefault(size, shapes := nests.shapes(batch)) != shapes
        return batch

    def unlike_batches(self) -> list[Any]:
        """If full batches were seen to differ in shape: an epoch of them, or as many as are worth counting."""
        if self._shapes_differ and not self._unlike:
            drawn = [
                (self.next(), self.sizes.pop()) for _ in range(min(self.settings.epoch_batches or 99, MOST_COUNTED))
            ]
            self._unlike = [batch for batch, size in drawn if size == self.first_size]
        return self._unlike
