"""Find the step from which a watched loop has been slower, in memory that does not grow with the training."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from msgspec import structs

from profiler_kit.analysis.lines import Side, line_changes, lines_of
from profiler_kit.analysis.shifts import change_points
from profiler_kit.core.lines import Slowdown
from profiler_kit.core.measurement import Block
from profiler_kit.measure.stacks.sampler import StackSampler

MOST_GROUPS = 1024
LEAST_RISE, LEAST_STEPS, LEAST_S = 1.3, 10, 1.0
"""A rise counts once it has lasted for that many steps and seconds, and for a tenth of the steps."""

NEIGHBOURS, STANDS_OUT = 5, 2


@dataclass
class _StepGroup:
    first_step: int
    steps: int
    phase_ms: Counter[str]

    @property
    def step_ms(self) -> float:
        return sum(self.phase_ms.values()) / self.steps


class StepHistory:
    """Each step's phases. Of a long loop, it keeps sums over equal groups of steps."""

    def __init__(self, size: int = 1) -> None:
        """A group has at least `size` steps. A loader's workers deliver together, so it takes a batch of each."""
        self._groups: list[_StepGroup] = []
        self._size = size

    def add(self, block: Block, numbers: list[int]) -> None:
        """`numbers` are the script's own counts of the block's steps."""
        done = 0
        while done < len(numbers):
            if not self._groups or self._groups[-1].steps >= self._size:
                self._groups.append(_StepGroup(numbers[done], 0, Counter()))
            group = self._groups[-1]
            count = min(self._size - group.steps, len(numbers) - done)
            group.phase_ms.update({phase: sum(times[done : done + count]) for phase, times in block.phase_ms.items()})
            group.steps, done = group.steps + count, done + count
            if len(self._groups) == MOST_GROUPS and group.steps == self._size:
                pairs = zip(self._groups[::2], self._groups[1::2], strict=True)
                self._groups = [_StepGroup(a.first_step, a.steps + b.steps, a.phase_ms + b.phase_ms) for a, b in pairs]
                self._size *= 2

    def slowdown(self, sampler: StackSampler | None = None) -> Slowdown | None:
        """From the first change after which the steps stayed slower, to the end."""
        groups, long_steps = self._without_long_steps()
        times = [each.step_ms for each in groups]
        cuts = change_points([math.log(max(ms, 1e-6)) for ms in times])
        for cut in cuts:
            before, after = groups[:cut], groups[cut:]
            edges = [each for each in (*cuts, len(groups)) if each >= cut]
            least_ms = min(statistics.median(times[start:end]) for start, end in pairwise(edges))
            old, new = _mean_phases(before), _mean_phases(after)
            steps = [sum(each.steps for each in side) for side in (before, after)]
            lasts = min(steps) >= LEAST_STEPS and steps[1] >= sum(steps) / 10 and steps[1] * least_ms >= 1000 * LEAST_S
            before_ms, after_ms = sum(old.values()), sum(new.values())
            if lasts and least_ms > LEAST_RISE * statistics.median(times[:cut]) and after_ms > LEAST_RISE * before_ms:
                phase = max(new, key=lambda name: new[name] - old.get(name, 0.0))
                found = Slowdown(step=after[0].first_step, before_ms=before_ms, after_ms=after_ms, phase=phase)
                return _with_line(found, sampler, long_steps) if sampler else found
        return None

    def _without_long_steps(self) -> tuple[list[_StepGroup], list[int]]:
        """A stall or a checkpoint is no level. Gives the other groups, and a step of each that is left out."""
        times, kept, long_steps = [each.step_ms for each in self._groups], [], []
        for at, group in enumerate(self._groups):
            sides = times[max(0, at - NEIGHBOURS) : at], times[at + 1 : at + 1 + NEIGHBOURS]
            usual_ms = max((statistics.median(side) for side in sides if side), default=math.inf)
            if group.step_ms > STANDS_OUT * usual_ms and (group.step_ms - usual_ms) * group.steps > 1000 * LEAST_S:
                long_steps += [group.first_step, group.first_step + group.steps - 1]
            else:
                kept.append(group)
        return kept, long_steps


def _with_line(slowdown: Slowdown, sampler: StackSampler, long_steps: list[int]) -> Slowdown:
    """Add the line whose time rose most in the phase."""

    def side(first: float, last: float) -> Side:
        found = sampler.lines(lambda x: first <= x[0] and x[-1] <= last and not any(step in x for step in long_steps))
        return Side(
            lines_of(found, None, {slowdown.phase: slowdown.after_ms}, on_gpu=False), found.samples if found else 0
        )

    before, after = side(0, slowdown.step - 1), side(slowdown.step, math.inf)
    return structs.replace(slowdown, line=next((each for each in line_changes(before, after) if each.ms > 0), None))


def _mean_phases(groups: list[_StepGroup]) -> dict[str, float]:
    steps = sum(each.steps for each in groups)
    return {phase: ms / steps for phase, ms in sum((each.phase_ms for each in groups), Counter[str]()).items()}
