"""The rules for a config: what slows it, and what makes its numbers untrustworthy."""

import statistics
from collections.abc import Iterator
from typing import get_args

from profiler_kit.analysis.findings import data_wait, growth, mistakes, padding
from profiler_kit.analysis.findings.advice import RETAIN_MEMORY, Diagnosis
from profiler_kit.analysis.findings.evidence import WORTH_SAYING, TimingEvidence, main_line, share_of
from profiler_kit.analysis.numerics import likely_cause
from profiler_kit.analysis.summary import blocks_of, counted_steps, page_fault_ms, watched_totals
from profiler_kit.core.facts import Place
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.measurement import COMMUNICATION, DATA, OTHER, POWER_CAP, Observation
from profiler_kit.core.ranks import STRAGGLING, slowest

DRIFT = 0.15
SPREAD = 0.25
LARGE_REMAINDER = 0.25
STALLING = 1.5

OBSERVED = get_args(Observation.__annotations__["kind"])
_ALWAYS_SAID = {
    "concurrent_run": "Another profkit run was measuring on this machine at the same time, and each may have slowed "
    "the other. Run them one after the other.",
    "back_to_back": "This config and the baseline cannot run side by side, for lack of memory or because both "
    "want one GPU, port or lock. So they ran one after the other in each round, and drift in the machine "
    "widens the interval.",
}
_NOT_INSPECTED = {
    "power": "The GPU's power was not read",
    "estimate": "The phases were not estimated",
    "trace": "No trace was captured",
    "read_back": "FLOPs, dtypes and layouts were not read back",
    "memory": "The tensors were not followed",
    "analysis": "The trace could not be used",
    "later_steps": "The long trial ended early",
    "changed_lines": "Which of the changed lines ran is not known",
}


def _numerics(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if seen.raw.numerics is None or seen.raw.numerics.ok:
        return
    if seen.raw.numerics.ok is None:
        yield Diagnosis("numerics_unchecked", f"The numerical check cannot tell. {seen.raw.numerics.message}")
    elif seen.raw.numerics.data_differs:
        yield Diagnosis("data_differs", f"This config trains on other data. {seen.raw.numerics.message}")
    else:
        config = seen.raw.config
        reference = "the script as written" if config.script else "fp32 eager"
        said = f"This config trains something else than {reference}. {seen.raw.numerics.message}"
        yield Diagnosis("numerics_differ", f"{said} {likely_cause(config)}")


def _loss(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if all(block.finite for block in blocks_of(seen.raw)):
        return
    wider = {"float16": " Try bf16 or fp32.", "bfloat16": " Try fp32."}.get(seen.raw.config.dtype, "")
    if seen.raw.config.inference:
        message = f"The outputs are not finite, and such values can change the speed.{wider}"
    else:
        message = (
            "The loss became NaN or infinite, and the steps from there on are not counted. "
            f"Lower the {'script' if seen.raw.config.script else 'workload'}'s learning rate.{wider}"
        )
    yield Diagnosis("loss_not_finite", message)


def _remainder(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if (share := share_of(seen, OTHER)) > LARGE_REMAINDER:
        if named := seen.summary.phase_parts_ms.get(OTHER):
            name, ms = max(named.items(), key=lambda part: part[1])
            advice = " If a function of yours fetches the batches, name it with --data-fn, and it counts as data."
            said = f"{share:.0%} of the step is in no phase, and {ms / (seen.summary.typical_ms or ms):.0%} in {name}."
            if line := main_line(seen, OTHER):
                said = f"{share:.0%} of the step is in no phase, and {line.share:.0%} at {line.place}: `{line.source}`."
            place = Place(line.file, line.line) if line else None
            yield Diagnosis(
                "large_remainder", said + ("" if DATA in (seen.summary.phase_ms or {}) else advice), place=place
            )
            return
        unseen = "" if DATA in (seen.summary.phase_ms or {}) else "loading data by other means than a DataLoader, "
        yield Diagnosis(
            "large_remainder",
            f"{share:.0%} of the step is in no phase. Look for {unseen}logging, checkpoints, callbacks and copies to "
            "the device.",
        )


def _page_faults(seen: TimingEvidence) -> Iterator[Diagnosis]:
    step_ms, faults = seen.summary.typical_ms, seen.summary.page_faults_per_step
    if not (step_ms and faults) or (share := page_fault_ms(seen.summary) / step_ms) <= WORTH_SAYING:
        return
    said = f"Each step has {faults:,.0f} page faults, which take about {share:.0%} of it: freed memory goes back to "
    said += "the kernel, and has to be fetched again. That also makes one process differ from the next."
    if seen.raw.environment.get("allocator", "default") == "default":
        yield Diagnosis("page_faults", said, "Try {}.", (RETAIN_MEMORY,))
    else:
        yield Diagnosis("page_faults", said, "Try another allocator.")


def _stalls(seen: TimingEvidence) -> Iterator[Diagnosis]:
    step = seen.summary.step_ms
    if seen.summary.averaged and step and step.mean * (1 - share_of(seen, DATA)) > STALLING * step.median:
        yield Diagnosis(
            "long_steps",
            f"A few long steps raise the mean to {step.mean / step.median:.1f}x the median. Look for checkpoints, "
            "other work between epochs, or validation that was taken for training.",
        )


def _rare_steps(seen: TimingEvidence) -> Iterator[Diagnosis]:
    """Noise falls on any step, and the script's own work on the same one in every trial."""
    if not seen.raw.config.script or len(seen.raw.trials) < 3:
        return
    places, shares = set(), []
    for trial in seen.raw.trials:
        waits = [ms for block in trial.blocks for ms in block.phase_ms.get(DATA) or [0.0] * block.steps]
        steps = [ms for block in trial.blocks for ms in block.step_ms()]
        work = [ms - wait for ms, wait in zip(steps, waits, strict=True)]
        long = [at for at, ms in enumerate(work) if ms > 2 * statistics.median(work)]
        if not 1 <= len(long) <= 3:
            return
        places.add(2 + trial.warm_up.steps + long[0])
        shares.append(sum(work[at] - statistics.median(work) for at in long) / sum(steps))
    if len(places) == 1 and (share := statistics.fmean(shares)) > seen.raw.plan.tolerance:
        yield Diagnosis(
            "long_steps",
            f"Step {places.pop()} of the script is long in every trial, and such steps make {share:.0%} of the time. "
            "A trial holds too few of them to give them their true weight. Give --steps a multiple of their interval.",
        )


def _ranks(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if len(seen.summary.ranks) < 2 or not seen.summary.step_ms:
        return
    index, lag = slowest([rank.phase_ms for rank in seen.summary.ranks])
    last, others = seen.summary.ranks[index], seen.summary.ranks[:index] + seen.summary.ranks[index + 1 :]
    if lag > STRAGGLING * last.step_ms:
        excess = {
            name: ms - statistics.median(other.phase_ms.get(name, 0.0) for other in others)
            for name, ms in last.phase_ms.items()
            if name != COMMUNICATION
        }
        yield Diagnosis(
            "straggler",
            f"Rank {last.rank}{f' on {last.host}' if last.host else ''} works {lag:,.1f} ms longer than the others in "
            f"each step, most of it in {max(excess, key=excess.__getitem__)}, and they wait for it. Compare its trace "
            "with another rank's, using `profkit analyze --against`.",
        )
    if (share := share_of(seen, COMMUNICATION)) > WORTH_SAYING:
        yield Diagnosis(
            "exposed_communication",
            f"Even the slowest rank waits for gradients {share:.0%} of the time. Try a larger batch per rank, or "
            "gradient accumulation under no_sync(). Ranks that are late in turn, as from uneven loads, look the same.",
        )


def _updates(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if skipped := seen.summary.skipped_updates:
        watched = watched_totals(seen.raw)
        total = watched.steps + skipped if watched else sum(block.steps for block in blocks_of(seen.raw))
        yield Diagnosis(
            "updates_skipped",
            f"The gradient scaler skipped {skipped} of {total} updates after an overflow. Such a step looks "
            "fast, so it is not counted. Try bf16, or a longer --warmup.",
        )
    elif watched_totals(seen.raw) and (untimed := seen.summary.updates_skipped):
        yield Diagnosis(
            "updates_skipped",
            f"The gradient scaler skipped {untimed} update(s) after an overflow, outside the timed steps. Up to 16 "
            "are usual at the start, while its scale falls. If there are many more, try bf16.",
        )


def _observed(seen: TimingEvidence) -> Iterator[Diagnosis]:
    yield from (Diagnosis(finding.code, finding.message) for finding in seen.raw.observed)
    for each in seen.raw.observations:
        lead = _NOT_INSPECTED[each.subject] + ": " if each.kind == "not_inspected" else ""
        yield Diagnosis(each.kind, _ALWAYS_SAID.get(each.kind, lead + each.reason))


def _graph_breaks(seen: TimingEvidence) -> Iterator[Diagnosis]:
    compiler = seen.raw.facts.compiler
    if count := compiler.graph_breaks:
        yield Diagnosis(
            "graph_breaks",
            f"The compiled model has {count} graph break(s); the first is: {compiler.first_graph_break}. "
            "Add --env TORCH_LOGS=graph_breaks and read the worker's log.",
        )


def _recompiles(seen: TimingEvidence) -> Iterator[Diagnosis]:
    on_torch = seen.raw.config.framework in FRAMEWORKS and FRAMEWORKS[seen.raw.config.framework].on_torch
    advice = "Add --env TORCH_LOGS=recompiles and read the worker's log."
    if not on_torch:
        advice = "Look for changing shapes, such as an epoch's short last batch."
    if seen.raw.facts.compiler.recompile_limit_hit:
        yield Diagnosis(
            "recompiled",
            f"torch.compile hit its limit of recompilations, and part of the model now runs eager. {advice}",
        )
    elif (watched := watched_totals(seen.raw)) and watched.compiled:
        said = f"{watched.compiled} step(s) after the warm-up compiled something, and are left out."
        logs = " TORCH_LOGS=recompiles gives the causes." if on_torch else ""
        yield Diagnosis("recompiled", f"{said} Look for changing shapes, such as a short last batch.{logs}")
    elif count := sum(block.compilations for block in blocks_of(seen.raw)):
        yield Diagnosis("recompiled", f"{count} graph(s) were compiled during the timed steps. {advice}")
    elif seen.raw.trials and (count := seen.raw.trials[0].warm_up.compilations):
        yield Diagnosis(
            "recompiled", f"{count} graph(s) were compiled in warm-up, which the compile time leaves out. {advice}"
        )


def _load(seen: TimingEvidence) -> Iterator[Diagnosis]:
    blocks, cores = blocks_of(seen.raw), seen.cores
    wall_s = sum(block.wall_s for block in blocks)
    # The kernel counts CPU time in ticks of 10 ms. A loader's processes cannot be told from other work.
    if wall_s < 0.2 or seen.raw.facts.loader.num_workers or (seen.summary.ranks and watched_totals(seen.raw)):
        return
    others = sum(block.other_cpu_s for block in blocks) / wall_s
    threads = seen.raw.config.threads or seen.raw.facts.threads or cores
    needed = min(cores, seen.raw.config.ranks * (threads if seen.raw.config.device == "cpu" else 2))
    if others > min(cores - needed + 0.15 * needed, 0.4 * cores):
        yield Diagnosis(
            "noisy_machine",
            f"Other work used {others:.1f} of {cores} cores during the timed steps, so the times are too high. "
            "Stop it, or use fewer threads.",
        )


def _settling(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if seen.summary.step_ms is None or seen.summary.averaged:  # A real loop's steps differ as a matter of course.
        return
    trials = [[sum(step) for step in counted_steps(seen.raw, trial.blocks)] for trial in seen.raw.trials]
    drifts = [
        statistics.median(steps[-(len(steps) // 3) :]) / statistics.median(steps[: len(steps) // 3]) - 1
        for steps in trials
        if len(steps) >= 6
    ]
    everything = [step for steps in trials for step in steps]
    if 2 * sum(trial.warm_up.settled is False for trial in seen.raw.trials) > len(seen.raw.trials):
        yield Diagnosis("unsettled", "Warm-up ended before the step time settled. Give a longer --warmup.")
    elif drifts and abs(drift := statistics.median(drifts)) > DRIFT:
        advice = "Give a longer --warmup" if drift < 0 else "Look for heat, other load or state that grows"
        yield Diagnosis("unsettled", f"The step time moved by {drift:+.0%} while it was timed. {advice}.")
    elif len(everything) >= 8:
        low, middle, high = statistics.quantiles(everything, n=4)
        if high - low > SPREAD * middle:
            yield Diagnosis(
                "unsettled",
                f"Step times scatter: their middle half spans {(high - low) / middle:.0%} of the median. "
                "Give more --time, or use a quieter machine.",
            )


def _throttling(seen: TimingEvidence) -> Iterator[Diagnosis]:
    # Sustained training runs at the power cap as a matter of course.
    if seen.summary.gpu and (
        reasons := [reason for reason in seen.summary.gpu.throttle_reasons if reason != POWER_CAP]
    ):
        yield Diagnosis("throttled", f"The GPU slowed itself ({', '.join(reasons)}). Check its cooling and power.")


def _estimate(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if not (found := seen.raw.phase_estimate):
        return
    rough = not 0.75 <= found.sum_over_step <= 1.33
    if watched_totals(seen.raw):
        if rough:
            said = f"The estimated phases are rough: in the trace they came to {found.sum_over_step:.2f}x the call."
            yield Diagnosis("phases_uncertain", f"{said} The step time and the wait for data stand.")
        return
    if not all(found.phase_ms.values()):
        said = "No phases are given: timed apart, backward could not be told from forward."
    elif rough:
        said = f"The estimated phases are rough: timed apart, they came to {found.sum_over_step:.2f}x the whole step."
    else:
        return
    yield Diagnosis("phases_uncertain", f"{said} The step time stands. Try a larger batch, or --compile off.")


def _flops(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if seen.raw.flops_left_out:
        names = ", ".join(seen.raw.flops_left_out)
        yield Diagnosis("flops_incomplete", f"The FLOP count is a lower bound: there is no formula for {names}.")


def _mfu(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if (peak := seen.raw.peak) and (rate := seen.summary.flops_per_s) and seen.summary.mfu is None:
        advice = {
            "given": "Check --peak-flops, which is for one device.",
            "measured": "The machine may have been slow when that was measured, or a kernel skips counted work.",
            "datasheet": "A kernel may skip counted work, as causal attention does, or run in another precision.",
        }[peak.source]
        said = f"The step's FLOP rate is {rate / seen.raw.devices / peak.flops_per_s:.3g} times the peak"
        yield Diagnosis("mfu_above_peak", f"{said} ({peak.source}), which cannot be, so no MFU is given. {advice}")


def _without_gradient(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if found := seen.raw.facts.without_gradient:
        names = ", ".join(found.names) + (", ..." if found.count > len(found.names) else "")
        yield Diagnosis(
            "parameters_not_trained",
            f"{max(found.share, 0.01):.0%} of the trainable parameters got no gradient in the first step ({names}), "
            "so their backward and update are not in the times. Unless that is meant, give a `loss` that uses them.",
        )


RULES = (
    _numerics, _loss, *mistakes.RULES,
    *data_wait.RULES, _remainder, _page_faults, _stalls, _rare_steps, _ranks, _updates, _observed,
    _recompiles, _graph_breaks, _load, _settling, _throttling, _estimate, _flops, _mfu, _without_gradient,
    growth.memory_grows, growth.workers_grow, padding.padding,
)  # fmt: skip
