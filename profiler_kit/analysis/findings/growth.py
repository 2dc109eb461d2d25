"""The rules for memory that keeps growing, in a watched loop or in its loader's workers."""

import itertools
import statistics
from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import Diagnosis
from profiler_kit.analysis.findings.evidence import TimingEvidence
from profiler_kit.analysis.summary import blocks_of
from profiler_kit.core.measurement import LiveMemory

WORKERS_LEAST_BYTES = 20_000_000
"""What workers must have gained. Less may be the batches that they hold at the moment."""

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


def growth_in_workers(seen: TimingEvidence) -> float | None:
    """The growth per step of a loader's workers. Those of all epochs are compared at the same age."""
    filling = seen.raw.facts.loader.read_ahead
    found = sorted((x.workers.steps, x.workers.bytes) for x in blocks_of(seen.raw) if x.workers)
    if not (readings := [LiveMemory(steps, size) for steps, size in found if steps > filling]):
        return None
    rate = growth_per_step(readings)
    return rate if rate and rate * readings[-1].step / 2 >= WORKERS_LEAST_BYTES else None


def _size(rate: float) -> str:
    return f"{rate / 1e6:,.3g} MB" if rate >= 1e6 else f"{rate / 1e3:,.3g} kB"


def workers_grow(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if not (rate := growth_in_workers(seen)):
        return
    facts, steps = seen.raw.facts, max(x.workers.steps for x in blocks_of(seen.raw) if x.workers)
    where = "worker" if facts.loader.num_workers == 1 else "workers"
    said = f"Memory grows by {_size(rate)} in each step in the loader's {where}, and still did after {steps:,} steps."
    if facts.epoch_steps and not facts.loader.persistent_workers:
        said += f" Only the end of an epoch frees it, by then {rate * facts.epoch_steps / 1e6:,.0f} MB."
    advice = "Look for a cache in the dataset. Keep its index in an array: a forked worker copies the lists it reads."
    yield Diagnosis("memory_grows", said, advice)


def memory_grows(seen: TimingEvidence) -> Iterator[Diagnosis]:
    readings = [block.live for block in blocks_of(seen.raw) if block.live]
    if not (rate := growth_per_step(readings)) or rate < (WITH_EVIDENCE if (kept := readings[-1].kept) else WITHOUT):
        return
    said = f"Memory grows by {_size(rate)} in each step, and was still growing at step {readings[-1].step:,}."
    if kept:
        said += f" What one early step made is still alive: {kept}."
    yield Diagnosis("memory_grows", said, "Look for tensors that go into a list or a sum. Keep .item() of a loss.")
