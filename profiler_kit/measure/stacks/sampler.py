"""Sample the stacks of a process that takes steps, and of some of its workers, for as long as it is timed."""

import linecache
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from profiler_kit.analysis.lines import summed
from profiler_kit.core import messages as m
from profiler_kit.core.edits import Edits
from profiler_kit.core.lines import PhaseSpans, SampledLines
from profiler_kit.core.source import with_source
from profiler_kit.measure.stacks import py_spy
from profiler_kit.measure.stacks.line_times import LineTimes
from profiler_kit.measure.workers import host

RATE, FRUGAL_RATE, LEAST_RATE = 100, 25, 10
"""Samples a second. Each takes about 0.5 ms of a core, which a training that uses every core has to give up."""

WINDOW_S = 30
"""py-spy writes its samples only as it ends, so it is started anew this often."""

MOST_WORKERS = 4
"""A loader's workers all run the same code, so a few stand for all."""

MOST_UNMATCHED = 20
POLL_S, RETRY_POLLS = 0.1, 10


def rate_for(started: m.Started) -> int:
    used = started.cores_used or started.settings.threads or 1
    busy = (used + (started.facts.loader.num_workers or 0)) * started.world_size
    return RATE if busy + 0.5 < host.logical_cores() else FRUGAL_RATE


class StackSampler(threading.Thread):
    def __init__(self, pid: int, rate: int, edits: Edits | None = None) -> None:
        super().__init__(daemon=True)
        self._edits = edits
        self._pid, self._rate, self._folder = pid, max(LEAST_RATE, rate), ""
        self._times, self._lock, self._is_over = LineTimes(), threading.Lock(), threading.Event()
        self.has_started = threading.Event()
        """Set once py-spy's own start can no longer slow a step."""

        self._blocks: deque[PhaseSpans] = deque()
        self._unmatched: list[tuple[int, py_spy.SampleWindow, list[py_spy.SampleWindow]]] = []
        """The windows whose steps have yet to be reported, each after the time at which it ended."""

        self.failure: str | None = None
        with suppress(psutil.Error):
            self._folder = psutil.Process(pid).cwd()
        linecache.checkcache()
        self.start()

    def add(self, spans: PhaseSpans | None) -> None:
        if spans and spans.rows and not self.failure:
            self._blocks.append(spans)

    def stop(self) -> None:
        self._is_over.set()

    def finish(self) -> None:
        self.stop()
        self.join()
        self._match(is_last=True)

    def lines(self, wanted: Callable[[range], bool] = bool) -> SampledLines | None:
        """Of the windows that have ended, and of the stretches of steps that are `wanted`."""
        with self._lock:
            steps, samples, lines = self._times.lines(wanted)
        if not lines:
            return None
        found = SampledLines(steps=steps, samples=samples, lines=summed(lines), folder=self._folder, edits=self._edits)
        return with_source(found, found.lines)

    def run(self) -> None:
        try:
            windows = 0
            while self._sample_a_window(windows):
                self._rate, windows = min(self._rate, FRUGAL_RATE), windows + 1
        except Exception as error:  # No fault of ours may end a training run.
            self.failure = str(error) or type(error).__name__
            self._blocks.clear()
        finally:
            self.has_started.set()

    def _sample_a_window(self, number: int) -> bool:
        """Whether there is more to sample."""
        loop, ends_at = py_spy.PySpy(self._pid, self._rate, 2 * WINDOW_S), time.monotonic() + WINDOW_S
        running: dict[int, py_spy.PySpy] = {}
        ended: list[py_spy.PySpy] = []
        try:
            for poll in count():
                if loop.has_ended or time.monotonic() > ends_at:
                    break
                workers = _spread(_workers(self._pid), number)
                # A worker that is still starting may not be readable yet, so it is tried again.
                again = [pid for pid, each in running.items() if not poll % RETRY_POLLS and each.has_ended]
                ended += [running.pop(pid) for pid in list(running) if pid not in workers or pid in again]
                for pid in (pid for pid in workers if pid not in running):
                    running[pid] = py_spy.PySpy(pid, max(LEAST_RATE, self._rate // len(workers)), 2 * WINDOW_S)
                for each in () if self.has_started.is_set() else (loop, *running.values()):
                    each.wait_for_start()
                self.has_started.set()
                for each in ended:
                    each.stop()
                self._match()
                if self._is_over.wait(POLL_S):
                    break
        finally:
            goes_on = not (loop.has_ended or self._is_over.is_set())
            for each in (loop, *running.values(), *ended):
                each.stop()
        children = []
        for each in (*running.values(), *ended):
            with suppress(py_spy.CannotSample):  # It may have ended at once.
                children.append(each.read())
        try:
            self._unmatched.append((time.perf_counter_ns(), loop.read(), children))
        except py_spy.CannotSample:
            if _is_alive(self._pid):
                raise
        del self._unmatched[MOST_UNMATCHED // 2 : -MOST_UNMATCHED // 2]
        return goes_on

    def _match(self, *, is_last: bool = False) -> None:
        blocks = self._blocks
        while self._unmatched and blocks and (is_last or blocks[-1].end_ns > self._unmatched[0][0]):
            ended_ns, loop, children = self._unmatched.pop(0)
            with self._lock:
                self._times.add(list(blocks), loop, children)
            while blocks and blocks[0].end_ns < ended_ns:
                blocks.popleft()


def _workers(pid: int) -> list[int]:
    """The processes that `multiprocessing` has forked or spawned from this one, the oldest first."""
    found = []
    with suppress(OSError):
        own = Path(f"/proc/{pid}/cmdline").read_bytes()
        # psutil would read every process of the machine.
        for child in (
            int(x) for file in Path(f"/proc/{pid}/task").glob("*/children") for x in file.read_text().split()
        ):
            command = Path(f"/proc/{child}/cmdline").read_bytes()
            if command == own or b"multiprocessing.spawn" in command:
                found.append(child)
            elif b"multiprocessing.forkserver" in command:
                found += _workers(child)
    return sorted(found)


def _spread(pids: list[int], turn: int) -> list[int]:
    """Some from each end of the list, since the first may be one loader's and the last another's."""
    stride = -(-len(pids) // MOST_WORKERS) or 1
    return pids[turn % stride :: stride]


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).cmdline())
    return False
