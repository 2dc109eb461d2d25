"""Several ranks' timings as one."""

import statistics

from msgspec import structs

from profiler_kit.core.result import COMMUNICATION, DATA, OTHER, Block, GpuSample, Memory

STRAGGLING = 0.10
"""The share of a step by which a rank must lag to be named."""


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


def merged(blocks: list[Block]) -> Block:
    """The slowest rank's steps, with what all ranks did in them."""
    means = [{name: statistics.fmean(times) for name, times in block.phase_ms.items()} for block in blocks]
    block = blocks[slowest(means)[0]]
    cpu_s, samples = sum(each.cpu_s for each in blocks), [each.samples for each in blocks]
    return structs.replace(
        block,
        ranks=means,
        samples=sum(filter(None, samples)) if all(samples) else None,
        finite=all(each.finite for each in blocks),
        compilations=max(each.compilations for each in blocks),
        gpu=_all_cards([each.gpu for each in blocks]),
        cpu_s=cpu_s,
        other_cpu_s=block.other_cpu_s + block.cpu_s - cpu_s,
    )


def _all_cards(samples: list[GpuSample | None]) -> GpuSample | None:
    """Rank 0's card, with the power and energy of all."""
    cards = [sample for sample in samples if sample]
    if len(cards) < len(samples):
        return None
    power, energy = [card.power_w for card in cards], [card.energy_j for card in cards]
    return structs.replace(
        cards[0],
        power_w=sum(filter(None, power)) if all(power) else None,
        energy_j=sum(filter(None, energy)) if all(energy) else None,
        throttle_reasons=sorted({reason for card in cards for reason in card.throttle_reasons}),
    )


def most(memories: list[Memory]) -> Memory:
    """The rank that needs most decides whether the config fits a device."""
    return Memory(
        rss_bytes=max(memory.rss_bytes for memory in memories),
        allocated_bytes=max(filter(None, (memory.allocated_bytes for memory in memories)), default=None),
        reserved_bytes=max(filter(None, (memory.reserved_bytes for memory in memories)), default=None),
    )


def beside(path: str, rank: int) -> str:
    """Where a rank's file goes, given rank 0's: `trace.json.gz`, then `trace-rank1.json.gz`."""
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}{name.replace('.', f'-rank{rank}.', 1)}" if rank else path
