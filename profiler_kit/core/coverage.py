"""Which of a script's steps a result covers, and what came after them. Steps count from 1."""

from typing import Literal

from msgspec import Struct


class LaterWork(Struct, frozen=True, kw_only=True):
    """What a long trial found, and the short ones miss or give the wrong weight."""

    kind: Literal["stage", "long_steps", "unfinished"]
    steps: list[int]
    """A stage's first step, the long steps, or the last step before those that did not end in time."""

    ms: float
    """A step of the stage, a long step, or how long the unfinished steps were waited for."""

    usual_ms: float
    every: int | None = None
    """The interval of long steps that came regularly."""


class Coverage(Struct, frozen=True, kw_only=True):
    first_step: int
    last_step: int
    """The steps that the figures and the verdict come from. Where trials differ, half went this far."""

    ran_to: int | None = None
    """The last step of the long trial. None without one."""

    found: LaterWork | None = None
    from_long_trials: bool = False
    """Whether two long trials found the same, so that the figures come from those two."""


class LineRange(Struct, frozen=True):
    file: str
    line: int
    last_line: int


class LinesNotRun(Struct, frozen=True):
    """Of the gate: the changed lines that had not run by `last_step`."""

    last_step: int
    lines: list[LineRange]
