"""The commands that open stored runs."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from profiler_kit.cli import console
from profiler_kit.cli.output import (
    FormatOption,
    Output,
    OutputOption,
    RunsDirOption,
    TrackingUriOption,
    exit_code,
    option,
)

DEFAULT_DIR = "profkit-runs"
_REFERENCE = "A run's id or its start, its name, its run.json, or an MLflow run id."

RunArgument = Annotated[str | None, typer.Argument(help=f"{_REFERENCE} [the latest]", show_default=False)]


def show(
    run: RunArgument = None,
    runs_dir: RunsDirOption = None,
    tracking_uri: TrackingUriOption = None,
    format: FormatOption = None,
    output: OutputOption = None,
) -> None:
    """Print a stored run again."""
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
    """Compare stored runs."""
    from profiler_kit import api

    out = Output(format, output, runs)
    compared = api.compare(
        runs, tolerance=tolerance, fail_slower=fail_slower, runs_dir=runs_dir or DEFAULT_DIR, tracking_uri=tracking_uri
    )
    out.show_run(compared)
    judged = any(result.comparison for result in compared.results)
    raise typer.Exit((exit_code(compared) or int(not judged)) if fail_slower else 0)


def list_runs(runs_dir: RunsDirOption = None, format: FormatOption = None, output: OutputOption = None) -> None:
    """List the stored runs, newest first."""
    from profiler_kit import store
    from profiler_kit.reports.document import Bar, Table, figure

    out, folder = Output(format, output), Path(runs_dir or DEFAULT_DIR).expanduser()
    rows: list[dict[str, Any]] = [
        {
            "id": run.id,
            "created_utc": run.created_utc,
            "name": run.name,
            "models": ", ".join(dict.fromkeys(result.config.model for result in run.results)),
            "configs": len(run.results),
            "measured": sum(result.status == "ok" for result in run.results),
            "baseline_step_ms": next((result.step_ms.median for result in run.results if result.step_ms), None),
        }
        for run in store.each(folder)
    ]
    if not rows:
        console.say(f"There are no runs in {folder} yet. Try `profkit run --model unet`.")
        if out.format != "json":
            return
    cells: list[list[str | Bar]] = [
        [
            row["id"],
            f"{row['name']} ({row['models']})" if row["name"] else row["models"],
            f"{row['measured']} of {row['configs']}",
            figure(row["baseline_step_ms"]),
        ]
        for row in rows
    ]
    out.show(lambda: [Table(["Run", "What", "Measured", "#1 ms"], cells, "lwrr")], lambda: rows, lambda: rows)


def ui(run: RunArgument = None, runs_dir: RunsDirOption = None, tracking_uri: TrackingUriOption = None) -> None:
    """Open the runs in MLflow and TensorBoard, on loopback."""
    from profiler_kit import api
    from profiler_kit.tracking.viewers import viewing

    stored = api.load_run(run, runs_dir=runs_dir or DEFAULT_DIR, tracking_uri=tracking_uri)
    console.say("Starting the viewers...")
    with suppress(KeyboardInterrupt), viewing(stored, tracking_uri) as (links, wait):
        for name, link in links:
            typer.echo(f"{name}\n  {link}")
        console.say("Ctrl-C stops them.")
        wait()
