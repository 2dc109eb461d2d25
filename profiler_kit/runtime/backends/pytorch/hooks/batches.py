"""Follow a script's DataLoaders."""

import itertools
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from torch.utils.data import IterableDataset

from profiler_kit.core.facts import Place
from profiler_kit.core.measurement import OTHER
from profiler_kit.runtime import faults, functions, loaders, places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.drivers.steps import Epoch, StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.faults import Function

_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"


class _OnFirstUse:
    def __get__(self, iterator: Any, kind: type) -> Any:
        return self if iterator is None else vars(iterator).setdefault("_profkit", Epoch())


class BatchHooks:
    def __init__(self, loop: UserLoop, steps: StepFinder, after_batch: Callable[[], None]) -> None:
        self._loop, self._steps, self._after_batch = loop, steps, after_batch
        self.worker_pids: set[int] = set()
        self.emptied: set[int] | None = None
        """Once queues are to be emptied: the loaders that have been."""

        self._loaders: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()
        """In a trial, what gives each iterator's loader."""

        self._made_at: dict[int, Place | None] = {}
        """By dataset, the line that made its loader with workers."""

        patches.patch("torch.utils.data.DataLoader.__init__", faults.observing(self._making))
        patches.replace(f"{_ITERATOR}._profkit", _OnFirstUse())
        self.hooks: dict[str, Function] = {
            "torch.utils.data.DataLoader.__iter__": self._beginning_epoch,
            f"{_ITERATOR}.__next__": self._fetching,
        }
        self.afterwards: dict[str, Function] = {f"{_ITERATOR}._next_index": _note_size}

    def _making(self, original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if loader.num_workers and not self._loop.steps_seen:
            caller = next(each for each in functions.frames() if not functions.is_ours(each.f_code))
            # A trainer may make the user's loader anew.
            if functions.is_users(caller.f_code.co_filename) or id(loader.dataset) not in self._made_at:
                self._made_at[id(loader.dataset)] = places.of_call(places.users_frame())

    def _beginning_epoch(self, original: Function, loader: Any) -> Any:
        steps = self._steps
        if (persistent := getattr(loader, "_iterator", None)) is not None:
            persistent._profkit.sizes.clear()
        if get_ident() != steps.thread:
            return original(loader)
        steps.before_epoch()
        if loader.num_workers and persistent is None:
            self._loop.recorder.stop_tracing()  # A forked worker would go on profiling.
        steps.thread, started = None, perf_counter()
        try:
            iterator = original(loader)
        finally:
            steps.thread = steps.main
            self._loop.clock.mark(OTHER)
        if epoch := getattr(iterator, "_profkit", None):
            self._describe(epoch, loader, 1000 * (perf_counter() - started), is_new=persistent is None)
            self._loop.recorder.loader_memory.follow(iterator)
            if not self._loop.watched:
                self.worker_pids.update(worker.pid for worker in getattr(iterator, "_workers", ()))
                # A persistent loader holds its iterator, and neither could then be freed.
                self._loaders[iterator] = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        return iterator

    def training_epochs(self) -> list[tuple[Any, Any]]:
        """Each iterator that has fed the training or may be about to, with its loader."""
        found = [(it, get()) for it, get in self._loaders.items() if not it._profkit.validates]
        return [(iterator, loader) for iterator, loader in found if loader is not None]

    def _describe(self, epoch: Epoch, loader: Any, start_ms: float, *, is_new: bool) -> None:
        epoch.loader_id, epoch.settings, epoch.has_begun = id(loader), loaders.settings_of(loader), False
        epoch.settings.loader_made_at = self._made_at.get(id(loader.dataset))
        if isinstance(loader.dataset, IterableDataset):
            # It asks for full batches.
            epoch.counter = loaders.SampleCounter(loader.batch_size) if loader.batch_size else None
            return
        with faults.ignored():  # Its sampler may have no length.
            epoch.settings.epoch_batches = len(loader)
            if not (is_new and loader.persistent_workers):  # Such a start says nothing of the later ones.
                epoch.settings.epoch_start_ms = start_ms

    def _fetching(self, original: Function, iterator: Any) -> Any:
        steps, epoch = self._steps, iterator._profkit
        if get_ident() != steps.thread:
            epoch.sizes.clear()
            return original(iterator)
        steps.before_batch(epoch)
        steps.thread, started = None, epoch.has_begun or perf_counter()
        try:
            if self.emptied is not None and epoch.loader_id not in self.emptied:
                self.emptied.add(epoch.loader_id)
                _empty_queue(iterator, original)
            batch = original(iterator)
        except BaseException:
            steps.after_epoch()
            raise
        finally:
            steps.thread = steps.main
            self._after_batch()
        if not epoch.has_begun and (start_ms := epoch.settings.epoch_start_ms):
            epoch.settings.epoch_start_ms = round(start_ms + 1000 * (perf_counter() - started), 1)
        size = epoch.sizes.popleft() if epoch.sizes else None
        steps.after_batch((epoch.counter and epoch.counter.count(batch)) or size, epoch)
        return batch


def _empty_queue(iterator: Any, fetch: Function) -> None:
    """Discard the prefetched batches. Another is loaded for each, so the epoch keeps its length."""
    epoch = iterator._profkit
    for _ in range(epoch.settings.read_ahead if epoch.has_begun else 0):
        iterator._sampler_iter = itertools.chain([epoch.first_index], iterator._sampler_iter)
        fetch(iterator)
        if epoch.sizes:
            epoch.sizes.popleft()


def _note_size(iterator: Any, index: Any) -> None:
    epoch = iterator._profkit
    epoch.sizes.append(len(index) if iterator._auto_collation and hasattr(index, "__len__") else None)
    if epoch.first_index is None:
        epoch.first_index = index
