"""What the machine did during a block of steps: CPU time, other work, memory and the GPU driver's readings."""

import ctypes
import os
import re
import resource
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from profiler_kit.core import allocators
from profiler_kit.core.errors import OutOfMemory, over_the_limit
from profiler_kit.core.measurement import Block, Memory
from profiler_kit.core.nvml import Card
from profiler_kit.runtime.device import Device

ONE_THREAD = 0.98
"""The share of a process's CPU time that makes it single-threaded."""


class Telemetry:
    def __init__(self, device: Device, limit_bytes: int | None = None) -> None:
        self._device, self._limit_bytes = device, limit_bytes
        self._card = Card.find(device.gpu_ids)
        self._process = psutil.Process()
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
        self._schedule: int | None = None
        self._waited_from: float | None = None
        self._earlier: tuple[int | None, int | None] = None, None

    def count_waits(self) -> None:
        """Start to measure the wait for a core, of a step that runs on the CPU in one process. Only Linux tells it."""
        with suppress(OSError):
            if not self._process.children():
                self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
                weakref.finalize(self, os.close, self._schedule).atexit = False

    def start(self, *, energy: bool) -> None:
        self._energy_j = self._card.energy_j() if energy and self._card else None
        self._started, self._usage = self._times(), resource.getrusage(resource.RUSAGE_SELF)

    def start_timed_steps(self) -> None:
        self._waited_from = self._waited_ms()

    def block(self) -> Block:
        """A block with the machine's readings, and without its steps' times."""
        waited_to, usage = self._waited_ms(), resource.getrusage(resource.RUSAGE_SELF)
        wall_s, own_s, thread_s, busy_s = (now - then for now, then in zip(self._times(), self._started, strict=True))
        block = Block(
            phase_ms={},
            ended_at=time.time(),
            wall_s=round(wall_s, 6),
            cpu_s=round(own_s, 6),
            system_s=round(usage.ru_stime - self._usage.ru_stime, 6),
            page_faults=usage.ru_minflt - self._usage.ru_minflt,
            other_cpu_s=round(busy_s - own_s, 6),
            rss_bytes=self._process.memory_info().rss,
            gpu=self._card.sample() if self._card else None,
        )
        # Threads of its own compete for cores too, and that wait is the config's cost.
        if self._waited_from is not None and waited_to is not None and thread_s >= ONE_THREAD * own_s:
            block.waited_ms = round(waited_to - self._waited_from, 3)
        if self._energy_j is not None and block.gpu and block.gpu.energy_j is not None:
            block.energy_j = block.gpu.energy_j - self._energy_j
        return block

    def memory(self) -> Memory:
        rss, limit = _peak_rss_bytes(), self._limit_bytes
        peaks = zip(self._device.peak_memory(), self._earlier, strict=True)
        allocated, reserved = (now and max(now, earlier or 0) for now, earlier in peaks)
        if limit and (taken := (reserved or allocated or 0) if self._device.is_gpu else rss) > limit:
            raise OutOfMemory(over_the_limit(taken, limit))
        return Memory(rss_bytes=rss, allocated_bytes=allocated, reserved_bytes=reserved)

    def off_the_peak(self, work: Callable[[], bool]) -> bool:
        """Run work of profkit's own, and leave its tensors out of the peak memory."""
        before = self.memory()
        outcome = work()
        self._earlier = before.allocated_bytes, before.reserved_bytes
        self._device.reset_peak_memory()
        return outcome

    def live_bytes(self) -> int:
        """The bytes in use. The resident size is the last resort: it also holds what an allocator keeps for later."""
        if self._device.allocated_bytes:
            return self._device.allocated_bytes()
        if mallinfo := _mallinfo():
            return int((heap := mallinfo()).uordblks + heap.hblkhd)
        return int(self._process.memory_info().rss)

    def reset_memory(self) -> None:
        with suppress(OSError):  # Only Linux can; elsewhere the peak covers the whole process.
            Path("/proc/self/clear_refs").write_text("5")
        self._earlier = None, None
        self._device.reset_peak_memory()

    def _waited_ms(self) -> float | None:
        """How long this thread has waited in the run queue."""
        return None if self._schedule is None else int(os.pread(self._schedule, 64, 0).split()[1]) / 1e6

    def _times(self) -> tuple[float, ...]:
        """The last is all work on the cores that this process may use, with what a hypervisor took from them."""
        busy = sum(
            core.user + core.nice + core.system + getattr(core, "steal", 0.0)
            for index, core in enumerate(psutil.cpu_times(percpu=True))
            if self._cores is None or index in self._cores
        )
        return time.perf_counter(), time.process_time(), time.thread_time(), busy


class _Heap(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


@cache
def _mallinfo() -> Any:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function is None or allocators.in_use() not in (allocators.DEFAULT, allocators.RETAIN):
        return None
    function.restype = _Heap
    return function


def _peak_rss_bytes() -> int:
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
