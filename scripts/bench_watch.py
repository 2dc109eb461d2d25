"""What `profkit watch` costs a script, and whether it reports a known wait for data."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from bench_common import PROFKIT, print_machine, ratio

import profiler_kit
from profiler_kit.analysis.intervals import trimmed_mean

SCRIPT = str(Path(__file__).with_name("bench_watched.py"))


@contextmanager
def training(
    model: str, runs_dir: str | None, delay_ms: float = 0, device: str = "cpu"
) -> Iterator[Callable[[int], dict[str, float]]]:
    """A function that has the script take some steps. With a `runs_dir` the script is watched."""
    python = [PROFKIT, "watch", "--no-mlflow", "--runs-dir", runs_dir] if runs_dir else [sys.executable]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*python, SCRIPT, model, str(delay_ms), device], text=True, bufsize=1, **pipes) as process:

        def take(steps: int) -> dict[str, float]:
            process.stdin.write(f"{steps}\n")
            return json.loads(process.stdout.readline()) | {"parent_rss": psutil.Process(process.pid).memory_info().rss}

        take(30 if device == "cpu" else 200)  # Past the warm-up and the trace.
        yield take


def steady_allocator() -> None:
    # Whether glibc hands large blocks back is luck for each process, and moves a ResNet's step by up to 15%.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def overhead(model: str, steps: int, turns: int, rounds: int, folder: str) -> None:
    """A bare and a watched process take turns, and fresh ones make each round."""
    logs, added_us, bare_ms = [], [], []
    for _ in range(rounds):
        with training(model, None) as bare, training(model, folder) as watched:
            pairs = []
            for turn in range(turns):
                times = {side: side(steps)["step_s"] for side in ((bare, watched) if turn % 2 else (watched, bare))}
                pairs.append((times[bare], times[watched]))
        logs.append(trimmed_mean([math.log(ours / theirs) for theirs, ours in pairs]))
        added_us.append(1e6 * trimmed_mean([ours - theirs for theirs, ours in pairs]))
        bare_ms.append(1000 * statistics.median(theirs for theirs, _ in pairs))
    print(f"{model}: a bare step of {statistics.median(bare_ms):.3g} ms takes {ratio(logs)} times as long watched")
    print(f"  microseconds added, by round: {', '.join(f'{us:.0f}' for us in added_us)}", flush=True)


def memory(steps: int, folder: str) -> None:
    with training("linear", folder) as take:
        for tenth in range(1, 11):
            found = take(steps // 10)
            if tenth in (1, 5, 10):
                sizes = f"the script has {found['rss'] / 1e6:.1f} MB, and profkit {found['parent_rss'] / 1e6:.1f} MB"
                print(f"After {tenth * steps // 10:,} steps {sizes}", flush=True)
    stored = Path(profiler_kit.load_run(runs_dir=folder).folder, "run.json")
    print(f"  run.json has {stored.stat().st_size / 1e3:.0f} kB")


def delays(folder: str) -> None:
    for delay_ms in (5, 20, 100):
        with training("linear", folder, delay_ms) as take:
            take(4000 // delay_ms)
        found = profiler_kit.load_run(runs_dir=folder).results[0].phase_ms["data"]
        print(f"A loader that takes {delay_ms} ms is reported at {found / delay_ms:.3f} times that", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="of ResNet-18, at about 30 s each")
    parser.add_argument("--steps", type=int, default=1_000_000, help="over which memory is read")
    options = parser.parse_args()
    print_machine()
    steady_allocator()
    with tempfile.TemporaryDirectory() as folder:
        overhead("linear", 250, 60, 5, folder)
        delays(folder)
        if options.rounds:
            overhead("resnet18", 1, 60, options.rounds, folder)
        if options.steps:
            memory(options.steps, folder)


if __name__ == "__main__":
    main()
