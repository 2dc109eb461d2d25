"""How live trials share the machine: who goes when, and for how many steps."""

from collections.abc import Sequence
from typing import TypeVar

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


LOADER_BLOCK_S = 5.0
SCRIPT_TURN_S = 0.1
"""A script's turn drops no step, which might be the one in ten that logs. It is longer instead."""

GPU_SCRIPT_TURN_S = 2.0
"""On a GPU each turn must drop its first step, so turns are few: a trial of a comparison usually has one."""

LONGEST_TURN_S = 60.0
FAR_FASTER = 2.0
FAST_TURN_S, SLOW_TURN_S = 0.2, 3.0


def order(members: Sequence[Member], cycle: int) -> list[Member]:
    """Rotate each cycle and mirror each full rotation, so that no one always goes first or after the same one."""
    shift = cycle % len(members)
    rotated = [*members[shift:], *members[:shift]]
    return rotated[::-1] if cycle // len(members) % 2 else rotated


def steps_for_the_fastest(step_ms: Sequence[float]) -> int:
    """The fewest steps in a turn, where all members take as many.

    A turn's first steps cost some milliseconds more. In turns that are sized for a slow member, one that is far faster
    would take no other steps, and its gain would be understated.
    """
    fastest_ms, slowest_ms = min(step_ms), max(step_ms)
    if slowest_ms < FAR_FASTER * fastest_ms:
        return 1
    return max(1, round(1000 * min(FAST_TURN_S / fastest_ms, SLOW_TURN_S / slowest_ms)))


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
