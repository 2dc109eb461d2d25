"""torch's device, as the recorder needs it. Workloads, Keras on torch and watched loops share it."""

from functools import partial
from typing import Any

import torch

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

    def users_stream() -> Any:
        return None if cuda.is_current_stream_capturing() else cuda.current_stream(device)

    return Device(
        is_gpu=True,
        gpu_ids=gpu_ids(device),
        new_event=lambda: cuda.Event(enable_timing=True),
        stream=users_stream if watched else lambda: own_stream,
        is_capturing=cuda.is_current_stream_capturing,
        wait=lambda: cuda.synchronize(device),
        peak_memory=lambda: (cuda.max_memory_allocated(device), cuda.max_memory_reserved(device)),
        allocated_bytes=lambda: cuda.memory_allocated(device),
        reset_peak_memory=lambda: cuda.reset_peak_memory_stats(device),
        start_tracer=tracer,
    )


def gpu_ids(device: torch.device) -> tuple[str, ...]:
    """The driver numbers cards differently from torch, so they are matched by UUID or bus id."""
    card: Any = torch.cuda.get_device_properties(device)
    ids = f"GPU-{card.uuid}", f"MIG-{card.uuid}"
    if not hasattr(card, "pci_bus_id"):  # Before torch 2.8.
        return ids
    return *ids, f"{card.pci_domain_id:08X}:{card.pci_bus_id:02X}:{card.pci_device_id:02X}.0"
