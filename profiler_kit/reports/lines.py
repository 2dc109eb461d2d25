"""What to say about the lines that take a script's time."""

from itertools import chain, repeat

from profiler_kit.analysis.lines import LEAST_SAMPLES, by_line
from profiler_kit.core.lines import Line, LineChange, place
from profiler_kit.core.result import Result
from profiler_kit.core.source import LONGEST
from profiler_kit.reports import headlines
from profiler_kit.reports.document import ALWAYS, VERBOSE, Bar, Paragraph, Part, Table
from profiler_kit.reports.text import duration, percent, shortened, signed

WORTH_A_ROW, WORTH_THE_SCREEN, FEW_SAMPLES = 0.02, 0.2, 100
TOO_SHORT = "The timed steps were over too soon to name their slowest lines."
SOURCE_WIDTH = 48
"""What fits beside the figures at 80 columns. The report has the whole line."""


def table(result: Result, most: int, whose: str = "", *, narrow: bool = False, wide: bool = False) -> list[Part]:
    """`narrow` leaves out what a line calls where that would take a row more at 80 columns.

    `wide` gives each line one row, with its whole source and all its phases.
    """
    groups = [x for x in by_line(result.corrected().lines)[:most] if sum(each.share for each in x) >= WORTH_A_ROW]
    samples = result.sampled.samples if result.sampled else 0
    if not groups:
        why = TOO_SHORT if 0 < samples < LEAST_SAMPLES else result.unavailable.get("lines")
        return [Paragraph(why, quiet=True, detail=2)] if why else []
    rows: list[list[str | Bar]] = []
    levels: list[int] = []
    dominant, next_levels = headlines.dominant(headlines.phases(result)), iter((1, 3, 5))
    for group in groups:
        level = next(next_levels, VERBOSE) if group[0].phase in dominant else VERBOSE
        level = 1 if sum(each.share for each in group) >= WORTH_THE_SCREEN else level
        level = ALWAYS if level == 1 and ALWAYS not in levels else level  # However full the screen is.
        if wide:
            rows.append(_wide_row(group))
            levels.append(level)
            continue
        # A line with several phases has its source in the second one's row.
        texts = chain(_described(group, narrow, SOURCE_WIDTH).split("\n", len(group) - 1), repeat(""))
        for text, each in zip(texts, group, strict=False):
            rows.append([text, each.phase, duration(each.ms_per_step), percent(each.share)])
            levels.append(level if text or each.share >= WORTH_A_ROW else VERBOSE)
    rough = f"These times are rough: the running line was sampled only {samples} times."
    return [
        Table([f"Slowest lines{whose}", "Phase", "Time", "Share"], rows, "wwrr" if wide else "wlrr", detail=levels),
        *([Paragraph(rough, quiet=True, detail=min(levels))] if samples < FEW_SAMPLES else []),
    ]


def changes(moved: list[LineChange]) -> str:
    if not moved:
        return "No one line differs by more than its samples can tell. More --time gives more samples."
    return "\n".join(
        f"{signed(each.ms)} ms at {place(each.file, each.line)}: {shortened(each.source, SOURCE_WIDTH)}"
        for each in moved
    )


def _wide_row(group: list[Line]) -> list[str | Bar]:
    phases = "\n".join(f"{each.phase} {percent(each.share)}" if len(group) > 1 else each.phase for each in group)
    ms, share = sum(each.ms_per_step for each in group), sum(each.share for each in group)
    return [_described(group, False, LONGEST), phases, duration(ms), percent(share)]


def _described(group: list[Line], narrow: bool, width: int) -> str:
    first = group[0]
    where = f"{first.place}{f' in {first.function}' * (first.function != '<module>')}"
    if calls := next((each.calls for each in group if each.calls and each.calls not in first.source), None):
        longer = f"{where}, calls {calls}"
        where = where if narrow and first.source and len(longer) > SOURCE_WIDTH + 4 else longer
    return f"{where}\n  {shortened(first.source, width)}" if first.source else where
