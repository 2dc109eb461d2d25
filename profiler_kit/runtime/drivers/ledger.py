"""Add up a loop's readings by the part of the run that they belong to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from profiler_kit.core.measurement import OTHER
from profiler_kit.core.wall_time import CHECKPOINTS, COMPILING, PROFILING, STEPS, Length, RareCost, Spent
from profiler_kit.runtime.clock import OURS, VALIDATION, Reading, is_saving
from profiler_kit.runtime.drivers.garbage import CollectionTimer
from profiler_kit.runtime.recorder import Step

_INSPECTED = "inspected"
_APART = {OURS: PROFILING, VALIDATION: VALIDATION}


class _Interval(NamedTuple):
    part: str
    start: Reading
    end: Reading

    def is_finished(self) -> bool:
        return not (self.start[2] and self.end[2]) or self.end[2].query()

    def host_s(self) -> float:
        return (self.end[1] - self.start[1]) / 1e9

    def seconds(self) -> float:
        """On a GPU the device's time, since a checkpoint or validation first waits for the steps that are queued."""
        return self.start[2].elapsed_time(self.end[2]) / 1000 if self.start[2] and self.end[2] else self.host_s()


class Ledger:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._unfinished: list[_Interval] = []
        self.collections = CollectionTimer()
        self.forget_steps()

    def forget_steps(self) -> None:
        """Those so far become start-up."""
        self.settle()
        for part in (STEPS, _INSPECTED, COMPILING):
            self._seconds[part] = 0.0
        self._startup_ended_at: float | None = None
        self._steps = self._inspected_steps = self._compiled_steps = 0
        self._early_s: dict[str, float] = {}
        self.length: Length | None = None

    def add_steps(self, steps: list[Step], *, inspected: bool) -> None:
        if self._startup_ended_at is None:
            self.settle()
            self._startup_ended_at = steps[0].readings[0][1] / 1e9 - sum(self._seconds.values())
        compiled = [step.readings for step in steps if step.compilations and self._steps]
        plain = [step.readings for step in steps if not (step.compilations and self._steps)]
        self._unfinished += (*_spans(compiled, COMPILING), *_spans(plain, _INSPECTED if inspected else STEPS))
        self._steps += len(steps)
        self._compiled_steps += len(compiled)
        if self._steps <= 2:
            self._early_s = self._with(())
        self._inspected_steps += len(plain) if inspected else 0

    def add_skipped(self, readings: list[Reading]) -> None:
        """Readings of no step. The parent finds start-up and `other` from its own clock."""
        self._unfinished += [span for span in _spans([readings], OTHER) if span.part != OTHER]

    def settle(self) -> None:
        """Add up what the device has finished. Call it before the events are used again."""
        spans, self._unfinished = self._unfinished, []
        for span in spans:
            if span.is_finished():
                self._seconds[span.part] += span.seconds()
            else:
                self._unfinished.append(span)

    def _with(self, spans: Iterable[_Interval]) -> dict[str, float]:
        """The sums, with the host's time for these spans and for those that the device has yet to finish."""
        seconds = self._seconds.copy()
        for span in (*self._unfinished, *spans):
            seconds[span.part] += span.host_s()
        return dict(seconds)

    def spent(self, steps: list[Step], latest: list[Reading], *, has_ended: bool) -> Spent | None:
        """`steps` have not been added yet, and `latest` runs from the last of them to this moment."""
        if self._startup_ended_at is None:
            return None
        self.settle()
        phase, now_ns, _ = latest[-1]
        seconds = self._with(() if has_ended else _spans([*(step.readings for step in steps), latest], STEPS))
        inspected_s, compiled_s = seconds.pop(_INSPECTED), seconds.pop(COMPILING)
        compiling = [RareCost(COMPILING, self._compiled_steps, compiled_s)] if self._compiled_steps else []
        return Spent(
            startup_ended_at=self._startup_ended_at,
            seconds={**seconds, STEPS: seconds[STEPS] + inspected_s + compiled_s},
            steps=self._steps + len(steps),
            at=now_ns / 1e9,
            under_way=None if has_ended else _part_of(phase, STEPS),
            inspected_steps=self._inspected_steps,
            inspected_s=inspected_s,
            early_s=self._early_s,
            rare_costs=[*compiling, *self.collections.costs()],
            length=self.length,
        )


def _part_of(phase: str, usual: str) -> str:
    return CHECKPOINTS if is_saving(phase) else _APART.get(phase, usual)


def _spans(stretches: Iterable[list[Reading]], usual: str) -> Iterator[_Interval]:
    """Consecutive steps with nothing between them make one span, so that a block costs a GPU few queries."""
    start: Reading | None = None
    last, part = start, usual
    for readings in stretches:
        if not (start and last and readings[0][1] == last[1]):
            if start and last:
                yield _Interval(part, start, last)
            start, part = readings[0], usual
        for reading in readings:
            phase = reading[0]
            if (part != usual or type(phase) is not str or phase in _APART) and (new := _part_of(phase, usual)) != part:
                yield _Interval(part, start, reading)
                start, part = reading, new
        last = readings[-1]
    if start and last:
        yield _Interval(part, start, last)
