"""Record what each DataLoader gives, and cut its epochs short."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from profiler_kit.core.training_sample import EPOCH_STEPS, SampledEpoch, SampledLoader, Sampling
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.sampling import checksums, fetcher, randomness
from profiler_kit.runtime.backends.pytorch.sampling.dataset_state import DatasetState

Function = Callable[..., Any]

MOST_LOADERS = 64
VALIDATION_BATCHES = 8
INSPECTED_BATCHES = (1, 4, EPOCH_STEPS)
"""After these, the dataset's state is read."""

MOST_RECORDED, STREAM_S = 20_000, 3.0
"""An epoch's record has at most this many samples, and a stream is read past the cut for at most that long."""

_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
_READING = "_profkit_reading"


@dataclass
class _Followed:
    loader: Any
    key: object
    record: SampledLoader
    is_trained_on: bool = False
    files: dict[int, int] = field(default_factory=dict)
    """The offsets of the open files, as its workers began."""

    attributes: dict[str, object] = field(default_factory=dict)
    """Of its dataset, as its workers began."""

    state: DatasetState | None = None


@dataclass
class _Reading:
    """One pass through a loader."""

    followed: _Followed
    key: object
    began_at_step: int
    epoch: SampledEpoch = field(default_factory=SampledEpoch)
    indices: int = 0
    batches: int = 0
    samples: int = 0
    is_over: bool = False


class _LazySampler:
    """torch starts a sampler once or twice for an epoch, depending on the workers. This one starts when it is read."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)


class LoaderSampler:
    def __init__(self, sampling: Sampling, steps: Callable[[], int], undo: ExitStack) -> None:
        self._reads_streams, self._steps = sampling.reads_streams, steps
        self.epoch_steps = EPOCH_STEPS
        self._is_fetching = False
        self._followed: dict[int, _Followed] = {}
        self._starting: _Reading | None = None
        self._latest: dict[int, tuple[_Reading, Any]] = {}
        undo.callback(patches.patch("torch.utils.data.DataLoader.__init__", self._make))
        undo.callback(patches.patch("torch.utils.data.DataLoader.__iter__", self._begin_epoch))
        undo.callback(patches.patch(f"{_ITERATOR}.__next__", self._next_batch))
        undo.callback(patches.patch(f"{_ITERATOR}._next_index", self._next_index))

    def _is_nested(self) -> bool:
        """A loader that a dataset uses is a part of that dataset."""
        return bool(self._is_fetching or self._starting or get_worker_info())

    def _make(self, original: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if len(self._followed) < MOST_LOADERS and not self._is_nested():
            record = SampledLoader(
                dataset=type(loader.dataset).__name__,
                workers=loader.num_workers,
                is_stream=isinstance(loader.dataset, IterableDataset),
            )
            key = os.environ.get("RANK"), len(self._followed)
            self._followed.setdefault(id(loader), _Followed(loader, key, record))

    def _begin_epoch(self, original: Function, loader: Any) -> Any:
        if (followed := self._followed.get(id(loader))) is None or self._is_nested():
            return original(loader)
        record, own_init = followed.record, loader.worker_init_fn
        reading = _Reading(followed, (followed.key, len(record.epochs)), self._steps())
        record.workers, record.is_persistent = loader.num_workers, bool(loader.persistent_workers)
        record.dropped = (loader.batch_size or 0) * max(1, loader.num_workers) * loader.drop_last
        fetchers = fetcher.Fetching(followed.key, len(record.epochs), self._reads_streams, own_init)
        record.epochs.append(reading.epoch)
        if loader.num_workers and getattr(loader, "_iterator", None) is None:  # Else its workers persist.
            fetchers.files = fetcher.open_files() if loader.num_workers > 1 else []
            followed.files, followed.attributes = (
                fetcher.offsets(fetchers.files),
                checksums.of_variables({"dataset": loader.dataset}),
            )
        if not (loader.num_workers or followed.state):
            followed.state = DatasetState(loader)
        _seed_sampler(loader, (reading.key, "workers"))
        with ExitStack() as stack:
            stack.enter_context(randomness.seeded(randomness.GLOBAL, reading.key))
            stack.callback(setattr, self, "_starting", None)
            self._starting = reading
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            if not record.is_stream and name in vars(loader):  # A loader refuses to have these set.
                stack.callback(vars(loader).__setitem__, name, sampler := vars(loader)[name])
                vars(loader)[name] = _LazySampler(sampler)
            if loader.num_workers:
                stack.callback(setattr, loader, "worker_init_fn", own_init)
                loader.worker_init_fn = fetchers
            else:
                stack.callback(fetchers.install(loader.dataset))
            iterator = original(loader)
        setattr(iterator, _READING, reading)
        if record.is_stream and self._reads_streams:
            self._latest[id(loader)] = reading, iterator
        return iterator

    def _next_index(self, original: Function, iterator: Any) -> Any:
        """Workers ask the sampler ahead of time, between other draws than the training process alone would."""
        if get_worker_info() or (reading := self._starting or getattr(iterator, _READING, None)) is None:
            return original(iterator)
        reading.indices += 1
        if reading.indices == 1:
            _seed_sampler(reading.followed.loader, reading.key)
        if reading.followed.record.is_stream:
            return original(iterator)
        with randomness.seeded(randomness.GLOBAL, (reading.key, "index", reading.indices)):
            return original(iterator)

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        if (reading := getattr(iterator, _READING, None)) is None:
            return original(iterator)
        self._fetch = original
        followed, steps = reading.followed, self._steps() - reading.began_at_step
        followed.is_trained_on |= steps > 0
        is_validation = reading.began_at_step and not followed.is_trained_on
        if steps >= self.epoch_steps or (is_validation and reading.batches >= VALIDATION_BATCHES):
            self._end(reading, iterator)
            raise StopIteration
        return self._read(reading, iterator)

    def _read(self, reading: _Reading, iterator: Any) -> Any:
        followed, record = reading.followed, reading.followed.record
        self._is_fetching = True
        is_inspected = reading.batches + 1 in INSPECTED_BATCHES and len(record.epochs) == 1
        try:
            with followed.state.fetching() if followed.state and is_inspected else nullcontext():
                fetched = self._fetch(iterator)
        except StopIteration:
            reading.epoch.ended, reading.is_over = reading.samples < MOST_RECORDED, True
            raise
        finally:
            self._is_fetching = False
        reading.batches += 1
        if not isinstance(fetched, fetcher.Fetched):  # An iterator of the script's own, with its own fetcher.
            return fetched
        notes = fetched.notes
        if reading.samples < MOST_RECORDED:
            reading.samples += len(notes.batch.samples)
            reading.epoch.batches.append(notes.batch)
        record.generators += notes.generators
        # A worker that opened the file again has an offset of its own, and leaves ours as it was.
        moved = fetcher.offsets(list(notes.moved_files))
        record.shares_file |= any(offset != followed.files.get(file) for file, offset in moved.items())
        if record.workers and not record.changed and reading.batches in INSPECTED_BATCHES:
            now = checksums.of_variables({"dataset": followed.loader.dataset})
            record.changed = next(
                (name for name, was in followed.attributes.items() if now.get(name, was) != was), None
            )
        return fetched.data

    def _end(self, reading: _Reading, iterator: Any) -> None:
        deadline = time.monotonic() + STREAM_S
        if self._reads_streams and reading.followed.record.is_stream and not reading.is_over:
            with suppress(StopIteration):
                while reading.samples < MOST_RECORDED and time.monotonic() < deadline:
                    self._read(reading, iterator)
        reading.is_over = True

    def read_the_rest(self) -> None:
        """The streams that are under way, and a few batches of each loader that was not reached, as validation's."""
        for followed in list(self._followed.values()):
            if not followed.record.epochs:
                try:
                    for _ in itertools.islice(self._begin(followed.loader), VALIDATION_BATCHES):
                        pass
                except Exception:  # It may not be ready yet. It then counts as not reached.
                    followed.record.epochs.clear()
                    self._latest.pop(id(followed.loader), None)
        for reading, iterator in self._latest.values():
            if reading.batches:
                self._end(reading, iterator)

    def _begin(self, loader: Any) -> Any:
        """Past a subclass's own `__iter__`, which may wait for other ranks."""
        return patches.get("torch.utils.data.DataLoader.__iter__")(loader)

    def have_persistent_workers(self) -> bool:
        return any(each.record.is_persistent for each in self._followed.values())

    def records(self) -> list[SampledLoader]:
        for each in self._followed.values():
            each.record.read_elsewhere = each.state.read_elsewhere() if each.state else None
        return [each.record for each in self._followed.values()]


def _seed_sampler(loader: Any, key: object) -> None:
    """Workers read ahead of the cut, and persistent ones draw no new seed. Neither may change an epoch's order."""
    samplers = [it._sampler if isinstance(it, _LazySampler) else it for it in (loader.sampler, loader.batch_sampler)]
    for owner in (loader, *samplers, *(getattr(each, "sampler", None) for each in samplers)):
        randomness.seed(randomness.generators_of(owner), key)
