"""What to say about a config over time."""

from typing import Any

from msgspec import structs

from profiler_kit.core.listing import History, HistoryPoint, Shift
from profiler_kit.reports.document import Bar, Heading, Items, Paragraph, Part, Table
from profiler_kit.reports.text import DASH, duration, figure, joined

METHOD = (
    "A shift is a change of 5% or more that lasts for two runs, beyond what this config varies from run to run. "
    "The machine may be its cause: `profkit run --against COMMIT` tells."
)


def describe(history: History) -> list[Part]:
    return [Heading(f"{history.label}, on {history.hardware}"), table(history), *shifts(history)]


def table(history: History) -> Table:
    longest = max(each.step_ms for each in history.sightings) or 1.0
    moved = {shift.index: _change(shift) for shift in history.shifts}
    rows: list[list[str | Bar]] = [
        [
            each.created_utc[:16].replace("T", " "),
            commit(each),
            figure(each.step_ms),
            Bar(each.step_ms / longest),
            joined([moved.get(index), each.noisy and "busy"]),
        ]
        for index, each in enumerate(history.sightings)
    ]
    return Table(["When (UTC)", "Commit", "Step ms", "", "Shift"], rows, "llrll")


def commit(point: HistoryPoint) -> str:
    return f"{point.commit[:8]}{'+' if point.clean is False else ''}" if point.commit else DASH


def shifts(history: History) -> list[Part]:
    rows = [
        (_change(shift), f"from {duration(shift.before_ms)} to {duration(shift.after_ms)}, {where(history, shift)}.")
        for shift in history.shifts
    ]
    marks = [
        any(each.clean is False for each in history.sightings) and "A + marks uncommitted changes.",
        any(each.noisy for each in history.sightings) and "Runs on a busy machine are not counted.",
    ]
    said: Part = Items(rows) if rows else Paragraph(f"No lasting shift is shown in {len(history.sightings)} run(s).")
    return [said, Paragraph(joined([METHOD, *marks], " "), quiet=True)]


def where(history: History, shift: Shift) -> str:
    if shift.from_commit and shift.to_commit and shift.from_commit != shift.to_commit:
        return f"in the commits {shift.from_commit[:8]}..{shift.to_commit[:8]}"
    return f"at run {history.sightings[shift.index].run_id}" + (", with no change of commit" if shift.to_commit else "")


def _change(shift: Shift) -> str:
    return f"{shift.after_ms / shift.before_ms - 1:+.0%}"


def rows(history: History) -> list[dict[str, Any]]:
    ratios = {shift.index: shift.after_ms / shift.before_ms for shift in history.shifts}
    return [structs.asdict(each) | {"shift": ratios.get(index)} for index, each in enumerate(history.sightings)]
