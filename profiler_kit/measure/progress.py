"""Keep a run stored while it is measured, at a cost that stays in proportion to the measuring."""

import time
from collections.abc import Callable

CHEAP_S = 0.05
SHARE = 0.02


class Progress:
    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._due_at = 0.0

    def keep(self, update: Callable[[], None] = lambda: None) -> None:
        """Each save writes the whole run, so a large run is saved less often than after every sitting."""
        if (started := time.monotonic()) < self._due_at:
            return
        computing = time.process_time()
        update()
        self._save()
        if (cost_s := time.process_time() - computing) > CHEAP_S:
            self._due_at = started + cost_s / SHARE
