"""Time Python's garbage collections."""

import gc
import os
from collections import deque
from functools import partial
from time import perf_counter_ns

from profiler_kit.core.wall_time import COLLECTIONS, EXPLICIT_COLLECTIONS, RareCost

ENTRIES = 4
"""For each collection: two as it starts, and two as it stops."""

MOST_UNREAD = 10_000


class CollectionTimer:
    def __init__(self) -> None:
        self._log: deque[tuple[int, tuple[int, ...]]] = deque(maxlen=ENTRIES * MOST_UNREAD)
        self._totals = {COLLECTIONS: (0, 0), EXPLICIT_COLLECTIONS: (0, 0)}
        # The callback must run no Python. A signal that came during the collection would be handled there, and the
        # collector discards what a callback raises, so Ctrl-C would be lost. `min` calls its key for both arguments.
        entries = zip(iter(perf_counter_ns, None), iter(gc.get_count, None), strict=False)
        self._callback = partial(min, key=partial(next, map(bool, map(self._log.append, entries))))

    def start(self) -> None:
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)
            os.register_at_fork(after_in_child=self.stop)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def costs(self) -> list[RareCost]:
        threshold = gc.get_threshold()[0] if gc.isenabled() else 0
        for _ in range(len(self._log) // ENTRIES):
            (started_ns, counts), *_, (stopped_ns, _) = (self._log.popleft() for _ in range(ENTRIES))
            # Python collects by itself only once there are more new objects than its threshold.
            name = COLLECTIONS if 0 < threshold <= counts[0] else EXPLICIT_COLLECTIONS
            count, ns = self._totals[name]
            self._totals[name] = count + 1, ns + stopped_ns - started_ns
        return [RareCost(name, count, ns / 1e9) for name, (count, ns) in self._totals.items() if count]
