"""Sets of time, as sorted intervals that do not overlap."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spans:
    start: np.ndarray
    end: np.ndarray

    @classmethod
    def union(cls, start: np.ndarray, end: np.ndarray) -> "Spans":
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        breaks = start[1:] > reach[:-1]
        return cls(start[np.r_[True, breaks]], reach[np.r_[breaks, True]])

    @property
    def length(self) -> int:
        return int((self.end - self.start).sum())

    def gaps(self) -> "Spans":
        return Spans(self.end[:-1], self.start[1:])

    def holds(self, times: np.ndarray) -> np.ndarray:
        if not len(self.start):
            return np.zeros(len(times), bool)
        index = np.searchsorted(self.start, times, side="right") - 1
        return (index >= 0) & (times < self.end[index])

    def overlap(self, other: "Spans") -> int:
        return int((self._length_before(other.end) - self._length_before(other.start)).sum())

    def _length_before(self, times: np.ndarray) -> np.ndarray:
        if not len(self.start):
            return np.zeros(len(times), np.int64)
        index = np.maximum(np.searchsorted(self.start, times, side="right") - 1, 0)
        lengths = self.end - self.start
        return (np.cumsum(lengths) - lengths)[index] + np.clip(times - self.start[index], 0, lengths[index])
