"""torch's device as a step meets it: the clock and the memory. Keras on torch shares it."""

import torch

from profiler_kit.runtime.backends import Clock
from profiler_kit.runtime.backends.clock import EventClock, HostClock


def cuda_clock(device: torch.device) -> Clock:
    return EventClock(
        lambda: torch.cuda.Event(enable_timing=True),
        lambda: torch.cuda.current_stream(device),
        lambda: torch.cuda.synchronize(device),
    )


def clock_for(device: torch.device) -> Clock:
    if device.type == "cuda":
        return cuda_clock(device)
    return HostClock(torch.mps.synchronize if device.type == "mps" else None)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> tuple[int | None, int | None]:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    return None, torch.mps.driver_allocated_memory() if device.type == "mps" else None
