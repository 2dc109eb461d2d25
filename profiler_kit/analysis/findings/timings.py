"""The rules for a config: what slows it, and what makes its numbers untrustworthy."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple, get_args

from profiler_kit.analysis.findings.advice import RETAIN_MEMORY, Diagnosis
from profiler_kit.analysis.summary import Summary, blocks_of, counted_steps, page_fault_ms, watched_totals
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.loaders import epoch_start_ms, epoch_steps, read_ahead
from profiler_kit.core.measurement import COMMUNICATION, DATA, EPOCH_START, OTHER, STEADY_WAIT, Measurement, Observation
from profiler_kit.core.ranks import STRAGGLING, slowest

DRIFT = 0.15
SPREAD = 0.25
WORTH_SAYING = 0.10
LARGE_REMAINDER = 0.25
STALLING = 1.5

OBSERVED = get_args(Observation.__annotations__["kind"])
_ALWAYS_SAID = {
    "concurrent_run": "Another profkit run was measuring on this machine at the same time, and each may have slowed "
    "the other. Run them one after the other.",
    "back_to_back": "This config and the baseline do not fit in memory together, so they ran one after the other in "
    "each round. Drift in the machine widens its interval.",
}
_NOT_INSPECTED = {
    "power": "The GPU's power was not read",
    "estimate": "The phases were not estimated",
    "trace": "No trace was captured",
    "read_back": "FLOPs, dtypes and layouts were not read back",
    "analysis": "The trace could not be used",
}


class TimingEvidence(NamedTuple):
    raw: Measurement
    summary: Summary
    cores: int


def _numerics(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if seen.raw.numerics is None or seen.raw.numerics.ok:
        return
    if seen.raw.numerics.ok is None:
        yield Diagnosis("numerics_unchecked", f"The numerical check cannot tell. {seen.raw.numerics.message}")
    else:
        reference = "the script as written" if seen.raw.config.script else "fp32 eager"
        yield Diagnosis(
            "numerics_differ",
            f"This config computes something else than {reference}: {seen.raw.numerics.message} "
            "Try its settings one at a time to find the cause.",
        )


def _loss(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if all(block.finite for block in blocks_of(seen.raw)):
        return
    if seen.raw.config.inference:
        message = "The outputs are not finite, and such values can change the speed. Try bf16 or fp32."
    else:
        message = (
            "The loss became NaN or infinite, and the steps from there on are not counted. "
            f"Lower the {'script' if seen.raw.config.script else 'workload'}'s learning rate, or try bf16 or fp32."
        )
    yield Diagnosis("loss_not_finite", message)


def _share(seen: TimingEvidence, phase: str) -> float:
    return ((seen.summary.phase_ms or {}).get(phase) or 0.0) / (seen.summary.typical_ms or 1.0)


def _input(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if (share := _share(seen, DATA)) <= WORTH_SAYING:
        return
    workers = seen.raw.applied.get("num_workers")
    parts = seen.summary.phase_parts_ms.get(DATA)
    if parts and parts[EPOCH_START] > parts[STEADY_WAIT]:
        advice = f"Most of that, {parts[EPOCH_START] / sum(parts.values()):.0%}, is at the start of each epoch. "
        if workers and not seen.raw.applied.get("persistent_workers"):
            advice += "persistent_workers=True spares the workers' restart."
        else:
            advice += "Make the epochs longer, by repeating the data, or let one iterator run through all of them."
    elif workers == 0:
        advice = "The loader works in the training process: give it num_workers=2 or more."
    elif workers:
        advice = f"Its {workers} worker(s) do not keep up: raise num_workers, or decode and resize ahead of time."
        if not (
            parts
            or seen.raw.applied.get("persistent_workers")
            or ("epoch_start_ms" in seen.raw.applied and _is_users_loop(seen))
        ):
            advice += " persistent_workers=True spares their restart."
    else:
        advice = FRAMEWORKS.get(seen.raw.config.framework, FRAMEWORKS[DEFAULT_FRAMEWORK]).loading_advice
    if workers is not None and seen.raw.config.device.startswith("cuda") and not seen.raw.applied.get("pin_memory"):
        advice += " pin_memory=True lets the copy to the GPU overlap."
    yield Diagnosis("input_bound", f"The step waits for data {share:.0%} of the time. {advice}")


def _is_users_loop(seen: TimingEvidence) -> bool:
    return bool(seen.raw.config.script or watched_totals(seen.raw))


def _scripts_epochs(seen: TimingEvidence) -> Iterator[Diagnosis]:
    """A start may fall into the warm-up or the trace, or a trial may end before the second epoch."""
    applied, step_ms, parts = seen.raw.applied, seen.summary.typical_ms, seen.summary.phase_parts_ms.get(DATA, {})
    if not (step_ms and _is_users_loop(seen)):
        return
    wait_ms = parts.get(STEADY_WAIT, _share(seen, DATA) * step_ms)
    missing_ms = epoch_start_ms(applied, wait_ms) - parts.get(EPOCH_START, 0.0)
    if missing_ms > (WORTH_SAYING if parts else seen.raw.plan.tolerance) * step_ms:
        advice = "" if applied.get("persistent_workers") else " persistent_workers=True spares that."
        yield Diagnosis(
            "epoch_start_not_timed",
            f"{'Too few epochs' if parts else 'No epoch'} began during the timed steps. Starting one took "
            f"{applied['epoch_start_ms']:,.0f} ms, which over its {applied['epoch_batches']:,} batches would make each "
            f"step about {missing_ms / step_ms:.0%} longer than shown.{advice}",
        )


def _epochs(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if _is_users_loop(seen):
        return
    batches, start_ms = seen.raw.applied.get("epoch_batches"), seen.raw.applied.get("epoch_start_ms")
    if not (batches and start_ms and seen.summary.typical_ms) or seen.raw.applied.get("persistent_workers"):
        return
    taken = (1 + trial.warm_up.steps + sum(block.steps for block in trial.blocks) for trial in seen.raw.trials)
    added_ms = (start_ms - seen.summary.typical_ms) / batches
    if max(taken) <= batches and added_ms > seen.raw.plan.tolerance * seen.summary.typical_ms:
        advice = " persistent_workers=True spares that." if seen.raw.applied.get("num_workers") else ""
        yield Diagnosis(
            "epoch_start_not_timed",
            f"No epoch began during the timed steps. Starting one took {start_ms:,.0f} ms, which over its {batches:,} "
            f"batches would make each step {added_ms / seen.summary.typical_ms:.0%} longer than shown.{advice}",
        )


def _bursts(seen: TimingEvidence) -> Iterator[Diagnosis]:
    """Workers deliver together, so the wait falls into one step in as many as there are workers."""
    workers = seen.raw.applied.get("num_workers")
    if not (workers and seen.summary.step_ms) or watched_totals(seen.raw):
        return
    timed = min(sum(block.steps for block in trial.blocks) for trial in seen.raw.trials)
    ahead = read_ahead(seen.raw.applied)
    whole_epochs = seen.raw.config.script and not timed % (epoch_steps(seen.raw.applied) or timed + 1)
    if not whole_epochs and timed < 10 * workers and (timed % workers or seen.raw.trials[0].warm_up.steps < ahead):
        yield Diagnosis(
            "unsettled",
            f"So few steps can miss the waits of a loader with {workers} worker(s). Leave out --steps and --warmup, "
            f"or give a multiple of {workers} and at least {ahead}.",
        )


def _remainder(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if (share := _share(seen, OTHER)) > LARGE_REMAINDER:
        if named := seen.summary.phase_parts_ms.get(OTHER):
            name, ms = max(named.items(), key=lambda part: part[1])
            advice = " If a function of yours fetches the batches, name it with --data-fn, and it counts as data."
            said = f"{share:.0%} of the step is in no phase, and {ms / (seen.summary.typical_ms or ms):.0%} in {name}."
            yield Diagnosis("large_remainder", said + ("" if DATA in (seen.summary.phase_ms or {}) else advice))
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
    if seen.summary.averaged and step and step.mean * (1 - _share(seen, DATA)) > STALLING * step.median:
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
    if (share := _share(seen, COMMUNICATION)) > WORTH_SAYING:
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


def _observed(seen: TimingEvidence) -> Iterator[Diagnosis]:
    yield from (Diagnosis(finding.code, finding.message) for finding in seen.raw.observed)
    for each in seen.raw.observations:
        lead = _NOT_INSPECTED[each.subject] + ": " if each.kind == "not_inspected" else ""
        yield Diagnosis(each.kind, _ALWAYS_SAID.get(each.kind, lead + each.reason))


def _graph_breaks(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if count := seen.raw.applied.get("graph_breaks"):
        yield Diagnosis(
            "graph_breaks",
            f"The compiled model has {count} graph break(s); the first is: {seen.raw.applied['first_graph_break']}. "
            "Add --env TORCH_LOGS=graph_breaks and read the worker's log.",
        )


def _recompiles(seen: TimingEvidence) -> Iterator[Diagnosis]:
    on_torch = seen.raw.config.framework in FRAMEWORKS and FRAMEWORKS[seen.raw.config.framework].on_torch
    advice = "Add --env TORCH_LOGS=recompiles and read the worker's log."
    if not on_torch:
        advice = "Look for changing shapes, such as an epoch's short last batch."
    if seen.raw.applied.get("recompile_limit_hit"):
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
    if wall_s < 0.2 or seen.raw.applied.get("num_workers") or (seen.summary.ranks and watched_totals(seen.raw)):
        return
    others = sum(block.other_cpu_s for block in blocks) / wall_s
    threads = seen.raw.config.threads or seen.raw.applied.get("threads", cores)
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
        reasons := [reason for reason in seen.summary.gpu.throttle_reasons if reason != "power cap"]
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


RULES = (
    _numerics, _loss, _input, _epochs, _scripts_epochs,
    _bursts, _remainder, _page_faults,
    _stalls, _rare_steps, _ranks, _updates, _observed, _recompiles,
    _graph_breaks, _load, _settling, _throttling, _estimate, _flops,
)  # fmt: skip
