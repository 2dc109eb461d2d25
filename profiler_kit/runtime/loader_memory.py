"""The memory of a loader's worker processes. Only Linux tells which pages a process shares."""

import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler_kit.core.measurement import WorkersMemory

FREE_S, SHARE = 0.02, 0.005
"""The kernel walks every page for a reading. So all readings together get this time, and this share of the run."""


class LoaderMemory:
    def __init__(self) -> None:
        self.step: Callable[[], int] = lambda: 0
        """Gives the number of the step under way."""

        self._first_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each worker, the step at which it started."""

        self._since, self._spent_s = time.monotonic(), 0.0
        self.peak_bytes: int | None = None

    def follow(self, iterator: object) -> None:
        """Call it with each epoch's iterator. Those of torch and Paddle list their workers."""
        for worker in getattr(iterator, "_workers", ()):
            self._first_steps.setdefault(worker, self.step())

    def read(self) -> WorkersMemory | None:
        """None if there is no worker, or if no reading is due."""
        if not self._first_steps or self._spent_s > FREE_S + SHARE * (time.monotonic() - self._since):
            return None
        started = time.thread_time()
        workers = [(pages, first) for each, first in list(self._first_steps.items()) if (pages := _pages(each.pid))]
        own = _pages("self")
        self._spent_s += time.thread_time() - started
        if not (workers and own):
            return None
        # Pages of files, such as libraries and mapped datasets, are left out: the kernel can drop them.
        private = sum(pages["Private_Dirty"] for pages, _ in workers)
        # Workers also share pages with each other that this process has since written to, and so has copied.
        together = own.get("Pss_Anon", 0) + sum(pages.get("Pss_Anon", 0) for pages, _ in workers)
        self.peak_bytes = max(self.peak_bytes or 0, private, together - own["Anonymous"])
        return WorkersMemory(self.step() - max(first for _, first in workers), private)


def _pages(pid: int | str) -> dict[str, int]:
    """The bytes of each kind of page. Empty for a process that has ended."""
    try:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:
        return {}
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
