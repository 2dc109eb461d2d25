"""The rules for a watched run that stalls or slows down."""

from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import Diagnosis
from profiler_kit.analysis.findings.evidence import TimingEvidence
from profiler_kit.core.facts import Place
from profiler_kit.core.lines import LineChange, Stall, place


def _stalled(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if stalls := seen.raw.stalls:
        worst = max(stalls, key=lambda each: each.seconds)
        when = f"{'' if worst.is_exact else 'within a second '}after step {worst.after_step:,}"
        said = f"No step ended for {worst.seconds:,.0f} s, {when}."
        more = f" That was the longest of {len(stalls)} stalls." if len(stalls) > 1 else ""
        yield Diagnosis("stalled", f"{said} {worst.where}{more}".strip(), place=_place(worst))


def _slowed_down(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if not (found := seen.raw.slowdown):
        return
    said = (
        f"From step {found.step:,} on, a step takes {found.after_ms:,.1f} ms, against {found.before_ms:,.1f} ms "
        f"before. Most of the rise is in {found.phase}"
    )
    if line := found.line:
        said += f", and {line.ms:,.1f} ms of it at {place(line.file, line.line)}: `{line.source}`"
    yield Diagnosis("slowed_down", f"{said}.", place=_place(line))


def _place(found: Stall | LineChange | None) -> Place | None:
    return Place(found.file, found.line) if found and found.file and found.line else None


RULES = (_stalled, _slowed_down)
