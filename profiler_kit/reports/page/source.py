"""A script's slowest lines, and its stored text with the time beside each line."""

from itertools import groupby

from profiler_kit.analysis.lines import by_line
from profiler_kit.core.lines import Line
from profiler_kit.core.result import Result
from profiler_kit.reports import lines
from profiler_kit.reports.document import Heading
from profiler_kit.reports.page.figures import Piece, Section, Source, SourceLine
from profiler_kit.reports.text import duration


def section(result: Result) -> list[Piece]:
    if not (listed := lines.table(result, 15, wide=True)):
        return []
    about = "Each line's time in a mean step, with the backward time that it causes."
    return [Section("Lines", [*listed, *_files(result)], about)]


def _files(result: Result) -> list[Piece]:
    parts: list[Piece] = []
    times = {(group[0].file, group[0].line): group for group in by_line(result.corrected().lines)}
    for file in dict.fromkeys(file for file, _ in times):
        text = result.sampled.source.get(file, {}) if result.sampled else {}
        passages = []
        for _, run in groupby(enumerate(sorted(text)), lambda each: each[1] - each[0]):
            numbers = [number for _, number in run]
            if any((file, number) in times for number in numbers):
                passages.append([_line(number, text[number], times.get((file, number), [])) for number in numbers])
        parts += [Heading(file), Source(passages)] if passages else []
    return parts


def _line(number: int, text: str, group: list[Line]) -> SourceLine:
    time = duration(sum(each.ms_per_step for each in group)) if group else ""
    return SourceLine(number, text, time, sum(each.share for each in group))
