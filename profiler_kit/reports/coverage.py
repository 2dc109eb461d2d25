"""What a script's figures cover: the steps, what came after them, and the changed lines that never ran."""

from profiler_kit.core.coverage import LaterWork, LinesNotRun
from profiler_kit.core.result import Result
from profiler_kit.reports.document import ALWAYS, Paragraph, Part
from profiler_kit.reports.text import duration, joined

MOST_NAMED = 5


def covers(results: list[Result], names: list[str], *, validation_is_said: bool = False) -> list[Part]:
    """`names` is what to call each result in a sentence."""
    known = {name: result.coverage for name, result in zip(names, results, strict=True) if result.coverage}
    if not known or any(result.run_id for result in results):
        return []
    first, last = min(x.first_step for x in known.values()), max(x.last_step for x in known.values())
    validates = any(x.validation_ms_per_step or (x.comparison and x.comparison.with_validation) for x in results)
    said = [f"Timed: steps {first:,} to {last:,} of the script{', without validation' if validates else ''}."]
    works = {name: each.found for name, each in known.items() if each.found}
    found = joined((f"{name} {_later_work(work)}" for name, work in works.items()), "; ")
    ran_to = max(each.ran_to or 0 for each in known.values())
    if any(each.from_long_trials for each in known.values()):
        said.append(f"In two long trials, {found}.")
    elif found:
        said.append(f"{f'In a trial that ran on to step {ran_to:,}' if ran_to else 'Among those'}, {found}.")
        if not any(work.every or work.kind == "unfinished" for work in works.values()):
            said.append("A busy machine can look the same.")
    elif ran_to:
        said.append(f"One trial of each ran on to step {ran_to:,}, and found no later stage or rare work.")
    if stages := [work.steps[0] for work in works.values() if work.kind == "stage"]:
        said.append(f"--warmup {max(stages)} times only the later steps.")
    lines = [_lines(result.lines_not_run) for result in results if result.lines_not_run and result.lines_not_run.lines]
    # Only a trial that ran on, and found nothing, leaves nothing to warn of.
    warns = not ran_to or found or (validates and not validation_is_said)
    return [Paragraph(" ".join(said), detail=ALWAYS if warns else 4), *map(Paragraph, lines)]


def _later_work(work: LaterWork) -> str:
    times, step = f"{duration(work.ms)} instead of {duration(work.usual_ms)}", work.steps[0]
    if work.kind == "stage":
        return f"took {times} from step {step:,} on"
    if work.kind == "unfinished":
        return f"was stopped when its next steps had taken {duration(work.ms)}"
    if work.every:
        return f"took {times} every {work.every:,} steps"
    return f"took {times} in step {step:,}" + (f" and {len(work.steps) - 1} more" if work.steps[1:] else "")


def _lines(found: LinesNotRun) -> str:
    named = [f"{x.file}:{x.line}{f'-{x.last_line}' if x.last_line > x.line else ''}" for x in found.lines[:MOST_NAMED]]
    more = f", and {len(found.lines) - MOST_NAMED} more" if found.lines[MOST_NAMED:] else ""
    return f"These changed lines had not run by step {found.last_step:,}, and are not judged: {joined(named)}{more}."
