"""The commands that open stored runs and traces."""

from contextlib import suppress
from typing import Annotated

import typer

from profiler_kit.cli import console
from profiler_kit.cli.flags import FormatOption, OutputOption, RunsDirOption, TrackingUriOption, option
from profiler_kit.cli.output import Output, exit_code

DEFAULT_DIR = "profkit-runs"
_REFERENCE = "A run's id or its start, its name, its run.json, or an MLflow run id."

RunArgument = Annotated[str | None, typer.Argument(help=f"{_REFERENCE} [the latest]", show_default=False)]
WhereOption = Annotated[
    list[str] | None,
    option("--where", "KEY=VALUE", "Only runs with this user, host, device, commit, model, name or tag."),
]
ExperimentOption = Annotated[str | None, option("--experiment", "TEXT", "Look only in this MLflow experiment.")]


def show(
    run: RunArgument = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Print a stored run again.

    \b
      profkit show
      profkit show --output report.html
    """
    from profiler_kit import api

    Output(format, output, [run]).show_run(
        api.load_run(run, runs_dir=runs_dir or DEFAULT_DIR, tracking_uri=tracking_uri)
    )


def compare(
    runs: Annotated[list[str], typer.Argument(help=f"{_REFERENCE} The first is the baseline.")],
    tolerance: Annotated[str, option("--tolerance", "PERCENT", "What counts as the same speed. [2%]")] = "2%",
    fail_slower: Annotated[
        str | None, option("--fail-slower", "PERCENT", "Exit 3 if shown to be this much slower.")
    ] = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Compare stored runs.

    \b
      profkit compare before after
      profkit compare before after --fail-slower 5%
    """
    from profiler_kit import api

    out = Output(format, output, runs)
    compared = api.compare(
        runs, tolerance=tolerance, fail_slower=fail_slower, runs_dir=runs_dir or DEFAULT_DIR, tracking_uri=tracking_uri
    )
    out.show_run(compared)
    judged = any(result.comparison for result in compared.results)
    raise typer.Exit((exit_code(compared) or int(not judged)) if fail_slower else 0)


def list_runs(
    where: WhereOption = None,
    local: Annotated[bool, typer.Option("--local", help="Do not ask the tracking server.")] = False,
    experiment: ExperimentOption = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """List the stored runs, and those of a tracking server.

    \b
      profkit list
      profkit list --where model=unet
    """
    from msgspec import structs

    from profiler_kit import api
    from profiler_kit.reports.document import Bar, Table
    from profiler_kit.reports.text import figure, joined

    out, folder = Output(format, output), runs_dir or DEFAULT_DIR
    entries = api.list_runs(where=where, local=local, runs_dir=folder, tracking_uri=tracking_uri, experiment=experiment)
    if not entries:
        console.say("No run fits." if where else "There are no runs yet. Try `profkit run --model unet`.")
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


def history(
    run: RunArgument = None,
    config: Annotated[str | None, option("--config", "N", "Which of the run's configs. [the first]")] = None,
    where: WhereOption = None,
    experiment: ExperimentOption = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Show one config of a run over time, on like hardware.

    \b
      profkit history
      profkit history nightly --config 2
    """
    from profiler_kit import api
    from profiler_kit.reports import history as report

    out, folder = Output(format, output), runs_dir or DEFAULT_DIR
    found = api.history(
        run, config=config, where=where, runs_dir=folder, tracking_uri=tracking_uri, experiment=experiment
    )
    out.show(lambda: report.describe(found), lambda: report.rows(found), lambda: found, found)


def sync(
    runs: Annotated[list[str] | None, typer.Argument(help="Stored runs. [all but those made with --no-mlflow]")] = None,
    experiment: Annotated[str | None, option("--experiment", "TEXT", "Upload there. [each run's own]")] = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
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
    done = api.sync(*runs or (), runs_dir=runs_dir or DEFAULT_DIR, tracking_uri=tracking_uri, experiment=experiment)
    news = [each for each in done if each.status != "present"]
    table = Table(["Run", "Status", ""], [[e.id, e.status, joined([e.uri, e.message], ": ")] for e in news], "llw")
    rest = Paragraph(f"{len(done) - len(news)} run(s) were in MLflow already.")
    out.show(lambda: [*([table] if news else []), rest], lambda: msgspec.to_builtins(done), lambda: done)
    raise typer.Exit(4 if any(each.status == "failed" for each in done) else 0)


def ui(run: RunArgument = None, runs_dir: RunsDirOption = None, tracking_uri: TrackingUriOption = None) -> None:
    """Open the runs in MLflow and TensorBoard, on this machine only.

    \b
      profkit ui
      profkit ui nightly
    """
    from profiler_kit import api

    with (
        suppress(KeyboardInterrupt),
        api.ui(run, runs_dir=runs_dir or DEFAULT_DIR, tracking_uri=tracking_uri) as viewers,
    ):
        for name, link in viewers.links.items():
            typer.echo(f"{name}\n  {link}")
        console.say("Ctrl-C stops them.")
        viewers.wait()


def analyze(
    traces: Annotated[
        list[str], typer.Argument(help="Chrome JSON or XSpace, gzipped or not, a folder of them, or a run.")
    ],
    against: Annotated[str | None, option("--against", "TRACE", "Show what changed from this trace.")] = None,
    top: Annotated[str, option("--top", "N", "Rows in each table. [8]")] = "8",
    peak_flops: Annotated[str | None, option("--peak-flops", "RATE", "Such as 312T. [the card's]")] = None,
    peak_bandwidth: Annotated[str | None, option("--peak-bandwidth", "RATE", "Such as 2039GB/s. [the card's]")] = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Explain traces from any source.

    \b
      profkit analyze trace.json.gz
      profkit analyze after.json --against before.json
      profkit analyze traces/ --output ranks.html
    """
    from profiler_kit import api
    from profiler_kit.core import values
    from profiler_kit.reports import explained

    out, rows = Output(format, output, [*traces, against]), values.whole_number(top, "--top", least=2)
    analysis = api.analyze(
        traces,
        against=against,
        peak_flops=peak_flops,
        peak_bandwidth=peak_bandwidth,
        runs_dir=runs_dir or DEFAULT_DIR,
        tracking_uri=tracking_uri,
    )
    out.show(lambda: explained.describe(analysis, rows), lambda: explained.rows(analysis), lambda: analysis, analysis)
