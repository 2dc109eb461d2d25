"""The `profkit` program."""

import errno
import os
import signal
import sys
from typing import Annotated

import typer

from profiler_kit.cli import flags, info, memory, run, stored, tune, watch
from profiler_kit.cli.console import fail, show_progress
from profiler_kit.cli.help import Command
from profiler_kit.cli.output import Output
from profiler_kit.core import VERSION
from profiler_kit.core.errors import ProfkitError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # Rich help takes longer to import than all the rest.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for function in (
    *(run.run, tune.tune, watch.watch, memory.memory),
    *(stored.compare, stored.analyze, stored.list_runs, stored.show, stored.history, stored.ui, stored.sync),
    *(info.models, info.doctor),
):
    name = function.__name__.removesuffix("_runs")
    settings = flags.SCRIPT_LAST if name in ("run", "tune", "watch") else {"allow_extra_args": name == "memory"}
    app.command(name, cls=Command, context_settings=settings)(flags.with_flags(name, function))


def _version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"profkit {VERSION}")
        raise typer.Exit


@app.callback()
def profkit(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Where a training step's time goes, which settings make it faster, and whether the difference is real.

    \b
      profkit run --model unet --channels-last
      profkit watch train.py
      profkit tune train.py
    """
    show_progress()
    for ending in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):  # Windows has no SIGHUP.
        if signal.getsignal(ending) == signal.SIG_DFL:  # Not under nohup.
            signal.signal(ending, signal.default_int_handler)


def main() -> None:
    Output.unwritten = False
    try:
        app(prog_name="profkit")
    except ProfkitError as error:
        fail(error)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno != errno.EPIPE:  # Results never end here, so nothing was measured.
            fail(ProfkitError(f"Cannot write {error.filename or 'to the disk'}: {error.strerror}.", "Make room."))
            sys.exit(1)
    except SystemExit as ended:
        if ended.code or not Output.unwritten:
            raise
    if Output.unwritten:
        sys.exit(4)
