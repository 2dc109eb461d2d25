"""Find where a config's step time shifted and stayed, by more than it varies from run to run."""

import math
import statistics
from itertools import pairwise

from profiler_kit.analysis.intervals import t_critical
from profiler_kit.core.listing import HistoryPoint, Shift

LEAST_SHIFT = 0.05
LEAST_RUNS = 2
"""On each side. One run alone may have met a bad moment."""


def find_shifts(sightings: list[HistoryPoint]) -> list[Shift]:
    counted = [index for index, each in enumerate(sightings) if not each.noisy and 0 < each.step_ms < math.inf]
    logs = [math.log(sightings[index].step_ms) for index in counted]
    if not (cuts := change_points(logs)):
        return []
    edges = [0, *cuts, len(logs)]
    levels = [math.exp(statistics.median(logs[start:end])) for start, end in pairwise(edges)]
    return [
        Shift(
            index=counted[cut],
            before_ms=before,
            after_ms=after,
            from_commit=sightings[counted[cut - 1]].commit,
            to_commit=sightings[counted[cut]].commit,
        )
        for cut, before, after in zip(edges[1:-1], levels, levels[1:], strict=False)
        if abs(math.log(after / before)) > math.log1p(LEAST_SHIFT)
    ]


def change_points(logs: list[float]) -> list[int]:
    """The indexes at which the logarithms of some times move to another level."""
    if len(logs) < 2 * LEAST_RUNS:
        return []
    # From neighbours, of which a few shifts touch only a few. 1.048 makes this a normal's standard deviation.
    noise = 1.048 * statistics.median(abs(a - b) for a, b in pairwise(logs))
    # A median of differences is worth about a third as many independent values.
    return _cuts(logs, 0, len(logs), noise * t_critical(max(2, len(logs) // 3), len(logs)))


def _cuts(logs: list[float], start: int, end: int, least_score: float) -> list[int]:
    """Binary segmentation: cut where the means on either side differ most, and go on in each part."""
    best_score, best, total, left = least_score, None, sum(logs[start:end]), 0.0
    for cut in range(start + 1, end):
        left += logs[cut - 1]
        before, after = cut - start, end - cut
        score = abs(left / before - (total - left) / after) / math.sqrt(1 / before + 1 / after)
        if min(before, after) >= LEAST_RUNS and score > best_score:
            best_score, best = score, cut
    if best is None:
        return []
    # A single stray run moves a mean, and leaves the two sides' ranges overlapping around their medians.
    sides = sorted((logs[start:best], logs[best:end]), key=statistics.median)
    if statistics.median_low(sides[1]) - statistics.median_high(sides[0]) <= math.log1p(LEAST_SHIFT) / 2:
        return []
    return [*_cuts(logs, start, best, least_score), best, *_cuts(logs, best, end, least_score)]
