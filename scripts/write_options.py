"""Print docs/options.md, from the table of options."""

from profiler_kit.core.options import GROUPS, flag_of, in_command

HEAD = """# Options

`scripts/write_options.py` makes this page from the code, and `profkit COMMAND --help` prints the same. A `LIST` is one
value or several with commas between them, and `watch` takes only one. Defaults are in [brackets].
"""


def page() -> str:
    lines = [HEAD]
    for title, options in GROUPS.items():
        rows: dict[str, list[str]] = {}
        for option in options:
            for command in option.commands:
                is_setting = option.goes_to in ("axes", "keyed_axes")
                (row,) = [option] if is_setting else in_command(command, [option])
                usage = " ".join(filter(None, [", ".join([flag_of(row.keyword), *row.short_flags]), row.metavar]))
                rows.setdefault(f"| `{usage}` | {row.help} |", []).append(command)
        lines += [f"## {title}", "", "| Option | Meaning | Commands |", "|---|---|---|"]
        lines += [*(f"{start} {', '.join(commands)} |" for start, commands in rows.items()), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
