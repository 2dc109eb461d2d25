"""`profkit memory`."""

from typing import Any

import typer

from profiler_kit.cli.output import Output
from profiler_kit.core.errors import ProfkitError


def memory(
    context: typer.Context, format: str | None = None, output: str | None = None, verbose: bool = False, **given: Any
) -> None:
    """Predict a step's memory, without the device or the memory.

    \b
      profkit memory -m resnet50 -b 256 --device cuda --fit 24GB
      profkit memory -m gpt --precision bf16 --checkpointing off,on

    It takes the model and the settings of `run`, and times nothing. --device cuda needs no GPU.
    """
    from profiler_kit import api
    from profiler_kit.reports import predictions

    if extra := context.args:
        hint = "Give its model as -m file.py:function, or measure the script's memory with `profkit watch`."
        raise ProfkitError(f"{extra[0]} belongs to no option, and a script's memory cannot be predicted.", hint)
    out = Output(format, output, [each.rpartition(":")[0] for each in given.get("model", [])], verbose=verbose)
    found = api.memory(**given)
    out.show(lambda: predictions.describe(found), lambda: predictions.rows(found), lambda: found, found)
    out.say_more()
    statuses = {each.status for each in found.results}
    raise typer.Exit(int("ok" not in statuses or not statuses <= {"ok", "unsupported"}))
