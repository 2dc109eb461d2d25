"""Does `profkit watch` name the line that makes a script slow, account for a whole run, and cost little?

Each script in `slow_training/` marks one line as `# costly`, or as the `# switch` that slows all the others.
The truth comes from the script's own meter.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_common import PROFKIT, print_machine
from bench_watch import overhead, steady_allocator

FOLDER = Path(__file__).with_name("slow_training")
MARKED_ELSEWHERE = {"data_transform": "augment"}
SCRIPTS = sorted({path.stem for path in FOLDER.glob("*.py")} - {"meter", "parts", "augment", "whole_run"})
WARM_UP = 10
"""Steps that the meter leaves out. Work that comes in every fifth or tenth step keeps its share."""


@dataclass(frozen=True)
class Interval:
    kind: str
    began: float
    ended: float
    workers: int
    """How many workers share the work that this is part of. 0 in the training's own thread."""

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def overlap_s(self, others: list["Interval"]) -> float:
        return sum(max(0, min(self.ended, other.ended) - max(self.began, other.began)) for other in others)


def marked_line(name: str) -> tuple[str, int, str]:
    """The file, the number and the mark of a script's marked line."""
    path = FOLDER / f"{MARKED_ELSEWHERE.get(name, name)}.py"
    marks = enumerate((line.rpartition("  # ")[2] for line in path.read_text().splitlines()), 1)
    (found,) = [(path.name, number, mark) for number, mark in marks if mark in ("costly", "switch")]
    return found


def start(name: str, steps: int, *launcher: str, **variables: str) -> None:
    command = [*launcher, str(FOLDER / f"{name}.py")]
    environment = os.environ | {"STEPS": str(steps), "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")


def read_meter(log: Path) -> list[Interval]:
    return [Interval(**json.loads(line)) for line in log.read_text().splitlines()]


def bare(name: str, **variables: str) -> list[Interval]:
    with tempfile.NamedTemporaryFile() as log:
        start(name, WARM_UP + 30, sys.executable, METER=log.name, **variables)
        return read_meter(Path(log.name))


def watched(name: str, steps: int, *command: str, **variables: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "watched.json")
        options = "--no-mlflow", "--runs-dir", folder, "--output", str(output)
        start(name, steps, PROFKIT, "watch", *options, *command, **variables)
        return json.loads(output.read_text())["results"][0]


def of_kind(intervals: list[Interval], kind: str) -> list[Interval]:
    return [each for each in intervals if each.kind == kind]


def step_ms(intervals: list[Interval]) -> float:
    return 1000 * statistics.mean(step.seconds for step in of_kind(intervals, "step")[WARM_UP:])


def true_share(intervals: list[Interval]) -> float:
    """The marked line's share of the step. In a worker it counts only while the training waits for a batch."""
    steps, waits = of_kind(intervals, "step")[WARM_UP:], of_kind(intervals, "wait")[WARM_UP:]
    lines = of_kind(intervals, "line")
    seconds = sum(line.overlap_s(waits) / line.workers if line.workers else line.overlap_s(steps) for line in lines)
    return seconds / sum(step.seconds for step in steps)


def score_line(name: str) -> tuple[bool, str]:
    """Whether profkit is right about a script, and what it said."""
    file, number, mark = marked_line(name)
    result = watched(name, 100)
    if mark == "switch":
        places = [(Path(each["file"]).name, each["line"]) for each in result["findings"] if each.get("file")]
        named = ", ".join(f"{file}:{line}" for file, line in places) or "no line"
        return (file, number) in places, f"the switch is {file}:{number}, and the findings name {named}"
    shares: Counter[tuple[str, int]] = Counter()
    for line in result.get("lines") or []:
        shares[Path(line["file"]).name, line["line"]] += line["share"]
    truth, found = true_share(bare(name)), shares[file, number]
    said = f"{file}:{number} takes {truth:.0%}, and is given {found:.0%}"
    if not shares:
        return False, f"{said}; no line is listed"
    ((first, share),) = shares.most_common(1)
    if first != (file, number):
        return False, f"{said}; first is {first[0]}:{first[1]} with {share:.0%}"
    return abs(found - truth) <= 0.10, said


def true_wall_s(intervals: list[Interval], launched: float, ended: float) -> dict[str, float]:
    """The parts of a watched run. Its steps are alike, so what they take beyond the median is the profiling."""
    steps = [step.seconds for step in of_kind(intervals, "step")]
    parts = {"startup": intervals[0].began - launched, "steps": len(steps) * statistics.median(steps)}
    parts["profiling"] = max(0, sum(steps) - parts["steps"])
    parts |= {kind: sum(each.seconds for each in of_kind(intervals, kind)) for kind in ("validation", "checkpoints")}
    total = ended - launched
    return parts | {"other": total - sum(parts.values()), "total": total}


def score_whole_run() -> None:
    with tempfile.NamedTemporaryFile() as log, tempfile.NamedTemporaryFile() as times:
        # A shell around the script notes when its process starts and when it has ended.
        shell = "sh", "-c", f'date +%s.%N >{times.name}; "$0" "$1"; date +%s.%N >>{times.name}', sys.executable
        found = watched("whole_run", 200, *shell, METER=log.name).get("wall_s") or {}
        launched, ended = (float(each) + time.monotonic() - time.time() for each in times.read().split())
        truth = true_wall_s(read_meter(Path(log.name)), launched, ended)
    print("A whole run, from the start of the script's process to its end:")
    for part, seconds in truth.items():
        if found.get(part) is None:
            print(f"  {part:12}WRONG  {seconds:5.2f} s, and is not given")
            continue
        error = (found[part] - seconds) / truth["total"]
        word = "right" if abs(error) <= 0.05 else "WRONG"
        print(f"  {part:12}{word}  {seconds:5.2f} s, and is given {found[part]:5.2f} s: {error:+.1%} of the total")


def print_cures(names: list[str]) -> None:
    for name in names:
        slow, cured = bare(name), bare(name, CURED="1")
        share = f"; the line takes {true_share(slow):.0%}" if marked_line(name)[2] == "costly" else ""
        print(f"{name:20}{step_ms(slow):6.1f} ms, and {step_ms(cured):5.1f} ms cured{share}", flush=True)


def main() -> None:
    known = [*SCRIPTS, "whole_run", "cost"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(known)}")
    parser.add_argument("--cures", action="store_true", help="only time each script bare, with and without its cure")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    names = options.names or known
    scripts = [name for name in names if name in SCRIPTS]
    print_machine()
    if options.cures:
        print_cures(scripts)
        return
    score = 0
    for name in scripts:
        right, said = score_line(name)
        score += right
        print(f"{name:20}{'right' if right else 'WRONG'}  {said}", flush=True)
    if scripts:
        print(f"Right in {score} of {len(scripts)}", flush=True)
    if "whole_run" in names:
        score_whole_run()
    if "cost" in names:
        steady_allocator()
        with tempfile.TemporaryDirectory() as folder:
            overhead("transformer", 1, 50, 5, folder)


if __name__ == "__main__":
    main()
