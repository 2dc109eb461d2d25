"""The rule for a watched loop whose memory keeps growing."""

import itertools
import statistics
from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import Diagnosis
from profiler_kit.analysis.findings.evidence import TimingEvidence
from profiler_kit.analysis.summary import blocks_of
from profiler_kit.core.measurement import LiveMemory

POINTS = 4
WITH_EVIDENCE, WITHOUT = 1_000, 500_000
"""The least bytes a step that count, with and without something that a step is known to have left behind."""


def growth_per_step(readings: list[LiveMemory]) -> float | None:
    """The memory's growth per step. None unless it is steady up to the last reading: a warm-up levels off."""
    later = [each for each in readings if each.step >= readings[-1].step / 2]
    later = later if len(later) >= POINTS else readings[-POINTS:]
    if len(later) < POINTS:
        return None
    parts = [later[len(later) * at // POINTS : len(later) * (at + 1) // POINTS] for at in range(POINTS)]
    floors = [min(part, key=lambda each: each.bytes) for part in parts]
    rates = [(b.bytes - a.bytes) / max(1, b.step - a.step) for a, b in itertools.pairwise(floors)]
    return rate if min(rates) > (rate := statistics.median(rates)) / 2 > 0 else None


def memory_grows(seen: TimingEvidence) -> Iterator[Diagnosis]:
    readings = [block.live for block in blocks_of(seen.raw) if block.live]
    if not (rate := growth_per_step(readings)) or rate < (WITH_EVIDENCE if (kept := readings[-1].kept) else WITHOUT):
        return
    size = f"{rate / 1e6:,.3g} MB" if rate >= 1e6 else f"{rate / 1e3:,.3g} kB"
    said = f"Memory grows by {size} in each step, and was still growing at step {readings[-1].step:,}."
    if kept:
        said += f" What one early step made is still alive: {kept}."
    yield Diagnosis("memory_grows", said, "Look for tensors that go into a list or a sum. Keep .item() of a loss.")
