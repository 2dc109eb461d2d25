"""A result's figures over time, as both MLflow and TensorBoard chart them."""

from collections.abc import Iterator
from typing import NamedTuple

from profiler_kit.analysis.summary import blocks_of, counted_steps
from profiler_kit.core.measurement import WHOLE_STEP
from profiler_kit.core.result import Result

MAX_POINTS = 500
"""Per series. Longer ones are thinned evenly; run.json has every step."""


class Point(NamedTuple):
    name: str
    value: float
    step: int
    unix_time: float


def per_step(result: Result) -> Iterator[Point]:
    blocks = blocks_of(result)
    clean = [block for block in blocks if not block.compilations] or blocks
    steps = [(block, step) for block in clean for step in counted_steps(result, [block])] if result.step_ms else []
    for number in _thinned(len(steps)):
        block, step = steps[number]
        yield Point("steps/step_ms", sum(step), number, block.ended_at)
        for phase, ms in zip(block.phase_ms, step, strict=True):
            if phase != WHOLE_STEP:
                yield Point(f"steps/{phase}_ms", ms, number, block.ended_at)


def system(result: Result, cores: int) -> Iterator[Point]:
    """The system metrics, under MLflow's own names where it has one, so that they land in its tab for them."""
    blocks = [*blocks_of(result), *result.solo_blocks]
    # The driver averages over the whole card, so a reading between turns would mix configs.
    mixed = {id(block) for trial in result.trials if trial.took_turns for block in trial.blocks}
    for number in _thinned(len(blocks)):
        block = blocks[number]
        values: dict[str, float | None] = {"process_memory_megabytes": block.rss_bytes / 1e6}
        values["workers_memory_megabytes"] = block.workers.bytes / 1e6 if block.workers else None
        if block.wall_s > 0:
            values["process_cpu_cores"] = block.cpu_s / block.wall_s
            busy = (block.cpu_s + block.other_cpu_s) / block.wall_s / cores
            values["cpu_utilization_percentage"] = min(100.0, 100 * busy)
        if (gpu := block.gpu) and id(block) not in mixed:
            values |= {
                "gpu_0_utilization_percentage": gpu.utilization_percent,
                "gpu_0_power_usage_watts": gpu.power_w,
                "gpu_0_sm_clock_mhz": gpu.sm_clock_mhz,
                "gpu_0_memory_usage_megabytes": gpu.memory_used_bytes and gpu.memory_used_bytes / 1e6,
            }
        for name, value in values.items():
            if value is not None:
                yield Point(f"system/{name}", value, number, block.ended_at)


def _thinned(count: int) -> range:
    return range(0, count, max(1, -(-count // MAX_POINTS)))
