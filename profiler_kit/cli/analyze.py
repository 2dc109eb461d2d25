"""`profkit analyze`."""

from typing import Annotated

import typer

from profiler_kit.cli.flags import FormatOption, OutputOption, RunsDirOption, TrackingUriOption, option
from profiler_kit.cli.output import Output


def analyze(
    traces: Annotated[
        list[str], typer.Argument(help="Chrome JSON or XSpace, gzipped or not, a folder of them, or a run.")
    ],
    against: Annotated[str | None, option("--against", "TRACE", "Show what changed from this trace.")] = None,
    top: Annotated[str, option("--top", "N", "Rows in each table. [8]")] = "8",
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Explain traces from any source."""
    from profiler_kit.analysis.trace_files import analyze_paths
    from profiler_kit.core import values
    from profiler_kit.reports import explained
    from profiler_kit.tracking.finder import Finder

    out, rows = Output(format, output, [*traces, against]), values.whole_number(top, "--top", least=2)
    with Finder(runs_dir or "profkit-runs", tracking_uri) as finder:
        analysis = analyze_paths(list(map(finder.traces, traces)), against and finder.traces(against))
    out.show(lambda: explained.describe(analysis, rows), lambda: explained.rows(analysis), lambda: analysis, analysis)
