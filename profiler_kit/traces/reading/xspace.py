"""Read XSpace, the format of TensorFlow's and JAX's profilers, as the Chrome events that it stands for."""

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError
from msgspec import Raw, json

from profiler_kit.traces.reading.builder import Builder
from profiler_kit.traces.reading.events import Args, Event, NotATrace
from profiler_kit.traces.reading.xplane import xspace_class

MAX_BYTES = 1 << 30
"""The format can only be parsed whole."""


def read_xspace(blocks: Iterator[bytes], builder: Builder) -> None:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > MAX_BYTES:
            raise NotATrace("it is an XSpace of over 1 GB", "Trace fewer steps.")
    space = xspace_class()()
    try:
        space.ParseFromString(bytes(data))
    except DecodeError:
        raise NotATrace("it is a damaged or cut-off XSpace", "Copy or capture it again.") from None
    builder.damage += [f"The profiler said: {_text(text)}" for text in (*space.errors, *space.warnings)]
    origin_ns = min((line.timestamp_ns for plane in space.planes for line in plane.lines if line.events), default=0)
    for plane in space.planes:
        place = _text(plane.name)
        metadata = {entry.key: entry.value for entry in plane.event_metadata}
        words = {entry.key: _text(entry.value.name) for entry in plane.stat_metadata}
        builder.add([Event("M", name="process_name", pid=place, args=Args(name=place))])
        for number, line in enumerate(plane.lines):
            events = [Event("M", name="thread_name", pid=place, tid=number, args=Args(name=_text(line.name)))]
            for event in line.events:
                if (about := metadata.get(event.metadata_id)) is None:
                    builder.dropped += 1
                    continue
                stats = {words.get(stat.metadata_id): _value(stat, words) for stat in (*about.stats, *event.stats)}
                category, name, args = _meaning(_text(about.name), stats, on_device="/device:" in place)
                ts = (line.timestamp_ns - origin_ns) / 1e3 + event.offset_ps / 1e6
                events.append(Event("X", category, name, place, number, ts, event.duration_ps / 1e6, args))
            builder.add(events)


def _meaning(name: str, stats: dict[str | None, Any], *, on_device: bool) -> tuple[str, str, Args]:
    args = Args()
    if isinstance(correlation := stats.get("correlation_id"), int):
        args.correlation = correlation
    if on_device:
        return "", name, args
    if "correlation_id" in stats:
        return "runtime", name, args
    if "hlo_op" in stats:
        return "cpu_op", re.sub(r"\.\d+", "", name), args
    args.step = stats.get("step_num")
    if isinstance(shapes := stats.get("Input Dims"), str):  # A trace that profkit converted.
        args.shapes = Raw(shapes.encode())
    elif stats.get("shape") not in (None, "()"):
        args.shapes = Raw(json.encode(stats["shape"])[1:-1])
    scope, colon, kind = name.rpartition(":")
    if "category" not in stats and colon and kind.isidentifier() and not scope.endswith(":"):
        args.scope, name = name, kind
    return str(stats.get("category", "")), name, args


def _value(stat: Any, words: dict[int, str]) -> Any:
    if not (fields := stat.ListFields()):
        return None
    field, value = fields[-1]
    if field.name == "ref_value":
        return words.get(value)
    return _text(value) if isinstance(value, bytes) else value


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
