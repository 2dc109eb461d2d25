"""Add what a measured process reports to its measurement, alike for a trial and a watched loop."""

from math import inf
from pathlib import Path

from msgspec import structs

from profiler_kit.analysis.coverage import last_step
from profiler_kit.analysis.lines import LEAST_SAMPLES, pooled
from profiler_kit.core import messages as m
from profiler_kit.core.facts import Compiler, Facts
from profiler_kit.core.lines import SampledLines
from profiler_kit.core.measurement import (
    Block,
    Measurement,
    Observation,
    Trial,
    with_phases,
)
from profiler_kit.core.nvml import CardState
from profiler_kit.core.source import with_source
from profiler_kit.core.work import Work
from profiler_kit.measure.stacks.sampler import StackSampler

_FACTS = ("parameters", "trained_parameters", "input_shapes", "samples_per_step", "tokens_per_step", "recipe")
_OF_A_COUNTED_STEP = ("flops_per_step", "flops_left_out", "tensor_memory", "unavailable")

NAMED_UPLOADS = 5
STEPS_DIFFER = "The steps differ in their inputs or their work, and those that were counted do not give their mean."
FOLLOWED_SMALLER = "These are the tensors of a step that was given {}. The largest was given {}, and needs more."


def add_facts(measurement: Measurement, started: m.Started) -> None:
    for name in _FACTS:
        setattr(measurement, name, getattr(started, name))
    if started.unavailable or started.tensor_memory:
        for name in _OF_A_COUNTED_STEP:
            setattr(measurement, name, getattr(started, name))
    first = measurement.facts.compiler  # Only the first trial compiles with a cold cache.
    cold = Compiler(compile_s=first.compile_s, compile_cache_hits=first.compile_cache_hits)
    measurement.facts = measurement.facts | started.facts | Facts(compiler=cold)
    measurement.environment = measurement.environment | started.environment
    if measurement.code and started.modules:
        measurement.code = structs.replace(measurement.code, modules=started.modules)


def add_other_programs(measurement: Measurement, card: CardState | None) -> None:
    if card and card.is_shared and not any(each.kind == "gpu_shared" for each in measurement.observations):
        said = (
            f"Another program held {card.used_bytes / 1e9:.1f} GB of the GPU before profkit began. If it computes, "
            "the times are too high. `nvidia-smi` names it."
        )
        measurement.observations.append(Observation("gpu_shared", reason=said))


def add_uploads(measurement: Measurement, uploads: list[str]) -> None:
    """Of the first trial that tried any. Each trial runs the same script."""
    if uploads and not any(each.kind == "uploads_held_back" for each in measurement.observations):
        named, rest = uploads[:NAMED_UPLOADS], uploads[NAMED_UPLOADS:]
        said = (
            f"A trial may not write to a server, so these were held back: {', '.join(named)}"
            f"{' and others' if rest else ''}. The time that they take over the network is not in the figures, and "
            "the script cannot read them back. With --allow-uploads, every trial sends them."
        )
        measurement.observations.append(Observation("uploads_held_back", reason=said))


def add_sandbox_time(measurement: Measurement, step_ms: float, share: float) -> None:
    if not any(each.kind == "sandbox_overhead" for each in measurement.observations):
        said = (
            f"Keeping the script off your files took {step_ms:.2g} ms a step, or {share:.0%} of the loop. "
            "Your real run may be faster by that much or more. `profkit watch` times it."
        )
        measurement.observations.append(Observation("sandbox_overhead", reason=said))


def add_effects(measurement: Measurement, observations: list[Observation]) -> None:
    """Of a script: the settings that it did not take."""
    measurement.observations += [each for each in observations if each not in measurement.observations]
    if observations:
        names = {*measurement.facts.no_effect, *(each.subject for each in observations)}
        measurement.facts |= Facts(no_effect=sorted(names))


def add_block(measurement: Measurement, trial: Trial, block: Block) -> None:
    """A script may have a phase in some steps only. All its blocks get the same phases, in the same order."""
    first = next((each.blocks[0] for each in measurement.trials if each.blocks), block)
    trial.blocks.append(block)
    phases = {*first.phase_ms, *block.phase_ms}
    for each in measurement.trials if len(phases) > len(first.phase_ms) else []:
        each.blocks = [with_phases(old, phases) for old in each.blocks]
    trial.blocks[-1] = with_phases(block, phases)


def add_work(measurement: Measurement, work: Work | None) -> None:
    """Of one rank's timed steps so far. `count_work` then scales it to the step of all ranks."""
    if work is None:
        return
    why = dict(measurement.unavailable)
    measurement.padding, measurement.largest_input_shapes = work.padding, work.largest_input_shapes
    measurement.trained_parameters = work.trained_parameters
    measurement.tensor_memory = work.tensor_memory or measurement.tensor_memory
    if work.flops is not None or work.needs_counts:
        flops, counted = work.flops or None, measurement.facts.operators
        measurement.flops_per_step = round(flops * measurement.config.ranks) if flops else None
        measurement.flops_left_out = work.flops_left_out
        counted.flops_per_token = flops / work.tokens if flops and work.tokens else None
        counted.flops_per_sample = flops / work.samples if flops and work.samples and not work.tokens else None
        why.pop("mfu", None)
        why |= {"mfu": STEPS_DIFFER} if work.needs_counts else {}
    if measurement.tensor_memory and measurement.tensor_memory.peak_bytes:
        why.pop("tensor_memory", None)
        if work.followed_shapes and work.largest_input_shapes:
            sizes = ("x".join(map(str, shapes[0])) for shapes in (work.followed_shapes, work.largest_input_shapes))
            why["tensor_memory"] = FOLLOWED_SMALLER.format(*sizes)
    measurement.unavailable = why


def count_work(measurement: Measurement) -> None:
    """A script's steps differ, so its tokens and FLOPs are the mean, for a step of `samples_per_step`."""
    blocks = [block for trial in measurement.trials for block in trial.blocks if block.tokens and block.samples]
    tokens = None
    if blocks and measurement.samples_per_step:
        totals = measurement.trials[0].totals  # A long watched loop keeps only a sample of its blocks.
        sums = [totals] if totals and totals.tokens and totals.samples else blocks
        per_sample = sum(each.tokens or 0 for each in sums) / sum(each.samples or 0 for each in sums)
        measurement.tokens_per_step = round(tokens := per_sample * measurement.samples_per_step)
    padding, counted = measurement.padding, measurement.facts.operators
    measurement.real_tokens_per_step = round(tokens * (1 - padding.share), 1) if tokens and padding else None
    if counted.flops_per_token and tokens:
        measurement.flops_per_step = round(counted.flops_per_token * tokens)
    elif counted.flops_per_sample and measurement.samples_per_step:
        measurement.flops_per_step = round(counted.flops_per_sample * measurement.samples_per_step)


def add_trials_lines(measurement: Measurement, trial: Trial, sampler: StackSampler) -> None:
    """A long trial's later steps are kept apart, for when the figures come from long trials."""
    last_timed = last_step(trial, later=False) if trial.later else inf
    earlier, timed = measurement.sampled, sampler.lines(lambda steps: steps[-1] <= last_timed)
    whole = sampler.lines() if trial.later else None
    long, found = pooled(earlier and earlier.long_trials, whole), pooled(earlier, timed)
    if trial.later and (not found or found.samples < LEAST_SAMPLES):  # Far faster than its baseline, it hardly ran.
        found = pooled(earlier, whole)
    if found and long:
        found = structs.replace(with_source(found, long.lines), long_trials=long)
    set_lines(measurement, found, sampler)


def set_lines(measurement: Measurement, sampled: SampledLines | None, sampler: StackSampler) -> None:
    measurement.sampled = sampled
    if sampler.failure and not measurement.sampled:
        why = f"No lines are named, because py-spy could not read the script's stack: {sampler.failure.rstrip('.')}."
        measurement.unavailable = measurement.unavailable | {"lines": why}


def add_trace(measurement: Measurement, path: str, traced: m.Traced) -> None:
    """Converting takes a core, so call this only while nothing is timed."""
    if traced.native_file:
        from profiler_kit.traces.reading import read_trace
        from profiler_kit.traces.to_chrome import write_chrome

        trace = read_trace(Path(path).parent / traced.native_file)
        write_chrome(trace, Path(path), {"profkit": {"timed_step_ms": traced.timed_step_ms}})
    measurement.trace = path
