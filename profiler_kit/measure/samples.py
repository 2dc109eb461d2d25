"""Add what a measured process reports to its measurement, alike for a trial and a watched loop."""

from pathlib import Path

from profiler_kit.core import messages as m
from profiler_kit.core.measurement import Measurement

_FACTS = ("parameters", "input_shapes", "samples_per_step", "tokens_per_step", "recipe")


def add_facts(measurement: Measurement, began: m.Began) -> None:
    for name in _FACTS:
        setattr(measurement, name, getattr(began, name))
    measurement.applied = measurement.applied | began.applied
    measurement.environment = measurement.environment | began.environment


def add_trace(measurement: Measurement, path: str, traced: m.Traced) -> None:
    """Converting takes a core, so call this only while nothing is timed."""
    if traced.native_file:
        from profiler_kit.traces.reading import read_trace
        from profiler_kit.traces.to_chrome import write_chrome

        trace = read_trace(Path(path).parent / traced.native_file)
        write_chrome(trace, Path(path), {"profkit": {"timed_step_ms": traced.timed_step_ms}})
    measurement.trace = path
