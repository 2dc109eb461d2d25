"""Fetch a loader's batches with known random draws, and note what they hold. This runs in its workers too."""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from profiler_kit.core.training_sample import Batch
from profiler_kit.runtime import entropy
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.sampling import checksums, randomness

CREATE_FETCHER = "torch.utils.data.dataloader._DatasetKind.create_fetcher"


@dataclass
class Notes:
    """What a fetch showed. It travels to the training process beside the batch."""

    batch: Batch
    generators: list[tuple[str, int]]
    moved_files: set[int]


class Fetched:
    def __init__(self, data: Any, notes: Notes) -> None:
        self.data, self.notes = data, notes

    def pin_memory(self) -> "Fetched":
        return self  # Pinning changes no value, and no speed is measured here.


@dataclass
class Fetching:
    """Makes the fetchers of one loader. As a `worker_init_fn`, it makes them in a forked or a spawned worker."""

    key: object
    epoch: int
    same_draws: bool
    own_init: Callable[[int], None] | None = None
    files: list[int] = field(default_factory=list)
    reported: set[str] = field(default_factory=set)

    def __call__(self, worker: int) -> None:
        entropy.install((self.key, self.epoch, worker))
        self.install(getattr(get_worker_info(), "dataset", None))
        if self.own_init:
            self.own_init(worker)

    def install(self, followed: Any) -> Callable[[], None]:
        original = patches.get(CREATE_FETCHER)

        def create(kind: Any, dataset: Any, batched: bool, collate: Any, drop_last: bool) -> Any:
            if dataset is not followed:
                return original(kind, dataset, batched, collate, drop_last)
            self.epoch += 1  # A persistent worker makes a fetcher for each epoch.
            return _Fetcher(
                self, dataset, collate, batched, lambda own: original(kind, dataset, batched, own, drop_last)
            )

        return patches.replace(CREATE_FETCHER, staticmethod(create))


class _Fetcher:
    """Seeds the generators for each batch by its place in the epoch, so augmentation is the same in any process.

    That would hide workers that all start with one state of a generator. So their first states are noted.
    """

    def __init__(
        self, fetching: Fetching, dataset: Any, collate: Any, batched: bool, create: Callable[..., Any]
    ) -> None:
        self._fetching, self._collate, self._batched = fetching, collate, batched
        worker, self._key = get_worker_info(), (fetching.key, fetching.epoch)
        self._place, self._stride = (worker.id, worker.num_workers) if worker else (0, 1)
        self._is_stream = isinstance(dataset, IterableDataset)
        # A stream may use a generator of its own to give all workers one order, which they then share out.
        own = {} if self._is_stream else randomness.generators_in(dataset=dataset, collate_fn=collate)
        self._generators = randomness.GLOBAL | own
        self._first_states = self._states() if worker else {}
        self._samples: list[tuple[int, ...]] = []
        self._drawn: set[str] = set()
        self._seeded: dict[str, int] = {}
        with randomness.seeded(self._generators, (self._key, "start", self._place)):
            self._inner = create(self._note_samples)
        if self._is_stream and fetching.same_draws:
            self._inner.dataset_iter = self._with_same_draws(self._inner.dataset_iter)

    def _states(self) -> dict[str, int]:
        return {name: randomness.checksum(each) for name, each in self._generators.items()}

    def _note_samples(self, samples: Any) -> Any:
        self._samples = list(map(checksums.of_fields, samples if self._batched else [samples]))
        return self._collate(samples)

    def _with_same_draws(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Except for the first sample, before which a stream shuffles: there each worker has draws of its own."""
        for sample in samples:
            yield sample
            self._note_draws()
            randomness.seed(self._generators, self._key)
            entropy.start(self._key)
            self._note_seeds()

    def _note_seeds(self) -> None:
        """Only for a worker's first batches, since reading the states is slow."""
        self._seeded = self._states() if self._first_states and self._place <= 4 * self._stride else {}

    def _note_draws(self) -> None:
        if self._seeded:
            self._drawn.update(name for name, now in self._states().items() if now != self._seeded[name])

    def fetch(self, index: Any) -> Fetched:
        fetching, threads = self._fetching, torch.get_num_threads()
        before, key = offsets(fetching.files), (self._key, self._place)
        self._place += self._stride
        torch.set_num_threads(1)  # As in a worker. A sum over several threads rounds in another way.
        try:
            with randomness.seeded(self._generators, key):
                self._note_seeds()
                data = self._inner.fetch(index)
                self._note_draws()
        finally:
            torch.set_num_threads(threads)
        new = [(name, self._first_states[name]) for name in sorted(self._drawn - fetching.reported)]
        fetching.reported |= self._drawn
        moved = {file for file, offset in offsets(fetching.files).items() if offset != before.get(file)}
        return Fetched(data, Notes(Batch(checksum=checksums.of_value(data), samples=self._samples), new, moved))


def open_files() -> list[int]:
    """The descriptors of the plain files that this process has open for reading."""
    found = []
    for file in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            is_read = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if file > 2 and is_read and stat.S_ISREG(os.fstat(file).st_mode):
                found.append(file)
    return found


def offsets(files: list[int]) -> dict[int, int]:
    found = {}
    for file in files:
        with suppress(OSError):
            found[file] = os.lseek(file, 0, os.SEEK_CUR)
    return found
