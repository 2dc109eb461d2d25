"""The clock readings of the step under way, and the phase times that they come to."""

from collections.abc import Callable
from itertools import pairwise
from time import perf_counter_ns
from typing import Any

from profiler_kit.core.result import OTHER

OURS, VALIDATION = "profkit", "validation"
"""Time that belongs to no step."""

MAX_MARKS = 100_000

Mark = tuple[str, int, Any]
"""The phase that begins, the host's clock, and on a GPU an event."""


class Marks:
    def __init__(self) -> None:
        self.phase = OTHER
        self.new_event: Callable[[], Any] | None = None
        self.on_phase: Callable[[str], None] | None = None
        self._marks: list[Mark] = []
        self.pinned: int | None = None

    def enter(self, phase: str, pin: bool = False) -> str:
        """End the current phase, and give its name. `pin` remembers this moment, unless an earlier one is."""
        if pin and self.pinned is None:
            self.pinned = len(self._marks)
        previous, self.phase = self.phase, phase
        if self.on_phase:
            self.on_phase(phase)
        self._marks.append((phase, perf_counter_ns(), self.new_event and self.new_event()))
        return previous

    def rename(self, phase: str) -> None:
        """What the current phase is can show only from what follows it."""
        if self._marks:
            self.phase = phase
            self._marks[-1] = (phase, *self._marks[-1][1:])

    def limit(self) -> None:
        """A loop that never updates must not fill the memory."""
        if len(self._marks) > MAX_MARKS:
            self._marks, self.pinned = self._marks[-1:], None

    def leave_out_pinned(self) -> None:
        """All since the pin was validation. However long that goes on, it takes one mark."""
        if (pin := self.pinned) is not None:
            continues = pin > 0 and self._marks[pin - 1][0] == VALIDATION
            del self._marks[pin + (not continues) :]
            self.rename(VALIDATION)
            self.pinned = None

    def rename_pinned(self, old: str, new: str) -> None:
        pin = len(self._marks) if self.pinned is None else self.pinned
        self._marks[pin:] = [(new if phase == old else phase, at, event) for phase, at, event in self._marks[pin:]]

    def cut(self) -> list[Mark]:
        """The marks so far. Their last is the next step's first, so no time falls between steps."""
        self.enter(OTHER)
        marks, self._marks, self.pinned = self._marks, self._marks[-1:], None
        return marks


def host_ms(marks: list[Mark]) -> dict[str, float]:
    times: dict[str, float] = {}
    for (phase, start, _), (_, end, _) in pairwise(marks):
        times[phase] = times.get(phase, 0.0) + (end - start) / 1e6
    return times


def device_ms(marks: list[Mark]) -> dict[str, float]:
    times: dict[str, float] = {}
    for (phase, _, start), (_, _, end) in pairwise(marks):
        times[phase] = times.get(phase, 0.0) + start.elapsed_time(end)
    return times


def step_only(times: dict[str, float]) -> float:
    """Take out the time that is no step's, and give what went to validation."""
    times.pop(OURS, None)
    return times.pop(VALIDATION, 0.0)
