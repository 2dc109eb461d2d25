"""The storages of one step, from when they are made until they are freed, and what they add up to."""

import itertools
from collections import Counter
from dataclasses import dataclass

from profiler_kit.core.memory import (
    ACTIVATIONS,
    GRADIENTS,
    KINDS,
    OPTIMIZER,
    OTHER,
    PARAMETERS,
    HeldTensor,
    ModuleMemory,
    TensorMemory,
)

POINTS, MOST_MODULES, MOST_TENSORS = 200, 100, 10


@dataclass(eq=False, slots=True)
class Storage:
    name: str
    module: str
    shape: tuple[int, ...]
    dtype: str
    made_at: int | None
    """The operator's number. None if it was there before."""

    bytes: int = 0
    kind: str | None = None
    """Activations are told only afterwards, by what is alive when backward begins."""


class Allocations:
    def __init__(self) -> None:
        self._changes: list[tuple[int, Storage, int]] = []
        self._phases: list[str] = []
        self._backward_starts: list[int] = []
        self._in_backward = self._closed = False

    @property
    def count(self) -> int:
        """The number of operators so far."""
        return len(self._phases)

    def resize(self, storage: Storage, size: int, since: int | None = None) -> None:
        if size != storage.bytes and not self._closed:
            self._changes.append((self.count if since is None else since, storage, size - storage.bytes))
            storage.bytes = size

    def end_operator(self, phase: str, *, in_backward: bool) -> None:
        if in_backward and not self._in_backward:
            self._backward_starts.append(self.count)
        self._in_backward = in_backward
        self._phases.append(phase)

    def close(self) -> None:
        self._closed = True

    def settle(self) -> None:
        """Make a first step stand for a later one, which has the optimizer's state from its start."""
        self._changes = [(0 if it.kind == OPTIMIZER else at, it, size) for at, it, size in self._changes]

    def levels(self, kind: str | None = None) -> list[int]:
        """The bytes alive at each operator, and after the last."""
        steps = [0] * (self.count + 1)
        for at, storage, size in self._changes:
            steps[at] += size if kind in (None, storage.kind) else 0
        return list(itertools.accumulate(steps))

    def _alive(self, operator: int) -> Counter[Storage]:
        sizes: Counter[Storage] = Counter()
        for at, storage, size in self._changes:
            sizes[storage] += size if at <= operator else 0
        return +sizes

    def _activations(self, backward_at: int) -> dict[Storage, int]:
        return {
            each: size
            for each, size in self._alive(backward_at - 1).items()
            if each.kind is None and each.made_at is not None and self._phases[each.made_at] != "data"
        }

    def summary(self, *, whole: bool) -> TensorMemory:
        memory = TensorMemory(
            parameters_bytes=self.levels(PARAMETERS)[-1],
            gradients_bytes=max(self.levels(GRADIENTS)),
            optimizer_bytes=self.levels(OPTIMIZER)[-1],
        )
        if not (whole and self.count):
            return memory
        levels = self.levels()[:-1]
        peak = levels.index(max(levels))
        memory.peak_bytes, memory.peak_phase = levels[peak], self._phases[peak]
        # Of several passes, only the one with the most and the one around the peak matter.
        starts = self._backward_starts
        near = [at for at in starts if at <= peak][-1:] + [at for at in starts if at > peak][:1]
        largest = self._activations(max(starts, key=lambda at: levels[at - 1])) if starts else {}
        saved = {each for at in near for each in self._activations(at)}
        memory.activations_bytes, memory.modules = sum(largest.values()), _by_module(largest)
        held = {
            each: (each.kind or (ACTIVATIONS if each in saved else OTHER), size)
            for each, size in self._alive(peak).items()
        }
        memory.at_peak_bytes = {name: sum(size for kind, size in held.values() if kind == name) for name in KINDS}
        memory.tensors, memory.series = _largest(held), _thinned(levels)
        lengths = [(name, len(list(run))) for name, run in itertools.groupby(self._phases)]
        ends = itertools.accumulate(length for _, length in lengths)
        spans = [(name, end - length, end) for (name, length), end in zip(lengths, ends, strict=True)]
        memory.phases = [span for span in spans if span[2] - span[1] >= self.count / POINTS]
        return memory


def _by_module(activations: dict[Storage, int]) -> list[ModuleMemory]:
    sums: Counter[str] = Counter()
    for storage, size in activations.items():
        for path in itertools.accumulate(filter(None, storage.module.split(".")), "{}.{}".format):
            sums[path] += size
    return [ModuleMemory(*item) for item in sums.most_common(MOST_MODULES)]


def _largest(held: dict[Storage, tuple[str, int]]) -> list[HeldTensor]:
    """The largest tensors alive at the peak. Like tensors, such as one in each block of a model, make one row."""
    rows: dict[object, HeldTensor] = {}
    for storage, (kind, size) in held.items():
        name = {GRADIENTS: "gradient", OPTIMIZER: "state"}.get(kind, storage.name)
        module = storage.module if kind not in (GRADIENTS, OPTIMIZER) else ""
        key = (kind, _unnumbered(name), _unnumbered(module), storage.shape, storage.dtype)
        if row := rows.get(key):
            row.name, row.module = _common(row.name, name), _common(row.module or "", module) or None
            row.count, row.bytes = row.count + 1, row.bytes + size
        else:
            shape, dtype = list(storage.shape), storage.dtype
            rows[key] = HeldTensor(
                name=name, module=module or None, kind=kind, shape=shape, dtype=dtype, count=1, bytes=size
            )
    return sorted(rows.values(), key=lambda row: -row.bytes)[:MOST_TENSORS]


def _unnumbered(path: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in path.split("."))


def _common(path: str, other: str) -> str:
    return ".".join(a if a == b else "*" for a, b in zip(path.split("."), other.split("."), strict=True))


def _thinned(levels: list[int]) -> list[tuple[int, int]]:
    """Downsample a curve to the highest point of each bucket, so that no peak is lost."""
    size = -(-len(levels) // POINTS)
    return [(start, max(levels[start : start + size])) for start in range(0, len(levels), size)]
