"""The parts that every human-readable format is drawn from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    quiet: bool = False


@dataclass(frozen=True)
class Bar:
    share: float


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str | Bar]]
    align: str
    """A letter per column: `l` for left, `r` for right, and `w` for left and free to wrap."""


@dataclass(frozen=True)
class KeyValues:
    rows: list[tuple[str, str]]


@dataclass(frozen=True)
class Items:
    """Paragraphs that each start with a lead-in."""

    rows: list[tuple[str, str]]


@dataclass(frozen=True)
class Listing:
    """Lines that must stay as they are: code, commands, tracebacks."""

    lines: list[str]
    language: str = "text"


@dataclass(frozen=True, kw_only=True)
class Patch(Listing):
    """The new lines of a patch. A format that has the room draws the diff and its caveats in their place."""

    diff: list[str]
    caveats: list[str]


Part = Heading | Paragraph | Table | KeyValues | Items | Listing
