"""The lines of the user's code that take a step's time, and how they are told from a library's."""

import ctypes
import functools
import os
import re
import sys

from msgspec import Struct

from profiler_kit.core.edits import Edits

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(r".*(?:-packages|/lib(?:64)?/python3\.\d+t?)/")
_GENERATED = re.compile(r"<(?:frozen|profkit|eval_with_key)|.*/(?:c[a-z0-9]{51}|__autograph_generated_file\w*)\.py$")
_PR_SET_PTRACER = 0x59616D61


class Line(Struct, frozen=True, kw_only=True):
    """The time of one line in one phase."""

    file: str
    """Relative to the working folder, where it lies below it. A library's starts with its package."""

    line: int
    source: str = ""
    function: str
    calls: str | None = None
    """The library function beneath it that took most of that time."""

    phase: str
    ms_per_step: float
    share: float = 0.0
    """Of the step, from 0 to 1."""

    samples: int | None = None
    """How many stack samples its time rests on. None where it is from a trace."""

    @property
    def place(self) -> str:
        return place(self.file, self.line)


class SampledLines(Struct, frozen=True, kw_only=True):
    """What the stack samples of a config's timed steps showed."""

    steps: float
    samples: int
    lines: list[Line]
    folder: str = ""
    """The script's working folder."""

    source: dict[str, dict[int, str]] = {}
    """For each file, the text around those lines, by line number."""

    long_trials: "SampledLines | None" = None
    """The same for all the steps of the trials that ran on."""

    edits: Edits | None = None
    """Set where a patched copy ran. The line numbers and the text are then that copy's."""


class LineChange(Struct, frozen=True, kw_only=True):
    """A line whose time differs between a baseline and a config, in milliseconds for one baseline batch."""

    file: str
    line: int
    source: str
    before_ms: float
    after_ms: float

    @property
    def ms(self) -> float:
        return self.after_ms - self.before_ms


class PhaseSpans(Struct, frozen=True):
    """When a block's steps were in which phase, so that stack samples can be matched to them."""

    thread: int
    phases: list[str]
    rows: bytes
    """Four 64-bit integers for each span: its start and end in `perf_counter_ns`, its phase and its step."""

    loop_lines: list[tuple[str, int]]
    """The files and lines that stay on the stack from step to step, such as that of `trainer.fit(...)`."""

    @property
    def end_ns(self) -> int:
        return memoryview(self.rows).cast("q")[-3]

    @property
    def steps(self) -> list[int]:
        return list(dict.fromkeys(memoryview(self.rows).cast("q")[3::4]))

    def first_step_past(self, moment_ns: int) -> int:
        rows = memoryview(self.rows).cast("q")
        return next(step for end_ns, step in zip(rows[1::4], rows[3::4], strict=True) if end_ns > moment_ns)


class Slowdown(Struct, frozen=True, kw_only=True):
    """A lasting rise in a watched loop's step time."""

    step: int
    before_ms: float
    after_ms: float
    phase: str
    line: LineChange | None = None


class Stall(Struct, frozen=True, kw_only=True):
    """A time in which a watched loop took no step."""

    after_step: int
    is_exact: bool = False
    """Else a second's worth of steps may have come after that one, which the script had yet to report."""

    seconds: float
    where: str
    """A sentence for each process."""

    file: str | None = None
    line: int | None = None


@functools.cache
def is_users(file: str) -> bool:
    return not (file.startswith(OURS) or _LIBRARY.match(file) or _GENERATED.match(file))


def short_path(file: str, folder: str) -> str:
    """A file's name in a result, given the script's working folder."""
    if library := _LIBRARY.match(file):
        return file[library.end() :]
    return os.path.normpath(file).removeprefix(os.path.join(folder, "")) if folder else file


def place(file: str, line: int) -> str:
    return f"{os.path.basename(file) if os.path.isabs(file) else file}:{line}"


def allow_sampling(profkit_pid: int) -> None:
    """Let profkit's children read the stacks of this process and its forks. Yama, as on Ubuntu, lets only ancestors."""
    if sys.platform == "linux":
        allow = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PTRACER, ctypes.c_ulong(profkit_pid), 0, 0, 0)
        allow()
        os.register_at_fork(after_in_child=allow)
