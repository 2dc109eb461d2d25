"""Why a candidate's step differs from its baseline's, from the traces and the lines of the two."""

from msgspec import structs

from profiler_kit.analysis.lines import Side, line_changes
from profiler_kit.analysis.summary import Raw, Summary, page_fault_ms
from profiler_kit.core.explanations import Change, Explanation
from profiler_kit.core.lines import LineChange
from profiler_kit.core.measurement import DATA
from profiler_kit.core.result import Comparison, Result
from profiler_kit.traces.difference import WorkKind, by_kind, by_module, changes, has_phases

WORTH_SAYING = 0.02
MOST = 4
FOR_DATA, FOR_RANKS = WorkKind("waiting for data"), WorkKind("waiting for other ranks")
OUTSIDE, IDLE, PAGE_FAULTS = WorkKind("outside operators"), WorkKind("GPU idle"), WorkKind("page faults")


Measured = tuple[Raw, Summary | Result]


def with_why(comparison: Comparison | None, baseline: Measured, candidate: Measured) -> Comparison | None:
    if comparison is None:
        return None
    why = _why(baseline, candidate, comparison.step_ms)
    return structs.replace(comparison, why=why, lines=_lines(baseline, candidate, comparison))


def _lines(first: Measured, second: Measured, comparison: Comparison) -> list[LineChange]:
    (baseline, before), (candidate, after) = first, second
    has_lines = before.lines and after.lines and comparison.verdict in ("faster", "slower")
    if not (has_lines and baseline.sampled and candidate.sampled and after.typical_ms):
        return []
    scale = (comparison.step_ms or after.typical_ms) / after.typical_ms
    if baseline.samples_per_step and candidate.samples_per_step:
        scale *= baseline.samples_per_step / candidate.samples_per_step
    return line_changes(
        Side(before.lines, baseline.sampled.samples), Side(after.lines, candidate.sampled.samples, scale)
    )


def operators_behind(change: Change, before: Explanation, after: Explanation) -> list[Change]:
    """One kind of work's change, divided among its operators by their shares in each trace."""

    def shares(found: Explanation, total_ms: float) -> dict[str, float]:
        times = {
            each.name: sum(ms for phase, ms in each.phase_ms.items() if change.phase in (None, phase))
            for each in found.operators
            if each.kind == change.kind
        }
        traced_ms = sum(times.values())
        return {name: total_ms * ms / traced_ms for name, ms in times.items() if ms}

    return changes(shares(before, change.before_ms), shares(after, change.after_ms))


def layers_behind(baseline: Result, candidate: Result) -> list[Change]:
    """Each layer's own time, on the same scale as the kinds of work."""
    if not (baseline.analysis and candidate.analysis and baseline.analysis.modules and candidate.analysis.modules):
        return []

    def scaled(result: Result, found: Explanation) -> dict[str, float]:
        timed_ms = result.step_time_ms
        factor = timed_ms / found.step_ms if timed_ms and found.step_ms and found.basis == "host" else 1.0
        if baseline.samples_per_step and result.samples_per_step:
            factor *= baseline.samples_per_step / result.samples_per_step
        return {name: factor * ms for name, ms in by_module(found).items()}

    return changes(scaled(baseline, baseline.analysis), scaled(candidate, candidate.analysis))


def _why(first: Measured, second: Measured, paired_ms: float | None) -> list[Change] | None:
    baseline, candidate = first[0], second[0]
    phased = has_phases(*filter(None, (baseline.analysis, candidate.analysis)))
    before, after = (_timed_by_kind(raw.analysis, figures, phased) for raw, figures in (first, second))
    if not before or not after:
        return None
    if paired_ms and second[1].typical_ms:  # The step that the table shows.
        after = {name: ms * paired_ms / second[1].typical_ms for name, ms in after.items()}
    if baseline.samples_per_step and candidate.samples_per_step:  # For as many samples as the baseline's step.
        after = {name: ms * baseline.samples_per_step / candidate.samples_per_step for name, ms in after.items()}
    least_ms = WORTH_SAYING * sum(before.values())
    return [change for change in changes(before, after) if abs(change.ms) >= least_ms][:MOST]


def _with_page_faults(times: dict[WorkKind, float], fault_ms: float) -> dict[WorkKind, float]:
    working = {name: ms for name, ms in times.items() if name not in (FOR_DATA, FOR_RANKS)}
    share = min(1.0, fault_ms / (sum(working.values()) or 1.0))
    return (
        times | {name: ms * (1 - share) for name, ms in working.items()} | {PAGE_FAULTS: share * sum(working.values())}
    )


def _timed_by_kind(found: Explanation | None, result: Summary | Result, phased: bool) -> dict[WorkKind, float] | None:
    """The timed step, divided among kinds of work. Traced steps are few and slowed, so they give only shares."""
    if not (found and found.kinds and (step_ms := result.typical_ms) and result.phase_ms):
        return None
    timed = {phase: ms for phase, ms in result.phase_ms.items() if ms and found.phase_ms.get(phase)}
    # Tracing slows the host, and leaves kernels as they are.
    scale = {phase: ms / found.phase_ms[phase] for phase, ms in timed.items()} if found.basis == "host" else None
    if scale is not None:
        scale["other"] = step_ms / (found.step_ms or step_ms)
        # Operators that run side by side can add up to more than the step.
        over = sum(by_kind(found, phased, scale).values()) / step_ms
        scale = {phase: factor / max(1.0, over) for phase, factor in scale.items()}
    times = by_kind(found, phased, scale)
    if data_ms := result.phase_ms.get(DATA):  # Waiting is no operator's time.
        times = by_kind(found, phased, scale and scale | {DATA: 0.0}) | {FOR_DATA: data_ms}
    if result.exposed_communication_ms and found.basis == "host":
        times[FOR_RANKS] = result.exposed_communication_ms
    rest = OUTSIDE if found.basis == "host" else IDLE
    times[rest] = max(0.0, step_ms - sum(times.values()))
    # A trace charges a page fault to the operator that touched the page. Only this config's own faults decide, so
    # that a baseline has the same times beside every candidate.
    return _with_page_faults(times, page_fault_ms(result)) if found.basis == "host" else times
