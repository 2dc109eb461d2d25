"""Read the Chrome traces that torch.profiler writes."""

import gzip
from pathlib import Path
from typing import Any

import msgspec

from profiler_kit.errors import ProfkitError

DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: dict[str, Any] = {}


class _Trace(msgspec.Struct):
    traceEvents: list[Event]


def read_slices(path: Path) -> list[Event]:
    """The events that have a duration, parents before their children."""
    try:
        text = gzip.decompress(path.read_bytes()).decode(errors="replace")
        events = msgspec.json.decode(text, type=_Trace).traceEvents
    except (OSError, EOFError, msgspec.DecodeError) as error:
        raise ProfkitError(f"Cannot read the trace {path}: {error}.") from None
    slices = [event for event in events if event.ph == "X" and event.cat != "Trace"]
    return sorted(slices, key=lambda event: (event.ts, -event.dur))
