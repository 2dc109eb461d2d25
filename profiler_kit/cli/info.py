"""The commands that say what can be measured here."""

import typer

from profiler_kit.cli.flags import FormatOption, OutputOption, TrackingUriOption
from profiler_kit.cli.output import Output


def models(format: FormatOption = None, output: OutputOption = None) -> None:
    """List the built-in models."""
    from profiler_kit.core.catalog import BUILT_IN
    from profiler_kit.reports.document import Paragraph, Table

    entries = [(framework, *item) for framework, models in BUILT_IN.items() for item in models.items()]
    rows = [
        {"name": name, "framework": framework, "batch_size": e.batch, "cpu_batch_size": e.cpu_batch, "about": e.about}
        for framework, name, e in entries
    ]
    table = Table(
        ["Model", "Framework", "GPU batch", "CPU", "What it is"],
        [[name, framework, str(e.batch), str(e.cpu_batch), e.about] for framework, name, e in entries],
        "llrrw",
    )
    more = Paragraph(
        "--model also takes all, any torchvision classifier or keras.applications name, timm:NAME, hf:NAME, "
        "and your own as file.py:function or package.module:function."
    )
    Output(format, output).show(lambda: [table, more], lambda: rows, lambda: rows)


def doctor(tracking_uri: TrackingUriOption = None, format: FormatOption = None, output: OutputOption = None) -> None:
    """Check the packages, devices, compiler, tracking and noise."""
    import msgspec

    from profiler_kit.measure.doctor import Check, checks
    from profiler_kit.reports.document import Table
    from profiler_kit.reports.text import joined
    from profiler_kit.tracking import mlflow

    out = Output(format, output)
    found = checks()
    if any(check.name == "mlflow" and check.status == "ok" for check in found):
        with mlflow.Tracker(tracking_uri) as tracker:
            problem = tracker.problem(None)
        found.append(Check("tracking", "problem" if problem else "ok", joined([tracker.shown, problem], ": ")))
    table = Table(["Check", "", "Found"], [[check.name, check.status, check.detail] for check in found], "llw")
    out.show(lambda: [table], lambda: msgspec.to_builtins(found), lambda: found)
    raise typer.Exit(int(any(check.status == "problem" for check in found)))
