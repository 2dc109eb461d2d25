"""What follows from a loader's settings, as a result's `applied` has them."""

from typing import Any


def read_ahead(loader: dict[str, Any]) -> int:
    """How many batches a loader may have ready after a pause. The steps that use them up show no wait."""
    return int(loader.get("num_workers", 0) * loader.get("prefetch_factor", 2))


def epoch_steps(loader: dict[str, Any]) -> int:
    """0 where the loader has no length."""
    return int(-(-loader.get("epoch_batches", 0) // loader.get("accumulation", 1)))


def epoch_start_ms(loader: dict[str, Any], wait_ms: float = 0.0) -> float:
    """What starting an epoch's workers adds to each of its steps.

    Their first batches come together, which spares as many steps their usual `wait_ms`.
    """
    steps, workers = epoch_steps(loader), loader.get("num_workers")
    return max(0.0, loader.get("epoch_start_ms", 0.0) - workers * wait_ms) / steps if steps and workers else 0.0
