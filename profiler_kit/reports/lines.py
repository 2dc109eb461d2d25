"""What to say about the lines that take a script's time."""

from itertools import chain, groupby, repeat

from profiler_kit.analysis.lines import by_line
from profiler_kit.core.lines import Line, LineChange, place
from profiler_kit.core.result import Result
from profiler_kit.reports.document import Bar, Heading, Listing, Paragraph, Part, Table
from profiler_kit.reports.text import duration, percent, signed

WORTH_A_ROW, FEW_SAMPLES = 0.02, 100
SOURCE_WIDTH = 48
"""What fits beside the figures at 80 columns. The report has the whole line."""


def table(result: Result, most: int, whose: str = "") -> list[Part]:
    groups = [
        group for group in by_line(result.corrected().lines)[:most] if sum(each.share for each in group) >= WORTH_A_ROW
    ]
    if not groups:
        why = result.unavailable.get("lines")
        return [Paragraph(why, quiet=True)] if why else []
    # A line with several phases has its source in the second one's row.
    rows: list[list[str | Bar]] = [
        [text, each.phase, duration(each.ms_per_step), percent(each.share)]
        for group in groups
        for text, each in zip(chain(_described(group).split("\n", len(group) - 1), repeat("")), group, strict=False)
    ]
    samples = result.sampled.samples if result.sampled else 0
    rough = f"From only {samples} samples, so how a phase divides among its lines is rough. More steps give more."
    return [
        Table([f"Slowest lines{whose}", "Phase", "Time", "Share"], rows, "wlrr"),
        *([Paragraph(rough, quiet=True)] if samples < FEW_SAMPLES else []),
    ]


def source(result: Result) -> list[Part]:
    """Each file's stored text, with the time beside each line."""
    parts: list[Part] = []
    times = {(group[0].file, group[0].line): group for group in by_line(result.corrected().lines)}
    for file in dict.fromkeys(file for file, _ in times):
        text = result.sampled.source.get(file, {}) if result.sampled else {}
        listing = []
        for _, run in groupby(enumerate(sorted(text)), lambda each: each[1] - each[0]):
            numbers = [number for _, number in run]
            if any((file, number) in times for number in numbers):
                listing += [*(f"{_margin(times.get((file, n)))} {n:>5}  {text[n]}" for n in numbers), ""]
        parts += [Heading(file), Listing(listing[:-1])] if listing else []
    return parts


def changes(moved: list[LineChange]) -> str:
    if not moved:
        return "No one line differs by more than its samples can tell. More --time gives more samples."
    return "\n".join(f"{signed(each.ms)} ms at {place(each.file, each.line)}: {_short(each.source)}" for each in moved)


def _margin(group: list[Line] | None) -> str:
    ms, share = sum(each.ms_per_step for each in group or ()), sum(each.share for each in group or ())
    return f"{duration(ms):>9} {percent(share):>4}" if group else " " * 14


def _described(group: list[Line]) -> str:
    first = group[0]
    calls = next((each.calls for each in group if each.calls and each.calls not in first.source), None)
    where = f"{first.place}{f' in {first.function}' * (first.function != '<module>')}{f', calls {calls}' * bool(calls)}"
    return f"{where}\n  {_short(first.source)}" if first.source else where


def _short(text: str) -> str:
    return text if len(text) <= SOURCE_WIDTH else f"{text[: SOURCE_WIDTH - 3]}..."
