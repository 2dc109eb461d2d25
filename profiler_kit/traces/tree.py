"""Which event holds which, for millions of events at once."""

import numpy as np

from profiler_kit.core.errors import ProfkitError
from profiler_kit.traces.columns import TraceColumns

MAX_DEPTH = 2000


def parents(trace: TraceColumns, members: np.ndarray) -> np.ndarray:
    """For each member, the row of the innermost member that holds it; -1 for none, and for other rows."""
    rows = np.flatnonzero(members)
    result = np.full(len(members), -1, np.int32)
    if len(rows):
        local = nest(trace.track[rows], trace.start[rows], trace.end[rows])
        result[rows] = np.where(local >= 0, rows[local], -1)
    return result


def nest(track: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Each event starts from the one before it, and jumps outward until it meets one that is still open."""
    # Judged at the middle, because rounded times let an event outlast the one that holds it.
    middle = (start + end) // 2
    parent = np.arange(-1, len(track) - 1, dtype=np.int32)
    parent[1:][track[1:] != track[:-1]] = -1
    open_ = np.flatnonzero(parent >= 0)
    for _ in range(MAX_DEPTH):
        open_ = open_[end[parent[open_]] <= middle[open_]]
        if not len(open_):
            return parent
        parent[open_] = parent[parent[open_]]
        open_ = open_[parent[open_] >= 0]
    raise ProfkitError(f"Its events nest over {MAX_DEPTH:,} deep.", "Capture it again without Python stacks.")


def nearest(parent: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """For each row, itself if it is marked, or else the innermost marked row that holds it; -1 for none."""
    found = np.where(marked, np.arange(len(parent), dtype=np.int32), parent)
    open_ = np.flatnonzero((found >= 0) & ~marked)
    while len(open_ := open_[~marked[found[open_]]]):
        found[open_] = found[found[open_]]
        open_ = open_[found[open_] >= 0]
    return found


def above(parent: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """As `nearest`, without the row itself."""
    return pick(nearest(parent, marked), parent, -1)


def pick(values: np.ndarray, rows: np.ndarray, otherwise: int) -> np.ndarray:
    """`values[rows]`, where a row of -1 gives `otherwise`."""
    return np.where(rows >= 0, values[rows], otherwise)


def depths(parent: np.ndarray) -> np.ndarray:
    depth, at = (parent >= 0).astype(np.int64), parent.copy()
    while len(open_ := np.flatnonzero(at >= 0)):
        depth[open_] += depth[at[open_]]
        at[open_] = at[at[open_]]
    return depth
