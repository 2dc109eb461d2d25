"""The commands that open stored runs and traces."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from profiler_kit.cli import console
from profiler_kit.cli.output import Output, exit_code
from profiler_kit.core.options import read_option

_REFERENCE = "A run's id or its start, its name, its run.json, or an MLflow run id."

RunArgument = Annotated[str | None, typer.Argument(help=f"{_REFERENCE} [the latest]", show_default=False)]


def show(
    run: RunArgument = None, format: str | None = None, output: str | None = None, verbose: bool = False, **given: Any
) -> None:
    """Print a stored run again.

    \b
      profkit show
      profkit show --output report.html
    """
    from profiler_kit import api

    out = Output(format, output, [run], verbose=verbose)
    out.show_run(api.load_run(run, **given))
    out.say_more()


def compare(
    runs: Annotated[list[str], typer.Argument(help=f"{_REFERENCE} The first is the baseline.")],
    format: str | None = None,
    output: str | None = None,
    verbose: bool = False,
    **given: Any,
) -> None:
    """Compare stored runs.

    \b
      profkit compare before after
      profkit compare before after --fail-slower 5%
    """
    from profiler_kit import api

    out = Output(format, output, runs, verbose=verbose)
    compared = api.compare(runs, **given)
    out.show_run(compared)
    out.say_more()
    judged = any(result.comparison for result in compared.results)
    raise typer.Exit((exit_code(compared) or int(not judged)) if "fail_slower" in given else 0)


def list_runs(format: str | None = None, output: str | None = None, **given: Any) -> None:
    """List the stored runs, and those of a tracking server.

    \b
      profkit list
      profkit list --where model=unet
    """
    from msgspec import structs

    from profiler_kit import api
    from profiler_kit.reports.document import Bar, Table
    from profiler_kit.reports.text import figure, joined

    out, entries = Output(format, output), api.list_runs(**given)
    if not entries:
        console.say("No run fits." if "where" in given else "There are no runs yet. Try `profkit run --model unet`.")
        if out.format != "json":
            return
    shared = any(not entry.stored for entry in entries)
    cells: list[list[str | Bar]] = [
        [
            entry.id,
            f"{entry.name} ({entry.models})" if entry.name not in (None, entry.models) else entry.models,
            *([joined([entry.user, entry.host], "@")] if shared else []),
            f"{entry.measured} of {entry.configs}",
            figure(entry.baseline_step_ms),
        ]
        for entry in entries
    ]
    table = Table(
        ["Run", "What", *(["Who"] if shared else []), "Measured", "#1 ms"], cells, f"lw{'w' if shared else ''}rr"
    )
    rows = [{key: value for key, value in structs.asdict(entry).items() if key != "sightings"} for entry in entries]
    flat = [row | {"tags": "; ".join(map("=".join, row["tags"].items()))} for row in rows]
    out.show(lambda: [table], lambda: flat, lambda: rows)


def history(run: RunArgument = None, format: str | None = None, output: str | None = None, **given: Any) -> None:
    """Show one config of a run over time, on like hardware.

    \b
      profkit history
      profkit history nightly --config 2
    """
    from profiler_kit import api
    from profiler_kit.reports import history as report

    out, found = Output(format, output), api.history(run, **given)
    out.show(lambda: report.describe(found), lambda: report.rows(found), lambda: found, found)


def sync(
    runs: Annotated[list[str] | None, typer.Argument(help="Stored runs. [all but those made with --no-mlflow]")] = None,
    format: str | None = None,
    output: str | None = None,
    **given: Any,
) -> None:
    """Upload the stored runs that MLflow does not have yet.

    \b
      profkit sync
      profkit sync --tracking-uri http://127.0.0.1:5000
    """
    import msgspec

    from profiler_kit import api
    from profiler_kit.reports.document import Paragraph, Table
    from profiler_kit.reports.text import joined

    out = Output(format, output)
    done = api.sync(*runs or (), **given)
    news = [each for each in done if each.status != "present"]
    table = Table(["Run", "Status", ""], [[e.id, e.status, joined([e.uri, e.message], ": ")] for e in news], "llw")
    rest = Paragraph(f"{len(done) - len(news)} run(s) were in MLflow already.")
    out.show(lambda: [*([table] if news else []), rest], lambda: msgspec.to_builtins(done), lambda: done)
    raise typer.Exit(4 if any(each.status == "failed" for each in done) else 0)


def ui(run: RunArgument = None, **given: Any) -> None:
    """Open the runs in MLflow and TensorBoard, on this machine only.

    \b
      profkit ui
      profkit ui nightly
    """
    from profiler_kit import api

    with suppress(KeyboardInterrupt), api.ui(run, **given) as viewers:
        for name, link in viewers.links.items():
            typer.echo(f"{name}\n  {link}")
        console.say("Ctrl-C stops them.")
        viewers.wait()


def analyze(
    traces: Annotated[
        list[str], typer.Argument(help="Chrome JSON or XSpace, gzipped or not, a folder of them, or a run.")
    ],
    top: str | None = None,
    format: str | None = None,
    output: str | None = None,
    verbose: bool = False,
    **given: Any,
) -> None:
    """Explain traces from any source.

    \b
      profkit analyze trace.json.gz
      profkit analyze after.json --against before.json
      profkit analyze traces/ --output ranks.html
    """
    from profiler_kit import api
    from profiler_kit.reports import trace_report

    out = Output(format, output, [*traces, given.get("against")], verbose=verbose or bool(top))
    rows = read_option("analyze", "top", top) or 8
    analysis = api.analyze(traces, **given)
    out.show(
        lambda: trace_report.describe(analysis, rows), lambda: trace_report.rows(analysis), lambda: analysis, analysis
    )
    out.say_more()
