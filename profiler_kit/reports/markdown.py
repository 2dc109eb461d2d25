"""Draw a document as Markdown, for a pull request, MLflow's notes or TensorBoard's text."""

import re

from profiler_kit.reports.document import Bar, Heading, Items, KeyValues, Listing, Paragraph, Part, Table
from profiler_kit.reports.terminal import bar
from profiler_kit.reports.text import printable

# An underscore inside a word is plain already. `@name`, `#1` and bare URLs would become links on GitHub.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)|(?<=www)\.")
_ENTITIES = "<>&|~$@:"


def escape(text: str) -> str:
    def replace(found: re.Match[str]) -> str:
        return f"&#{ord(found[0])};" if found[0] in _ENTITIES else f"\\{found[0]}"

    return _SPECIAL.sub(replace, " ".join(printable(text).split()))


def render(parts: list[Part]) -> str:
    return "\n\n".join(map(_draw, parts)) + "\n"


def _draw(part: Part) -> str:
    match part:
        case Heading():
            return f"### {escape(part.text)}"
        case Paragraph():
            return escape(part.text)
        case KeyValues() | Items():
            return "\n".join(
                f"- **{escape(lead)}**: {escape(text)}" if lead else f"- {escape(text)}" for lead, text in part.rows
            )
        case Listing():
            body = printable("\n".join(part.lines))
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
            return f"{fence}{part.language}\n{body}\n{fence}"
        case Table():
            rule = ["--:" if kind == "r" else ":--" for kind in part.align]
            rows = [
                [bar(cell.share, 20) if isinstance(cell, Bar) else escape(cell) for cell in row] for row in part.rows
            ]
            return "\n".join(f"| {' | '.join(cells)} |" for cells in [[*map(escape, part.columns)], rule, *rows])
