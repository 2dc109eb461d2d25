"""Add up what a loop's timed steps work on, and count the FLOPs of more steps where they differ."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Protocol

from profiler_kit.core import messages as m
from profiler_kit.core.measurement import WarmUp
from profiler_kit.core.memory import TensorMemory
from profiler_kit.core.work import Work
from profiler_kit.runtime.clock import Clock
from profiler_kit.runtime.drivers.flop_fit import FlopFit, Terms, terms_of
from profiler_kit.runtime.drivers.inputs import Inputs, Shapes, elements
from profiler_kit.runtime.drivers.observer import Observer
from profiler_kit.runtime.recorder import Recorder, Stage, Step

MOST_COUNTS, TRIES = 16, 4
RARE_STEPS = 20
"""A counted step is not timed. So one of a kind that comes now and then is counted only once there were this many."""

LOOKED_AT = 64
"""Of each block's kinds of steps, the latest are held against the counts."""

MUCH_LARGER = 1.1
NO_FREE_STEP = "No step of the warm-up was free to be followed. Give a longer --warmup."


class CountedLoop(Protocol):
    clock: Clock
    recorder: Recorder
    observer: Observer
    steps_seen: int

    @property
    def is_finished(self) -> bool: ...


class LoopWork:
    def __init__(self, loop: CountedLoop) -> None:
        self._loop, self._fit = loop, FlopFit()
        self._steps = self._tokens = self._attempts = self._uncounted = 0
        self._samples = 0.0
        self._terms: Counter[Hashable] = Counter()
        self._only: Terms | None = None
        """The terms of all timed steps, while they are the same."""

        self._uncounted_at: deque[int] = deque(maxlen=2)
        self._left_out: set[str] = set()
        self._first: Shapes | None = None
        self._largest: Shapes = ()
        self._followed: Shapes = ()
        self._shapes_differ = self._sees_no_shapes = False
        self._peak_bytes = 0
        self._unsent_memory: TensorMemory | None = None

    def _add_count(self, step: Step, counted: m.Started) -> None:
        """`counted` has the step's FLOPs and tensors."""
        inputs = Inputs(*step.inputs)
        if self._first is None:
            self._first = inputs.largest()
        if "mfu" not in counted.unavailable:
            self._fit.add(_terms(inputs, step.samples), counted.flops_per_step or 0)
            self._left_out.update(counted.flops_left_out)
            self._sees_no_shapes |= any(not shapes for _, _, shapes in inputs.calls)
        if counted.tensor_memory and (counted.tensor_memory.peak_bytes or 0) > self._peak_bytes:
            self._unsent_memory = counted.tensor_memory if self._peak_bytes else None
            self._peak_bytes, self._followed = counted.tensor_memory.peak_bytes or 0, inputs.largest()

    def add_block(self, steps: list[Step]) -> Work:
        """Call it as the last of these steps has ended."""
        numbers: dict[tuple[object, float], list[int]] = {}
        for number, step in enumerate(steps, self._loop.steps_seen - len(steps)):
            if not step.compilations:
                numbers.setdefault((step.inputs, step.samples if step.samples > 0 else 0), []).append(number)
                self._samples += step.samples
                self._tokens += step.tokens
        kinds = [(Inputs(*fields), samples, own) for (fields, samples), own in numbers.items()]  # type: ignore[misc]
        for inputs, samples, own in kinds:
            terms, shapes = _terms(inputs, samples), inputs.largest()
            self._terms.update({name: size * len(own) for name, size in terms.items()})
            self._only = terms if not self._steps or terms == self._only else None
            self._steps += len(own)
            self._first = shapes if self._first is None else self._first
            self._shapes_differ |= shapes != self._first
            self._largest = max(self._largest, shapes, key=elements)
        work = self.so_far()
        if work.needs_counts and self.can_count:
            unknown = (own for inputs, samples, own in kinds[-LOOKED_AT:] if not self._knows(_terms(inputs, samples)))
            self._uncounted += len(found := sorted(number for own in unknown for number in own))
            self._uncounted_at.extend(found)
        else:
            self._uncounted_at.clear()
        return work

    def _flops(self, terms: Terms) -> float | None:
        """Where a call shows no shapes, as with a graph's batch, a second count must bear out the first."""
        return None if self._sees_no_shapes and len(self._fit.counted) < 2 else self._fit.estimate(terms)

    def _knows(self, terms: Terms) -> bool:
        return self._flops(terms) is not None

    def _mean_flops(self) -> float | None:
        return self._flops(self._only or {name: size / self._steps for name, size in self._terms.items()})

    @property
    def can_count(self) -> bool:
        return self._attempts < MOST_COUNTS and not self._fit.has_failed

    @property
    def needs_counts(self) -> bool:
        return bool(self._steps and self._fit.counted) and self._mean_flops() is None

    def so_far(self) -> Work:
        memory, self._unsent_memory = self._unsent_memory, None
        is_too_small = self._followed and elements(self._largest) > MUCH_LARGER * elements(self._followed)
        return Work(
            samples=self._samples / self._steps if self._samples > 0 else None,
            tokens=self._tokens / self._steps if self._tokens else None,
            flops=self._mean_flops() if self._steps else None,
            flops_left_out=sorted(self._left_out),
            needs_counts=self.needs_counts,
            padding=self._loop.observer.padding(self._tokens),
            trained_parameters=self._loop.observer.trained_parameters(),
            largest_input_shapes=list(map(list, self._largest)) if self._shapes_differ else None,
            tensor_memory=memory,
            followed_shapes=list(map(list, self._followed)) if is_too_small else None,
        )

    def next_count(self) -> tuple[int, int] | None:
        """If one is needed: in how many steps the next uncounted kind should come, and the interval of such steps."""
        if len(self._uncounted_at) < 2 or not self.can_count:
            return None
        before, last = self._uncounted_at
        if (interval := last - before) > 1 and self._uncounted < RARE_STEPS:
            return None
        return (last - self._loop.steps_seen) % interval, interval

    def count_in_warm_up(self, started: m.Started, most: int) -> Stage[int]:
        """The FLOPs and tensors of one of the next `most` steps. Gives how many steps that took."""
        loop, taken = self._loop, 0
        started.unavailable = {"mfu": NO_FREE_STEP, "tensor_memory": NO_FREE_STEP}
        while taken < most and not loop.is_finished and loop.observer.start_counting(started, self._phase):
            steps = yield from self._follow(lambda: loop.recorder.time(1, warming_up=True))
            taken += len(steps)
            if loop.observer.add_counts(started):
                self._add_count(steps[0], started)
                break
        return taken

    def count(self, tries: float = TRIES) -> Stage[int]:
        """Count the next steps, untimed, until one is of a new kind. Gives how many steps that took."""
        loop, taken = self._loop, 0
        self._uncounted_at.clear()
        while True:
            self._attempts += 1
            counted = m.Started(warm_up=WarmUp(first_step_ms=0, steps=0, step_ms=0))
            began = loop.observer.count_again(counted, self._phase)
            step, *more = yield from self._follow(_untimed_step)
            taken, was_known = taken + 1 + len(more), self._knows(_terms(Inputs(*step.inputs), step.samples))
            # A step that compiles runs some operators twice.
            if began and loop.observer.add_counts(counted) and not step.compilations:
                self._add_count(step, counted)
            if not (was_known and self.can_count and taken < min(tries, TRIES)) or loop.is_finished:
                return taken

    def _phase(self) -> str:
        return self._loop.clock.phase

    def _follow(self, take_step: Callable[[], Stage[list[Step]]]) -> Stage[list[Step]]:
        """The counted step, and any more that it takes until the count can be stopped."""
        try:
            steps = list((yield from take_step()))
            while not (self._loop.observer.stop_counting() or self._loop.is_finished):
                steps += yield from take_step()
        finally:
            self._loop.observer.stop_counting()
        return steps


def _untimed_step() -> Stage[list[Step]]:
    return (yield 1)


def _terms(inputs: Inputs, samples: float) -> Terms:
    return terms_of(inputs, samples if samples > 0 else 1)
