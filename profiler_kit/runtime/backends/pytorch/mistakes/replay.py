"""Time a small piece of work apart from the training."""

from collections.abc import Callable
from time import perf_counter

import torch


def least_ms(work: Callable[[], object], device: torch.device, runs: int = 3) -> float:
    """The shortest of a few runs, each from an idle device to an idle device."""
    times = []
    for _ in range(runs):
        _wait(device)
        started = perf_counter()
        work()
        _wait(device)
        times.append(perf_counter() - started)
    return 1000 * min(times)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
