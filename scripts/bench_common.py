"""What the benchmarks share."""

import math
import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from profiler_kit.analysis.intervals import paired
from profiler_kit.measure.workers import host

PROFKIT = str(Path(sys.executable).with_name("profkit"))
WORKLOADS = str(Path(__file__).with_name("bench_workloads.py"))


def print_machine() -> None:
    print(f"{host.cpu_name()}, {host.usable_cores()} cores", flush=True)


def bare_ms(step: Callable[[], object], count: int) -> list[float]:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        step()
        times.append(1000 * (time.perf_counter() - started))
    return times


def ratio(logs: list[float]) -> str:
    found = paired(logs)
    interval = f"{found.low:.3f} to {found.high:.3f}" if math.isfinite(found.half_width) else "too few for an interval"
    return f"{found.ratio:.3f} ({interval})"


def log_ratio(ours: list[float], bare: list[float]) -> float:
    return math.log(statistics.median(ours) / statistics.median(bare))


def in_turns(loop: Any, plain: Callable[[], object], step_ms: float, seconds: float) -> tuple[list[float], float]:
    """Log ratios of our loop's step to the plain one's, and the share of the wall clock that our phases cover."""
    count, logs, inside = max(1, round(50 / step_ms)), [], []
    for pair in range(max(10, round(seconds * 500 / (count * step_ms)))):
        before = bare_ms(plain, count) if pair % 2 else None
        block = loop.time(count).block
        logs.append(log_ratio(block.step_ms(), before or bare_ms(plain, count)))
        inside.append(sum(block.step_ms()) / (1000 * block.wall_s))
    return logs, statistics.median(inside)


def forks() -> Any:
    """Fresh processes for the methods that we compare with, without paying for torch's import each time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision", "torch._dynamo"])
    return context


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with forks().Pool(1) as pool:
        return pool.apply(function, arguments)


def whole_process(command: list[str], cwd: str | None = None) -> tuple[float, int]:
    """The seconds that a command takes, and the peak resident bytes of its first process."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {process.returncode}")
    return time.perf_counter() - started, peak


def _come_and_go(seed: int) -> None:
    rng, buffer = random.Random(seed), bytearray(16 << 20)
    while True:
        time.sleep(rng.uniform(0.5, 3))
        until = time.monotonic() + rng.uniform(0.5, 3)
        while time.monotonic() < until:
            bytes(buffer)


@contextmanager
def background_load(seed: int | None) -> Iterator[None]:
    """A process per core that copies memory, all on together for 0.5 to 3 s, then off for as long. None is no load."""
    count = 0 if seed is None else psutil.cpu_count() or 1
    processes = [multiprocessing.get_context("fork").Process(target=_come_and_go, args=(seed,)) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


SMALL: dict[str, dict[str, Any]] = {
    "inception_v3": {"input_shape": (3, 107, 107)},
    "unet": {"input_shape": (3, 32, 32), "batch_size": 2},
    "unet3d": {"input_shape": (4, 16, 16, 16), "batch_size": 1},
    "cropnet": {"input_shape": None, "batch_size": 1, "args": {"width": 16}},
    "gpt": {"input_shape": None, "batch_size": 2, "args": {"seq_len": 32}},
}
"""Small inputs, for the built-in models that cannot take 4 images of 64 by 64."""
