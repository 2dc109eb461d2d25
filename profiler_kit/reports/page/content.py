"""What the report says about a run or a trace, with the answer first."""

import logging
from itertools import pairwise
from pathlib import Path

from msgspec import structs

from profiler_kit.analysis.comparison import is_wrong, memory_bytes
from profiler_kit.analysis.summary import counted_steps
from profiler_kit.core.config import spell
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.explanations import Analysis, Explanation
from profiler_kit.core.listing import History
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import explained, history, runs, side_by_side, single, tuned
from profiler_kit.reports.document import Facts, Heading, Paragraph, Part
from profiler_kit.reports.page import figures
from profiler_kit.reports.page.figures import Page, Piece, Section, Tabs
from profiler_kit.reports.text import duration, figure, percent, scaled
from profiler_kit.traces.reading import read_trace
from profiler_kit.traces.timeline import timeline_of

MAX_TABS = 16
SLICES = 24_000
ROWS = 480
"""A page's slices and each kind of table's rows are shared among its tabs, which keeps it under 3 MB."""

log = logging.getLogger(__name__)


def page_of(subject: Run | Analysis | History | list[Part]) -> Page:
    if isinstance(subject, History):
        return _of_history(subject)
    if isinstance(subject, list):
        return Page("", "", subject)
    return _of_run(subject) if isinstance(subject, Run) else _of_analysis(subject)


def _of_run(run: Run) -> Page:
    groups = side_by_side.groups_of(run)
    measured = [index for index, result in enumerate(run.results) if result.step_ms]
    parts: list[Piece] = []
    if run.tuning:
        parts.append(Section("Answer", [*tuned.answer(run, run.tuning)[1:]]))
    if run.tuning and run.search:
        about = "Each config in the order tried, with its speed-up over the baseline. Only the winner's is confirmed."
        parts.append(Section("Search", [tuned.table(run)], about))
    for members in (members for members in groups if len(members) > 1):
        parts += _comparison(run, members, titled=len(groups) > 1)
    if len(run.results) == 1 and measured:
        parts.append(Section("Phases", [_phase_bars([("one step", run.results[0])])]))
    if trouble := [*runs.differences(run), *runs.failures(run), *runs.findings(run), *runs.notes(run)]:
        parts.append(Section("Findings", [part for part in trouble if part != Heading("Findings")]))
    names = side_by_side.short_labels(run.results) if run.results else []
    shown = measured[:MAX_TABS]
    tabs = [Section(f"#{i + 1} {names[i]}", _config(run.results[i], len(shown))) for i in shown]
    parts += _tabbed("Each config", tabs, len(measured))
    facts = {"run": run.id, "name": run.name, "created (UTC)": run.created_utc} | run.tags | run.environment
    parts.append(Section("Provenance", [_facts(facts)], run.scope))
    subject = side_by_side.heading(run.results).text if run.results else run.id
    answer, stats = _answer(run, measured, names)
    return Page(subject, tuned.headline(run, run.tuning) if run.tuning else answer, parts, stats)


def _answer(run: Run, measured: list[int], names: list[str]) -> tuple[str, list[tuple[str, str]]]:
    if not measured:
        return "Nothing was measured", []
    compared = [index for index in measured if run.results[index].comparison]
    if len(measured) == 1:
        result = run.results[measured[0]]
        mostly = _mostly(_phases(result), bool(result.phase_estimate))
        return f"A step takes {duration(result.typical_ms)}{mostly}", _stats(result)
    if slower := [index for index in compared if (found := run.results[index].comparison) and found.regression]:
        return f"Regression: {names[slower[0]]} is slower than the baseline", _stats(run.results[slower[0]])
    if len(run.best) == 1 and (best := run.results[run.best[0].best]).comparison:
        tie = f", tied with {len(run.best[0].ties)} more" if run.best[0].ties else ""
        speed = f"{best.comparison.speedup:.2f}x the baseline"
        if best.comparison.verdict == "faster":
            return f"{names[run.best[0].best]} is fastest, at {speed}{tie}", _stats(best)
    if len(run.best) > 1 or not compared:
        return f"{len(measured)} configs, side by side", []
    verdicts = [
        found.verdict for i in compared if (found := run.results[i].comparison) and not is_wrong(run.results[i])
    ]
    if len(compared) == 1 and verdicts in (["slower"], ["faster"], ["same"]):
        relation = "as fast as" if verdicts == ["same"] else f"{verdicts[0]} than"
        return f"{names[compared[0]]} is {relation} the baseline", _stats(run.results[compared[0]])
    if "faster" in verdicts:
        return f"{verdicts.count('faster')} of {len(compared)} configs are faster than the baseline", []
    return "Nothing sound is shown to be faster than the baseline", _stats(run.results[measured[0]])


def _mostly(phases: dict[str, float], estimated: bool = False) -> str:
    named = {name: ms for name, ms in phases.items() if name != "other"}
    if len(named) < 2 or phases.get("other", 0) > max(named.values()):
        return ""
    largest = max(named, key=named.__getitem__)
    share = ("an estimated " if estimated else "") + percent(named[largest] / sum(phases.values()))
    return f", {share} of it in {largest.replace('data', 'loading data')}"


def _stats(result: Result) -> list[tuple[str, str]]:
    found = result.comparison
    stats = [
        (duration(result.typical_ms), f"{_typical([result])} step"),
        (f"{found.low:.2f} to {found.high:.2f}" if found and found.low and found.high else "-", "95% interval"),
        (figure(result.samples_per_s), "samples a second"),
        (scaled(result.peak_memory_bytes, "B"), "peak memory"),
        (
            scaled(result.flops_per_s, "FLOP/s") if not found else "-",
            "at least" if result.flops_left_out else "compute",
        ),
        (percent(result.mfu), "MFU, at least" if result.flops_left_out else "MFU"),
    ]
    return [stat for stat in stats if stat[0] != "-"]


def _typical(results: list[Result]) -> str:
    return " or ".join(sorted({"mean" if result.averaged else "median" for result in results if result.step_ms}))


def _phases(result: Result) -> dict[str, float]:
    return {name: ms for name, ms in (result.phase_ms or {}).items() if ms is not None}


def _phase_bars(rows: list[tuple[str, Result]]) -> Piece:
    return figures.stacks(
        [
            (
                name + (" (phases estimated)" if result.phase_estimate else ""),
                _phases(result),
                duration(result.typical_ms),
            )
            for name, result in rows
            if result.step_ms
        ]
    )


def _comparison(run: Run, members: list[int], *, titled: bool) -> list[Piece]:
    results = [run.results[index] for index in members]
    names = zip(members, side_by_side.short_labels(results), results, strict=True)
    rows = [(f"#{index + 1} {name}", result) for index, name, result in names if result.step_ms]
    heading, *words = side_by_side.group(run, members)
    parts: list[Piece] = [heading] if titled else []
    if any(result.comparison for result in results):
        verdicts = [(name, r.comparison, side_by_side.verdict(r, r.baseline is None)) for name, r in rows]
        about = "Throughput over the baseline's, with its 95% interval."
        parts.append(Section("Speed-up", [figures.speedups(verdicts), *words], about))
    else:
        parts.append(Section("Configs", words))
    judged = [(name, r) for name, r in rows if r.pareto_optimal is not None]
    if sizes := memory_bytes([(r, r) for _, r in judged]):
        points = [
            (name, size, r.comparison.speedup if r.comparison else 1.0, bool(r.pareto_optimal))
            for (name, r), size in zip(judged, sizes, strict=True)
        ]
        about = "Up and to the left is better. No other config beats a blue one on both."
        parts.append(Section("Time against memory", [figures.trade_off(points)], about))
    timed = [
        (name, times, r.typical_ms, f"{len(times):,} steps")
        for name, r in rows
        if r.typical_ms and (times := _steps(r))
    ]
    if timed:
        parts.append(Section("Phases", [_phase_bars(rows)], f"Each phase's share of the {_typical(results)} step."))
        about = f"A dot is a step, and the line is the {_typical(results)}."
        parts.append(Section("Step times", [figures.strips(timed)], about))
    return parts


def _steps(result: Result) -> list[float]:
    return [sum(step) for step in counted_steps(result)]


def _config(result: Result, tabs: int) -> list[Piece]:
    parts: list[Piece] = [Facts([("Step time", single.step_line(result)), *single.facts(result)])]
    if len(times := _steps(result)) > 1:
        size = 1 + len(times) // 600
        worst = [(float(at), max(times[at : at + size])) for at in range(0, len(times), size)]
        which = "step" if len(times) >= (result.timed_steps or 0) else "step of a random sample"
        parts.append(
            figures.chart(f"Step time in ms, by {which}{f' (the longest of each {size})' * (size > 1)}", worst)
        )
    pieces: list[Piece] = [Section("Timing", [*parts, *single.phase_parts(result), *single.ranks(result)])]
    if held := result.tensor_memory:
        megabytes = [(float(at), size / 1e6) for at, size in held.series]
        drawn = (
            [figures.chart("Tensors in MB, by the step's operators", megabytes, held.phases, level=True)]
            if megabytes
            else []
        )
        pieces.append(Section("Tensors", [*drawn, *single.tensor_memory(result, 10)]))
    if found := result.analysis:
        # On a CPU, a trace shows only the tensors that were made during it.
        says_less = held and held.series and found.memory and not found.memory.absolute
        pieces += _trace(structs.replace(found, memory=None) if says_less else found, result.trace, tabs)
    code = result.code
    settings = result.config.settings() | {"input shapes": result.input_shapes, "device name": result.device_name}
    settings |= (
        {"file": code.file, "SHA-256": code.sha256, "commit": code.git_commit, "clean": code.git_clean} if code else {}
    )
    return [*pieces, Section("Settings", [_facts(settings)])]


def _facts(facts: dict[str, object]) -> Facts:
    return Facts(
        [(name.replace("_", " "), spell(name, value)) for name, value in facts.items() if value not in (None, [])]
    )


def _tabbed(title: str, tabs: list[Section], wanted: int) -> list[Piece]:
    if len(tabs) < 2:
        return [part for tab in tabs for part in tab.parts]
    more = f"The first {len(tabs)} of {wanted}. The JSON format has them all." if wanted > len(tabs) else ""
    return [Section(title, [Tabs(tabs)], more)]


def _of_history(found: History) -> Page:
    sightings = found.sightings
    edges = [0, *(shift.index for shift in found.shifts), len(sightings) - 1]
    bands = [(history.commit(sightings[start]), float(start), float(end)) for start, end in pairwise(edges)]
    points = [(float(index), each.step_ms) for index, each in enumerate(sightings)]
    chart = figures.chart(
        "Step time in ms, by run. A band starts at a shift, and is named by its commit.", points, bands
    )
    answer = f"No lasting shift in {len(sightings)} run(s)"
    if found.shifts:
        last = found.shifts[-1]
        answer = (
            f"The step went from {duration(last.before_ms)} to {duration(last.after_ms)} {history.where(found, last)}"
        )
    parts = [
        Section("Over time", [*([chart] if len(points) > 1 else []), *history.shifts(found)]),
        Section("Runs", [history.table(found)]),
    ]
    return Page(f"{found.label}, on {found.hardware}", answer, parts)


def _of_analysis(analysis: Analysis) -> Page:
    traces = analysis.traces
    first, shown = traces[0], (analysis.against + traces)[:MAX_TABS]
    parts: list[Piece] = []
    for difference in analysis.differences[:MAX_TABS]:
        parts.append(Section("The difference", explained.difference(difference, 20)))
    if len(traces) > 1:
        parts.append(Section("Side by side", [explained.ranks(traces), *explained.findings(analysis)[1:]]))
    names = [f"rank {found.rank}" if explained.are_ranks(shown) else explained.title(found) for found in shown]
    bars = [(name, t.phase_ms, duration(t.step_ms or t.span_ms)) for name, t in zip(names, shown, strict=True)]
    parts.append(Section("Phases", [figures.stacks(bars)], "The host's time in a mean step."))
    tabs = [Section(name, _one_trace(found, len(shown))) for name, found in zip(names, shown, strict=True)]
    parts += _tabbed("Each trace", tabs, len(analysis.against + traces))

    subject = explained.title(first) + (f" and {len(traces) - 1} more" if len(traces) > 1 else "")
    if analysis.differences:
        step = analysis.differences[0].step
        return Page(
            subject, f"The traced step goes from {duration(step.before_ms)} to {duration(step.after_ms)}", parts
        )
    length = (
        f"A step takes {duration(first.step_ms)}" if first.step_ms else f"The trace covers {duration(first.span_ms)}"
    )
    stats = [(f"{first.steps:,}", "steps traced"), (f"{first.events:,}", "events")]
    if first.gpu and first.gpu.span_ms:
        stats += [
            (percent(first.gpu.busy_ms / first.gpu.span_ms), "GPU busy"),
            (f"{first.gpu.kernel_count:,}", "kernels"),
        ]
    return Page(subject, f"{length}{' on the host' if first.gpu else ''}{_mostly(first.phase_ms)}", parts, stats)


def _one_trace(found: Explanation, tabs: int) -> list[Piece]:
    findings = explained.findings(found)[1:] or [Paragraph("Nothing stands out.")]
    source = {"file": found.file, "rank": found.rank, "events": found.events, "dropped events": found.dropped_events}
    return [
        Section("Findings", findings),
        Section("Overview", [Facts(explained.overview(found)), *explained.phases(found)]),
        *_trace(found, found.file, tabs),
        Section("Provenance", [_facts(source | {"repaired events": found.repaired_events})]),
    ]


def _trace(found: Explanation, file: str | None, tabs: int) -> list[Piece]:
    rows = min(100, ROWS // tabs)
    extent = f"{'Device' if found.basis == 'device' else 'Operator'} time over {explained.extent(found)}."
    sections = [Section("Kinds of work", explained.kinds(found, rows), extent)]
    if found.modules:
        modules = [*found.modules, explained.unattributed(found)]
        drawn = figures.tree(modules, explained.module_total(found), 5 * ROWS // max(tabs, 3))
        sections.append(Section("Modules", [drawn], f"{extent} Backward counts to the module whose forward made it."))
    operators = [*explained.operators(found, rows, by_phase=True), *explained.shapes(found, rows // 2)]
    sections.append(Section("Operators", operators, "Select a heading to sort."))
    if found.roofline and (peak := found.roofline.peak):
        dots = [(explained.roofline_label(x), x) for x in found.roofline.operators if x.flops and x.time_ms][:rows]
        roof = [figures.roofline(peak, dots)] if dots else []
        about = "Blue operators are bound by arithmetic, and orange ones by memory."
        sections.append(Section("Roofline", [*roof, *explained.roofline(found, rows // 4)], about))
    sections.append(Section("Kernels", [*explained.kernels(found, rows // 2, 240), *explained.gaps(found)]))
    if (use := found.memory) and use.series:
        megabytes = [(at, level / 1e6) for at, level in use.series]
        drawn_ = figures.chart("Tensors in MB, through one step", megabytes, use.phases, x_unit=" ms", level=True)
        sections.append(Section("Memory", [drawn_, *explained.memory(use)]))
    if file and Path(file).is_file():
        try:
            timeline = timeline_of(read_trace(Path(file)), min(SLICES // tabs, SLICES // 2))
        except ProfkitError as error:
            log.warning("%s", error.message)
        else:
            cut = f", less its {timeline.left_out:,} shortest slices" if timeline.left_out else ""
            about = f"{timeline.step}{cut}. For all of it, open {Path(file).name} in Perfetto."
            sections.append(Section("Timeline", [figures.flames(timeline)], about))
    return [section for section in sections if section.parts]
