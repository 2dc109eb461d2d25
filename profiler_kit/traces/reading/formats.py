"""Name a file that is no trace that profkit reads."""

import re
from pathlib import Path

_USE_NSYS = "Open it in Nsight Systems, or trace the script with `profkit watch`."

# What it is, how its content starts, how its name ends, and what to do with it.
_FORMATS = (
    ("an Nsight Systems report", rb"NVIDIA Tegra Profiler Report", (".nsys-rep", ".qdrep", ".qdstrm"), _USE_NSYS),
    ("an Nsight Systems export", rb'\s*\{.{0,2000}?"(CudaEvent|NvtxEvent|TraceProcessEvent)"', (), _USE_NSYS),
    ("an Nsight Compute report", rb"NVR\0", (".ncu-rep",), "Open it in Nsight Compute."),
    (
        "an SQLite database, such as an export of Nsight Systems or rocprof",
        rb"SQLite format 3\0",
        (),
        "Open it in the tool that wrote it, or trace the script with `profkit watch`.",
    ),
    (
        "a memory snapshot of torch's",
        rb'\x80[\x02-\x05].{0,64}?segments|\s*\{\s*"(segments|device_traces)"',
        (),
        "Open it at pytorch.org/memory_viz, or use `profkit memory`.",
    ),
    ("a pickle", rb"\x80[\x02-\x05]", (), None),
    ("a zip archive or a torch checkpoint", rb"PK\x03\x04", (), "If it holds a trace, unpack it first."),
    ("a TensorBoard event file", rb".{0,64}?brain\.Event:", (), "Give the folder that holds it."),
    (
        "a Perfetto protobuf trace",
        None,
        (".pftrace", ".perfetto-trace"),
        "Convert it with Perfetto's `traceconv json`.",
    ),
)


def other_format(start: bytes, path: Path) -> tuple[str, str | None] | None:
    """What a file with these first bytes is, and any advice."""
    for name, pattern, endings, hint in _FORMATS:
        if (pattern and re.match(pattern, start, re.DOTALL)) or path.name.removesuffix(".gz").endswith(endings):
            return name, hint
    return None
