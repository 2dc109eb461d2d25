"""Which batch size to try next, to find the largest that fits."""

import math

CEILING = 1 << 20
MOST_PREDICTIONS = 8


def next_size(fits: dict[int, bool], start: int, *, predicted: bool = False) -> int | None:
    """Walk away from `start` until both sides are seen, then bisect to within 2%. None once `largest` is the answer.

    It doubles, but from a `predicted` start it takes small steps at first.
    """
    good, bad = largest(fits), min((size for size in fits if not fits[size]), default=None)
    factor = min(2.0, 1 + 0.04 * 2 ** len(fits)) if predicted else 2.0
    if bad is None:
        return None if good >= CEILING else min(math.ceil(factor * good), CEILING) or start
    if bad - good <= max(1, good // 50):
        return None
    return (good + bad) // 2 if good else max(1, int(bad / factor))


def largest(fits: dict[int, bool]) -> int:
    """Zero when not even one sample fits."""
    return max((size for size in fits if fits[size]), default=0)


def next_prediction(levels: dict[int, list[int]], room: int, start: int) -> int | None:
    """`levels` has the bytes at each operator, for the sizes predicted so far. None once `largest` is the answer.

    At each operator the bytes mostly grow in line with the batch, so two sizes give the answer and a third checks it.
    """
    fits = {size: max(each) <= room for size, each in levels.items()}
    good, bad = largest(fits), min((size for size in fits if not fits[size]), default=CEILING + 1)
    if bad - good <= 1 or len(levels) >= MOST_PREDICTIONS:
        return None
    if len(levels) < 2:
        return start if not levels else start + 1 if start == 2 else 2 * start if good else max(2, start // 2)
    (a, first), (b, second) = list(levels.items())[-2:]
    pairs = zip(first, second, strict=True) if len(first) == len(second) else [(max(first), max(second))]
    limits = [
        a + (room - x) * (b - a) // (y - x) if (y - x) * (b - a) > 0 else CEILING * (max(x, y) <= room)
        for x, y in pairs
    ]
    # The peak alone may lie in the update, which no batch changes, so it says little of far larger ones.
    guess = min(*limits, bad - 1, CEILING if len(first) == len(second) else 4 * max(a, b))
    return guess if guess > good else None
