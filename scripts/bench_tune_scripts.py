"""Does `tune` mend a script within its five minutes, win what a cure by hand gives, and claim no false gain?"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench_common import PROFKIT, print_machine
from bench_lines import FOLDER, WARM_UP, read_meter

import profiler_kit
from profiler_kit.core.search import label

HERE = Path(__file__).resolve().parent
CURES = {
    "anomaly_block": {"anomaly_detection"},
    "anomaly_global": {"anomaly_detection"},
    "data_restarted": {"persistent_workers", "workers"},
    "deterministic_fill": {"deterministic_fill"},
    "gc_collect": {"gc_collect"},
}
"""The scripts whose cause is in `tune`'s list, with the settings that can mend it."""

HELD = ("allocator", "compile", "threads", "precision", "memory_format", "optimizer", "gc_freeze", "workers")
NOTHING_ELSE = [word for name in HELD for word in (f"--{name.replace('_', '-')}", "as-is")]
SOUND = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))
optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(128, 256)
for index in torch.utils.data.DataLoader(range(1_000_000), num_workers=1):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
"""


def tune(folder: str, *arguments: str, launcher: tuple[str, ...] = ()) -> tuple[profiler_kit.Run, float]:
    command, started = [*launcher, PROFKIT, "tune", "--no-mlflow", *arguments], time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | {"STEPS": "1000000"}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr}")
    return profiler_kit.load_run(runs_dir=Path(folder, "profkit-runs")), time.perf_counter() - started


def answer(run: profiler_kit.Run) -> str:
    if not (found := run.results[-1].comparison):
        return "no gain"
    return f"{found.speedup:.2f}x ({found.low:.2f} to {found.high:.2f}) with {label(run.tuning.leader)}"


def within_budget(name: str, *arguments: str, launcher: tuple[str, ...] = ()) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "bench_wasteful.py", folder)
        run, took_s = tune(folder, "bench_wasteful.py", *arguments, launcher=launcher)
    settings = run.tuning.settings
    untried = [each for each in settings if each.outcome == "out_of_time" and not each.speedup]
    is_met = len(run.results) > 1 and run.patch and took_s <= 300 and not any(each.is_switched for each in untried)
    print(f"{name}: {'met' if is_met else 'MISSED'}. {took_s:.0f} s of 300, {answer(run)}. {' '.join(run.notes)}")
    for each in settings:
        how, speed = "switched" if each.is_switched else "fresh", f"~{each.speedup:.2f}x" if each.speedup else ""
        print(f"  {label({each.name: each.value}):32} {how:9} {each.outcome:12} {speed}", flush=True)


def bare_ms(command: list[str], folder: str, variables: dict[str, str]) -> float:
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | {"STEPS": str(2 * WARM_UP + 100), "METER": log.name} | variables
        subprocess.run([sys.executable, *command], cwd=folder, env=environment, check=True, capture_output=True)
        steps = [each.seconds for each in read_meter(Path(log.name)) if each.kind == "step"]
    return 1000 * statistics.fmean(steps[WARM_UP:])


def against_cure(name: str, seconds: str) -> None:
    """The original, the cure by hand and the patched copy run bare, in turn."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
        run, took_s = tune(folder, "--time", seconds, "--compile", "as-is", f"{name}.py")
        if not (run.patch and CURES[name] & run.tuning.leader.keys()):
            print(f"{name}: MISSED. {answer(run)} in {took_s:.0f} s. {' '.join(run.notes)}", flush=True)
            return
        subprocess.run(["git", "apply", run.patch], cwd=folder, check=True)
        threads = run.tuning.leader.get("threads")
        variables = run.patched.environment | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        ways = [(str(FOLDER), {}), (str(FOLDER), {"CURED": "1"}), (folder, variables)]
        rounds = [[bare_ms([f"{name}.py"], *way) for way in ways] for _ in range(3)]
    own, cured, patched = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {'met' if cured / patched >= 0.9 else 'MISSED'}. Bare, by hand {own / cured:.2f}x and patched "
        f"{own / patched:.2f}x, which is {cured / patched:.0%}. It promised {answer(run)}, in {took_s:.0f} s.",
        flush=True,
    )


def without_gain(count: int) -> None:
    """The loader never keeps the step waiting, so the length of its queue makes no difference."""
    claims = 0
    for number in range(1, count + 1):
        with tempfile.TemporaryDirectory() as folder:
            options = "--time", "90", "--no-trace", "--prefetch-factor", "2,3,4,5,6,7,8", *NOTHING_ELSE
            Path(folder, "sound.py").write_text(SOUND)
            run, took_s = tune(folder, *options, "sound.py")
        claims += len(run.results) - 1
        print(f"  {answer(run)} in {took_s:.0f} s, finalist {run.tuning.finalist}: {claims} in {number}", flush=True)
    print(f"No gain to find: {'met' if claims <= count / 20 else 'MISSED'}. {claims} claimed in {count}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("slow-start", "full-card", "cures", "no-gain"))
    parser.add_argument("--scripts", nargs="+", choices=CURES, default=list(CURES), help="for cures")
    parser.add_argument("--time", default="2m", help="for cures")
    parser.add_argument("--count", type=int, default=20, help="for no-gain")
    options = parser.parse_args()
    print_machine()
    if options.part == "slow-start":
        within_budget("A start of 30 s", "--start-s", "27")  # Its imports take the rest.
    elif options.part == "full-card":
        within_budget("A full card", "--start-s", "2", "--fill", "0.9", launcher=(str(HERE / "simulated-gpu"),))
    elif options.part == "no-gain":
        without_gain(options.count)
    for name in options.scripts if options.part == "cures" else ():
        against_cure(name, options.time)


if __name__ == "__main__":
    main()
