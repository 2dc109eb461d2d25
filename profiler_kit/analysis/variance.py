"""Where the spread of a comparison's rounds comes from: within each pair of processes, or between them."""

import statistics
from typing import NamedTuple

TRIMMING_COST = 1.2
"""The variance of the mean of the middle half, over that of the plain mean."""

IQR_OF_NORMAL = 1.349


class Variance(NamedTuple):
    """The variance of one round's log ratio."""

    within: float
    """What longer rounds would shrink."""

    between: float
    """What only more rounds would."""

    turn_spread: float
    """The standard deviation of one turn's log ratio."""


def split(ratios: list[float], turns: list[list[float]]) -> Variance | None:
    """`turns` has each round's log ratios, turn by turn. None if there are too few to tell."""
    usable = [gains for gains in turns if len(gains) >= 3]
    if len(ratios) < 2 or len(usable) < 2:
        return None
    # Pooled, since a round has few turns. The median makes one of them zero, which the factor makes up for.
    gaps = [(x - statistics.median(gains)) * (len(gains) / (len(gains) - 1)) ** 0.5 for gains in usable for x in gains]
    low, _, high = statistics.quantiles(gaps, n=4)
    spread = (high - low) / IQR_OF_NORMAL
    within = statistics.fmean(TRIMMING_COST * spread**2 / len(gains) for gains in usable)
    return Variance(within, max(0.0, statistics.variance(ratios) - within), spread)
