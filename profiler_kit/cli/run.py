"""`profkit run`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import typer

from profiler_kit.cli import console, flags
from profiler_kit.cli.output import Output, exit_code, say_where
from profiler_kit.core.errors import Interrupted, ProfkitError
from profiler_kit.core.options import flag_of, going_to, options_of, read_option

if TYPE_CHECKING:
    from profiler_kit.core.result import Run
    from profiler_kit.measure.request.studies import Request


def run(script: flags.ScriptArgument = None, arguments: flags.ArgumentsArgument = None, **given: Any) -> None:
    """Measure one config, or many side by side.

    \b
      profkit run -m resnet50 --precision fp32,bf16 --compile off,on
      profkit run --precision as-is,bf16 --workers 0,4 train.py --data ./images
      profkit run --arg bs=16,32 train.py --batch-size {bs}

    Give a setting a LIST, such as fp32,bf16, and every combination is compared with the first. The value as-is leaves
    a setting alone. Our options come before a script, and the script's own after it. Defaults are in [brackets].
    """
    from profiler_kit import api
    from profiler_kit.measure.request.studies import read_request

    read = partial(read_request, file=given.get("config"), only=given.get("study"))
    measure("run", script, arguments or [], given, read, partial(api.execute, dry_run="dry_run" in given))


def measure(
    command: str,
    script: str | None,
    arguments: list[str],
    given: dict[str, Any],
    read: "Callable[..., Request]",
    execute: "Callable[[Request], Run]",
) -> None:
    """From the options that `run` or `tune` was given to its exit."""
    from profiler_kit import api
    from profiler_kit.measure.request.study import ScriptCall

    models, module, verbose = given.get("model", []), "module" in given, "verbose" in given
    extra = given.keys() - {"resume", "runs_dir", "tracking_uri", "format", "output", "verbose"}
    if "resume" in given and (script or extra):
        hint = "Leave out the script." if script else f"Leave out {flag_of(min(extra))}."
        raise ProfkitError("A run is resumed with the options that it began with.", hint)
    if module and not script:
        raise ProfkitError("--module needs the name of a module.", "Write it like `--module package.train`.")
    if script and models and not script.endswith(".py"):
        raise ProfkitError(f"{script!r} belongs to no option.", "A list takes commas and no spaces, as in fp32,bf16.")

    try:
        if "resume" in given:
            out = Output(given.get("format"), given.get("output"), verbose=verbose)
            measured = api.resume(read_option(command, "resume", given["resume"]), **going_to("run", given))
        else:
            own = [name for name, row in options_of(command).items() if row.goes_to == "command"]
            keys = {name: value for name, value in given.items() if name not in own}
            request = read(keys, script=ScriptCall(script, arguments, module) if script else None)
            inputs = [
                given.get("config"),
                *flags.code_in(script, arguments),
                *(each.rpartition(":")[0] for each in models),
            ]
            out = Output(request.format, request.output, inputs, verbose=verbose)
            measured = execute(request)
    except Interrupted as interrupt:
        measured = api.load_run(interrupt.folder)
        measured.interrupted = True
    if "dry_run" in given:
        _show_plan(measured, out)
        return
    console.erase_progress()
    if out.format == "table" and sys.stdout.isatty():
        console.say("")
    out.show_run(measured)
    say_where(measured, out)
    if not any(result.step_ms for result in measured.results):
        console.say_if_misplaced(arguments, command)
    raise typer.Exit(exit_code(measured))


def _show_plan(plan: "Run", out: Output) -> None:
    from profiler_kit.core.result import SCHEMA_VERSION
    from profiler_kit.reports.runs import describe_plan

    configs = [result.config for result in plan.results]
    out.show(
        lambda: describe_plan(plan),
        lambda: [config.settings() for config in configs],
        lambda: {"schema_version": SCHEMA_VERSION, "configs": configs},
    )
