"""The commands that say what can be measured here."""

import logging
import tempfile
from pathlib import Path

import typer

from profiler_kit.cli import console
from profiler_kit.cli.output import Output
from profiler_kit.core.errors import ProfkitError

VERIFIED_FILE = "profkit-verify.md"


def models(format: str | None = None, output: str | None = None) -> None:
    """List the built-in models.

    \b
      profkit models
      profkit models --format json
    """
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


def doctor(
    verify: bool = False,
    quick: bool = False,
    device: str | None = None,
    tracking_uri: str | None = None,
    format: str | None = None,
    output: str | None = None,
) -> None:
    """Check the installation, or that profkit's figures are right here.

    \b
      profkit doctor
      profkit doctor --verify
    """
    if verify:
        raise typer.Exit(_verify(device, quick, Output(format, output)))
    if quick or device:
        raise ProfkitError("--quick and --device belong to --verify.", "Add --verify.")

    import msgspec

    from profiler_kit.measure.commands.doctor import Check, checks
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


def _verify(device: str | None, quick: bool, out: Output) -> int:
    import msgspec

    from profiler_kit import api
    from profiler_kit.measure.commands.verify import Verifier
    from profiler_kit.reports import markdown
    from profiler_kit.reports.document import Heading, KeyValues, Paragraph, Part, Table

    for name in ("runner", "groups"):  # Their estimates of the time are for one small run each.
        logging.getLogger(f"profiler_kit.measure.{name}").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="profkit-") as folder:
        verifier = Verifier(api.run, api.watch, api.memory, folder, device, quick)
        found = list(verifier.figures())
    missed = sum(each.status == "miss" for each in found)
    parts: list[Part] = [
        Heading(f"profkit's figures on {verifier.device}, against the truth"),
        Table(["Check", "Measured", "True", ""], [[x.name, x.measured, x.expected, x.status] for x in found], "wwwl"),
        Paragraph(f"{missed} missed. If the machine was quiet, please report that." if missed else "None missed."),
    ]
    out.show(lambda: parts, lambda: msgspec.to_builtins(found), lambda: found)
    facts = KeyValues([(name, str(it)) for name, it in verifier.environment.items() if name not in ("host", "user")])
    try:
        Path(VERIFIED_FILE).write_text(markdown.render([*parts, facts]), encoding="utf-8")
        console.say(f"{VERIFIED_FILE} has this and the versions, for a bug report.")
    except OSError as error:
        console.say(f"Cannot write {VERIFIED_FILE}: {error.strerror}.", "warning: ")
    return int(bool(missed))
