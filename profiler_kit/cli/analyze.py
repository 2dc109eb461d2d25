"""`profkit analyze`."""

from typing import Annotated

import typer

from profiler_kit.cli.output import FormatOption, Output, OutputOption, option


def analyze(
    traces: Annotated[list[str], typer.Argument(help="Chrome JSON or XSpace, gzipped or not, or a folder of them.")],
    against: Annotated[str | None, option("--against", "TRACE", "Show what changed from this trace.")] = None,
    top: Annotated[str, option("--top", "N", "Rows in each table. [8]")] = "8",
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Explain traces from any source."""
    from profiler_kit import values
    from profiler_kit.reports import explained
    from profiler_kit.traces.files import analyze_paths

    out, rows = Output(format, output, [*traces, against]), values.whole_number(top, "--top", least=2)
    analysis = analyze_paths(traces, against)
    out.show(lambda: explained.describe(analysis, rows), lambda: explained.rows(analysis), lambda: analysis, analysis)
