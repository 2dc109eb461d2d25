"""The `profkit` program."""

import os
import signal
import sys
from typing import Annotated

import typer

from profiler_kit.cli import flags, info, memory, run, stored, tune, watch
from profiler_kit.cli.console import fail, show_progress
from profiler_kit.core import VERSION
from profiler_kit.core.errors import ProfkitError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # Rich help takes longer to import than all the rest.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings=flags.SCRIPT_LAST)(run.run)
app.command(context_settings=flags.SCRIPT_LAST)(tune.tune)
app.command(context_settings=flags.SCRIPT_LAST)(watch.watch)
app.command()(memory.memory)
app.command()(stored.compare)
app.command()(stored.analyze)
app.command("list")(stored.list_runs)
app.command()(stored.show)
app.command()(stored.history)
app.command()(stored.ui)
app.command()(stored.sync)
app.command()(info.models)
app.command()(info.doctor)


def _version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"profkit {VERSION}")
        raise typer.Exit


@app.callback()
def profkit(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Where a training step's time goes, which settings make it faster, and whether the difference is real.

    Start with: profkit run --model unet --channels-last
    """
    show_progress()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # Not under nohup.
            signal.signal(ending, signal.default_int_handler)


def main() -> None:
    try:
        app(prog_name="profkit")
    except ProfkitError as error:
        fail(error)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
