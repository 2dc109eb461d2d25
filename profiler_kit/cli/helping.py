"""A command's help, with its options grouped by purpose."""

from typing import Any

from typer.core import TyperCommand

from profiler_kit.core.axes import AXES

_GROUPS = {
    "What to measure": "model fit inference input_shape seed no_loss_scaling config study dry_run resume",
    "For a script": "module data_fn step_fn allow_writes allow_uploads",
    "Settings": "batch_size precision memory_format channels_last compile "
    + " ".join(name for name in AXES if name not in ("model", "ranks", "sharding"))
    + " arg set env",
    "Verdicts": "baseline tolerance exact no_numerics fail_slower against",
    "How long": "time steps warmup rounds timeout",
    "Trace and peaks": "no_trace trace_steps trace_after with_stack peak_flops peak_bandwidth",
    "Output": "format output runs_dir",
    "Tracking": "name tag experiment tracking_uri no_mlflow",
    "Devices and processes": "ranks sharding ray memory_limit python spawn",
}
WORTH_GROUPING = 12


def grouped(parameters: list[Any]) -> dict[str, list[Any]]:
    left = {each.name: each for each in parameters}
    groups = {"Arguments": [left.pop(each.name) for each in parameters if each.param_type_name == "argument"]}
    for title, names in _GROUPS.items() if len(left) > WORTH_GROUPING else ():
        groups[title] = [left.pop(name) for name in names.split() if name in left]
    return {title: members for title, members in (groups | {"Options": list(left.values())}).items() if members}


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, parameters in grouped(self.get_params(ctx)).items():
            with formatter.section(title):
                records = filter(None, (each.get_help_record(ctx) for each in parameters))
                # An argument's Python type says nothing to the user.
                formatter.write_dl([(name.partition(" <")[0], text) for name, text in records], col_max=24)
