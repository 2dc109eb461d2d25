"""The lines of the user's code that take a step's time."""

from msgspec import Struct


class Line(Struct, frozen=True, kw_only=True):
    """The time of one line in one phase."""

    file: str
    """Relative to the working folder, where it lies below it."""

    line: int
    source: str = ""
    function: str
    calls: str | None = None
    """The library function beneath it that took most of that time."""

    phase: str
    ms_per_step: float
    share: float = 0.0
    """Of the step, from 0 to 1."""
