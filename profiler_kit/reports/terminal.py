"""Draw a document as text."""

import io

from rich import table as rich_table
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

from profiler_kit.core.shell import unbroken
from profiler_kit.reports.document import (
    ALWAYS,
    VERBOSE,
    Bar,
    Heading,
    Items,
    KeyValues,
    Listing,
    Paragraph,
    Part,
    Table,
    up_to,
)
from profiler_kit.reports.text import printable

SCREEN = 26
"""Lines. With those that say where the run is, that makes 30."""

BAR_WIDTH = 30
LONG = 100
"""Rich takes a millisecond a row, so a longer table that needs no wrapping is set by hand."""

_SPACE = "\ue000"  # For private use. It is one cell wide, and Rich breaks no line at it.
_STYLES = {"faster": "green", "slower": "red", "unclear": "yellow", "baseline": "dim", "differs": "red"}


def one_screen(parts: list[Part], width: int = 80) -> list[Part]:
    """What must be said, however long that is, and as much detail as then fits."""
    shown = up_to(ALWAYS, parts)
    for level in range(ALWAYS + 1, VERBOSE):
        if (more := up_to(level, parts)) != shown and render(more, width).count("\n") > SCREEN:
            break
        shown = more
    return shown


def render(parts: list[Part], width: int = 80, colour: bool = False, unicode: bool = True) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, force_terminal=colour, color_system="standard" if colour else None)
    previous = None
    for part in parts:
        if (
            previous
            and not isinstance(previous, Heading)
            and not (isinstance(part, Listing) and isinstance(previous, Paragraph))
        ):
            console.print()
        previous = part
        match part:
            case Heading():
                console.print(_text(part.text, "bold"))
            case Paragraph():
                console.print(_text(unbroken(part.text, _SPACE), "dim" if part.quiet else ""))
            case Listing():
                for line in part.lines:
                    console.print(_text(f"  {line}", "cyan"), soft_wrap=True)
            case Table():
                if len(part.rows) > LONG and (lines := _plain_table(part, width)):
                    buffer.writelines(lines)
                else:
                    console.print(_table(part, width, unicode))
            case KeyValues():
                grid = _grid("lw", gap=2)
                for name, value in part.rows:
                    grid.add_row(_text(name, "bold"), _text(value))
                console.print(grid)
            case Items():
                grid = _grid("lw", gap=1)
                for lead, text in ((lead, unbroken(text, _SPACE)) for lead, text in part.rows):
                    grid.add_row("-", _text(f"{lead}: " if lead else "", "yellow").append(_text(text, "default")))
                console.print(grid)
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().replace(_SPACE, " ").splitlines())


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style, overflow="fold")


def _grid(align: str, gap: int, headers: list[str] | None = None) -> rich_table.Table:
    grid = rich_table.Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, show_header=any(headers or []))
    for kind, header in zip(align, headers or [""] * len(align), strict=True):
        grid.add_column(_text(header), justify="right" if kind == "r" else "left", no_wrap=kind != "w", overflow="fold")
    return grid


def _plain_table(table: Table, width: int) -> list[str] | None:
    if any(isinstance(cell, Bar) or "\n" in cell for row in table.rows for cell in row):
        return None
    rows = [table.columns, *([printable(str(cell)) for cell in row] for row in table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if sum(widths) + 2 * len(widths) - 2 > width:
        return None

    def padded(cell: str, size: int, kind: str) -> str:
        space = " " * (size - cell_len(cell))
        return space + cell if kind == "r" else cell + space

    return ["  ".join(map(padded, row, widths, table.align)) + "\n" for row in rows]


def _table(table: Table, width: int, unicode: bool) -> RenderableType:
    grid = _grid(table.align, 2, table.columns)
    bar_width = min(BAR_WIDTH, max(8, width - 50))
    for row in table.rows:
        grid.add_row(
            *(
                Text(bar(cell.share, bar_width, unicode), "cyan")
                if isinstance(cell, Bar)
                else _text(cell, _STYLES.get(cell, ""))
                for cell in row
            )
        )
    return grid


def bar(share: float, width: int, unicode: bool = True) -> str:
    whole, eighths = divmod(round(8 * width * min(1.0, max(0.0, share))), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip() if unicode else "#" * (whole + (eighths >= 4))
