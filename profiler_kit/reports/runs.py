"""What to say about a whole run."""

import os
from pathlib import Path

from profiler_kit.core.config import varying
from profiler_kit.core.result import Run
from profiler_kit.reports import coverage, findings, side_by_side, single, tune_report
from profiler_kit.reports.document import (
    ALWAYS,
    VERBOSE,
    Bar,
    Heading,
    Items,
    Listing,
    Paragraph,
    Part,
    Table,
    as_detail,
    titled,
)
from profiler_kit.reports.text import joined
from profiler_kit.storage import store

TRACEBACK_LINES = 30


def describe(run: Run) -> list[Part]:
    if run.tuning:
        return [*tune_report.describe(run, run.tuning), *failures(run), *map(Paragraph, run.notes), *_scope(run)]
    found = titled("Findings", findings.listed(run))
    if len(run.results) == 1:
        result = run.results[0]
        parts = [side_by_side.heading([result]), *single.figures(result), *failures(run), *found]
        return [*parts, *single.details(result), *coverage.covers([result], ["it"]), *notes(run), *_scope(run)]
    parts = []
    for members in side_by_side.groups_of(run):
        if len(members) == 1:
            result = run.results[members[0]]
            parts += [
                side_by_side.heading([result]),
                *single.figures(result),
                *as_detail(5, single.details(result)),
            ]
            parts += coverage.covers([result], ["it"])
        else:
            parts += side_by_side.group(run, members)
    return [*parts, *commits(run), *differences(run), *failures(run), *found, *notes(run), *_scope(run)]


def commits(run: Run) -> list[Part]:
    """What `--against` compared."""
    old = next((result for result in run.results if result.config.revision), None)
    new = next((result.code for result in run.results if not result.config.revision), None)
    if run.differences or not (old and old.code and old.code.git_commit):
        return []
    said = f"Run {run.id} compares {old.config.revision}, at commit {old.code.git_commit[:10]}, with the working tree"
    if new and new.git_commit:
        said += f", at commit {new.git_commit[:10]}{'' if new.git_clean else ' with changes'}"
    return [Paragraph(f"{said}.")]


def _scope(run: Run) -> list[Part]:
    """Where the steps were timed, and what they hold."""
    averaged = {result.averaged for result in run.results if result.step_ms}
    if run.differences or not averaged:
        return []
    devices = dict.fromkeys(result.device_name for result in run.results)
    frameworks = dict.fromkeys(result.config.framework for result in run.results)
    where = joined([*devices, *(f"{name} {run.environment[name]}" for name in frameworks if name in run.environment)])
    level = ALWAYS
    if any(result.totals or result.config.script for result in run.results):
        said, level = "A step runs from one update to the next.", 4
    elif averaged == {True}:
        said, level = "Steps are means, and include loading data.", 4
    elif averaged == {False}:
        said = "Loading data is not timed."
    else:
        said = "Only the configs with a data phase include loading, and their steps are means."
    return [Paragraph(joined([where, said], ". "), quiet=True, detail=level)]


def describe_plan(run: Run) -> list[Part]:
    parts: list[Part] = []
    baselines = {result.baseline for result in run.results}
    for members in side_by_side.groups_of(run):
        results = [run.results[index] for index in members]
        rows: list[list[str | Bar]] = [
            [str(index + 1), name, "baseline" if index in baselines else ""]
            for index, name in zip(members, side_by_side.short_labels(results), strict=True)
        ]
        parts += [side_by_side.heading(results), Table(["#", "Config", ""], rows, "rwl")]
    return [*parts, *map(Paragraph, run.notes)]


def shown_path(path: str | Path) -> str:
    path = Path(path)
    return str(path.relative_to(os.getcwd()) if path.is_relative_to(os.getcwd()) else path)


def differences(run: Run) -> list[Part]:
    """The configs' names have the settings already."""
    named = varying([result.config for result in run.results])
    rows: list[list[str | Bar]] = [[row.name, _by_value(row.values)] for row in run.differences]
    levels = [VERBOSE if row.name in named else ALWAYS for row in run.differences]
    return [Table(["What differs", ""], rows, "lw", detail=levels)] if rows else []


def notes(run: Run) -> list[Part]:
    cut_short = ["The run was interrupted; these are the steps timed until then."] if run.interrupted else []
    return [Paragraph(note) for note in cut_short + run.notes]


def _by_value(values: list[str]) -> str:
    numbered = [(str(index + 1), value) for index, value in enumerate(values)]
    return "; ".join(f"{rows}: {value}" for rows, value in side_by_side.merged(numbered))


def failures(run: Run) -> list[Part]:
    parts: list[Part] = []
    failed = [(index, result) for index, result in enumerate(run.results) if result.message]
    if failed:
        lines = side_by_side.merged(
            [(str(index + 1), f"{result.status}: {result.message}") for index, result in failed]
        )
        title = "Cut short" if all(result.step_ms for _, result in failed) else "Not measured"
        parts += [Heading(title), Items(lines if len(run.results) > 1 else [("", lines[0][1])])]
    shown = set()
    for index, result in failed:
        has_log = run.folder and not run.watched
        if result.status in ("error", "crashed", "timeout") and has_log and result.message not in shown:
            shown.add(result.message)
            log = shown_path(Path(str(run.folder), result.folder, store.LOG_FILE))
            lines_ = (result.traceback or "").splitlines()
            if len(lines_) > TRACEBACK_LINES:
                half = TRACEBACK_LINES // 2
                lines_ = [*lines_[:half], "  ...", *lines_[-half:]]
            which = f" of #{index + 1}" if len(run.results) > 1 else ""
            title = f"The {'traceback and ' if lines_ else ''}worker's log{which}:"
            if result.config.script:
                title = f"The last output{which}, and the log:" if lines_ else f"The log{which}:"
            parts += [
                Paragraph(title),
                Listing([*lines_, log]),
            ]
    return parts
