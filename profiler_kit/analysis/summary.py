"""One config's figures, from its raw timings."""

import statistics
from collections.abc import Iterable

from profiler_kit.core.config import UNKNOWN
from profiler_kit.core.ranks import beside
from profiler_kit.core.result import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    PHASES,
    WHOLE_STEP,
    Block,
    GpuUse,
    Rank,
    Result,
    StepTime,
    Totals,
)

P95_MIN_STEPS = 20
ENERGY_MIN_WINDOW_S = 5.0
"""The driver's energy counter moves only about every 100 ms."""


def blocks_of(result: Result) -> list[Block]:
    return [block for trial in result.trials for block in trial.blocks]


def sound_steps(block: Block, *, inference: bool) -> list[tuple[float, ...]]:
    """The phase times of the steps that did a whole step's work on real numbers."""
    if not (block.finite or inference):
        return []
    skipped = set(block.skipped)
    return [step for index, step in enumerate(zip(*block.phase_ms.values(), strict=True)) if index not in skipped]


def counted_steps(result: Result, blocks: Iterable[Block] | None = None) -> list[tuple[float, ...]]:
    """Sound steps, less the blocks in which something was compiled, if there are others."""
    blocks = blocks_of(result) if blocks is None else list(blocks)
    for chosen in ([block for block in blocks if not block.compilations], blocks):
        if steps := [step for block in chosen for step in sound_steps(block, inference=result.config.inference)]:
            return steps
    return []


def totals_of(result: Result, blocks: list[Block]) -> Totals:
    steps = counted_steps(result, blocks)
    sums = [sum(phase) for phase in zip(*steps, strict=True)]
    taken, given = sum(len(block.step_ms()) for block in blocks), [block.samples for block in blocks]
    samples = sum(filter(None, given)) * len(steps) / taken if all(given) else None
    return Totals(steps=len(steps), phase_ms=dict(zip(blocks[0].phase_ms, sums, strict=False)), samples=samples)


def full_step_ms(result: Result, totals: Totals) -> float:
    """The mean time for a full batch: an epoch's last one may be short."""
    steps = totals.samples / result.samples_per_step if totals.samples and result.samples_per_step else totals.steps
    return sum(totals.phase_ms.values()) / steps


def summarize(result: Result) -> None:
    """Fill in the figures. A config that failed has none, whatever it timed first. A watched loop keeps them."""
    blocks = blocks_of(result)
    watched = result.totals
    steps = sorted(counted_steps(result), key=sum) if watched or result.status in ("ok", "interrupted") else []
    result.skipped_updates = sum(len(block.skipped) for block in blocks) if blocks else None
    if not steps:
        for figure in (
            "step_ms", "phase_ms", "timed_steps", "samples_per_s", "tokens_per_s", "flops_per_s", "first_step_ms",
            "compile_s", "peak_memory_bytes", "peak_reserved_bytes", "cpu_cores_used", "host_phase_ms", "gpu",
            "exposed_communication_ms",
        ):  # fmt: skip
            setattr(result, figure, None)
        return

    totals = [sum(step) for step in steps]
    median = statistics.median(totals)
    p95 = statistics.quantiles(totals, n=20, method="inclusive")[-1] if len(totals) >= P95_MIN_STEPS else None
    result.step_ms = StepTime(median, statistics.fmean(totals), p95)
    result.timed_steps = len(totals)
    result.averaged = bool(watched) or DATA in blocks[0].phase_ms
    if result.averaged:
        sums = watched or totals_of(result, blocks)
        shares = sums.mean_phase_ms()
        result.step_ms, result.timed_steps = StepTime(median, sum(shares.values()), p95), sums.steps
        result.skipped_updates = watched.skipped if watched else result.skipped_updates
        per_s = 1000 / full_step_ms(result, sums)
    else:
        # Shares come from the middle half of the steps, so that one stall cannot tilt them.
        middle = [sum(phase) for phase in zip(*steps[len(steps) // 4 : len(steps) - len(steps) // 4], strict=True)]
        shares = {name: median * part / sum(middle) for name, part in zip(blocks[0].phase_ms, middle, strict=True)}
        per_s = 1000 / median
    result.phase_ms = _phases(result, shares)
    result.exposed_communication_ms = shares.get(COMMUNICATION)
    result.nodes = sorted({trial.node for trial in result.trials if trial.node})
    if blocks[0].ranks:
        result.ranks = _ranks(result, [block for block in blocks if not block.compilations] or blocks)

    result.samples_per_s = result.samples_per_step and result.samples_per_step * per_s
    result.tokens_per_s = result.tokens_per_step and result.tokens_per_step * per_s
    result.flops_per_s = result.flops_per_step and result.flops_per_step * per_s
    result.first_step_ms = result.trials[0].warm_up.first_step_ms
    if not watched and result.config.compile != "off" and result.applied.get("graphs", 1):
        result.compile_s = max(0.0, result.first_step_ms - median) / 1000
    result.cpu_cores_used = sum(block.cpu_s for block in blocks) / max(sum(b.wall_s for b in blocks), 1e-9)
    if blocks[0].host_ms:
        count = sum(len(block.step_ms()) for block in blocks)
        result.host_phase_ms = {name: sum(b.host_ms[name] for b in blocks) / count for name in blocks[0].host_ms}
    _summarize_memory(result)
    result.gpu = _gpu_use(result)


def _phases(result: Result, shares: dict[str, float]) -> dict[str, float | None]:
    """In the order in which they run. A step that is timed whole is divided by its estimate, if it has one."""
    parts = result.phase_estimate.phase_ms if result.phase_estimate else {}
    if WHOLE_STEP in shares and parts and all(parts.values()):
        shares = shares | {name: shares[WHOLE_STEP] * ms / sum(parts.values()) for name, ms in parts.items()}
    elif WHOLE_STEP in shares and len(shares) > 1:
        shares = shares | {COMPUTE: shares[WHOLE_STEP]}
    always = ("forward", "backward", "update")
    return {name: shares.get(name) for name in (DATA, COMPUTE, *PHASES) if name in shares or name in always}


def _ranks(result: Result, blocks: list[Block]) -> list[Rank]:
    weights = [len(block.step_ms()) for block in blocks]
    found = []
    for rank, names in enumerate(blocks[0].ranks):
        means = {name: statistics.fmean([block.ranks[rank][name] for block in blocks], weights) for name in names}
        trace = result.trace and beside(result.trace, rank)
        found.append(Rank(rank=rank, step_ms=sum(means.values()), phase_ms=means, trace=trace))
    return found


def _summarize_memory(result: Result) -> None:
    memories = [trial.memory for trial in result.trials if trial.memory]
    on_cpu = result.config.device in ("cpu", UNKNOWN)
    peaks = [memory.rss_bytes if on_cpu else memory.allocated_bytes for memory in memories]
    result.peak_memory_bytes = max(filter(None, peaks), default=None)
    result.peak_reserved_bytes = max(filter(None, (memory.reserved_bytes for memory in memories)), default=None)


def _gpu_use(result: Result) -> GpuUse | None:
    timed = [block.gpu for block in blocks_of(result) if block.gpu]
    if not timed:
        return None
    # The driver averages over the whole card and up to a second, so a reading between turns would mix configs.
    window = result.solo_blocks or next((trial.blocks for trial in result.trials if not trial.took_turns), [])
    alone = [block.gpu for block in window if block.gpu]
    return GpuUse(
        utilization_percent=_median(sample.utilization_percent for sample in alone),
        power_w=_median(sample.power_w for sample in alone),
        sm_clock_mhz=_median(sample.sm_clock_mhz for sample in timed),
        memory_used_bytes=max(filter(None, (sample.memory_used_bytes for sample in alone)), default=None),
        energy_j_per_sample=_energy_per_sample(window, result.samples_per_step),
        throttle_reasons=sorted({reason for sample in timed for reason in sample.throttle_reasons}),
    )


def _energy_per_sample(window: list[Block], samples_per_step: int | None) -> float | None:
    if not window or not samples_per_step or window[-1].ended_at - window[0].ended_at < ENERGY_MIN_WINDOW_S:
        return None
    first, last = (block.gpu.energy_j if block.gpu else None for block in (window[0], window[-1]))
    if first is None or last is None or last <= first:
        return None
    # Readings come at the ends of blocks, so the first block lies before the window.
    steps = sum(block.lead_steps + len(block.step_ms()) for block in window[1:])
    return (last - first) / (steps * samples_per_step)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
