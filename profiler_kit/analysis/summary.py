"""One config's figures, from its raw timings."""

import statistics
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from profiler_kit.analysis.lines import lines_of
from profiler_kit.core.config import UNKNOWN
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.core.lines import Line
from profiler_kit.core.measurement import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    OTHER,
    PHASES,
    STEADY_WAIT,
    WHOLE_STEP,
    Block,
    Measurement,
    Rank,
    Totals,
)
from profiler_kit.core.ranks import rank_path
from profiler_kit.core.result import GpuUse, Result, StepTime

P95_MIN_STEPS = 20
MOST_MS_A_FAULT = 0.005
MOST_PARTS, WORTH_NAMING = 6, 0.02
ENOUGH_SAMPLES_MS = 100
"""A function that took less in all was seen under ten times, which says little of its share."""

ENERGY_MIN_WINDOW_S = 5.0
"""The driver's energy counter moves only about every 100 ms."""


class Summary(Struct, frozen=True, kw_only=True):
    """One config's figures. `Result` has these fields too, and explains them."""

    step_ms: StepTime | None = None
    phase_ms: dict[str, float | None] | None = None
    phase_parts_ms: dict[str, dict[str, float]] = {}
    lines: list[Line] = []
    averaged: bool = False
    validation_ms_per_step: float | None = None
    timed_steps: int | None = None
    updates_skipped: int | None = None
    skipped_updates: int | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    real_tokens_per_s: float | None = None
    flops_per_s: float | None = None
    mfu: float | None = None
    first_step_ms: float | None = None
    compile_s: float | None = None
    peak_memory_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    workers_memory_bytes: int | None = None
    cpu_cores_used: float | None = None
    page_faults_per_step: float | None = None
    system_ms_per_step: float | None = None
    host_phase_ms: dict[str, float] | None = None
    gpu: GpuUse | None = None
    exposed_communication_ms: float | None = None
    ranks: list[Rank] = []
    nodes: list[str] = []

    @property
    def typical_ms(self) -> float | None:
        return None if self.step_ms is None else self.step_ms.mean if self.averaged else self.step_ms.median


Raw = Measurement | Result
"""A stored result still holds its raw timings."""


def watched_totals(raw: Raw) -> Totals | None:
    return raw.trials[0].totals if raw.trials else None


def is_averaged(raw: Raw, block: Block) -> bool:
    """Whether the figures use the mean step. A loader's waits come in bursts, which a median would hide."""
    return DATA in block.phase_ms or watched_totals(raw) is not None or bool(raw.config.script)


def blocks_of(raw: Raw) -> list[Block]:
    return [block for trial in raw.trials for block in trial.blocks]


def sound_steps(block: Block, *, inference: bool) -> list[tuple[float, ...]]:
    """The phase times of the steps that did a whole step's work on real numbers."""
    if not (block.finite or inference):
        return []
    skipped = set(block.skipped)
    return [step for index, step in enumerate(zip(*block.phase_ms.values(), strict=True)) if index not in skipped]


def counted_steps(raw: Raw, blocks: Iterable[Block] | None = None) -> list[tuple[float, ...]]:
    """Sound steps, less the blocks in which something was compiled, if there are others."""
    blocks = blocks_of(raw) if blocks is None else list(blocks)
    for chosen in ([block for block in blocks if not block.compilations], blocks):
        if steps := [step for block in chosen for step in sound_steps(block, inference=raw.config.inference)]:
            return steps
    return []


def totals_of(raw: Raw, blocks: list[Block]) -> Totals:
    steps = counted_steps(raw, blocks)
    sums = [sum(phase) for phase in zip(*steps, strict=True)]
    taken, given = sum(block.steps for block in blocks), [block.samples for block in blocks]
    samples = sum(filter(None, given)) * len(steps) / taken if all(given) else None
    return Totals(steps=len(steps), phase_ms=dict(zip(blocks[0].phase_ms, sums, strict=False)), samples=samples)


def full_step_ms(raw: Raw, totals: Totals) -> float:
    """The mean time for a full batch: an epoch's last one may be short."""
    steps = totals.samples / raw.samples_per_step if totals.samples and raw.samples_per_step else totals.steps
    return sum(totals.phase_ms.values()) / steps


def summarize(raw: Measurement) -> Summary:
    """A config's figures. One that failed has none, whatever it timed first, unless it is a watched loop."""
    blocks, watched, config = blocks_of(raw), watched_totals(raw), raw.config
    skipped = sum(len(block.skipped) for block in blocks) if blocks else None
    if watched:  # Keras skips on the device, and asking would make the loop wait.
        skipped = None if config.precision == "fp16" and config.framework != DEFAULT_FRAMEWORK else watched.skipped
    in_all = None if skipped is None else skipped + sum(trial.warm_up.skipped_updates for trial in raw.trials)
    steps = sorted(counted_steps(raw), key=sum) if watched or not raw.failed else []
    if not steps:
        return Summary(updates_skipped=in_all, skipped_updates=skipped)

    times = [sum(step) for step in steps]
    median = statistics.median(times)
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1] if len(times) >= P95_MIN_STEPS else None
    if averaged := is_averaged(raw, blocks[0]):
        totals = watched or totals_of(raw, blocks)
        shares, count, per_s = totals.mean_phase_ms(), totals.steps, 1000 / full_step_ms(raw, totals)
    else:
        # Shares come from the middle half of the steps, so that one stall cannot tilt them.
        middle = [sum(phase) for phase in zip(*steps[len(steps) // 4 : len(steps) - len(steps) // 4], strict=True)]
        shares = {name: median * part / sum(middle) for name, part in zip(blocks[0].phase_ms, middle, strict=True)}
        count, per_s = len(times), 1000 / median
    first_step_ms = raw.trials[0].warm_up.first_step_ms
    compiled = not watched and config.compiles and raw.facts.compiler.graphs != 0
    # A script's first step also starts its loader, so there the compiler itself is asked.
    compile_s = raw.facts.compiler.compile_s if config.script else max(0.0, first_step_ms - median) / 1000
    memories = [trial.memory for trial in raw.trials if trial.memory]
    peaks = [memory.rss_bytes if config.device in ("cpu", UNKNOWN) else memory.allocated_bytes for memory in memories]
    taken = sum(block.steps for block in blocks)
    counted = [block for block in blocks if block.page_faults is not None and not block.compilations]
    ran = sum(block.lead_steps + block.steps for block in counted)
    flops_per_s = raw.flops_per_step and raw.flops_per_step * per_s
    mfu = flops_per_s / raw.devices / raw.peak.flops_per_s if flops_per_s and raw.peak else None
    lines = lines_of(raw.sampled, raw.analysis, shares, on_gpu=any(block.host_ms for block in blocks))
    return Summary(
        step_ms=StepTime(median, sum(shares.values()) if averaged else statistics.fmean(times), p95),
        phase_ms=_phases(raw, shares),
        phase_parts_ms=_parts([block for block in blocks if not block.compilations] or blocks, shares)
        | _functions_in_other(lines),
        lines=lines,
        averaged=averaged,
        validation_ms_per_step=_validation_ms_per_step(raw),
        timed_steps=count,
        updates_skipped=in_all,
        skipped_updates=skipped,
        samples_per_s=raw.samples_per_step and raw.samples_per_step * per_s,
        tokens_per_s=raw.tokens_per_step and raw.tokens_per_step * per_s,
        real_tokens_per_s=raw.real_tokens_per_step and raw.real_tokens_per_step * per_s,
        flops_per_s=flops_per_s,
        mfu=mfu if mfu and mfu <= 1 else None,
        first_step_ms=first_step_ms,
        compile_s=compile_s if compiled else None,
        peak_memory_bytes=max(filter(None, peaks), default=None),
        peak_reserved_bytes=max(filter(None, (memory.reserved_bytes for memory in memories)), default=None),
        workers_memory_bytes=max(filter(None, (memory.workers_bytes for memory in memories)), default=None),
        cpu_cores_used=sum(block.cpu_s for block in blocks) / max(sum(block.wall_s for block in blocks), 1e-9),
        page_faults_per_step=sum(block.page_faults or 0 for block in counted) / ran if ran else None,
        system_ms_per_step=1000 * sum(block.system_s for block in counted) / ran if ran else None,
        host_phase_ms={name: sum(b.host_ms.get(name, 0.0) for b in blocks) / taken for name in blocks[0].host_ms}
        or None,
        gpu=_gpu_use(raw),
        exposed_communication_ms=shares.get(COMMUNICATION),
        ranks=_ranks(raw, [b for b in blocks if not b.compilations] or blocks) if blocks[0].ranks else raw.ranks,
        nodes=sorted({trial.node for trial in raw.trials if trial.node}),
    )


def page_fault_ms(figures: Summary | Result) -> float:
    """About how much of the step goes to page faults: the time in the kernel, shared among the busy cores.

    The kernel also reads files and wakes threads, so no fault is charged more than a fault can cost.
    """
    system_ms = min(figures.system_ms_per_step or 0.0, (figures.page_faults_per_step or 0.0) * MOST_MS_A_FAULT)
    return system_ms / max(1.0, figures.cpu_cores_used or 1.0)


def _validation_ms_per_step(raw: Raw) -> float | None:
    if totals := watched_totals(raw):
        return totals.evaluation_ms / (totals.steps + totals.skipped + totals.compiled)
    blocks = [block for trial in raw.trials for block in (*trial.blocks, *trial.later)]
    return (
        sum(each.validation_ms for each in blocks) / sum(each.steps for each in blocks) if raw.config.script else None
    )


def _phases(raw: Raw, shares: dict[str, float]) -> dict[str, float | None]:
    """In the order in which they run. A step that is timed whole is divided by its estimate, if it has one."""
    parts = raw.phase_estimate.phase_ms if raw.phase_estimate else {}
    if WHOLE_STEP in shares and parts and all(parts.values()):
        shares = shares | {name: shares[WHOLE_STEP] * ms / sum(parts.values()) for name, ms in parts.items()}
    elif WHOLE_STEP in shares and len(shares) > 1:
        shares = shares | {COMPUTE: shares[WHOLE_STEP]}
    always = ("forward", "backward", "update")
    return {name: shares.get(name) for name in (DATA, COMPUTE, *PHASES) if name in shares or name in always}


def _parts(blocks: list[Block], phase_ms: dict[str, float]) -> dict[str, dict[str, float]]:
    """Each part's share of its phase in these blocks, times the phase's mean."""
    found = {}
    for phase in (phase for phase in PHASES if any(phase in block.parts_ms for block in blocks)):
        # Stored runs may have sampled functions in `other`, and only from some block on.
        known = [block for block in blocks if phase != OTHER or phase in block.parts_ms]
        sums: Counter[str] = Counter()
        for block in known:
            sums.update(block.parts_ms.get(phase, {}))
        if not (total := sum(sum(block.phase_ms.get(phase, ())) for block in known)):
            continue
        parts = {name: phase_ms[phase] * ms / total for name, ms in sums.most_common(MOST_PARTS)}
        if phase == DATA:
            parts[STEADY_WAIT] = max(0.0, phase_ms[DATA] - sum(parts.values()))
        if phase == OTHER:
            least_ms = WORTH_NAMING * sum(phase_ms.values())
            parts = {name: ms for name, ms in parts.items() if ms >= least_ms and sums[name] >= ENOUGH_SAMPLES_MS}
        if len(parts) > (phase != OTHER):
            found[phase] = parts
    return found


def _functions_in_other(lines: list[Line]) -> dict[str, dict[str, float]]:
    """Each is named with its costliest line."""
    names: dict[object, str] = {}
    parts: dict[str, float] = {}
    for each in (each for each in lines if each.phase == OTHER and each.share >= WORTH_NAMING):
        function = None if each.function == "<module>" else each.function
        name = (
            f"{function} ({each.place})"
            if function
            else f"{each.calls} (called at {each.place})"
            if each.calls
            else each.place
        )
        name = names.setdefault((each.file, function or each.line), name)
        parts[name] = parts.get(name, 0.0) + each.ms_per_step
    return {OTHER: dict(sorted(parts.items(), key=lambda part: -part[1])[:MOST_PARTS])} if parts else {}


def _ranks(raw: Raw, blocks: list[Block]) -> list[Rank]:
    weights = [block.steps for block in blocks]
    found = []
    for rank in range(len(blocks[0].ranks)):
        names = dict.fromkeys(name for block in blocks for name in block.ranks[rank])
        means = {
            name: statistics.fmean([block.ranks[rank].get(name, 0.0) for block in blocks], weights) for name in names
        }
        trace = raw.trace and rank_path(raw.trace, rank)
        found.append(Rank(rank=rank, step_ms=sum(means.values()), phase_ms=means, trace=trace))
    return found


def _gpu_use(raw: Raw) -> GpuUse | None:
    timed = [block.gpu for block in blocks_of(raw) if block.gpu]
    if not timed:
        return None
    # The driver averages over the whole card and up to a second, so a reading between turns would mix configs.
    window = raw.solo_blocks or next((trial.blocks for trial in raw.trials if not trial.took_turns), [])
    alone = [block.gpu for block in window if block.gpu]
    return GpuUse(
        utilization_percent=_median(sample.utilization_percent for sample in alone),
        power_w=_median(sample.power_w for sample in alone),
        sm_clock_mhz=_median(sample.sm_clock_mhz for sample in timed),
        memory_used_bytes=max(filter(None, (sample.memory_used_bytes for sample in alone)), default=None),
        energy_j_per_sample=(
            _watched_energy(window) if watched_totals(raw) else _energy_per_sample(window, raw.samples_per_step)
        ),
        throttle_reasons=sorted({reason for sample in timed for reason in sample.throttle_reasons}),
    )


def _energy_per_sample(window: list[Block], samples_per_step: int | None) -> float | None:
    if not window or not samples_per_step or window[-1].ended_at - window[0].ended_at < ENERGY_MIN_WINDOW_S:
        return None
    first, last = (block.gpu.energy_j if block.gpu else None for block in (window[0], window[-1]))
    if first is None or last is None or last <= first:
        return None
    # Readings come at the ends of blocks, so the first block lies before the window.
    steps = sum(block.lead_steps + block.steps for block in window[1:])
    return (last - first) / (steps * samples_per_step)


def _watched_energy(blocks: list[Block]) -> float | None:
    """These blocks are a sample with gaps between them, so each one brings its own energy."""
    known = [block for block in blocks if block.energy_j is not None and block.samples]
    if sum(block.wall_s for block in known) < ENERGY_MIN_WINDOW_S:
        return None
    return sum(block.energy_j or 0 for block in known) / sum(block.samples or 0 for block in known) or None


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
