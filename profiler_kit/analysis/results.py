"""From measurements to results."""

from msgspec import structs

from profiler_kit.analysis import coverage, validation
from profiler_kit.analysis.comparison import Standing, compare_group
from profiler_kit.analysis.findings import diagnose
from profiler_kit.analysis.findings.advice import Command
from profiler_kit.analysis.findings.evidence import TimingEvidence
from profiler_kit.analysis.findings.timings import OBSERVED
from profiler_kit.analysis.summary import Summary, summarize, watched_totals
from profiler_kit.analysis.why import with_why
from profiler_kit.core.coverage import Coverage
from profiler_kit.core.facts import to_applied
from profiler_kit.core.measurement import DATA, WHOLE_STEP, Measurement, PhaseEstimate
from profiler_kit.core.result import Best, Result, Run

_RAW_FIELDS = [name for name in Measurement.__struct_fields__ if name in Result.__struct_fields__]


def assemble(
    measurement: Measurement, summary: Summary, standing: Standing, covers: Coverage | None, cores: int
) -> Result:
    """Make a result, the one place that does. `cores` is how many logical CPUs its trials could run on."""
    findings = diagnose(TimingEvidence(coverage.covered(measurement, covers), summary, cores), command_of(measurement))
    fields = {name: getattr(measurement, name) for name in _RAW_FIELDS} | structs.asdict(summary)
    # Copies, since the measurement goes on growing.
    fields["trials"] = [structs.replace(trial, blocks=list(trial.blocks)) for trial in measurement.trials]
    fields["solo_blocks"], fields["coverage"] = list(measurement.solo_blocks), covers
    fields["step_time_ms"] = (standing.comparison and standing.comparison.step_ms) or summary.typical_ms
    fields["observed"] = [finding for finding in findings if finding.code in OBSERVED]
    return Result(**fields, applied=to_applied(measurement.facts), **structs.asdict(standing), findings=findings)


def command_of(measurement: Measurement) -> Command:
    return "watch" if watched_totals(measurement) else "script" if measurement.config.script else "run"


def results_of(group: list[Measurement], cores: int, offset: int = 0) -> tuple[list[Result], Best | None]:
    """The results of a baseline and its candidates, which start at `offset` among the run's results."""
    summaries, standings, covers, best = _judge(group, offset)
    if len(group) > 1 and validation.was_left_out(*group):
        for own, whole in zip(standings, _judge(list(map(validation.put_back, group)), offset)[1], strict=True):
            validation.add_to(own.comparison, whole.comparison)
    return [assemble(*parts, cores) for parts in zip(group, summaries, standings, covers, strict=True)], best


def _judge(
    group: list[Measurement], offset: int
) -> tuple[list[Summary], list[Standing], list[Coverage | None], Best | None]:
    summaries = list(map(summarize, group))
    standings, best = compare_group(group, summaries, offset)
    covers = coverage.coverages(group, evidence := coverage.weigh(group))
    if evidence and evidence.is_confirmed:
        summaries = list(map(summarize, map(coverage.covered, group, covers)))
    return summaries, standings, covers, coverage.revise(group, summaries, evidence, standings, best, offset)


def measurement_of(result: Result) -> Measurement:
    """What a stored result was made from, to add further trials or its trace's analysis to."""
    fields = {name: getattr(result, name) for name in _RAW_FIELDS}
    return structs.replace(
        Measurement(**fields, facts=result.facts), trials=list(result.trials), solo_blocks=list(result.solo_blocks)
    )


def with_analyses(run: Run, measurements: list[Measurement]) -> list[Result]:
    """The run's results once their measurements have the analyses of their traces. The verdicts stay."""
    measured = [
        (each, summarize(coverage.covered(each, old.coverage)))
        for each, old in zip(map(_with_estimated_phases, measurements), run.results, strict=True)
    ]
    results = []
    for old, own in zip(run.results, measured, strict=True):
        comparison = old.comparison if old.baseline is None else with_why(old.comparison, measured[old.baseline], own)
        standing = Standing(old.baseline, comparison, old.break_even_steps, old.scaling_efficiency, old.pareto_optimal)
        results.append(assemble(*own, standing, old.coverage, run.environment["logical_cores"]))
    return results


def _with_estimated_phases(measurement: Measurement) -> Measurement:
    """A watched step that is one compiled call cannot be marked from within, but its trace may show the parts."""
    totals, found = watched_totals(measurement), measurement.analysis
    if not (found and totals and {DATA, WHOLE_STEP} <= totals.phase_ms.keys()):
        return measurement
    parts = {
        name: (found.phase_device_ms or found.phase_ms).get(name, 0.0) for name in ("forward", "backward", "update")
    }
    estimate = PhaseEstimate(phase_ms=parts, sum_over_step=sum(parts.values()) / totals.mean_phase_ms()[WHOLE_STEP])
    return structs.replace(measurement, phase_estimate=estimate) if all(parts.values()) else measurement
