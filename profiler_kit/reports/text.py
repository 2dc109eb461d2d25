"""How numbers and users' text are written."""

import math
import re
from collections.abc import Iterable

DASH = "-"

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def figure(value: float | None) -> str:
    """Three significant digits, which is all that a timing supports, and never an exponent."""
    if value is None or not math.isfinite(value):
        return DASH
    rounded = float(f"{value:.3g}")
    if abs(rounded) >= 100 or rounded == 0:
        return f"{value + 0.0:,.0f}"
    return f"{value:.{min(6, 2 - math.floor(math.log10(abs(rounded))))}f}"


def scaled(value: float | None, unit: str) -> str:
    if value is None or not math.isfinite(value):
        return DASH
    power = min(5, max(0, int(math.log10(max(abs(float(f"{value:.3g}")), 1)) // 3)))
    number = figure(value / 1000**power) if power else f"{value:.0f}"
    return f"{number} {' kMGTP'[power].strip()}{unit}".strip()


def duration(ms: float | None) -> str:
    if ms is None:
        return DASH
    return f"{figure(ms / 1000)} s" if ms >= 10_000 else f"{figure(ms)} ms"


def signed(value: float) -> str:
    return f"{'+' if value > 0 else ''}{figure(value)}"


def percent(share: float | None) -> str:
    if share is None:
        return DASH
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def joined(parts: Iterable[object], separator: str = ", ") -> str:
    return separator.join(str(part) for part in parts if part)
