"""Print docs/options.md, from the command line's own definitions."""

import typer

from profiler_kit.cli.helping import grouped
from profiler_kit.cli.main import app

HEAD = """# Options

`scripts/write_options.py` makes this page from the code, and `profkit COMMAND --help` prints the same. A `LIST` is one
value or several with commas between them. Defaults are in [brackets].
"""


def page() -> str:
    tables: dict[str, dict[tuple[str, str], list[str]]] = {}
    places: dict[tuple[str, str], str] = {}
    for name, command in typer.main.get_command(app).commands.items():
        for title, parameters in grouped(command.params).items():
            for each in parameters if title != "Arguments" else ():
                key = " ".join(filter(None, [", ".join(each.opts), each.metavar])), each.help
                own = f"Only in `{name}`" if name == "watch" and title == "Settings" else title
                place = places.setdefault(key, "Other commands" if title == "Options" else own)
                tables.setdefault(place, {}).setdefault(key, []).append(name)
    lines = [HEAD]
    for title, rows in tables.items():
        lines += [f"## {title}", "", "| Option | Meaning | Commands |", "|---|---|---|"]
        lines += [f"| `{option}` | {text} | {', '.join(names)} |" for (option, text), names in rows.items()]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
