"""torch's device, as the recorder needs it. Workloads, Keras on torch and watched loops share it."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from profiler_kit.runtime.backends.pytorch import cupti
from profiler_kit.runtime.backends.pytorch.tracing import TorchTracer
from profiler_kit.runtime.device import Device


def device_of(device: torch.device, *, watched: bool = False) -> Device:
    tracer = partial(TorchTracer, device, watched=watched)
    if device.type == "mps":
        return Device(
            wait=torch.mps.synchronize,
            peak_memory=lambda: (None, torch.mps.driver_allocated_memory()),
            start_tracer=tracer,
        )
    if device.type != "cuda":
        return Device(start_tracer=tracer)
    cuda, own_stream = torch.cuda, torch.cuda.current_stream(device)

    replayed_bytes = 0

    def peak_memory() -> tuple[int, int]:
        reserved = cuda.max_memory_reserved(device)
        return min(cuda.max_memory_allocated(device) + replayed_bytes, reserved), reserved

    def reset_peak_memory() -> None:
        """A replayed graph allocates nothing. What it works in looks free, in a pool that serves nothing else."""
        nonlocal replayed_bytes
        replayed_bytes = sum(each["total_size"] - each["allocated_size"] for each in _graph_segments(device))
        cuda.reset_peak_memory_stats(device)

    def detaching_tracer() -> AbstractContextManager[None] | None:
        # Most of the crashes that are known of detaching were under CUDA graphs.
        return cupti.detaching(device) if cupti.can_detach() and not _graph_segments(device) else None

    def users_stream() -> Any:
        return None if cuda.is_current_stream_capturing() else cuda.current_stream(device)

    return Device(
        is_gpu=True,
        gpu_ids=gpu_ids(device),
        new_event=lambda: cuda.Event(enable_timing=True),
        stream=users_stream if watched else lambda: own_stream,
        is_capturing=cuda.is_current_stream_capturing,
        wait=lambda: cuda.synchronize(device),
        peak_memory=peak_memory,
        allocated_bytes=lambda: cuda.memory_allocated(device),
        reset_peak_memory=reset_peak_memory,
        start_tracer=tracer,
        detaching_tracer=detaching_tracer,
    )


def _graph_segments(device: torch.device) -> list[dict[str, Any]]:
    """The allocator's segments in private pools, as those of CUDA graphs are, whoever captured them."""
    if torch.cuda.get_allocator_backend() != "native":  # cudaMallocAsync has no snapshots.
        return []
    index = torch.cuda.current_device() if device.index is None else device.index
    return [each for each in torch.cuda.memory_snapshot() if each["device"] == index and any(each["segment_pool_id"])]


def gpu_ids(device: torch.device) -> tuple[str, ...]:
    """The card's UUID and bus id. The driver numbers cards differently from torch, so they are matched by these."""
    card: Any = torch.cuda.get_device_properties(device)
    ids = f"GPU-{card.uuid}", f"MIG-{card.uuid}"
    if not hasattr(card, "pci_bus_id"):  # Before torch 2.8.
        return ids
    return *ids, f"{card.pci_domain_id:08X}:{card.pci_bus_id:02X}:{card.pci_device_id:02X}.0"
