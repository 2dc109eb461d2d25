"""A step's time by line, from its stack samples and its trace, and the lines by which two configs differ."""

import difflib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import structs

from profiler_kit.core.explanations import Explanation
from profiler_kit.core.lines import Line, LineChange, SampledLines, short_path
from profiler_kit.core.measurement import DATA, OTHER

MOST_KEPT, MOST_GIVEN, LEAST_SHARE = 100, 30, 0.005
LEAST_SAMPLES, LEAST_OF_A_LINE = 10, 3
"""A phase's time is divided among its samples however few they are, so one or two may stand for all of it."""

LEAST_CHANGE, STANDARD_ERRORS, MOST_CHANGES = 0.02, 3, 4


def summed(lines: Iterable[Line]) -> list[Line]:
    """One entry for each line and phase, the largest first."""
    parts = defaultdict[tuple[str, int, str], list[Line]](list)
    for each in lines:
        parts[each.file, each.line, each.phase].append(each)
    found = []
    for same in parts.values():
        calls: Counter[str | None] = Counter()
        for each in same:
            calls[each.calls] += each.ms_per_step  # type: ignore[assignment]
        counts = [each.samples for each in same if each.samples is not None]
        samples, call = sum(counts) if len(counts) == len(same) else None, calls.most_common(1)[0][0]
        found.append(structs.replace(same[0], calls=call, ms_per_step=sum(calls.values()), samples=samples))
    return sorted(found, key=lambda each: -each.ms_per_step)[:MOST_KEPT]


def pooled(first: SampledLines | None, second: SampledLines | None) -> SampledLines | None:
    """The samples of two trials of one config."""
    if not (first and second):
        return first or second
    steps = first.steps + second.steps
    lines = [line for each in (first, second) for line in _scaled(each.lines, each.steps / steps)]
    source = {file: second.source.get(file, {}) | first.source.get(file, {}) for file in first.source | second.source}
    return structs.replace(
        second, steps=steps, samples=first.samples + second.samples, lines=summed(lines), source=source
    )


def lines_of(
    sampled: SampledLines | None, traced: Explanation | None, phase_ms: Mapping[str, float], on_gpu: bool
) -> list[Line]:
    """`phase_ms` is the mean step. No phase's lines add up to more than the phase."""
    if not sampled or sampled.samples < LEAST_SAMPLES or not (step_ms := sum(phase_ms.values())):
        return []
    found = []
    for phase, ms in phase_ms.items():
        own = [each for each in sampled.lines if each.phase == phase]
        # No sample sees into backward or a GPU. The trace says which line caused that work.
        caused = [each for each in (traced.lines if traced else ()) if each.phase == phase]
        if on_gpu and traced and traced.lines:
            caused = _within(caused, ms)
            # Where a phase has no kernels, such a wait is none of its time on the GPU's clock.
            own = [each for each in own if not caused or (each.file, each.line) not in traced.waiting_lines]
        elif on_gpu and phase not in (DATA, OTHER):
            continue  # The host's lines would be blamed for the kernels that they wait for.
        elif traced and caused:
            caused = _within(_scaled(caused, ms / (traced.phase_ms.get(phase) or _total(caused))), ms)
        own = _within(own, ms - _total(caused))
        found += [*caused, *(each for each in own if each.samples is None or each.samples >= LEAST_OF_A_LINE)]
    named = summed(structs.replace(each, file=short_path(each.file, sampled.folder)) for each in found)
    return [
        structs.replace(each, share=each.ms_per_step / step_ms, source=_text(sampled, each))
        for each in named[:MOST_GIVEN]
        if each.ms_per_step >= LEAST_SHARE * step_ms
    ]


def by_line(lines: list[Line]) -> list[list[Line]]:
    """The phases of each line together, the costliest line first."""
    groups = defaultdict[tuple[str, int], list[Line]](list)
    for each in lines:
        groups[each.file, each.line].append(each)
    return sorted(groups.values(), key=lambda group: -_total(group))


class Side(NamedTuple):
    lines: list[Line]
    samples: int
    scale: float = 1.0
    """From its own milliseconds to those that are compared."""


class _LineTime(NamedTuple):
    line: Line
    ms: float
    variance: float


def line_changes(before: Side, after: Side) -> list[LineChange]:
    """The lines whose time differs by more than sampling can explain, the largest change first."""
    # A line with too few samples has no figure, which is not to say that it took no time.
    least_ms = max(
        max(LEAST_CHANGE, LEAST_OF_A_LINE / max(1, each.samples)) * each.scale * _total(each.lines)
        for each in (before, after)
    )
    found = []
    for old, new in _paired(_times(before), _times(after)):
        line = next(filter(None, (new, old))).line
        change = LineChange(
            file=line.file,
            line=line.line,
            source=line.source,
            before_ms=old.ms if old else 0.0,
            after_ms=new.ms if new else 0.0,
        )
        error = math.sqrt(sum(each.variance for each in (old, new) if each))
        is_edited = old and new and old.line.source != new.line.source  # So it is the likely cause beforehand.
        if abs(change.ms) > max(least_ms, (1 if is_edited else STANDARD_ERRORS) * error):
            found.append(change)
    return sorted(found, key=lambda each: -abs(each.ms))[:MOST_CHANGES]


def _times(side: Side) -> list[_LineTime]:
    """A phase's time is exact, so only how it divides among its lines is uncertain."""
    step_ms, found = _total(side.lines), []
    for group in by_line(side.lines):
        variance = 0.0
        for each in group:
            phase_ms = _total(other for other in side.lines if other.phase == each.phase)
            samples = side.samples * phase_ms / step_ms / 2  # They come at random times, which halves their worth.
            variance += each.ms_per_step * (phase_ms - each.ms_per_step) / samples
        found.append(_LineTime(group[0], side.scale * _total(group), side.scale**2 * variance))
    return found


def _paired(before: list[_LineTime], after: list[_LineTime]) -> list[tuple[_LineTime | None, _LineTime | None]]:
    """Between two commits a line may move, and then it has the same text, or be edited, and then it is near."""
    left, pairs = list(before), dict[_LineTime, _LineTime]()
    for same_text in (True, False):
        for new in (each for each in after if each not in pairs):
            near = [
                old
                for old in left
                if (os.path.basename(old.line.file), old.line.function)
                == (os.path.basename(new.line.file), new.line.function)
                and (old.line.source == new.line.source if same_text else _was_edited(old.line, new.line))
            ]
            if near:
                pairs[new] = min(near, key=lambda old: abs(old.line.line - new.line.line))
                left.remove(pairs[new])
    return [*((pairs.get(new), new) for new in after), *((old, None) for old in left)]


def _was_edited(old: Line, new: Line) -> bool:
    return difflib.SequenceMatcher(None, old.source, new.source).ratio() > 0.8


def _text(sampled: SampledLines, line: Line) -> str:
    return sampled.source.get(line.file, {}).get(line.line, "").strip()


def _total(lines: Iterable[Line]) -> float:
    return sum(each.ms_per_step for each in lines)


def _scaled(lines: list[Line], factor: float) -> list[Line]:
    return [structs.replace(each, ms_per_step=each.ms_per_step * factor) for each in lines]


def _within(lines: list[Line], most_ms: float) -> list[Line]:
    return _scaled(lines, max(0.0, most_ms) / _total(lines)) if _total(lines) > max(0.0, most_ms) else lines
