"""How live trials share the machine: who goes when, and for how many steps."""

from collections.abc import Sequence
from typing import Any, TypeVar

from profiler_kit.core.loaders import epoch_start_ms, epoch_steps

Member = TypeVar("Member")

MIN_STEPS = 3
MAX_STEPS = 20_000
"""Per config. More steps of a tiny model would swell the stored run and tell nothing new."""

TURN_S = 0.04
SOLO_BLOCK_S = 0.25
GPU_BLOCK_S = 0.25
LEAD_UNDER_MS = 40.0
"""A turn's first step finds the caches cold, which costs up to 1 ms. Where that would show, it is dropped."""

PAUSE_S = 0.01
"""OpenMP threads spin for some milliseconds before they sleep, and would take cores from the next turn."""


SCRIPT_TURN_S = 0.1
"""A script's turn drops no step, which might be the one in ten that logs. It is longer instead."""

COSTLY_START = 0.03


def script_steps(step_ms: float, budget_s: float, most_s: float, loader: dict[str, Any], warm_up_steps: int) -> int:
    """How many steps of a script to time in one trial.

    Every trial times the same stretch, so an epoch's start would be in all of them or in none. Where it weighs, or
    falls into the stretch, they time whole epochs, if one fits into `most_s`.
    """
    steps = max(MIN_STEPS, min(round(1000 * budget_s / step_ms), MAX_STEPS))
    if epoch := epoch_steps(loader):
        weighs = epoch_start_ms(loader) > COSTLY_START * step_ms and epoch * step_ms <= 1000 * most_s
        if weighs or 1 + warm_up_steps + steps > epoch:
            return epoch * max(1, round(steps / epoch), -(-MIN_STEPS // epoch))
    return int(steps + -steps % (loader.get("num_workers") or 1))


def order(members: Sequence[Member], cycle: int) -> list[Member]:
    """Rotate each cycle and mirror each full rotation, so that no one always goes first or after the same one."""
    shift = cycle % len(members)
    rotated = [*members[shift:], *members[:shift]]
    return rotated[::-1] if cycle // len(members) % 2 else rotated


def sizes(step_ms: Sequence[float], on_gpu: Sequence[bool], budget_s: float) -> list[tuple[int, int]]:
    """Each member's timed steps and dropped first steps for one turn. Turns last about equally long."""
    alone = len(step_ms) == 1
    turn_s = SOLO_BLOCK_S if alone else max(GPU_BLOCK_S if any(on_gpu) else TURN_S, max(step_ms) / 1000)
    turn_s = min(turn_s, budget_s / MIN_STEPS)
    # Like configs must be treated alike, even when they fall on either side of the threshold.
    lead_under_ms = 2 * LEAD_UNDER_MS if min(step_ms) < LEAD_UNDER_MS and not alone else 0
    return [
        # A GPU's first step starts on an empty queue, which no step of a real loop does.
        (max(1, min(int(turn_s * 1000 / ms), MAX_STEPS // 100)), int(gpu or ms < lead_under_ms))
        for ms, gpu in zip(step_ms, on_gpu, strict=True)
    ]
