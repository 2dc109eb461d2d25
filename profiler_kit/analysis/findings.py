"""What in a config's timings makes its numbers untrustworthy."""

import statistics
from collections.abc import Iterator

from profiler_kit.analysis.summary import blocks_of, counted_steps
from profiler_kit.core.finding import Finding
from profiler_kit.core.ranks import STRAGGLING, slowest
from profiler_kit.core.result import COMMUNICATION, DATA, OTHER, Result

DRIFT = 0.15
SPREAD = 0.25
WORTH_SAYING = 0.10
LARGE_REMAINDER = 0.25
STALLING = 1.5


def diagnose(result: Result, cores: int) -> list[Finding]:
    """`cores` is how many logical CPUs the trial could run on."""
    return [
        *_numerics(result),
        *_loss(result),
        *_input(result),
        *_epochs(result),
        *_bursts(result),
        *_remainder(result),
        *_stalls(result),
        *_ranks(result),
        *_updates(result),
        *dict.fromkeys(result.observed),
        *_recompiles(result),
        *_load(result, cores),
        *_settling(result),
        *_throttling(result),
        *_estimate(result),
        *_flops(result),
    ]


def _numerics(result: Result) -> Iterator[Finding]:
    if result.numerics is None or result.numerics.ok:
        return
    if result.numerics.ok is None:
        yield Finding("numerics_unchecked", f"The numerical check cannot tell. {result.numerics.message}")
    else:
        yield Finding(
            "numerics_differ",
            f"This config computes something else than fp32 eager: {result.numerics.message} "
            "Try its settings one at a time to find the cause.",
        )


def _loss(result: Result) -> Iterator[Finding]:
    if all(block.finite for block in blocks_of(result)):
        return
    if result.config.inference:
        message = "The outputs are not finite, and such values can change the speed. Try bf16 or fp32."
    else:
        message = (
            "The loss became NaN or infinite, and the steps from there on are not counted. "
            "Lower the workload's learning rate, or try bf16 or fp32."
        )
    yield Finding("loss_not_finite", message)


def _share(result: Result, phase: str) -> float:
    return ((result.phase_ms or {}).get(phase) or 0.0) / (result.typical_ms or 1.0)


def _input(result: Result) -> Iterator[Finding]:
    if (share := _share(result, DATA)) <= WORTH_SAYING:
        return
    workers = result.applied.get("num_workers")
    if workers == 0:
        advice = "The loader works in the training process: give it num_workers=2 or more."
    elif workers:
        advice = f"Its {workers} worker(s) do not keep up: raise num_workers, or decode and resize ahead of time."
        advice += "" if result.applied.get("persistent_workers") else " persistent_workers=True spares their restart."
    elif result.config.framework == "tensorflow":
        advice = "Use a tf.data.Dataset whose map() has num_parallel_calls, and end it with prefetch(), or cache() it."
    else:
        advice = "Load in background workers, or decode and resize ahead of time."
    if workers is not None and result.config.device.startswith("cuda") and not result.applied.get("pin_memory"):
        advice += " pin_memory=True lets the copy to the GPU overlap."
    yield Finding("input_bound", f"The step waits for data {share:.0%} of the time. {advice}")


def _epochs(result: Result) -> Iterator[Finding]:
    batches, start_ms = result.applied.get("epoch_batches"), result.applied.get("epoch_start_ms")
    if not (batches and start_ms and result.typical_ms) or result.applied.get("persistent_workers"):
        return
    taken = (1 + trial.warm_up.steps + sum(len(block.step_ms()) for block in trial.blocks) for trial in result.trials)
    added_ms = (start_ms - result.typical_ms) / batches
    if max(taken) <= batches and added_ms > result.plan.tolerance * result.typical_ms:
        advice = " persistent_workers=True spares that." * bool(result.applied.get("num_workers"))
        yield Finding(
            "epoch_start_not_timed",
            f"No epoch began during the timed steps. Starting one took {start_ms:,.0f} ms, which over its {batches:,} "
            f"batches would make each step {added_ms / result.typical_ms:.0%} longer than shown.{advice}",
        )


def _bursts(result: Result) -> Iterator[Finding]:
    """Workers deliver together, so the wait falls into one step in as many as there are workers."""
    workers = result.applied.get("num_workers")
    if not (workers and result.step_ms) or result.totals:
        return
    timed = min(sum(len(block.step_ms()) for block in trial.blocks) for trial in result.trials)
    ahead = workers * result.applied.get("prefetch_factor", 2)
    if timed < 10 * workers and (timed % workers or result.trials[0].warm_up.steps < ahead):
        yield Finding(
            "unsettled",
            f"So few steps can miss the waits of a loader with {workers} worker(s). Leave out --steps and --warmup, "
            f"or give a multiple of {workers} and at least {ahead}.",
        )


def _remainder(result: Result) -> Iterator[Finding]:
    if (share := _share(result, OTHER)) > LARGE_REMAINDER:
        unseen = "" if DATA in (result.phase_ms or {}) else "loading data by other means than a DataLoader, "
        yield Finding(
            "large_remainder",
            f"{share:.0%} of the step is in no phase. Look for {unseen}logging, checkpoints, callbacks and copies to "
            "the device.",
        )


def _stalls(result: Result) -> Iterator[Finding]:
    step = result.step_ms
    if result.averaged and step and step.mean * (1 - _share(result, DATA)) > STALLING * step.median:
        yield Finding(
            "long_steps",
            f"A few long steps raise the mean to {step.mean / step.median:.1f}x the median. Look for checkpoints, "
            "other work between epochs, or validation that was taken for training.",
        )


def _ranks(result: Result) -> Iterator[Finding]:
    if len(result.ranks) < 2 or not result.step_ms:
        return
    index, lag = slowest([rank.phase_ms for rank in result.ranks])
    last, others = result.ranks[index], result.ranks[:index] + result.ranks[index + 1 :]
    if lag > STRAGGLING * last.step_ms:
        excess = {
            name: ms - statistics.median(other.phase_ms.get(name, 0.0) for other in others)
            for name, ms in last.phase_ms.items()
            if name != COMMUNICATION
        }
        yield Finding(
            "straggler",
            f"Rank {last.rank}{f' on {last.host}' if last.host else ''} works {lag:,.1f} ms longer than the others in "
            f"each step, most of it in {max(excess, key=excess.__getitem__)}, and they wait for it. Compare its trace "
            "with another rank's, using `profkit analyze --against`.",
        )
    if (share := _share(result, COMMUNICATION)) > WORTH_SAYING:
        yield Finding(
            "exposed_communication",
            f"Even the slowest rank waits for gradients {share:.0%} of the time. Try a larger batch per rank, or "
            "gradient accumulation under no_sync(). Ranks that are late in turn, as from uneven loads, look the same.",
        )


def _updates(result: Result) -> Iterator[Finding]:
    if skipped := result.skipped_updates:
        watched = result.totals
        total = watched.steps + skipped if watched else sum(len(block.step_ms()) for block in blocks_of(result))
        yield Finding(
            "updates_skipped",
            f"The gradient scaler skipped {skipped} of {total} updates after an overflow. Such a step looks "
            "fast, so it is not counted. Try bf16, or a longer --warmup.",
        )


def _recompiles(result: Result) -> Iterator[Finding]:
    advice = "Add --env TORCH_LOGS=recompiles and read the worker's log."
    if "torch" not in result.config.framework:
        advice = "Look for changing shapes, such as an epoch's short last batch."
    if any(finding.code == "recompiled" for finding in result.observed):
        return
    if (watched := result.totals) and watched.compiled:
        said = f"{watched.compiled} step(s) after the warm-up compiled something, and are left out."
        logs = " TORCH_LOGS=recompiles gives the causes." * ("torch" in result.config.framework)
        yield Finding("recompiled", f"{said} Look for changing shapes, such as a short last batch.{logs}")
    elif count := sum(block.compilations for block in blocks_of(result)):
        yield Finding("recompiled", f"{count} graph(s) were compiled during the timed steps. {advice}")
    elif result.trials and (count := result.trials[0].warm_up.compilations):
        yield Finding(
            "recompiled", f"{count} graph(s) were compiled in warm-up, which the compile time leaves out. {advice}"
        )


def _load(result: Result, cores: int) -> Iterator[Finding]:
    blocks = blocks_of(result)
    wall_s = sum(block.wall_s for block in blocks)
    # The kernel counts CPU time in ticks of 10 ms. A loader's processes cannot be told from other work.
    if wall_s < 0.2 or result.applied.get("num_workers") or (result.ranks and result.totals):
        return
    others = sum(block.other_cpu_s for block in blocks) / wall_s
    needed = min(cores, result.config.ranks * (result.config.threads if result.config.device == "cpu" else 2))
    if others > min(cores - needed + 0.15 * needed, 0.4 * cores):
        yield Finding(
            "noisy_machine",
            f"Other work used {others:.1f} of {cores} cores during the timed steps, so the times are too high. "
            "Stop it, or use fewer threads.",
        )


def _settling(result: Result) -> Iterator[Finding]:
    if result.step_ms is None or result.averaged:  # A real loop's steps differ as a matter of course.
        return
    trials = [[sum(step) for step in counted_steps(result, trial.blocks)] for trial in result.trials]
    drifts = [
        statistics.median(steps[-(len(steps) // 3) :]) / statistics.median(steps[: len(steps) // 3]) - 1
        for steps in trials
        if len(steps) >= 6
    ]
    everything = [step for steps in trials for step in steps]
    if 2 * sum(trial.warm_up.settled is False for trial in result.trials) > len(result.trials):
        yield Finding("unsettled", "Warm-up ended before the step time settled. Give a longer --warmup.")
    elif drifts and abs(drift := statistics.median(drifts)) > DRIFT:
        advice = "Give a longer --warmup" if drift < 0 else "Look for heat, other load or state that grows"
        yield Finding("unsettled", f"The step time moved by {drift:+.0%} while it was timed. {advice}.")
    elif len(everything) >= 8:
        low, middle, high = statistics.quantiles(everything, n=4)
        if high - low > SPREAD * middle:
            yield Finding(
                "unsettled",
                f"Step times scatter: their middle half spans {(high - low) / middle:.0%} of the median. "
                "Give more --time, or use a quieter machine.",
            )


def _throttling(result: Result) -> Iterator[Finding]:
    # Sustained training runs at the power cap as a matter of course.
    if result.gpu and (reasons := [reason for reason in result.gpu.throttle_reasons if reason != "power cap"]):
        yield Finding("throttled", f"The GPU slowed itself ({', '.join(reasons)}). Check its cooling and power.")


def _estimate(result: Result) -> Iterator[Finding]:
    if not (found := result.phase_estimate):
        return
    rough = not 0.75 <= found.sum_over_step <= 1.33
    if result.totals:
        if rough:
            said = f"The estimated phases are rough: in the trace they came to {found.sum_over_step:.2f}x the call."
            yield Finding("phases_uncertain", f"{said} The step time and the wait for data stand.")
        return
    if not all(found.phase_ms.values()):
        said = "No phases are given: timed apart, backward could not be told from forward."
    elif rough:
        said = f"The estimated phases are rough: timed apart, they came to {found.sum_over_step:.2f}x the whole step."
    else:
        return
    yield Finding("phases_uncertain", f"{said} The step time stands. Try a larger batch, or --compile off.")


def _flops(result: Result) -> Iterator[Finding]:
    if result.flops_left_out:
        names = ", ".join(result.flops_left_out)
        yield Finding("flops_incomplete", f"The FLOP count is a lower bound: there is no formula for {names}.")
