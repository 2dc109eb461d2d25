"""Does `tune` find the best config of a full grid, keep its budget, and claim only the gains that are there?"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_common import WORKLOADS, print_machine

import profiler_kit
from profiler_kit.core.config import varying
from profiler_kit.core.search import label

SCRIPT = str(Path(__file__).with_name("bench_trained.py"))
ALLOCATORS, FUSED = ["default", "retain", "tcmalloc"], ["as-is", "fused"]
RESNET = {"model": "resnet18", "batch_size": 4, "input_shape": "3,64,64", "compile": "off"}

# What is measured with what is held, and the grid. `tune` is not told the grid, and chooses its own settings.
GRIDS: dict[str, tuple[dict[str, Any], dict[str, list[Any]]]] = {
    "convnet": (
        RESNET,
        {"memory_format": ["nchw", "nhwc"], "allocator": ALLOCATORS, "optimizer": FUSED, "threads": [2, 1]},
    ),
    "transformer": (
        {"model": "gpt", "arg": {"depth": 2, "width": 256}, "batch_size": 1, "compile": "off"},
        {"allocator": ALLOCATORS, "optimizer": FUSED, "threads": [2, 1]},
    ),
    "script": (
        {"script": SCRIPT, "arguments": "wide --read-ms 80", "compile": "as-is", "threads": "as-is"},
        {"workers": [0, 2, 4, 8], "optimizer": FUSED, "allocator": ["default", "tcmalloc"]},
    ),
}


def timed(command: Callable[..., profiler_kit.Run], **options: Any) -> tuple[profiler_kit.Run, float]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        return command(runs_dir=folder, mlflow=False, **options), time.perf_counter() - started


def speed_up(result: profiler_kit.Result) -> str:
    found = result.comparison
    return f"{found.speedup:.3f} ({found.low:.3f} to {found.high:.3f})" if found else "1"


def against_grid(name: str) -> None:
    held, axes = GRIDS[name]
    grid, grid_s = timed(profiler_kit.run, **held, **axes, trace=False)
    speeds = [result.comparison.speedup if result.comparison else 1.0 for result in grid.results]
    for result in sorted(grid.results, key=lambda result: -speeds[grid.results.index(result)])[:5]:
        print(f"  {speed_up(result)} {result.label}")
    best = grid.results[speeds.index(max(speeds))].config
    tuned, tuned_s = timed(profiler_kit.tune, **held, time=grid_s / 5)
    found = tuned.results[-1].config
    print(f"{name}: {len(speeds)} configs took {grid_s:.0f} s, and tune {tuned_s:.0f} s of its {grid_s / 5:.0f}")
    print(f"  tune: {speed_up(tuned.results[-1])} with {label(tuned.tuning.leader)}. {' '.join(tuned.notes)}")
    if not (differing := varying([best, found])):
        print("  That is the grid's best.", flush=True)
        return
    # The grid's best is flattered by its luck, so the two meet again in fresh rounds.
    values = {name: [getattr(each, name) for each in (best, found)] for name in {*axes, *differing}}
    again = {name: ["as-is" if x is None else x for x in dict.fromkeys(pair)] for name, pair in values.items()}
    results = timed(profiler_kit.run, **held | again, trace=False, numerics=False)[0].results
    print(f"  tune's choice over the grid's best, afresh: {speed_up(results[-1])}", flush=True)


def without_gain(count: int) -> None:
    """`number` does nothing. The default allocator is held, so that processes differ as much as they can."""
    held = {"memory_format": "nchw", "compile": "off", "optimizer": "as-is", "threads": 2, "allocator": "default"}
    claims, seconds = 0, []
    for _ in range(count):
        run, took_s = timed(
            profiler_kit.tune, model=f"{WORKLOADS}:alike", arg={"number": range(7)}, **held, precision="fp32", time=25
        )
        claims, seconds = claims + len(run.results) - 1, [*seconds, took_s]
        print(
            f"  {len(run.search)} tried in {took_s:.0f} s, finalist {run.tuning.finalist}, {speed_up(run.results[-1])}",
            flush=True,
        )
    print(f"No gain to find: {claims} claimed in {count}. They took {min(seconds):.0f} to {max(seconds):.0f} s of 25.")


def with_gain(count: int) -> None:
    """Each claim is held against a later comparison of the same two configs."""
    held, covered = RESNET | {"optimizer": "as-is", "memory_format": "nchw", "threads": 2}, []
    for _ in range(count):
        run, took_s = timed(profiler_kit.tune, **held, allocator=["default", "tcmalloc"], time=35)
        if len(run.results) < 2:
            print("  nothing was claimed", flush=True)
            continue
        later = timed(profiler_kit.run, **held, allocator=["default", "tcmalloc"], trace=False, time=4)[0].results[1]
        claim = run.results[1].comparison
        covered.append(claim.low <= later.comparison.speedup <= claim.high)
        print(f"  {speed_up(run.results[1])} in {took_s:.0f} s, and later {speed_up(later)}", flush=True)
    print(f"The claimed interval held the later figure in {sum(covered)} of {len(covered)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grids", nargs="*", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--without-gain", type=int, default=20)
    parser.add_argument("--with-gain", type=int, default=10)
    options = parser.parse_args()
    print_machine()
    for name in options.grids:
        against_grid(name)
    if options.without_gain:
        without_gain(options.without_gain)
    if options.with_gain:
        with_gain(options.with_gain)


if __name__ == "__main__":
    main()
