"""Convert a Chrome trace to XSpace, the only format that TensorBoard's Profile tab draws."""

from typing import Any

from profiler_kit.traces.chrome import DEVICE_WORK, Event
from profiler_kit.traces.xplane import xspace_class

_SHOWN_ARGS = ("Input Dims", "Input type", "grid", "block", "bytes")


def to_xspace(slices: list[Event], host: str) -> bytes:
    """One plane for the host and one for each GPU, with a line per thread or stream."""
    space = xspace_class()(hostnames=[host])
    planes: dict[str, _Plane] = {}
    for event in slices:
        on_device = event.cat in (*DEVICE_WORK, "gpu_user_annotation")
        name = f"/device:GPU:{event.pid}" if on_device else "/host:CPU"
        if name not in planes:
            # The viewer numbers a GPU by its plane's id.
            number = event.pid if on_device and isinstance(event.pid, int) else 1000 + len(planes)
            planes[name] = _Plane(space.planes.add(id=number, name=name))
        if event.cat == "gpu_user_annotation":
            line = f"Ranges on stream {event.tid}"
        else:
            line = f"Stream #{event.tid}" if on_device else f"Thread {event.tid}"
        planes[name].add(line, event, slices[0].ts)
    return bytes(space.SerializeToString())


class _Plane:
    def __init__(self, message: Any) -> None:
        self._message = message
        self._lines: dict[str, Any] = {}
        self._names: dict[str, int] = {}
        for number, key in enumerate(_SHOWN_ARGS, 1):
            message.stat_metadata.add(key=number, value={"id": number, "name": key})

    def add(self, line: str, event: Event, origin_us: float) -> None:
        if line not in self._lines:
            self._lines[line] = self._message.lines.add(id=len(self._lines) + 1, name=line)
        if event.name not in self._names:
            number = self._names[event.name] = len(self._names) + 1
            self._message.event_metadata.add(key=number, value={"id": number, "name": event.name})
        added = self._lines[line].events.add(
            metadata_id=self._names[event.name],
            offset_ps=round((event.ts - origin_us) * 1e6),
            duration_ps=max(0, round(event.dur * 1e6)),
        )
        for number, key in enumerate(_SHOWN_ARGS, 1):
            if key in event.args:
                added.stats.add(metadata_id=number, str_value=str(event.args[key]))
