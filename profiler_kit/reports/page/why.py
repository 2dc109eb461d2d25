"""From the kinds of work that make a config differ from its baseline to their operators, and to the layers."""

from profiler_kit.analysis.why import layers_behind, operators_behind
from profiler_kit.core.explanations import Change
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import lines
from profiler_kit.reports.document import Bar, Heading, Listing, Paragraph, Table
from profiler_kit.reports.page.figures import Fold, Piece, Section
from profiler_kit.reports.text import figure, signed

ROWS = 8
ABOUT = (
    "Tracing slows a step, so these times are the traces' shares, scaled to the timed step of one baseline batch. "
    "Each config's own tables, further down, give the traced times as they were."
)


def section(run: Run, candidates: list[tuple[str, Result]]) -> list[Piece]:
    parts: list[Piece] = []
    for name, result in candidates:
        baseline = run.results[result.baseline or 0]
        moved = (
            [Listing(lines.changes(result.comparison.lines).splitlines())]
            if result.comparison and result.comparison.lines
            else []
        )
        if not (result.comparison and result.comparison.why is not None and baseline.analysis and result.analysis):
            parts += [Heading(name), *moved] if moved else []
            continue
        parts += [Heading(name), *moved]
        if not result.comparison.why:
            parts.append(Paragraph("No kind of work moved by 2% of the step."))
        for change in result.comparison.why:
            said = (
                f"{change.name}: {signed(change.ms)} ms, from {figure(change.before_ms)} to {figure(change.after_ms)}"
            )
            if operators := operators_behind(change, baseline.analysis, result.analysis):
                is_first = not any(isinstance(part, Fold) for part in parts)
                parts.append(Fold(said, [_table("Operator", operators)], is_first))
            else:
                parts.append(Paragraph(said))
        if layers := layers_behind(baseline, result):
            parts.append(Fold("The layers that differ most", [_table("Layer", layers)]))
    return [Section("Why", parts, ABOUT)] if parts else []


def _table(title: str, moved: list[Change]) -> Table:
    rows: list[list[str | Bar]] = [
        [each.name[:160], figure(each.before_ms or None), figure(each.after_ms or None), signed(each.ms)]
        for each in moved[:ROWS]
    ]
    return Table([title, "Baseline ms", "This config ms", "Change"], rows, "wrrr")
