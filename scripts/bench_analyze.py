"""`profkit analyze` beside HolisticTraceAnalysis, as whole processes, on a trace repeated to 50 MB and 500 MB."""

import argparse
import gzip
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench_common import PROFKIT, print_machine, whole_process

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""
IDS = ("correlation", "External id", "Sequence number", "Ev Idx")


def repeat(trace: dict[str, Any], path: Path, size: float) -> None:
    """As if the job had run for longer: each copy gets later times, and ids and steps of its own."""
    events = [event for event in trace["traceEvents"] if event["ph"] != "M"]
    span = max(event["ts"] + event.get("dur", 0) for event in events) - min(event["ts"] for event in events)

    def shifted(event: dict[str, Any], copy: int) -> dict[str, Any]:
        ids = {key: value + copy * 10**6 for key, value in event.get("args", {}).items() if key in IDS}
        moved = event | {"ts": round(event["ts"] + copy * span, 3)} | ({"args": event["args"] | ids} if ids else {})
        if event["name"].startswith("ProfilerStep#"):
            moved["name"] = f"ProfilerStep#{int(event['name'].partition('#')[2]) + copy * 100}"
        return moved | ({"id": event["id"] + copy * 10**6} if "id" in event else {})

    with path.open("w") as file:
        header = trace | {"traceEvents": None}
        before, _, after = json.dumps(header).partition('"traceEvents": null')
        file.write(before + '"traceEvents": ' + json.dumps([e for e in trace["traceEvents"] if e["ph"] == "M"])[:-1])
        copy = 0
        while file.tell() * (1 + 0.5 / max(copy, 1)) < size:
            file.writelines(f",\n{json.dumps(shifted(event, copy))}" for event in events)
            copy += 1
        file.write("]" + after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a gzipped Kineto trace of a GPU job, of 10 MB or so unpacked")
    parser.add_argument("hta_python", help="a Python that has `pip install HolisticTraceAnalysis`")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    trace, ours = json.loads(gzip.decompress(options.trace.read_bytes())), []
    for size in (50e6, 500e6):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rank0.json")
            repeat(trace, path, size)
            commands = ([PROFKIT, "analyze", str(path)], [options.hta_python, "-c", HTA, folder])
            runs = [[whole_process(command) for command in commands] for _ in range(options.repeats)]
            (seconds, peak), (their_seconds, their_peak) = (
                map(statistics.median, zip(*side, strict=True)) for side in zip(*runs, strict=True)
            )
            ours.append((path.stat().st_size, seconds))
        print(
            f"{ours[-1][0] / 1e6:.0f} MB: {their_seconds / seconds:.1f}x faster "
            f"({seconds:.2f} s, {their_seconds:.1f} s), "
            f"{peak / their_peak:.0%} of the memory ({peak / 1e6:.0f} MB, {their_peak / 1e6:.0f} MB)",
            flush=True,
        )
    print(f"{ours[1][0] / ours[0][0]:.1f}x the input takes {ours[1][1] / ours[0][1]:.1f}x as long")


if __name__ == "__main__":
    main()
