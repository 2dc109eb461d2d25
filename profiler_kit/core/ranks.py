"""Several ranks' timings as one."""

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from profiler_kit.core.measurement import COMMUNICATION, DATA, OTHER, Block, GpuSample, Memory, Totals

STRAGGLING = 0.10
"""The share of a step by which a rank must lag to be named."""


class RankSteps(NamedTuple):
    """What one rank has timed. Only a watched loop has totals."""

    blocks: list[Block]
    memory: Memory
    totals: Totals | None = None

    def mean_phase_ms(self) -> dict[str, float]:
        if self.totals:
            return self.totals.mean_phase_ms()
        return {name: statistics.fmean(times) for name, times in self.blocks[0].phase_ms.items()}


def slowest(ranks: list[dict[str, float]]) -> tuple[int, float]:
    """From each rank's phase times: the rank that the others wait for, and by how much it lags them.

    Ranks wait for each other in every step, so their totals are nearly equal, and only their own work tells.
    """
    totals = [sum(phases.values()) for phases in ranks]
    # Also without forward, in which the others wait for a late rank if the model has buffers to broadcast.
    outside = [sum(phases.get(name, 0.0) for name in (DATA, "update", OTHER)) for phases in ranks]
    working = [total - phases.get(COMMUNICATION, 0.0) for total, phases in zip(totals, ranks, strict=True)]
    lag, rank = max(
        (own[rank] - statistics.median(own[:rank] + own[rank + 1 :] or own), rank)
        for own in ([outside, working] if working != totals else [totals])
        for rank in range(len(ranks))
    )
    return rank, lag


def merge(ranks: list[RankSteps]) -> tuple[int, RankSteps]:
    """Which rank is the slowest, and its steps with what all ranks did in them."""
    index = slowest([rank.mean_phase_ms() for rank in ranks])[0]
    blocks, _, totals = ranks[index]
    merged = []
    for block in blocks:
        # A trial's ranks time the same steps. Watched ones each keep a sample, so take the next in time.
        same_steps = [_at(block.ended_at, rank.blocks) for rank in ranks]
        samples = _sum([other.samples and other.samples * block.steps / other.steps for other in same_steps])
        tokens = _sum([other.tokens and other.tokens * block.steps / other.steps for other in same_steps])
        together = structs.replace(
            block,
            samples=samples and round(samples),
            tokens=tokens and round(tokens),
            finite=all(other.finite for other in same_steps),
            compilations=max(other.compilations for other in same_steps),
            gpu=_all_cards([other.gpu for other in same_steps]),
            energy_j=_sum([other.energy_j and other.energy_j * block.steps / other.steps for other in same_steps]),
        )
        if totals is None:  # A trial's ranks share one machine, so one's CPU time is not other work to the rest.
            together.cpu_s = sum(other.cpu_s for other in same_steps)
            together.other_cpu_s += block.cpu_s - together.cpu_s
            together.ranks = [rank.mean_phase_ms() for rank in ranks]
        merged.append(together)
    if totals:
        per_step = _sum([each.samples and each.samples / each.steps for _, _, each in ranks if each])
        tokens = _sum([each.tokens and each.tokens * totals.steps / each.steps for _, _, each in ranks if each])
        totals = structs.replace(totals, samples=per_step and per_step * totals.steps, tokens=tokens)
    # The rank that needs most decides whether the config fits a device.
    return index, RankSteps(merged, most([rank.memory for rank in ranks]), totals)


def _at(moment: float, blocks: list[Block]) -> Block:
    return blocks[bisect_left(blocks, moment, hi=len(blocks) - 1, key=attrgetter("ended_at"))]


def _sum(values: Sequence[float | None]) -> float | None:
    """The sum, or None if a rank's value is missing: such a total would look right, and be too low."""
    return sum(filter(None, values)) if all(values) else None


def _all_cards(samples: list[GpuSample | None]) -> GpuSample | None:
    """Rank 0's card, with the power and energy of all."""
    cards = [sample for sample in samples if sample]
    if len(cards) < len(samples):
        return None
    return structs.replace(
        cards[0],
        power_w=_sum([card.power_w for card in cards]),
        energy_j=_sum([card.energy_j for card in cards]),
        throttle_reasons=sorted({reason for card in cards for reason in card.throttle_reasons}),
    )


def most(memories: list[Memory]) -> Memory:
    return Memory(
        rss_bytes=max(memory.rss_bytes for memory in memories),
        allocated_bytes=max(filter(None, (memory.allocated_bytes for memory in memories)), default=None),
        workers_bytes=max(filter(None, (memory.workers_bytes for memory in memories)), default=None),
        reserved_bytes=max(filter(None, (memory.reserved_bytes for memory in memories)), default=None),
    )


def rank_path(path: str, rank: int) -> str:
    """Where a rank's file goes, given rank 0's: `trace.json.gz`, then `trace-rank1.json.gz`."""
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}{name.replace('.', f'-rank{rank}.', 1)}" if rank else path
