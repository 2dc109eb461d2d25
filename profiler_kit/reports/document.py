"""The parts that every human-readable format is drawn from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

ALWAYS, VERBOSE = 0, 9


@dataclass(frozen=True)
class _Part:
    detail: int | list[int] = field(default=ALWAYS, kw_only=True)
    """When the terminal prints it, or each of its rows. The levels from 1 up are added in turn while one screen has
    room, and `VERBOSE` needs `--verbose`. Whatever warns of a figure is `ALWAYS`. Other formats draw everything."""


@dataclass(frozen=True)
class Heading(_Part):
    text: str


@dataclass(frozen=True)
class Paragraph(_Part):
    text: str
    quiet: bool = False


@dataclass(frozen=True)
class Bar:
    share: float


@dataclass(frozen=True)
class Table(_Part):
    columns: list[str]
    rows: list[list[str | Bar]]
    align: str
    """A letter per column: `l` for left, `r` for right, and `w` for left and free to wrap."""


@dataclass(frozen=True)
class KeyValues(_Part):
    rows: list[tuple[str, str]]


@dataclass(frozen=True)
class Items(_Part):
    """Paragraphs that each start with a lead-in."""

    rows: list[tuple[str, str]]


@dataclass(frozen=True)
class Listing(_Part):
    """Lines that must stay as they are: code, commands, tracebacks."""

    lines: list[str]
    language: str = "text"


@dataclass(frozen=True, kw_only=True)
class Patch(Listing):
    """A patch in brief. A format that has the room draws the diff and its caveats in their place."""

    diff: list[str]
    caveats: list[str]


Part = Heading | Paragraph | Table | KeyValues | Items | Listing


def as_detail(level: int, parts: Iterable[Part]) -> list[Part]:
    """The parts, with no level below this one."""
    return [
        replace(x, detail=max(level, x.detail) if isinstance(x.detail, int) else [max(level, own) for own in x.detail])
        for x in parts
    ]


def up_to(level: int, parts: Iterable[Part]) -> list[Part]:
    """The parts and rows of this level and below."""
    kept: list[Part] = []
    for part in parts:
        if isinstance(part.detail, int):
            kept += [part] if part.detail <= level else []
        elif isinstance(part, Table | KeyValues | Items):
            rows = [row for row, own in zip(part.rows, part.detail, strict=True) if own <= level]
            kept += [replace(part, rows=rows, detail=ALWAYS)] if rows else []  # type: ignore[arg-type]
    return kept


def titled(title: str, parts: list[Part]) -> list[Part]:
    """The parts under a heading that is printed whenever one of them is."""
    levels = [level for x in parts for level in ([x.detail] if isinstance(x.detail, int) else x.detail)]
    return [Heading(title, detail=min(levels)), *parts] if levels else []


def first_rows(table: Table, *levels: int) -> Table:
    """The table with these levels for its first rows. The rest are `VERBOSE`."""
    return replace(table, detail=[*levels, *[VERBOSE] * len(table.rows)][: len(table.rows)])
