"""Find a later stage or rare long steps among a long trial's step times, and tell them from a machine's noise."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from profiler_kit.core.coverage import LaterWork

Steps = dict[int, float]
"""Each step's number and its milliseconds, in order."""

NEIGHBOURS = 10
STANDS_OUT, STANDS_OUT_IF_REGULAR = 4.0, 2.0
"""Noise comes in all sizes. The script's own long steps are this many times as long as the next one."""

LEAST_IRREGULAR_MS = 250.0
ENOUGH_TO_WEIGH = 3
"""A trial that holds this many long steps gives them about their true weight."""

MOST_WINDOWS, LEAST_WINDOW_STEPS, LEAST_WINDOWS = 64, 4, 3
LEAST_STAGE, LEAST_PAIRED_STAGE = math.log(1.5), math.log(1.05)
"""A machine's speed drifts, but alike for two trials that take turns."""

DRIFTS, STANDARD_ERRORS = 4, 6
SAME_PLACE = 0.05


def long_steps(steps: Steps, last_timed: int, tolerance: float) -> Iterator[LaterWork]:
    """Each set of steps far longer than the others, if their share of the time is another up to `last_timed`."""
    numbers, times = list(steps), list(steps.values())
    usual_ms, extra = statistics.median(times), {}
    for at, ms in enumerate(times):
        if ms > 2 * usual_ms:
            sides = (times[max(0, at - NEIGHBOURS) : at], times[at + 1 : at + 1 + NEIGHBOURS])
            extra[numbers[at]] = ms - max((statistics.median(side) for side in sides if side), default=ms)
    longest = sorted((number for number in extra if extra[number] > usual_ms), key=extra.__getitem__, reverse=True)
    for count, (shortest_ms, next_ms) in enumerate(pairwise([*(extra[number] for number in longest), 0.0]), 1):
        if shortest_ms < STANDS_OUT_IF_REGULAR * next_ms:
            continue
        group = sorted(longest[:count])
        gaps = {after - before for before, after in pairwise(group)}
        every = gaps.pop() if len(gaps) == 1 and count > 2 and min(gaps) > 1 else None
        if not every and shortest_ms < max(STANDS_OUT * next_ms, LEAST_IRREGULAR_MS):
            continue
        timed = [number for number in group if number <= last_timed]
        timed_ms = sum(extra[number] for number in timed) / max(1, sum(number <= last_timed for number in numbers))
        missed_ms = sum(extra[number] for number in group) / len(times) - timed_ms
        if len(timed) < ENOUGH_TO_WEIGH and abs(missed_ms) > tolerance * statistics.fmean(times):
            ms = statistics.fmean(steps[number] for number in group)
            yield LaterWork(kind="long_steps", steps=group, ms=ms, usual_ms=usual_ms, every=every)


def stage(steps: Steps, drift: float, unit: int = 1, beside: Steps | None = None) -> LaterWork | None:
    """A lasting change of the step time, or of its ratio to the trial `beside` it, with which it took turns.

    `drift` is the standard deviation of that figure's log from round to round. Waits for data come every `unit` steps.
    """
    numbers = [number for number in steps if beside is None or number in beside]
    size = unit * math.ceil(max(LEAST_WINDOW_STEPS, len(numbers) / MOST_WINDOWS) / unit)
    windows = [numbers[start : start + size] for start in range(0, len(numbers) - size + 1, size)]
    if len(windows) < 2 * LEAST_WINDOWS:
        return None
    logs = [
        math.log(sum(steps[each] for each in window) / (sum(beside[each] for each in window) if beside else 1))
        for window in windows
    ]
    cuts = range(LEAST_WINDOWS, len(logs) - LEAST_WINDOWS + 1)
    cut = min(cuts, key=lambda cut: _scatter(logs[:cut]) + _scatter(logs[cut:]))
    shift = abs(statistics.median(logs[cut:]) - statistics.median(logs[:cut]))
    noise = statistics.median(abs(after - before) for before, after in pairwise(logs))
    error = noise * math.sqrt(1 / cut + 1 / (len(logs) - cut))
    if shift <= max(LEAST_PAIRED_STAGE if beside else LEAST_STAGE, DRIFTS * drift, STANDARD_ERRORS * error):
        return None
    means = [statistics.fmean(steps[each] for each in window) for window in windows]
    usual_ms, ms = statistics.median(means[:cut]), statistics.median(means[cut:])
    near = [*windows[cut - 1], *windows[cut]]

    def misfit(first: int) -> float:
        return sum(abs(steps[each] - (usual_ms if each < first else ms)) for each in near)

    return LaterWork(kind="stage", steps=[min(near, key=misfit)], ms=ms, usual_ms=usual_ms)


def _scatter(values: Sequence[float]) -> float:
    middle = statistics.median(values)
    return sum(abs(value - middle) for value in values)


def extra_ms(work: LaterWork, last_step: int) -> float:
    """How much time it adds or saves up to that step."""
    return abs(work.ms - work.usual_ms) * (last_step - work.steps[0] if work.kind == "stage" else len(work.steps))


def is_repeated(first: LaterWork, second: LaterWork, last_step: int) -> bool:
    """Noise falls on any step, and the script's own work on the same one in every trial."""
    if second.kind != first.kind:
        return False
    if first.kind == "stage":
        same_way = (first.ms > first.usual_ms) == (second.ms > second.usual_ms)
        return same_way and abs(first.steps[0] - second.steps[0]) <= SAME_PLACE * last_step + LEAST_WINDOW_STEPS
    # Not exactly, since a script may save by the clock.
    return any(abs(one - other) <= SAME_PLACE * one for one in first.steps for other in second.steps)
