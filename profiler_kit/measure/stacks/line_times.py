"""Match stack samples to the phases of the timed steps, and work out each line's time from them.

The clock gives each phase's time exactly. The samples that fell into a phase only divide that time among its lines.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from profiler_kit.analysis import stacks
from profiler_kit.analysis.stacks import Frame, Location
from profiler_kit.core.lines import Line, PhaseSpans, is_users
from profiler_kit.core.measurement import DATA
from profiler_kit.measure.stacks.py_spy import SampleWindow, StackSample

MAX_STRETCHES = 256
LAGS_NS = sorted(range(0, 60_000_000, 250_000), key=lambda lag: abs(lag - 2_000_000))
"""How long py-spy may have taken to start its clock, the likeliest first."""

AS_GOOD = 0.97
SURELY_AGAIN = 4
"""Within so many mean pauses, py-spy takes another sample 98 times in 100."""

LOADER, MOVING, STILL = "a loader", "moving", "still"
"""Who may be making what the loop waits for. A thread that never leaves its line may only be sleeping."""


class _Seen(NamedTuple):
    """The loop's own thread."""

    phase: str
    place: Location
    waits: bool


@dataclass
class _Stretch:
    """Consecutive steps. Samples are weighed by the time that they stand for."""

    first_step: int
    last_step: int
    steps: float = 0.0
    samples: float = 0.0
    phase_ns: Counter[str] = field(default_factory=Counter)
    loop: Counter[_Seen] = field(default_factory=Counter)
    workers: Counter[tuple[str, Location]] = field(default_factory=Counter)
    hits: Counter[_Seen | Location] = field(default_factory=Counter)
    """The number of samples, of the loop's thread and of the workers' places."""

    def add(self, other: "_Stretch") -> None:
        self.last_step, self.steps = other.last_step, self.steps + other.steps
        self.samples += other.samples
        self.phase_ns.update(other.phase_ns)
        self.loop.update(other.loop)
        self.workers.update(other.workers)
        self.hits.update(other.hits)


class _PhaseTimeline:
    """The spans of several blocks, in order."""

    def __init__(self, blocks: list[PhaseSpans]) -> None:
        self.names = list(dict.fromkeys(name for each in blocks for name in each.phases))
        rows = [np.frombuffer(each.rows, np.int64).reshape(-1, 4) for each in blocks]
        self.start, self.end, _, self.step = np.concatenate(rows).T
        codes = [np.array([self.names.index(name) for name in each.phases]) for each in blocks]
        self.phase = np.concatenate([code[each[:, 2]] for code, each in zip(codes, rows, strict=True)])
        self.block = np.repeat(np.arange(len(rows)), [len(each) for each in rows])

    def at(self, times_ns: np.ndarray) -> np.ndarray:
        """The span that holds each time, or -1."""
        index = np.searchsorted(self.start, times_ns, side="right") - 1
        return np.where((index >= 0) & (times_ns < self.end[index]), index, -1)


class LineTimes:
    """Of one process and its workers. Its memory is bounded, however long the training is."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []

    def add(self, blocks: list[PhaseSpans], loop: SampleWindow, children: list[SampleWindow]) -> None:
        if not (blocks and (samples := loop.threads.get(thread := blocks[-1].thread))):
            return
        timeline, loop_lines = _PhaseTimeline(blocks), set(blocks[-1].loop_lines)
        zero_ns = loop.started_ns + _lag_ns(timeline, loop.started_ns, samples)
        stretches = _covered(timeline, zero_ns + samples[0].at_ns, zero_ns + samples[-1].at_ns)
        timed = {timeline.names[code] for code in np.unique(timeline.phase)}
        for code, phase in enumerate(timeline.names):
            for stack, block, ns, hits in _weighed(timeline, zero_ns, samples, loop.rate, code):
                # On a busy machine, py-spy may note a sample's time too late.
                is_late = (sure := stacks.sure_phase(stack)) in timed and sure != phase
                if not (is_late or stacks.is_profkits(stack)) and (place := stacks.place_of(stack, loop_lines)):
                    # A trainer may wait for its batch in native code, as Keras does on TensorFlow.
                    is_trainers = phase == DATA and not (is_users(place.file) or stacks.is_fetching(stack))
                    seen = _Seen(phase, place, is_trainers or stacks.awaits_a_result(stack))
                    stretches[block].loop[seen] += ns
                    stretches[block].hits[seen] += hits
                    stretches[block].samples += ns * loop.rate / 1e9
        others = [(loop, each) for key, each in loop.threads.items() if key != thread]
        for window, samples in [*others, *((child, each) for child in children for each in child.threads.values())]:
            for stack, block, ns, hits in _weighed(timeline, window.started_ns, samples, window.rate):
                if stacks.is_working(stack, in_child=window is not loop) and (place := stacks.place_of(stack)):
                    kind = LOADER if stacks.is_fetching(stack) else MOVING if len(samples) > 2 else STILL
                    stretches[block].workers[kind, place] += ns
                    stretches[block].hits[place] += hits
        self._stretches += [each for each in stretches if each.steps]
        while len(self._stretches) > MAX_STRETCHES:
            lengths = [second.last_step - first.first_step for first, second in pairwise(self._stretches)]
            shortest = lengths.index(min(lengths))
            self._stretches[shortest].add(self._stretches.pop(shortest + 1))

    def lines(self, wanted: Callable[[range], bool] = bool) -> tuple[float, int, list[Line]]:
        """Of the stretches whose steps are `wanted`: how many steps were sampled, how often, and the lines."""
        total = _Stretch(0, 0)
        stretches = [each for each in self._stretches if wanted(range(each.first_step, each.last_step + 1))]
        for each in stretches:
            total.add(each)
        sampled_ns: Counter[str] = Counter()
        by_place = defaultdict[tuple[Location, bool], Counter[str]](Counter)
        for (phase, place, waits), ns in total.loop.items():
            sampled_ns[phase] += ns
            by_place[place, waits][phase] += ns
        times = defaultdict[tuple[Location, str], float](float)
        hits: Counter[tuple[Location, str]] = Counter()
        for each in stretches:
            for seen, ns in each.loop.items():
                seen_in, place, waits = seen
                ms = total.phase_ns[seen_in] * ns / sampled_ns[seen_in] / total.steps / 1e6
                # A sample near a phase's edge may fall into the next, so a place goes to the phase that has most of it.
                phase = by_place[place, waits].most_common(1)[0][0]
                # The workers' lines of the same moments, since a wait may have another cause than the one before.
                makers = (waits and (_makers(each.workers, phase) or _makers(total.workers, phase))) or {place: 1}
                for maker, own_ns in makers.items():
                    times[maker, phase] += ms * own_ns / sum(makers.values())
                    hits[maker, phase] += each.hits[seen]
                    if maker != place:  # A worker's line needs samples of the wait, and of its own.
                        hits[maker, phase] = min(hits[maker, phase], total.hits[maker])
        lines = [
            Line(**place._asdict(), phase=phase, ms_per_step=ms, samples=hits[place, phase])
            for (place, phase), ms in times.items()
        ]
        return total.steps, round(total.samples), lines


def _makers(workers: Counter[tuple[str, Location]], phase: str) -> dict[Location, int]:
    """The lines among which a wait in that phase is divided."""
    for wanted in (LOADER, MOVING, STILL) if phase == DATA else (MOVING,):
        if found := {place: ns for (kind, place), ns in workers.items() if kind == wanted}:
            return found
    return {}


def _lag_ns(timeline: _PhaseTimeline, started_ns: int, samples: list[StackSample]) -> int:
    """The offset of py-spy's clock: the likeliest of those at which each stack keeps best to one phase."""
    numbers: dict[tuple[Frame, ...], int] = {}
    stack = np.array([numbers.setdefault(each.stack, len(numbers)) for each in samples])
    times_ns, kinds = started_ns + np.array([each.at_ns for each in samples]), len(timeline.names) + 1
    # The last kind is the time in no span.
    possible = np.array(
        [[sure in (None, name) for name in timeline.names] + [True] for sure in map(stacks.sure_phase, numbers)]
    )

    def agreeing(lag_ns: int) -> int:
        span = timeline.at(times_ns + lag_ns)
        phase = np.where(span < 0, kinds - 1, timeline.phase[span])
        counts = np.bincount(stack * kinds + phase, minlength=len(numbers) * kinds)
        return int((counts.reshape(-1, kinds) * possible).max(axis=1).sum())

    scores = list(map(agreeing, LAGS_NS))
    return next(lag for lag, score in zip(LAGS_NS, scores, strict=True) if score >= AS_GOOD * max(scores))


def _covered(timeline: _PhaseTimeline, first_ns: int, last_ns: int) -> list[_Stretch]:
    """For each block, the part of it that lies between those times."""
    inside_ns = (timeline.end.clip(first_ns, last_ns) - timeline.start.clip(first_ns, last_ns)).astype(float)
    stretches = []
    for block in range(timeline.block[-1] + 1):
        own = slice(*np.searchsorted(timeline.block, [block, block + 1]))
        steps = timeline.step[own] - timeline.step[own][0]
        whole_ns = np.bincount(steps, timeline.end[own] - timeline.start[own])
        stretch = _Stretch(int(timeline.step[own][0]), int(timeline.step[own][-1]))
        stretch.steps = float((np.bincount(steps, inside_ns[own]) / whole_ns.clip(1)).sum())
        by_phase = np.bincount(timeline.phase[own], inside_ns[own])
        stretch.phase_ns.update(dict(zip(timeline.names, map(int, by_phase), strict=False)))
        stretches.append(stretch)
    return stretches


def _weighed(
    timeline: _PhaseTimeline, zero_ns: int, samples: list[StackSample], rate: int, phase: int | None = None
) -> Iterator[tuple[tuple[Frame, ...], int, int, int]]:
    """Each stack seen in a phase, its block, the phase's nanoseconds until the next such stack, and its samples.

    Without a phase, it is the stacks and the time of all spans.
    """
    # py-spy writes a stack only when it has changed. One that lasted far longer than a sample was seen again.
    apart_ns = SURELY_AGAIN * 10**9 // rate
    seen = [
        (index, at_ns)
        for index, (sample, following) in enumerate(pairwise(samples))
        for at_ns in range(sample.at_ns, max(sample.at_ns + 1, following.at_ns - apart_ns), apart_ns)
    ]
    indexes, times_ns = np.array(seen, np.int64).reshape(-1, 2).T + np.array([[0], [zero_ns]])
    counts = np.ones(len(timeline.phase), bool) if phase is None else timeline.phase == phase
    if phase is not None:
        # It was seen again in the phase that it began in. The phases in between may have had no sample.
        span = timeline.at(times_ns)
        began_in = span[np.searchsorted(indexes, indexes)]
        kept = (span >= 0) & counts[span] & ((began_in < 0) | counts[began_in])
        indexes, times_ns = indexes[kept], times_ns[kept]
    edges = np.column_stack([timeline.start, timeline.end]).ravel()
    lengths = (timeline.end - timeline.start) * counts
    elapsed = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).ravel()
    weights = np.diff(np.interp([*times_ns, zero_ns + samples[-1].at_ns], edges, elapsed))
    # Only until the stack changed can the same sample have been taken again.
    changed_ns = zero_ns + np.array([each.at_ns for each in samples])[indexes + 1]
    lasted_ns = np.minimum(weights, np.interp(changed_ns, edges, elapsed) - np.interp(times_ns, edges, elapsed))
    hits = (lasted_ns * rate / 1e9).round().clip(1)
    blocks = timeline.block[np.searchsorted(timeline.end, times_ns).clip(max=len(timeline.end) - 1)]
    weights *= timeline.at(times_ns) >= 0  # A worker's stack from validation may last into a step.
    for index, block, ns, count in zip(indexes, blocks, weights, hits, strict=True):
        if ns >= 1:
            yield samples[index].stack, block, int(ns), int(count)
