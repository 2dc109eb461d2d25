"""Convert a trace to XSpace, the only format that TensorBoard's Profile tab draws."""

from typing import Any

import numpy as np

from profiler_kit.traces.columns import Role, TraceColumns
from profiler_kit.traces.reading.xplane import xspace_class

_SHAPES, _CATEGORY = 1, 2
_STATS = {_SHAPES: "Input Dims", _CATEGORY: "category"}
_CATEGORIES = {Role.OPERATOR: "cpu_op", Role.RUNTIME: "runtime", Role.PYTHON: "python_function"}


def to_xspace(trace: TraceColumns, host: str) -> bytes:
    """One plane for the host and one for each GPU, with a line per thread or stream."""
    space = xspace_class()(hostnames=[host])
    planes: dict[str, Any] = {}
    names: dict[str, set[int]] = {}
    place = np.select([trace.is_work, trace.role == Role.DEVICE_RANGE], [1, 2])
    for line_id in np.unique(trace.track * 3 + place).tolist():
        (pid, tid, *_), kind = trace.tracks[line_id // 3], line_id % 3
        name = f"/device:GPU:{pid}" if kind else "/host:CPU"
        if name not in planes:
            # The viewer numbers a GPU by its plane's id.
            planes[name] = space.planes.add(id=int(pid) if kind and pid.isdecimal() else 1000 + len(planes), name=name)
        line = planes[name].lines.add(id=line_id + 1, name=("Thread ", "Stream #", "Ranges on stream ")[kind] + tid)
        rows = np.flatnonzero(trace.track * 3 + place == line_id)
        names.setdefault(name, set()).update(trace.name[rows].tolist())
        columns = (trace.name, trace.start, trace.end, trace.role, trace.shapes)
        for code, start, end, role, shapes in zip(*(column[rows].tolist() for column in columns), strict=True):
            event = line.events.add(metadata_id=code + 1, offset_ps=start * 1000, duration_ps=(end - start) * 1000)
            if not kind:
                event.stats.add(metadata_id=_CATEGORY, str_value=_CATEGORIES.get(role, "user_annotation"))
            if shapes:
                event.stats.add(metadata_id=_SHAPES, str_value=trace.shape_texts[shapes])
    for name, plane in planes.items():
        for code in sorted(names[name]):
            plane.event_metadata.add(key=code + 1, value={"id": code + 1, "name": trace.names[code]})
        for number, key in _STATS.items():
            plane.stat_metadata.add(key=number, value={"id": number, "name": key})
    return bytes(space.SerializeToString())
