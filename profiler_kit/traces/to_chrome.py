"""Write a trace as Chrome JSON. TensorFlow's profiler no longer does, and its converter drops events past a cap."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from profiler_kit.traces.columns import Role, TraceColumns

_CATEGORIES = {
    Role.STEP: "user_annotation",
    Role.PYTHON: "python_function",
    Role.RANGE: "user_annotation",
    Role.OPERATOR: "cpu_op",
    Role.RUNTIME: "cuda_runtime",
    Role.DEVICE_RANGE: "gpu_user_annotation",
    Role.KERNEL: "kernel",
    Role.COPY: "gpu_memcpy",
    Role.SET: "gpu_memset",
}


def write_chrome(trace: TraceColumns, path: Path, header: dict[str, Any]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    # What was lost on the way here must not look whole to the next reader.
    document = (
        header
        | {
            "profkitDamage": trace.damage
            + ([f"{trace.dropped:,} event(s) were dropped earlier."] if trace.dropped else [])
        }
        | {"traceEvents": list(_events(trace))}
    )
    partial.write_bytes(gzip.compress(msgspec.json.encode(document), 3))
    partial.replace(path)


def _events(trace: TraceColumns) -> Iterator[dict[str, Any]]:
    pids: dict[str, int] = {}
    places = []
    for tid, track in enumerate(trace.tracks):
        places.append({"pid": pids.setdefault(track.pid, len(pids)), "tid": tid})
        yield {"ph": "M", "name": "process_name", **places[-1], "args": {"name": track.process_name}}
        yield {"ph": "M", "name": "thread_name", **places[-1], "args": {"name": track.thread_name}}
    columns = (
        trace.start,
        trace.end,
        trace.role,
        trace.name,
        trace.track,
        trace.scope,
        trace.shapes,
        trace.correlation,
    )
    for start, end, role, name, at, scope, shapes, correlation in zip(*(c.tolist() for c in columns), strict=True):
        args = {"long_name": trace.scopes[scope]} if scope else {}
        args |= {"Input Dims": trace.shape_texts[shapes]} if shapes else {}
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        linked = {"correlation": int(correlation)} if correlation >= 0 else {}
        yield {
            "ph": "X",
            "cat": _CATEGORIES[role],
            "name": trace.names[name],
            **places[at],
            **times,
            "args": args | linked,
        }
