"""What the report says about traces."""

import logging
from pathlib import Path

from profiler_kit.core.config import spell
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.explanations import Analysis, Explanation
from profiler_kit.reports import headlines, trace_report, trace_tables
from profiler_kit.reports.document import Items, KeyValues, Paragraph
from profiler_kit.reports.page import figures, ranks
from profiler_kit.reports.page.figures import Page, Piece, Section, Tabs
from profiler_kit.reports.text import duration, percent
from profiler_kit.traces.reading import read_trace
from profiler_kit.traces.timeline import timeline_of

MAX_TABS = 16
SLICES = 24_000
ROWS = 480
"""A page's slices and each kind of table's rows are shared among its tabs, which keeps it under 3 MB."""

log = logging.getLogger(__name__)


def facts(facts: dict[str, object]) -> KeyValues:
    return KeyValues(
        [(name.replace("_", " "), spell(name, value)) for name, value in facts.items() if value not in (None, [])]
    )


def tabbed(title: str, tabs: list[Section], wanted: int) -> list[Piece]:
    if len(tabs) < 2:
        return [part for tab in tabs for part in tab.parts]
    more = f"The first {len(tabs)} of {wanted}. The JSON format has them all." if wanted > len(tabs) else ""
    return [Section(title, [Tabs(tabs)], more)]


def of_analysis(analysis: Analysis) -> Page:
    traces = analysis.traces
    first, shown = traces[0], (analysis.against + traces)[:MAX_TABS]
    parts: list[Piece] = []
    for difference in analysis.differences[:MAX_TABS]:
        parts.append(Section("The difference", trace_report.difference(difference, 20)))
    if len(traces) > 1:
        parts.append(
            Section(
                "Side by side",
                [*ranks.of_traces(analysis), trace_report.ranks(traces)],
                f"{trace_report.extent_of_job(traces)}.",
            )
        )
    names = list(map(trace_report.rank_name if trace_report.are_ranks(shown) else trace_report.title, shown))
    bars = [(name, t.phase_ms, duration(t.step_ms or t.span_ms)) for name, t in zip(names, shown, strict=True)]
    parts.append(Section("Phases", [figures.stacks(bars)], "The host's time in a mean step."))
    tabs = [Section(name, _one_trace(found, len(shown))) for name, found in zip(names, shown, strict=True)]
    parts += tabbed("Each trace", tabs, len(analysis.against + traces))

    subject = trace_report.title(first) + (f" and {len(traces) - 1} more" if len(traces) > 1 else "")
    if analysis.differences:
        step = analysis.differences[0].step
        return Page(
            subject, f"The traced step goes from {duration(step.before_ms)} to {duration(step.after_ms)}", parts
        )
    length = (
        f"A step takes {duration(first.pace_ms)}" if first.step_ms else f"The trace covers {duration(first.span_ms)}"
    )
    stats = [(f"{first.steps:,}", "steps traced"), (f"{first.events:,}", "events")]
    if first.gpu and first.gpu.span_ms:
        stats += [
            (percent(first.gpu.busy_ms / first.gpu.span_ms), "GPU busy"),
            (f"{first.gpu.kernel_count:,}", "kernels"),
        ]
    whose = f"The figures of {names[len(analysis.against)]}" if len(traces) > 1 else ""
    length = f"{length[0].lower()}{length[1:]}" if whose else length
    said = f"{f'In {names[0]}, ' if whose else ''}{length}{headlines.largest_cost(headlines.costs(first))}"
    damage = [(each.code, each.message) for each in first.findings if each.code == "trace_damaged"]
    return Page(subject, said, parts, stats, whose, [Items(damage)] if damage else [])


def _one_trace(found: Explanation, tabs: int) -> list[Piece]:
    findings = trace_report.findings(found)[1:] or [Paragraph("Nothing stands out.")]
    source = {"file": found.file, "rank": found.rank, "events": found.events, "dropped events": found.dropped_events}
    return [
        Section("Findings", findings),
        Section("Overview", [KeyValues(trace_report.overview(found)), *trace_report.phases(found)]),
        *sections_of(found, found.file, tabs),
        Section("Provenance", [facts(source | {"repaired events": found.repaired_events})]),
    ]


def sections_of(found: Explanation, file: str | None, tabs: int) -> list[Piece]:
    found, rows = found.exposed(), min(100, ROWS // tabs)
    extent = trace_report.totals_line(found)
    sections = [Section("Kinds of work", trace_tables.kinds(found, rows), extent)]
    if found.modules:
        modules = [*found.modules, trace_tables.unattributed(found)]
        drawn = figures.tree(modules, found.work_ms, 5 * ROWS // max(tabs, 3))
        sections.append(Section("Modules", [drawn], f"{extent} Backward counts to the module whose forward made it."))
    operators = [*trace_tables.operators(found, rows, by_phase=True), *trace_tables.shapes(found, rows // 2)]
    sections.append(Section("Operators", operators, "Select a heading to sort."))
    if found.roofline and (peak := found.roofline.peak):
        dots = [(trace_tables.roofline_label(x), x) for x in found.roofline.operators if x.flops and x.time_ms][:rows]
        roof = [figures.roofline(peak, dots)] if dots else []
        about = "Blue operators are bound by arithmetic, and orange ones by memory."
        sections.append(Section("Roofline", [*roof, *trace_tables.roofline(found, rows // 4)], about))
    sections.append(Section("Kernels", [*trace_tables.kernels(found, rows // 2, 240), *trace_tables.gaps(found)]))
    if (use := found.memory) and use.series:
        megabytes = [(at, level / 1e6) for at, level in use.series]
        drawn_ = figures.chart("Tensors in MB, through one step", megabytes, use.phases, x_unit=" ms", level=True)
        sections.append(Section("Memory", [drawn_, *trace_tables.memory(use)]))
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
