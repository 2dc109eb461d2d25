"""Intervals and verdicts. The unit of evidence is one round's log ratio."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from profiler_kit.core.config import MIN_ROUNDS
from profiler_kit.core.result import Verdict

ALPHA = 0.05

EARLY_ALPHAS, LAST_ALPHA = {2: 0.03, 3: 0.01, 4: 0.01}, 0.04
"""Alpha spending: how often the interval may miss after so many rounds, and from the fifth on.

Half of the misses flatter the candidate, so all the looks together claim a false gain at most 4.5% of the time.
"""

LEAST_SPREAD = 0.05
"""Fewer than five rounds say little about their own spread, so it is taken to be at least this."""


@dataclass(frozen=True, slots=True)
class Interval:
    """A log ratio and the half-width of its interval."""

    centre: float
    half_width: float

    @property
    def ratio(self) -> float:
        return math.exp(self.centre)

    @property
    def low(self) -> float:
        return math.exp(self.centre - self.half_width)

    @property
    def high(self) -> float:
        return math.exp(min(self.centre + self.half_width, 700))


def t_critical(degrees: float, candidates: int, alpha: float = ALPHA) -> float:
    """The t value, with Bonferroni's correction: the intervals of all the candidates hold together 95% of the time."""
    from scipy.special import stdtrit  # Slow to import, and a single config never needs it.

    return float(stdtrit(degrees, 1 - alpha / 2 / candidates))


def paired(log_ratios: Sequence[float], candidates: int = 1, least_variance: float = 0.0) -> Interval:
    count = len(log_ratios)
    if count < MIN_ROUNDS:
        return Interval(statistics.fmean(log_ratios), math.inf)
    error = max(statistics.stdev(log_ratios), math.sqrt(least_variance)) / math.sqrt(count)
    return Interval(statistics.fmean(log_ratios), t_critical(count - 1, candidates) * error)


def sequential(log_ratios: Sequence[float], least_variance: float = 0.0) -> Interval:
    """The interval of one candidate, where the rounds may stop from the second on because of what they show."""
    count, centre = len(log_ratios), statistics.fmean(log_ratios)
    if count < min(EARLY_ALPHAS):
        return Interval(centre, math.inf)
    spread = max(statistics.stdev(log_ratios), math.sqrt(least_variance))
    width = t_critical(count - 1, 1, EARLY_ALPHAS.get(count, LAST_ALPHA)) * spread
    return Interval(centre, max(width, 2 * LEAST_SPREAD * (count in EARLY_ALPHAS)) / math.sqrt(count))


def unpaired(baseline: Sequence[float], candidate: Sequence[float], candidates: int = 1) -> Interval:
    """The interval from each side's log throughput per round, with the smaller side's degrees of freedom."""
    centre, count = statistics.fmean(candidate) - statistics.fmean(baseline), min(len(baseline), len(candidate))
    if count < MIN_ROUNDS:
        return Interval(centre, math.inf)
    error = math.sqrt(sum(statistics.variance(side) / len(side) for side in (baseline, candidate)))
    return Interval(centre, t_critical(count - 1, candidates) * error)


def verdict(interval: Interval, tolerance: float) -> Verdict:
    size, margin = abs(interval.centre), math.log1p(tolerance)
    if size + interval.half_width <= margin:
        return "same"
    if size > interval.half_width and size > margin:
        return "faster" if interval.centre > 0 else "slower"
    return "unclear"


def shows_slowdown(interval: Interval, threshold: float) -> bool:
    """Whether the whole interval says that a sample takes more than `threshold` longer."""
    return interval.centre + interval.half_width < -math.log1p(threshold)


def trimmed_mean(values: Sequence[float]) -> float:
    """The mean of the middle half: nearly as steady as the median under spikes, and sharper without them."""
    cut = (len(values) + 1) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])
