"""The rules for a config's wait for data."""

from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import CHECK_WORKERS, Diagnosis
from profiler_kit.analysis.findings.evidence import WORTH_SAYING, TimingEvidence, main_line, share_of
from profiler_kit.analysis.findings.growth import growth_in_workers
from profiler_kit.analysis.summary import watched_totals
from profiler_kit.core.facts import Loader, Place
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.measurement import COPY_TO_DEVICE, DATA, EPOCH_START, STEADY_WAIT

_CHECK_PERSISTENCE = " Such workers can miss set_epoch, which `run --persistent-workers off,on` will check."


def _persistence(loader: Loader) -> str:
    return f"persistent_workers=True{f' at {loader.loader_made_at}' if loader.loader_made_at else ''}"


def _input(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if (share := share_of(seen, DATA)) <= WORTH_SAYING:
        return
    line = main_line(seen, DATA)
    if line and any(x.is_exact and (x.file, x.line) == (line.file, line.line) for x in seen.raw.stalls):
        return  # More workers would not cure a stall.
    loader = seen.raw.facts.loader
    workers = loader.num_workers
    parts = seen.summary.phase_parts_ms.get(DATA, {})
    if (copy_ms := parts.get(COPY_TO_DEVICE, 0.0)) > sum(parts.values()) / 2:
        advice = "Copy smaller batches, such as uint8 images that the GPU converts."
        if not loader.pin_memory:
            advice = f"Give the loader pin_memory=True. {advice}"
        said = f"Copying the batch to the GPU takes {share * copy_ms / sum(parts.values()):.0%} of the step."
        yield Diagnosis("input_bound", f"{said} {advice}")
        return
    if growth_in_workers(seen):
        advice = "Stop the growth of its workers' memory before you change their number or keep them alive."
    elif EPOCH_START in parts and parts[EPOCH_START] > parts[STEADY_WAIT]:
        advice = f"Most of that, {parts[EPOCH_START] / sum(parts.values()):.0%}, is at the start of each epoch. "
        if workers and not loader.persistent_workers:
            advice += f"{_persistence(loader)} spares the workers' restart.{_CHECK_PERSISTENCE}"
        else:
            advice += "Make the epochs longer, by repeating the data, or let one iterator run through all of them."
    elif workers == 0:
        advice = f"The loader works in the training process: give it num_workers=2 or more.{CHECK_WORKERS}"
    elif workers:
        advice = f"Its {workers} worker(s) do not keep up: raise num_workers, or decode and resize ahead of time."
        advice += CHECK_WORKERS
        if not (
            EPOCH_START in parts
            or loader.persistent_workers
            or (loader.epoch_start_ms is not None and _is_users_loop(seen))
        ):
            advice += f" {_persistence(loader)} spares their restart.{_CHECK_PERSISTENCE}"
    else:
        advice = FRAMEWORKS.get(seen.raw.config.framework, FRAMEWORKS[DEFAULT_FRAMEWORK]).loading_advice
    if workers is not None and seen.raw.config.device.startswith("cuda") and not loader.pin_memory:
        advice += " pin_memory=True lets the copy to the GPU overlap."
    said, place = f"The step waits for data {share:.0%} of the time.", loader.loader_made_at
    is_steady = parts.get(EPOCH_START, 0.0) <= parts.get(STEADY_WAIT, 0.0)
    if line and is_steady and not line.source.startswith("for "):  # That one only asks for the batch.
        said += f" {line.share / share:.0%} of that is spent at {line.place}: `{line.source}`."
        advice = f"Make that work cheaper, or do it ahead of time. {'' if workers is None else advice}"
        place = Place(line.file, line.line)
    yield Diagnosis("input_bound", f"{said} {advice}".strip(), place=place)


def _is_users_loop(seen: TimingEvidence) -> bool:
    return bool(seen.raw.config.script or watched_totals(seen.raw))


def _scripts_epochs(seen: TimingEvidence) -> Iterator[Diagnosis]:
    """A start may fall into the warm-up or the trace, or a trial may end before the second epoch."""
    facts, step_ms, parts = seen.raw.facts, seen.summary.typical_ms, seen.summary.phase_parts_ms.get(DATA, {})
    if not (step_ms and _is_users_loop(seen)):
        return
    wait_ms = parts.get(STEADY_WAIT, share_of(seen, DATA) * step_ms)
    missing_ms = facts.epoch_start_ms_per_step(wait_ms) - parts.get(EPOCH_START, 0.0)
    if missing_ms > (WORTH_SAYING if parts else seen.raw.plan.tolerance) * step_ms:
        can_persist = not (facts.loader.persistent_workers or growth_in_workers(seen))
        advice = f" {_persistence(facts.loader)} spares that.{_CHECK_PERSISTENCE}" if can_persist else ""
        yield Diagnosis(
            "epoch_start_not_timed",
            f"{'Too few epochs' if parts else 'No epoch'} began during the timed steps. Starting one took "
            f"{facts.loader.epoch_start_ms:,.0f} ms, which over its {facts.loader.epoch_batches:,} batches would "
            f"make each step about {missing_ms / step_ms:.0%} longer than shown.{advice}",
            place=facts.loader.loader_made_at,
        )


def _epochs(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if _is_users_loop(seen):
        return
    loader = seen.raw.facts.loader
    batches, start_ms = loader.epoch_batches, loader.epoch_start_ms
    if not (batches and start_ms and seen.summary.typical_ms) or loader.persistent_workers:
        return
    taken = (1 + trial.warm_up.steps + sum(block.steps for block in trial.blocks) for trial in seen.raw.trials)
    added_ms = (start_ms - seen.summary.typical_ms) / batches
    if max(taken) <= batches and added_ms > seen.raw.plan.tolerance * seen.summary.typical_ms:
        advice = f" persistent_workers=True spares that.{_CHECK_PERSISTENCE}" if loader.num_workers else ""
        yield Diagnosis(
            "epoch_start_not_timed",
            f"No epoch began during the timed steps. Starting one took {start_ms:,.0f} ms, which over its {batches:,} "
            f"batches would make each step {added_ms / seen.summary.typical_ms:.0%} longer than shown.{advice}",
        )


def _bursts(seen: TimingEvidence) -> Iterator[Diagnosis]:
    """Workers deliver together, so the wait falls into one step in as many as there are workers."""
    workers = seen.raw.facts.loader.num_workers
    if not (workers and seen.summary.step_ms) or watched_totals(seen.raw):
        return
    timed = min(sum(block.steps for block in trial.blocks) for trial in seen.raw.trials)
    ahead = seen.raw.facts.loader.read_ahead
    whole_epochs = seen.raw.config.script and not timed % (seen.raw.facts.epoch_steps or timed + 1)
    if not whole_epochs and timed < 10 * workers and (timed % workers or seen.raw.trials[0].warm_up.steps < ahead):
        advice = f"Leave out --steps and --warmup, or give a multiple of {workers} and at least {ahead}."
        is_given = seen.raw.plan.steps or seen.raw.plan.warmup is not None
        said = f"So few steps can miss the waits of a loader with {workers} worker(s)."
        yield Diagnosis("unsettled", f"{said} {advice if is_given else 'Give more --time.'}")


RULES = (_input, _epochs, _scripts_epochs, _bursts)
