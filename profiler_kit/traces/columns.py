"""A trace as columns: one row for each event that has a duration. Times are nanoseconds from its start."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class Role(IntEnum):
    """What kind of event a row is. Of two with the same times, the one that comes first here holds the other."""

    STEP = 0
    PYTHON = 1
    RANGE = 2
    OPERATOR = 3
    RUNTIME = 4
    DEVICE_RANGE = 5
    """Drawn over a device's work, and no work itself."""

    KERNEL = 6
    COPY = 7
    SET = 8
    IGNORED = 9


class Track(NamedTuple):
    """A thread, or a device's stream."""

    pid: str
    tid: str
    process_name: str
    thread_name: str
    device: str | None = None
    """The device that it belongs to, as the trace names it. None for the host."""


@dataclass(frozen=True)
class AllocationEvents:
    """Memory events by time. A release has negative `bytes`; `total` and `address` are -1 where not recorded."""

    time: np.ndarray
    track: np.ndarray
    bytes: np.ndarray
    total: np.ndarray
    address: np.ndarray
    device: np.ndarray
    """-1 for the host."""


@dataclass(frozen=True)
class TraceColumns:
    """A trace's events, ordered by track, then by start, with an event before those that it holds."""

    start: np.ndarray
    end: np.ndarray
    role: np.ndarray
    name: np.ndarray
    track: np.ndarray
    scope: np.ndarray
    shapes: np.ndarray
    inputs: np.ndarray
    """An index into `input_records`, and 0 where the types of the inputs are not recorded."""

    correlation: np.ndarray
    """Ties device work to the runtime call that launched it."""

    sequence: np.ndarray
    """Ties a backward operator to the forward one that made it."""

    forward_thread: np.ndarray
    recast: np.ndarray
    """For a copy, 1 if it changes the dtype and 0 if not; -1 where that is not recorded."""

    names: list[str]
    scopes: list[str]
    shape_texts: list[str]
    input_records: list[tuple[bytes, bytes, bytes]]
    """The shapes, types and values of an operator's inputs, each as JSON."""

    tracks: list[Track]
    allocations: AllocationEvents | None
    metadata: dict[str, Any]
    origin_ns: int
    """The time 0 of these columns, on the file's own clock."""

    events: int
    dropped: int
    repaired: int
    asynchronous: int
    """Events that belong to no thread, and so to no table."""

    damage: list[str]
    """What could not be read at all."""

    first_damage: int | None

    @property
    def is_work(self) -> np.ndarray:
        """Kernels, copies and sets."""
        return self.role >= Role.KERNEL

    def without(self, rows: np.ndarray) -> "TraceColumns":
        kept: dict[str, Any] = {name: it[~rows] for name, it in vars(self).items() if isinstance(it, np.ndarray)}
        return replace(self, **kept)

    def named(self, test: Callable[[str], object]) -> np.ndarray:
        """Which rows have a name that passes. Each distinct name is tested once."""
        return np.array([bool(test(name)) for name in self.names])[self.name]

    def fact(self, *path: str | int) -> Any:
        """A value from the file's header, or None."""
        value: Any = self.metadata
        for key in path:
            try:
                value = value[key]
            except (LookupError, TypeError):
                return None
        return value


def ms(nanoseconds: Any) -> float:
    return round(float(nanoseconds) / 1e6, 6)


def totals(codes: np.ndarray, weights: np.ndarray | None, size: int) -> np.ndarray:
    """The sum of the weights for each code below `size`."""
    return np.bincount(codes, weights, minlength=size)
