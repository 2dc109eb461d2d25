"""What the report says about a run or a trace, with the answer first."""

from itertools import pairwise

from msgspec import structs

from profiler_kit.analysis.comparison import memory_bytes
from profiler_kit.analysis.summary import counted_steps
from profiler_kit.core.explanations import Analysis
from profiler_kit.core.listing import History
from profiler_kit.core.memory import Predictions
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import findings, headlines, history, runs, side_by_side, single, tune_report, wall_time
from profiler_kit.reports.document import KeyValues, Paragraph, Part
from profiler_kit.reports.page import answer, figures, ranks, source, tensors, traces, why
from profiler_kit.reports.page.figures import Page, Piece, Section
from profiler_kit.reports.text import duration


def page_of(subject: Run | Analysis | History | Predictions | list[Part]) -> Page:
    if isinstance(subject, Predictions):
        return tensors.of_predictions(subject)
    if isinstance(subject, History):
        return _of_history(subject)
    if isinstance(subject, list):
        return Page("", "", subject)
    return _of_run(subject) if isinstance(subject, Run) else traces.of_analysis(subject)


def _of_run(run: Run) -> Page:
    groups = side_by_side.groups_of(run)
    measured = [index for index, result in enumerate(run.results) if result.step_ms]
    parts: list[Piece] = []
    if run.tuning and run.search:
        about = "Each config in the order tried. These figures are rough, and only chose what to confirm."
        extent = Paragraph(tune_report.extent(run, run.tuning), quiet=True)
        parts.append(Section("Search", [tune_report.table(run), extent], about))
    for members in (members for members in groups if len(members) > 1):
        parts += _comparison(run, members, titled=len(groups) > 1)
    if len(run.results) == 1 and measured:
        parts.append(Section("Phases", [_phase_bars([("one step", run.results[0])])]))
    parts += _whole_runs(run)
    # The first screen has the warnings of a lone config.
    said_above = (
        len(run.results) == 1 and measured and all(x.code in tune_report.WARNINGS for x in run.results[0].findings)
    )
    listed = [] if said_above else findings.listed(run)
    if trouble := [*runs.differences(run), *runs.failures(run), *listed, *runs.notes(run)]:
        parts.append(Section("Findings", trouble))
    names = side_by_side.short_labels(run.results) if run.results else []
    shown = measured[: traces.MAX_TABS]
    tabs = [Section(f"#{i + 1} {names[i]}", _config(run.results[i], len(shown))) for i in shown]
    parts += traces.tabbed("Each config", tabs, len(measured))
    facts = {"run": run.id, "name": run.name, "created (UTC)": run.created_utc} | run.tags | run.environment
    parts.append(Section("Provenance", [traces.facts(facts)], run.scope))
    subject = side_by_side.heading(run.results).text if run.results else run.id
    said, index = headlines.headline(run, measured, names)
    lead = runs.commits(run)
    if index is not None:
        lead = [*answer.certainty(run.results[index]), *lead, *answer.warnings(run.results[index])]
    if run.tuning:
        said = tune_report.headline(run, run.tuning)
        lead = [*tune_report.answer(run, run.tuning, wide=True)[1:]]
    elif len(groups) == 1:
        lead += side_by_side.advice(run, groups[0])
    if index is None:
        return Page(subject, said, parts, lead=lead)
    whose = f"The figures of #{index + 1}, {names[index]}" if len(run.results) > 1 else ""
    whose += ("." if whose else "") + (" Times are the slowest rank's." if run.results[index].ranks else "")
    return Page(subject, said, parts, answer.stats(run.results[index]), whose, lead)


def _whole_runs(run: Run) -> list[Piece]:
    rows = [
        (result.run_name or "the run", wall_time.parts(wall), wall_time.long_duration(wall.total))
        for result in run.results
        if (wall := result.wall_s)
    ]
    about = "The wall clock, from the start of your command to its end."
    return [Section("Whole run", [figures.stacks(rows, " s")], about)] if rows else []


def _phase_bars(rows: list[tuple[str, Result]]) -> Piece:
    return figures.stacks(
        [
            (
                name + (" (phases estimated)" if result.phase_estimate else ""),
                headlines.phases(result),
                duration(result.step_time_ms),
            )
            for name, result in rows
            if result.step_ms
        ]
    )


def _comparison(run: Run, members: list[int], *, titled: bool) -> list[Piece]:
    results = [run.results[index] for index in members]
    names = zip(members, side_by_side.short_labels(results), results, strict=True)
    rows = [(f"#{index + 1} {name}", result) for index, name, result in names if result.step_ms]
    words = [*side_by_side.tables(run, members), *side_by_side.remarks(run, members)]
    parts: list[Piece] = [side_by_side.heading(results), *side_by_side.advice(run, members)] if titled else []
    if any(result.comparison for result in results):
        verdicts = [(name, r.comparison, side_by_side.verdict(r, r.baseline is None)) for name, r in rows]
        about = "Throughput over the baseline's, with its 95% interval."
        parts.append(Section("Speed-up", [figures.speedups(verdicts), *words], about))
    else:
        parts.append(Section("Configs", words))
    parts += why.section(run, [(name, r) for name, r in rows[: traces.MAX_TABS] if r.comparison])
    numbers = [f"#{index + 1}" for index in members if run.results[index].step_ms]
    judged = [
        (number, name, r) for number, (name, r) in zip(numbers, rows, strict=True) if r.pareto_optimal is not None
    ]
    if sizes := memory_bytes([(r, r) for *_, r in judged]):
        points = [
            (number, name, size, r.comparison.speedup if r.comparison else 1.0, bool(r.pareto_optimal))
            for (number, name, r), size in zip(judged, sizes, strict=True)
        ]
        about = "Up and to the left is better. No other config beats a blue one on both."
        parts.append(Section("Time against memory", [figures.trade_off(points)], about))
    timed = [
        (name, times, r.typical_ms, f"{len(times):,} steps")
        for name, r in rows
        if r.typical_ms and (times := _steps(r))
    ]
    if timed:
        parts.append(
            Section("Phases", [_phase_bars(rows)], f"Each phase's share of the {answer.typical(results)} step.")
        )
        about = (
            f"A dot is a raw step, before any correction for drift, and the line is their {answer.typical(results)}."
        )
        parts.append(Section("Step times", [figures.strips(timed)], about))
    return parts


def _steps(result: Result) -> list[float]:
    return [sum(step) for step in counted_steps(result)]


def _config(result: Result, tabs: int) -> list[Piece]:
    parts: list[Piece] = [KeyValues([("Step time", single.step_line(result)), *single.facts(result)])]
    if len(times := _steps(result)) > 1:
        size = 1 + len(times) // 600
        worst = [(float(at), max(times[at : at + size])) for at in range(0, len(times), size)]
        which = "step" if len(times) >= (result.timed_steps or 0) else "step of a random sample"
        parts.append(
            figures.chart(f"Step time in ms, by {which}{f' (the longest of each {size})' * (size > 1)}", worst)
        )
    timing = Section("Timing", [*parts, *single.phase_parts(result), *ranks.of_result(result)])
    pieces = [*source.section(result), timing]
    if held := result.tensor_memory:
        why_not = [Paragraph(said, quiet=True)] if (said := result.unavailable.get("tensor_memory")) else []
        pieces.append(Section("Tensors", [*tensors.measured(held), *why_not]))
    if found := result.analysis:
        # On a CPU, a trace shows only the tensors that were made during it.
        says_less = held and held.series and found.memory and not found.memory.absolute
        pieces += traces.sections_of(structs.replace(found, memory=None) if says_less else found, result.trace, tabs)
    code = result.code
    settings = result.config.settings() | {"input shapes": result.input_shapes, "device name": result.device_name}
    settings |= (
        {"file": code.file, "SHA-256": code.sha256, "commit": code.git_commit, "clean": code.git_clean} if code else {}
    )
    return [*pieces, Section("Settings", [traces.facts(settings)])]


def _of_history(found: History) -> Page:
    sightings = found.sightings
    edges = [0, *(shift.index for shift in found.shifts), len(sightings) - 1]
    bands = [(history.commit(sightings[start]), float(start), float(end)) for start, end in pairwise(edges)]
    points = [(float(index), each.step_ms) for index, each in enumerate(sightings)]
    chart = figures.chart(
        "Step time in ms, by run. A band starts at a shift, and is named by its commit.", points, bands
    )
    said = f"No lasting shift in {len(sightings)} run(s)"
    if found.shifts:
        last = found.shifts[-1]
        said = (
            f"The step went from {duration(last.before_ms)} to {duration(last.after_ms)} {history.where(found, last)}"
        )
    parts = [
        Section("Over time", [*([chart] if len(points) > 1 else []), *history.shifts(found)]),
        Section("Runs", [history.table(found)]),
    ]
    return Page(f"{found.label}, on {found.hardware}", said, parts)
