"""Which batch size to try next, to find the largest that fits."""

CEILING = 1 << 20


def next_size(fits: dict[int, bool], start: int) -> int | None:
    """Double, then bisect to within 2%. None once `largest` is the answer."""
    good, bad = largest(fits), min((size for size in fits if not fits[size]), default=None)
    if bad is None:
        return None if good >= CEILING else min(2 * good, CEILING) or start
    return None if bad - good <= max(1, good // 50) else (good + bad) // 2


def largest(fits: dict[int, bool]) -> int:
    """Zero when not even one sample fits."""
    return max((size for size in fits if fits[size]), default=0)
