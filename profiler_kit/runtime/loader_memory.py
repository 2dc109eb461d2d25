"""The memory of a loader's worker processes. Only Linux tells which pages a process shares."""

import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler_kit.core.measurement import WorkersMemory

EARLY_SHARE, SHARE = 0.02, 0.005
"""The kernel walks every page for a reading. So readings get this share of the time: at first, and in the long run."""

SPACING = 1 / 8
"""Of the time so far. Even a short run then has enough readings to show growth."""


class LoaderMemory:
    def __init__(self) -> None:
        self.step: Callable[[], int] = lambda: 0
        """Gives the number of the step under way."""

        self._first_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each worker, the step at which it started."""

        self._since = self._due_at = 0.0
        self._readings = self._shared_bytes = 0
        self.peak_bytes: int | None = None

    def follow(self, iterator: object) -> None:
        """Call it with each epoch's iterator. Those of torch and Paddle list their workers."""
        for worker in getattr(iterator, "_workers", ()):
            self._first_steps.setdefault(worker, self.step())

    def read(self) -> WorkersMemory | None:
        """None if there is no worker, or if no reading is due."""
        if not self._first_steps or (now := time.monotonic()) < self._due_at:
            return None
        started, self._since = time.thread_time(), self._since or now
        workers = [(pages, first) for each, first in list(self._first_steps.items()) if (pages := _pages(each.pid))]
        if not workers:
            return None
        # Pages of files, such as libraries and mapped datasets, are left out: the kernel can drop them.
        private = sum(pages["Private_Dirty"] for pages, _ in workers)
        # Forked workers share with each other the pages that this process has since copied. That hardly changes.
        if len(workers) > 1 and self._readings % 8 == 0 and (own := _pages("self")):
            together = sum(pages.get("Pss_Anon", 0) for pages in (own, *(pages for pages, _ in workers)))
            self._shared_bytes = max(0, together - own["Anonymous"] - private)
        self.peak_bytes = max(self.peak_bytes or 0, private + self._shared_bytes)
        cost_s, self._readings = time.thread_time() - started, self._readings + 1
        self._due_at = now + max(cost_s / EARLY_SHARE, min(cost_s / SHARE, SPACING * (now - self._since)))
        return WorkersMemory(self.step() - max(first for _, first in workers), private)


def _pages(pid: int | str) -> dict[str, int]:
    """The bytes of each kind of page. Empty for a process that has ended."""
    try:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:
        return {}
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
