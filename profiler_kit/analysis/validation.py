"""Put validation back into a script's steps, so that a comparison judges what was left out of them too."""

from typing import TypeVar

from msgspec import structs

from profiler_kit.core.measurement import OTHER, Block, Measurement, Trial, with_phases
from profiler_kit.core.result import Comparison, Result

Raw = TypeVar("Raw", Measurement, Result)


def was_left_out(*configs: Measurement | Result) -> bool:
    trials = (trial for each in configs for trial in each.trials)
    return any(block.validation_ms for trial in trials for block in (*trial.blocks, *trial.later))


def put_back(raw: Raw) -> Raw:
    """A copy in which each block's last step holds the block's validation."""

    def block_with(block: Block) -> Block:
        block = with_phases(block, {*block.phase_ms, OTHER})
        *earlier, last = block.phase_ms[OTHER]
        return structs.replace(block, phase_ms=block.phase_ms | {OTHER: [*earlier, last + block.validation_ms]})

    def trial_with(trial: Trial) -> Trial:
        blocks, later = ([block_with(each) for each in own if each.steps] for own in (trial.blocks, trial.later))
        return structs.replace(trial, blocks=blocks, later=later)

    return structs.replace(raw, trials=list(map(trial_with, raw.trials)))


def add_to(comparison: Comparison | None, with_validation: Comparison | None) -> None:
    """A slow-down of either fails the gate."""
    if comparison and with_validation:
        comparison.with_validation = with_validation
        comparison.regression |= with_validation.regression
