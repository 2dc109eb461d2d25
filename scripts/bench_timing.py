"""Is the reported step a bare loop's step, alone and when taking turns, and what does profkit itself cost?"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from bench_common import PROFKIT, bare_ms, forks, in_turns, log_ratio, print_machine, ratio, whole_process
from bench_workloads import STEP_SIZES, convnet, plain_step

from profiler_kit.core.config import Config
from profiler_kit.measure.schedule import turns
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.drivers.workload import WorkloadLoop


def both_loops(size: dict[str, int], threads: int) -> tuple[Callable[[], None], WorkloadLoop, float]:
    """A plain step and our loop on one model, so that they share its memory and its process's luck."""
    workload = convnet(4, **size)
    loop = WorkloadLoop(pytorch.prepare(workload, Config(model="bench", threads=threads)))
    return plain_step(workload), loop, loop.warm_up(None).step_ms


def alone(size: dict[str, int], threads: int, seconds: float) -> str:
    plain, loop, step_ms = both_loops(size, threads)
    logs, inside = in_turns(loop, plain, step_ms, seconds)
    return f"{step_ms:8.1f} ms  alone {ratio(logs)}  phases / wall clock {inside:.3f}"


def rival(size: dict[str, int], threads: int, pipe: Connection) -> None:
    _, loop, _ = both_loops(size, threads)
    pipe.send(None)
    while True:
        loop.time(*pipe.recv())
        pipe.send(None)


def taking_turns(size: dict[str, int], threads: int, seconds: float) -> str:
    """Turns with a second process, as the scheduler sizes them, against stretches of a loop that never stops."""
    ours, theirs = forks().Pipe()
    other = forks().Process(target=rival, args=(size, threads, theirs), daemon=True)
    other.start()
    ours.recv()
    plain, loop, step_ms = both_loops(size, threads)
    count, lead = turns.sizes([step_ms] * 2, [False] * 2, float("inf"))[0]
    pause_s, logs, until = turns.PAUSE_S if threads > 1 else 0, [], time.monotonic() + seconds
    while len(logs) < 10 or time.monotonic() < until:
        before = bare_ms(plain, count)
        time.sleep(pause_s)
        ours.send((count, lead))
        ours.recv()
        time.sleep(pause_s)
        turn = loop.time(count, lead).block.step_ms()
        logs.append((log_ratio(turn, before) + log_ratio(turn, bare_ms(plain, count))) / 2)
    other.kill()
    return f"  taking turns {ratio(logs)}"


def overhead_us() -> float:
    """Our step against a plain one, both around a model, loss and optimizer that do nothing."""

    class Nothing:
        def backward(self) -> None: ...
        def step(self) -> None: ...
        def zero_grad(self) -> None: ...

    nothing, count = Nothing(), 100_000
    step: Any = pytorch.prepare(convnet(4, **STEP_SIZES["1 ms"]), Config(model="bench"))
    loop = WorkloadLoop(step)
    loop.time(1)
    step.optimizer, step.forward = nothing, lambda model, batch: nothing
    ours_us = 1000 * statistics.fmean(loop.time(count).block.step_ms())
    started = time.perf_counter()
    for _ in range(count):
        step.forward(None, None).backward()
        nothing.step()
        nothing.zero_grad()
    return ours_us - 1e6 * (time.perf_counter() - started) / count


def program() -> None:
    python_s = min(whole_process([sys.executable, "-c", "pass"])[0] for _ in range(7))
    help_s = statistics.median(whole_process([PROFKIT, "--help"])[0] for _ in range(7))
    print(f"profkit --help: {help_s:.2f} s, {help_s / python_s:.1f}x an empty Python")
    with tempfile.TemporaryDirectory() as folder:
        for arguments in ("-m unet --channels-last", "-m resnet18 --input-shape 3,64,64 -b 2,4 --time 2"):
            seconds, peak = whole_process([PROFKIT, "run", *arguments.split()], folder)
            print(f"profkit run {arguments}: {seconds:.0f} s, parent's peak {peak / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each figure")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    print_machine()
    print(f"Timing adds {overhead_us():.2f} microseconds a step")
    for threads in options.threads:
        print(f"{threads} thread(s): reported step over a bare loop's, with its 95% interval")
        for size in STEP_SIZES.values():
            print(alone(size, threads, options.seconds) + taking_turns(size, threads, options.seconds), flush=True)
    program()


if __name__ == "__main__":
    main()
