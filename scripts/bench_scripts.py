"""Is a script's speed-up the one that the same change gives by hand, and how often is a verdict false?"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench_common import print_machine, ratio

import profiler_kit

SCRIPT = str(Path(__file__).with_name("bench_trained.py"))

# The script's arguments, profkit's options, and the arguments that make the same change by hand.
SETTINGS = {
    "channels_last": ("convnet", {"memory_format": "as-is,channels_last"}, "--edit channels_last"),
    "bf16": ("transformer", {"precision": "as-is,bf16"}, "--edit bf16"),
    "compile": ("transformer", {"compile": "as-is,on"}, "--edit compile"),
    "fused": ("wide", {"optimizer": "as-is,fused"}, "--edit fused"),
}
# The script's arguments, the workers to compare with none, and the steps that the bare script is timed for.
LOADERS = {
    "slow reads": ("waiting --read-ms 120", 4, 120),
    "reads that only just set the pace": ("waiting --read-ms 52", 2, 200),
    "decoding on the CPU": ("waiting --decode 5", 1, 100),
    "epochs of 12 batches": ("waiting --read-ms 60 --batches 12", 2, 96),
}


@contextmanager
def bare(arguments: str) -> Iterator[Callable[[int], float]]:
    """A function that has the script, without profkit, take some steps. It gives their mean in milliseconds."""
    command = [sys.executable, SCRIPT, "--bare", *arguments.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:

        def take(steps: int) -> float:
            process.stdin.write(f"{steps}\n")
            return float(process.stdout.readline())

        try:
            yield take
        finally:
            process.terminate()


def measured(arguments: str, **options: Any) -> tuple[profiler_kit.Run, float]:
    """With the seconds that it took beyond the timed trials' start-ups. The numerical check's still count."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        run = profiler_kit.run(script=SCRIPT, arguments=arguments, runs_dir=folder, mlflow=False, **options)
        seconds = time.perf_counter() - started
    return run, seconds - sum(trial.start_s for result in run.results for trial in result.trials)


def speed_up(run: profiler_kit.Run) -> str:
    found = run.results[1].comparison
    return f"{found.speedup:.3f} ({found.low:.3f} to {found.high:.3f})"


def setting(name: str) -> None:
    arguments, options, edit = SETTINGS[name]
    logs = []
    for _ in range(5):
        with bare(arguments) as before, bare(f"{arguments} {edit}") as after:
            sums = dict.fromkeys((before, after), 0.0)
            for side in sums:
                side(6)
            for turn in range(12):
                for side in list(sums)[:: 1 if turn % 2 else -1]:
                    sums[side] += side(2)
        logs.append(math.log(sums[before] / sums[after]))
    run, seconds = measured(arguments, **options)
    error = run.results[1].comparison.speedup / math.exp(statistics.fmean(logs)) - 1
    print(f"{name}: by hand {ratio(logs)}, profkit {speed_up(run)}, {error:+.1%} off", flush=True)
    how = "in turns" if run.results[1].trials[-1].took_turns else "one after the other"
    print(
        f"  a step of {run.results[0].step_ms.mean:.0f} ms, {how}, and {seconds:.0f} s beyond the start-ups", flush=True
    )


def loader(name: str) -> None:
    arguments, workers, steps = LOADERS[name]
    alone = []
    for count in (0, workers):
        with bare(f"{arguments} --workers {count}") as take:
            take(24)
            alone.append(take(steps))
    run, _ = measured(arguments, workers=[0, workers], time=6)
    errors = [f"{result.step_ms.mean / ms - 1:+.1%}" for result, ms in zip(run.results, alone, strict=True)]
    error = run.results[1].comparison.speedup / (alone[0] / alone[1]) - 1
    print(f"{name}: by hand {alone[0] / alone[1]:.3f}, profkit {speed_up(run)}, {error:+.1%} off", flush=True)
    print(
        f"  steps of {alone[0]:.1f} and {alone[1]:.1f} ms alone, and profkit's are {' and '.join(errors)}", flush=True
    )


def identical(_: int) -> tuple[str, bool, float]:
    found = measured("convnet", precision="as-is,as-is", time=3, trace=False)[0].results[1].comparison
    print(f"{found.verdict:8}{found.speedup:.3f} ({found.low:.3f} to {found.high:.3f})", flush=True)
    return found.verdict, found.low <= 1 <= found.high, abs(math.log(found.speedup))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=[*SETTINGS, *LOADERS], default=[*SETTINGS, *LOADERS])
    parser.add_argument("--identical", type=int, default=40, help="comparisons, two at a time, of about a minute each")
    options = parser.parse_args()
    print_machine()
    # Whether glibc hands large blocks back is luck for each process, and would blur both sides of the comparison.
    steady = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    os.environ |= steady
    for name in options.only:
        (setting if name in SETTINGS else loader)(name)
    for name in steady:
        del os.environ[name]
    with ProcessPoolExecutor(2) as pool:
        outcomes = list(pool.map(identical, range(options.identical)))
    if outcomes:
        verdicts, held, errors = zip(*outcomes, strict=True)
        print(f"Identical configs: {dict(Counter(verdicts))}. The interval held 1 in {sum(held)} of {len(held)}.")
        print(f"  error: median {statistics.median(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
