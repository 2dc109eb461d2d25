"""This process's CPU use and memory, and what else keeps its cores busy."""

import os
import re
import resource
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True, slots=True)
class Usage:
    wall_s: float
    own_s: float
    thread_s: float
    busy_s: float
    """All work on the cores that this process may use, with what a hypervisor took from them."""

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class Host:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
        self._schedule: int | None = None
        with suppress(OSError):
            self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._schedule).atexit = False

    def waited_ms(self) -> float | None:
        """How long this thread has stood in line for a core."""
        return None if self._schedule is None else int(os.pread(self._schedule, 64, 0).split()[1]) / 1e6

    def has_children(self) -> bool:
        return bool(self._process.children())

    def usage(self) -> Usage:
        busy = sum(
            core.user + core.nice + core.system + getattr(core, "steal", 0.0)
            for index, core in enumerate(psutil.cpu_times(percpu=True))
            if self._cores is None or index in self._cores
        )
        return Usage(time.perf_counter(), time.process_time(), time.thread_time(), busy)

    def rss_bytes(self) -> int:
        return self._process.memory_info().rss

    def peak_rss_bytes(self) -> int:
        with suppress(OSError):
            if found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
                return int(found[1]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def reset_peak_rss(self) -> None:
        with suppress(OSError):  # Only Linux can; elsewhere the peak covers the whole process.
            Path("/proc/self/clear_refs").write_text("5")
