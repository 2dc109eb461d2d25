"""A workload's `batches`, one epoch after another."""

from collections.abc import Iterable
from typing import Any

from profiler_kit.backends import loaders
from profiler_kit.errors import ProfkitError

_END = object()


class Feeder:
    def __init__(self, batches: Iterable[Any], batch_size: int) -> None:
        self._batches, self._counter = batches, loaders.SampleCounter(batch_size)
        self.settings = loaders.settings_of(batches)
        self.sizes: list[int | None] = []
        """The samples in each batch, since the list was last cleared."""

        try:
            self._epoch = iter(batches)
        except TypeError:
            if hasattr(batches, "__iter__"):
                raise
            hint = "Give a DataLoader, a tf.data.Dataset, a list or a generator."
            raise ProfkitError(f"The workload's `batches` is a {type(batches).__name__}.", hint) from None
        self.first = self.next()

    def next(self) -> Any:
        if (batch := next(self._epoch, _END)) is _END:
            self._epoch = iter(self._batches)
            if (batch := next(self._epoch, _END)) is _END:
                hint = "Give an iterable that can be read again, such as a DataLoader, or an endless generator."
                raise ProfkitError("The workload's `batches` ran out.", hint)
        self.sizes.append(self._counter.count(batch))
        return batch
