"""`profkit watch`."""

import signal
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from profiler_kit.cli import console, flags
from profiler_kit.cli.output import Output, exit_code, say_where


def watch(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file, any command that trains, or with -m a module.")
    ],
    arguments: flags.ArgumentsArgument = None,
    module: bool = False,
    format: str | None = None,
    output: str | None = None,
    verbose: bool = False,
    **given: Any,
) -> None:
    """Profile an unchanged training script, data loading included.

    \b
      profkit watch --steps 200 train.py --epochs 3
      profkit watch --precision bf16 --channels-last train.py
      profkit watch torchrun --nproc-per-node 2 train.py

    The script trains for real. Our options come before it, and its own after it. The report goes to stderr, or to
    --output.
    """
    from profiler_kit.measure.commands.watching.script import watch_script
    from profiler_kit.measure.request.study import ScriptCall

    out = Output(format, output, flags.code_in(script, arguments), sys.stderr, verbose=verbose)
    outcome = watch_script(ScriptCall(script, arguments or [], module), given)
    try:
        if outcome.problem:
            console.say(outcome.problem, "profkit: ")
            console.say_if_misplaced(arguments or [], "watch")
        if outcome.run:
            if out.format == "table" and not output:
                console.say("")
            out.show_run(outcome.run)
            say_where(outcome.run, out)
    finally:  # Also where stderr has gone, as after a hang-up.
        if outcome.exit_code < 0:
            _die_of(-outcome.exit_code)
        if outcome.exit_code or outcome.code_is_final:
            Output.unwritten = False
            raise typer.Exit(outcome.exit_code)
    raise typer.Exit(exit_code(outcome.run) if outcome.run else int(bool(outcome.problem)))


def _die_of(number: int) -> None:
    """As the script did, so that a shell's loop ends on Ctrl-C, and a scheduler names the signal."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the script's core file.
    with suppress(OSError):
        sys.stderr.flush()
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise typer.Exit(128 + number)  # A container's first process cannot signal itself.
