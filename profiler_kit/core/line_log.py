"""Which line each thread was running during a trace. The trace's header holds it, under `profkit`."""

from typing import Annotated

from msgspec import Meta, Struct

NO_LINE = -1
Count = Annotated[int, Meta(ge=NO_LINE, lt=1 << 62)]


class ThreadLines(Struct):
    """A thread's changes of line, in order. Each list has an entry for every change."""

    tid: int
    at_ns: list[Count] = []
    """Since `LineLog.start_ns`."""

    sequence: list[Count] = []
    """The number that autograd was to give the thread's next node."""

    place: list[Count] = []
    """An index into `LineLog.places`, or `NO_LINE`."""


class LineLog(Struct):
    start_ns: Count
    """Unix time, which the profiler uses too."""

    places: list[tuple[str, int, str]]
    """File, line and function. The texts are percent-encoded, since the profiler rewrites backslashes."""

    threads: list[ThreadLines]
