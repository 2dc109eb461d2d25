"""The clock that times every phase. A mark names the phase that begins and ends the one before, so no time is lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from time import perf_counter_ns
from typing import Any

from profiler_kit.core.facts import Place
from profiler_kit.core.measurement import OTHER, Block, TimedCalls
from profiler_kit.core.wall_time import CHECKPOINTS
from profiler_kit.runtime.device import Device

OURS, VALIDATION = "profkit", "validation"
"""Time that belongs to no step."""

MAX_MARKS = 100_000

Reading = tuple[str, int, Any]
"""The phase that begins, the host's clock, and on a GPU an event."""


class Part(str):
    """A phase that is attributed to one owner, such as one model's forward. It equals the plain phase."""

    name: str

    def __new__(cls, phase: str, name: str) -> "Part":
        part = super().__new__(cls, phase)
        part.name = name
        return part


class Call(str):
    """A stretch of a phase that is one call of a function, such as `gc.collect`. It equals the plain phase."""

    function: str
    place: Place | None

    def __new__(cls, phase: str, function: str, place: Place | None) -> "Call":
        call = super().__new__(cls, phase)
        call.function, call.place = function, place
        return call


def is_saving(phase: str) -> bool:
    return type(phase) is Call and phase.function == CHECKPOINTS


class Clock:
    mark: Callable[[str], object]

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.pinned: int | None = None
        """Where a stretch begins that may yet turn out to be validation."""

        self.on_phase: Callable[[str], None] | None = None
        self.on_skip: Callable[[list[Reading]], None] = lambda readings: None
        self.use(Device())

    def use(self, device: Device, *, may_wait: bool = False) -> None:
        """Time this device from now on. One without events is synchronized at each mark, if `may_wait`."""
        self._device, self._events = device, list[Any]()
        self._drain = device.wait if may_wait and not device.new_event else None
        self.tell(self.on_phase)

    def tell(self, on_phase: Callable[[str], None] | None) -> None:
        """Call `on_phase` at each mark from now on."""
        self.on_phase, append = on_phase, self.readings.append
        if on_phase or self._drain or self._device.new_event:
            self.mark = self._mark_with_device
        else:
            self.mark = lambda phase: append((phase, perf_counter_ns(), None))

    def _mark_with_device(self, phase: str) -> None:
        device, event = self._device, None
        if self._drain:
            self._drain()
        if self.on_phase:
            self.on_phase(phase)
        if device.new_event and (stream := device.stream()) is not None:
            event = self._events.pop() if self._events else device.new_event()
            event.record(stream)
        self.readings.append((phase, perf_counter_ns(), event))

    def reserve(self, marks: int) -> None:
        """Create device events ahead of time. An event is created by its first record, which would slow a step."""
        while self._device.new_event and len(self._events) < marks:
            self._events.append(self._device.new_event())
            self._events[-1].record(self._device.stream())

    def release(self, readings: list[Reading]) -> None:
        """Return a step's events to the pool, but for its last, which is the next step's first."""
        self._events += [event for _, _, event in readings[:-1] if event]

    @property
    def phase(self) -> str:
        return self.readings[-1][0] if self.readings else OTHER

    def cut(self) -> list[Reading]:
        """End the step, and give its readings."""
        self.mark(OTHER)
        readings, self.pinned = self.readings[:], None
        del self.readings[:-1]
        return readings

    def skip(self) -> None:
        """End a stretch that is no step."""
        self.on_skip(self.cut())

    @contextmanager
    def within(self, phase: str) -> Iterator[None]:
        previous = self.phase
        self.mark(phase)
        try:
            yield
        finally:
            self.mark(previous)

    def so_far(self, phase: str) -> list[Reading]:
        """The step's readings, as if `phase` began now."""
        return [*self.readings, (phase, perf_counter_ns(), None)]

    # In a loop of the user's own, what a phase was can show only from what follows it.

    def rename(self, phase: str) -> None:
        if self.readings:
            self.readings[-1] = (phase, *self.readings[-1][1:])

    def name_all(self, phase: str, part: Part) -> None:
        """Attribute the step's unlabelled time in a phase to `part`."""
        self.readings[:] = [
            (part if old == phase and type(old) is str else old, at, event) for old, at, event in self.readings
        ]

    def pin(self) -> None:
        if self.pinned is None:
            self.pinned = len(self.readings)

    def leave_out_pinned(self) -> None:
        """Count all time since the pin as validation. However long that goes on, it takes one reading."""
        if (pin := self.pinned) is not None:
            self.readings[pin:] = _merged(self.readings[pin:], VALIDATION, self.readings[pin - 1][0] if pin else "")
            self.pinned = None

    def leave_out_calls(self) -> None:
        """Count the time from the pin to the end of the last call of a model as validation."""
        readings = self.readings
        calls = (at for at in range(self.pinned or 0, len(readings)) if readings[at][0] == "forward")
        end = 1 + max(calls, default=len(readings))
        later, readings[end:] = readings[end:], []
        self.leave_out_pinned()
        readings += later

    def limit(self) -> None:
        """Cap the number of readings, so that a loop that never updates cannot fill the memory.

        Their time stays in the step, as `other`.
        """
        if len(readings := self.readings) > MAX_MARKS:
            pin = min(len(readings) - 1, len(readings) if self.pinned is None else self.pinned)
            before, pinned = (_merged(part, OTHER) for part in (readings[:pin], readings[pin:-1]))
            if len(before) + len(pinned) > MAX_MARKS // 2:
                before, pinned = before[:1], pinned[:1]
            readings[:-1] = before + pinned
            self.pinned = None if self.pinned is None else len(before)


def _merged(readings: list[Reading], phase: str, previous: str = "") -> list[Reading]:
    """The same time as one phase. Checkpoints, and the time that belongs to no step, stay apart."""
    kept = []
    for old, at, event in readings:
        new = old if old in (OURS, VALIDATION) else Call(phase, CHECKPOINTS, None) if is_saving(old) else phase
        if (new, is_saving(new)) != (previous, is_saving(previous)):
            kept.append((new, at, event))
        previous = new
    return kept


def host_ms(readings: list[Reading]) -> dict[str, float]:
    times: dict[str, float] = {}
    for (phase, start, _), (_, end, _) in pairwise(readings):
        times[phase] = times.get(phase, 0.0) + (end - start) / 1e6
    return times


def device_ms(readings: list[Reading]) -> dict[str, float] | None:
    """Each phase's time on the device. None unless every reading has an event."""
    if not all(event for _, _, event in readings):
        return None
    times: dict[str, float] = {}
    for (phase, _, start), (_, _, end) in pairwise(readings):
        times[phase] = times.get(phase, 0.0) + start.elapsed_time(end)
    return times


def add_parts(readings: list[Reading], block: Block) -> None:
    """Add a step's parts and calls to the block's totals."""
    for index, (phase, _, _) in enumerate(readings):
        if type(phase) is str or len(pair := readings[index : index + 2]) < 2:
            continue
        ms = (device_ms(pair) or host_ms(pair))[phase]
        if type(phase) is Part:
            parts = block.parts_ms.setdefault(str(phase), {})
            parts[phase.name] = parts.get(phase.name, 0.0) + ms
        elif type(phase) is Call and phase not in (OURS, VALIDATION):
            calls = next((x for x in block.calls if (x.function, x.place) == (phase.function, phase.place)), None)
            if calls is None:
                block.calls.append(calls := TimedCalls(phase.function, phase.place))
            calls.count, calls.ms = calls.count + 1, calls.ms + ms


def step_only(times: dict[str, float]) -> float:
    """Remove the time that belongs to no step, and return how much of it went to validation."""
    times.pop(OURS, None)
    return times.pop(VALIDATION, 0.0)
