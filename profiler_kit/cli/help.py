"""A command's help, with its options grouped by purpose."""

from typing import Any

from typer.core import TyperCommand

from profiler_kit.core.options import GROUPS, in_command, options_of

WORTH_GROUPING = 12


def _sections(command: str, parameters: list[Any]) -> dict[str, list[Any]]:
    left = {each.name: each for each in parameters}
    sections = {"Arguments": [left.pop(each.name) for each in parameters if each.param_type_name == "argument"]}
    if len(left) > WORTH_GROUPING:
        groups = {title: in_command(command, rows) for title, rows in GROUPS.items()}
    else:  # The command's own options, and then those that most commands share.
        groups = {"Options": sorted(options_of(command).values(), key=lambda row: len(row.commands))}
    sections |= {title: [left.pop(row.keyword) for row in rows] for title, rows in groups.items()}
    sections.setdefault("Options", []).extend(left.values())
    return {title: members for title, members in sections.items() if members}


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, parameters in _sections(str(self.name), self.get_params(ctx)).items():
            with formatter.section(title):
                records = filter(None, (each.get_help_record(ctx) for each in parameters))
                # An argument's Python type says nothing to the user.
                formatter.write_dl([(name.partition(" <")[0], text) for name, text in records], col_max=24)
