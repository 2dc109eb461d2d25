"""Whether trials fit in memory together, judged by what their configs were seen to take."""

from collections.abc import Sequence

from profiler_kit.core import messages as m, nvml
from profiler_kit.core.config import UNKNOWN
from profiler_kit.measure.schedule.jobs import Job, Needs

GPU_SHARE = 0.8
"""On a fuller card, the search for kernels starts to pass over the fast ones that need room."""

CONTEXT_BYTES = 600 * 10**6
"""What CUDA itself takes of the card in each process, which no allocator counts. It differs by card and driver."""

HOST_MARGIN = 1.2


def note_needs(job: Job, started: m.Started, host_bytes_taken: int) -> None:
    """`host_bytes_taken` is how much less the machine has free since the start, and so covers a loader's workers."""
    assert started.memory
    resident = job.measurement.config.ranks * started.memory.rss_bytes
    # TensorFlow does not say what it reserves, and its pool grows by doubling.
    on_device = started.memory.reserved_bytes or 2 * (started.memory.allocated_bytes or 0) or resident
    on_host = max(job.needs.host_bytes, resident, host_bytes_taken)
    start_s = job.needs.start_s or job.measurement.trials[-1].start_s
    on_device = max(job.needs.device_bytes, on_device)
    job.needs = Needs(on_device, on_host, started.gpu_ids, start_s, started.start_cpu_s)


def fit_together(
    live: Sequence[Job], waiting: Sequence[Job], cards: dict[str, nvml.CardState], free_host_bytes: int
) -> bool:
    """`cards` are as they were before the `live` ones started. A config that has not run is taken for the largest."""
    jobs = [*live, *waiting]
    if len(jobs) < 2 or not (known := [job for job in jobs if job.needs.host_bytes]):
        return True
    most = max(job.needs.host_bytes for job in known)
    if HOST_MARGIN * sum(job.needs.host_bytes or most for job in waiting) > free_host_bytes:
        return False
    for device in {job.measurement.config.device for job in known}:
        sharing = [job for job in jobs if job.measurement.config.device in (device, UNKNOWN)]
        if len(sharing) > 1 and not _fit_on_device(sharing, cards):
            return False
    return True


def _fit_on_device(jobs: list[Job], cards: dict[str, nvml.CardState]) -> bool:
    largest = max(jobs, key=lambda job: job.needs.device_bytes)
    needs = sum(job.needs.device_bytes or largest.needs.device_bytes for job in jobs)
    card = nvml.state_of(largest.needs.gpu_ids, cards)
    if (card and card.exclusive) or needs > (largest.plan.memory_limit_bytes or needs):
        return False
    free = min(filter(None, [largest.device_memory_bytes, card.free_bytes if card else None]), default=float("inf"))
    contexts = len(jobs) * CONTEXT_BYTES if largest.measurement.config.device.startswith("cuda") else 0
    return needs + contexts <= GPU_SHARE * free
