"""Change the options of DataLoaders in the middle of an epoch."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import IterableDataset

from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.faults import Function

NEED_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0, "multiprocessing_context": None}
"""A loader without workers refuses any other value of these."""

TORCHS_PREFETCH_FACTOR = 2


class RunningLoaders:
    def __init__(self, epochs: Callable[[], list[tuple[Any, Any]]]) -> None:
        """`epochs` gives each iterator that feeds the training, with its loader."""
        self.epochs = epochs
        self._options: dict[str, Any] = {}
        self._own: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._is_stale = self._is_patched = False

    @contextmanager
    def changed(self, **options: Any) -> Iterator[None]:
        """With these arguments of DataLoader. Without any, only the workers start again."""
        self._options |= options
        self._is_stale = True
        yield
        self._options = {name: value for name, value in self._options.items() if name not in options}
        self._is_stale = True

    def refresh(self) -> None:
        """Call it once all settings are switched, so that the workers start only once."""
        if not self._is_stale:
            return
        if not self._is_patched:  # A script may make a new loader for each epoch.
            patches.patch("torch.utils.data.DataLoader.__iter__", self._begin_epoch)
        self._is_stale, self._is_patched = False, True
        for loader in list(self._own):  # The switch may come as one begins its epoch.
            self._set_options(loader)
        for iterator, loader in self.epochs():
            self._set_options(loader)
            _continue_epoch(iterator, loader)

    def _begin_epoch(self, original: Function, loader: Any) -> Any:
        self._set_options(loader)
        return original(loader)

    def _set_options(self, loader: Any) -> None:
        own = self._own.setdefault(loader, {name: getattr(loader, name) for name in ("num_workers", *NEED_WORKERS)})
        own |= {name: getattr(loader, name) for name in self._options.keys() - own.keys()}
        options = own | self._options
        options["prefetch_factor"] = options["prefetch_factor"] or TORCHS_PREFETCH_FACTOR
        for name, value in (options if options["num_workers"] else options | NEED_WORKERS).items():
            object.__setattr__(loader, name, value)  # DataLoader's own refuses `persistent_workers`.


def _continue_epoch(iterator: Any, loader: Any) -> None:
    """The loop holds `iterator`, which from now on passes on the batches of a new one.

    The epoch keeps its length, since a schedule may count on that. Its samples are others, and a stream starts over.
    """
    left = None
    with suppress(TypeError):  # It may have no length.
        left = None if isinstance(loader.dataset, IterableDataset) else max(0, len(loader) - iterator._num_yielded)
    source = iterator._next_data.__self__
    if left != 0 and hasattr(source, "_shutdown_workers"):
        source._shutdown_workers()
    loader._iterator = None
    if left == 0:
        return
    rest = copy.copy(loader)
    indices = itertools.islice(loader._index_sampler, left)
    object.__setattr__(rest, "batch_sampler" if loader._auto_collation else "sampler", indices)
    source = rest._get_iterator()
    source._index_sampler, iterator._next_data = loader._index_sampler, source._next_data
    loader._iterator = source if loader.persistent_workers else None
