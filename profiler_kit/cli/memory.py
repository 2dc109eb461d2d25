"""`profkit memory`."""

import inspect
from typing import Annotated, Any

import typer

from profiler_kit.cli import run
from profiler_kit.cli.flags import One, option
from profiler_kit.cli.output import Output
from profiler_kit.core.axes import AXES
from profiler_kit.core.errors import ProfkitError

_SHARED = (
    *AXES,
    "channels_last",
    "arg",
    "set",
    "env",
    "inference",
    "input_shape",
    "seed",
    "python",
    "timeout",
    "format",
    "output",
)
_FIT = Annotated[One, option("--fit", "SIZE", "Find the largest batch that fits in this much memory, such as 80GB.")]


def memory(**options: Any) -> None:
    """Predict a step's memory, without the device or the memory.

    \b
      profkit memory -m resnet50 -b 256 --device cuda --fit 24GB
      profkit memory -m gpt --precision bf16 --checkpointing off,on

    It takes the model and the settings of `run`, and times nothing. --device cuda needs no GPU.
    """
    from profiler_kit import api
    from profiler_kit.core.config import labels, varying
    from profiler_kit.reports import memory as report
    from profiler_kit.reports.single import settings_line
    from profiler_kit.reports.text import joined

    if extra := options.pop("context").args:
        hint = "Give its model as -m file.py:function, or measure the script's memory with `profkit watch`."
        raise ProfkitError(f"{extra[0]} belongs to no option, and a script's memory cannot be predicted.", hint)
    out = Output(
        options.pop("format"), options.pop("output"), [each.rpartition(":")[0] for each in options["model"] or []]
    )
    found = api.memory(**{name: value for name, value in options.items() if value not in (None, False, [])})
    configs = [each.config for each in found.results]
    model = configs[0].model if "model" not in varying(configs) else ""
    heading = joined([model, settings_line(configs[0], [*varying(configs), "threads"])], ": ")
    names = [each.label.removeprefix(f"{labels(configs[:1])[0]} " if model else "") for each in found.results]
    out.show(lambda: report.describe(found, heading, names), lambda: report.rows(found), lambda: found)
    statuses = {each.status for each in found.results}
    raise typer.Exit(int("ok" not in statuses or not statuses <= {"ok", "unsupported"}))


memory.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter("fit", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_FIT),
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *(each for name, each in inspect.signature(run.run).parameters.items() if name in _SHARED),
    ]
)
