"""What the rules for a config get to see."""

from typing import NamedTuple

from profiler_kit.analysis.summary import Summary
from profiler_kit.core.lines import Line
from profiler_kit.core.measurement import Measurement

WORTH_SAYING = 0.10


class TimingEvidence(NamedTuple):
    raw: Measurement
    summary: Summary
    cores: int


def share_of(seen: TimingEvidence, phase: str) -> float:
    return ((seen.summary.phase_ms or {}).get(phase) or 0.0) / (seen.summary.typical_ms or 1.0)


def main_line(seen: TimingEvidence, phase: str) -> Line | None:
    """The line that takes much of a phase, if one does."""
    line = next((each for each in seen.summary.lines if each.phase == phase), None)
    return line if line and line.share >= share_of(seen, phase) / 3 else None
