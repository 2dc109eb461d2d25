"""Run py-spy, which reads another process's Python stacks without pausing it or adding code to it.

A sampling thread inside the script would never see a call that holds the GIL, such as `json.loads`. A timer's signal
would blame the next line, and interrupt the script's system calls.
"""

import functools
import importlib.metadata
import select
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from msgspec import DecodeError, Struct, json

from profiler_kit.analysis.stacks import Frame

ANSWER_S = 5.0
_READING = ("--nonblocking", "--full-filenames")


class CannotSample(Exception):
    pass


class StackSample(NamedTuple):
    at_ns: int
    """Since py-spy started."""

    stack: tuple[Frame, ...]


class SampleWindow(NamedTuple):
    """What one run of py-spy saw of one process."""

    started_ns: int
    """On `perf_counter_ns`. py-spy's own clock starts a few milliseconds later."""

    rate: int
    threads: dict[int, list[StackSample]]
    """Each thread's stack whenever it had changed. The last is empty."""


class _Position(Struct):
    filename: str
    line: int


class _SpyEvent(Struct, gc=False):
    args: _Position
    name: str
    ph: str
    tid: int
    ts: int


class _DumpedFrame(_Position):
    name: str


class _DumpedThread(Struct):
    os_thread_id: int | None
    frames: list[_DumpedFrame]


class PySpy:
    """One run of py-spy. It ends by itself after about `seconds`, so it never outlives profkit for long."""

    def __init__(self, pid: int, rate: int, seconds: int) -> None:
        self._rate, self._output = rate, tempfile.TemporaryFile()  # noqa: SIM115
        options = ["--rate", str(rate), "--duration", str(seconds), "--output", f"/dev/fd/{self._output.fileno()}"]
        program, self._started_ns = _program(), time.perf_counter_ns()
        self._process = subprocess.Popen(
            [program, "record", "--pid", str(pid), "--idle", "--format", "chrometrace", *_READING, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._output.fileno()],
            start_new_session=True,  # The terminal's signals are the script's.
        )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait_for_start(self) -> None:
        """It prints a line once it has read the interpreter's symbols, which takes a core for about 20 ms."""
        assert self._process.stdout
        select.select([self._process.stdout], [], [], ANSWER_S)

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def read(self) -> SampleWindow:
        """Once it has ended, or was told to stop."""
        with self._output, self._process:
            try:
                complaint = self._process.communicate(timeout=ANSWER_S)[1]
            except subprocess.TimeoutExpired:
                self._process.kill()
                raise CannotSample("py-spy did not end") from None
            self._output.seek(0)
            if self._process.returncode > 0:
                raise CannotSample(
                    complaint.decode(errors="replace").strip().partition("\n")[0].removeprefix("Error: ")
                )
            return SampleWindow(self._started_ns, self._rate, _threads(self._output.read()))


def dump(pid: int) -> dict[int | None, list[Frame]]:
    """Each thread's stack now, by its native id. Empty for a process that is no Python, or that cannot be read."""
    command = [_program(), "dump", "--pid", str(pid), "--json", *_READING]
    with suppress(subprocess.TimeoutExpired, DecodeError, OSError):
        output = subprocess.run(command, capture_output=True, timeout=ANSWER_S, start_new_session=True).stdout
        return {
            thread.os_thread_id: [Frame(each.filename, each.line, each.name) for each in reversed(thread.frames)]
            for thread in json.decode(output, type=list[_DumpedThread])
        }
    return {}


def _threads(trace: bytes) -> dict[int, list[StackSample]]:
    """A Chrome trace has an event for each frame that begins or ends."""
    stacks, samples = defaultdict[int, list[Frame]](list), defaultdict[int, list[StackSample]](list)
    events = json.decode(trace or b"[]", type=list[_SpyEvent])
    for (thread, at_us), together in groupby(events, lambda event: (event.tid, event.ts)):
        stack = stacks[thread]
        for event in together:
            if event.ph == "B":
                stack.append(Frame(event.args.filename, event.args.line, event.name))
            else:
                stack.pop()
        samples[thread].append(StackSample(1000 * at_us, tuple(stack)))
    return samples


@functools.cache
def _program() -> str:
    """The package's own, whether or not its folder is on the PATH."""
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("py-spy") or ():
            if file.name == "py-spy":
                return str(file.locate())
    return "py-spy"
