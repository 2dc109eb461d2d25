"""What to say about several configs."""

import re
from typing import TypeVar

from msgspec import structs

from profiler_kit.analysis.comparison import is_wrong
from profiler_kit.core.config import SEEN_IN_SCRIPTS, labels, varying
from profiler_kit.core.launch_env import ARGV
from profiler_kit.core.measurement import COMPUTE, DATA, PHASES
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import coverage, headlines, lines, trace_report, wall_time
from profiler_kit.reports.document import (
    ALWAYS,
    VERBOSE,
    Bar,
    Heading,
    Items,
    Paragraph,
    Part,
    Table,
    as_detail,
    titled,
)
from profiler_kit.reports.recommendation import recommend
from profiler_kit.reports.single import compile_time, phase_title, scaling_line, settings_line
from profiler_kit.reports.text import DASH, duration, figure, joined, percent, scaled, shortened

DRIFT_WORTH_SAYING = 0.05
MOST_COLUMNS = 8
LONGEST_COMMAND = 90
Said = TypeVar("Said")


def groups_of(run: Run) -> list[list[int]]:
    """The indexes to show together: a baseline with its candidates, and configs that stand alone as one survey."""
    if any(result.run_id for result in run.results):
        return [list(range(len(run.results)))]
    baselines = {result.baseline for result in run.results}
    groups: dict[object, list[int]] = {}
    for index, result in enumerate(run.results):
        key = result.baseline if result.baseline is not None else index if index in baselines else result.study
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def short_labels(results: list[Result]) -> list[str]:
    """Labels that name only what varies among these results."""
    return labels([result.config for result in results], [result.run_name or None for result in results], short=True)


def _one_model(results: list[Result]) -> bool:
    return len({result.config.model for result in results}) == 1


def heading(results: list[Result]) -> Heading:
    first = results[0]
    config, differing = first.config, varying([result.config for result in results])
    if config.script:  # A config that failed has not shown these, and an option of the script's may change them.
        configs = [result.config for result in results if result.trials] or [config]
        config = configs[0]
        differing += [name for name in SEEN_IN_SCRIPTS if len({getattr(each, name) for each in configs}) > 1]
    common = settings_line(config, differing, [shape for result in results for shape in result.input_shapes])
    name = config.model if _one_model(results) else ""
    if name and f"arg.{ARGV}" not in differing and (argv := config.args.get(ARGV)):
        # A command's words hold its name, and a script's do not. A watched config does not say which it is.
        name = argv if re.search(rf"(^|[ /']){re.escape(name)}($|[ '])", argv) else f"{name} {argv}"
    return Heading(
        joined([first.study, shortened(name, LONGEST_COMMAND) if name != config.model else name, common], ": ")
    )


def group(run: Run, members: list[int]) -> list[Part]:
    results = [run.results[index] for index in members]
    answer = advice(run, members)
    if not answer and len(members) == len(run.results) and any(result.comparison for result in results):
        measured = [index for index in members if run.results[index].step_ms]
        answer = [Paragraph(f"{headlines.headline(run, measured, short_labels(results))[0]}.")]
    return [
        heading(results),
        *answer[:1],
        *tables(run, members),
        *answer[1:],
        *remarks(run, members),
        *_lines(run, members),
        *_why(run, members),
    ]


def tables(run: Run, members: list[int]) -> list[Part]:
    results = [run.results[index] for index in members]
    names = dict(zip(members, short_labels(results), strict=True))
    compared = any(result.baseline is not None for result in results)
    baselines = {result.baseline for result in results}
    rows: list[list[str | Bar]] = []
    for index, result in zip(members, results, strict=True):
        row: list[str | Bar] = [str(index + 1), names[index], figure(result.step_time_ms)]
        rows.append(row + (_against_baseline(result, index in baselines) if compared else [result.status]))
    columns = ["#", "Config", "Step ms", *(["Speed-up", "95% interval", "Verdict"] if compared else ["Status"])]
    parts: list[Part] = [Table(columns, rows, "rwrrrl" if compared else "rwrl")]
    if measured := [index for index in members if run.results[index].step_ms]:
        parts += _details(run, measured)
    unbeaten = [f"#{index + 1}" for index in members if run.results[index].pareto_optimal]
    if any(result.config.revision for result in results):  # Two commits are no settings to choose between.
        return parts
    memory = (
        "the peak of tensors" if all(x.tensor_memory for x in results if x.pareto_optimal is not None) else "memory"
    )
    if unbeaten and len(unbeaten) == len(members):
        parts.append(Paragraph(f"No config beats another on both time and {memory}.", detail=5))
    elif unbeaten:
        parts.append(Paragraph(f"No other config beats {joined(unbeaten)} on both time and {memory}.", detail=5))
    return parts


def advice(run: Run, members: list[int]) -> list[Part]:
    names = dict(zip(members, short_labels([run.results[index] for index in members]), strict=True))
    return [
        part for best in run.best if best.baseline in members and not run.tuning for part in recommend(run, best, names)
    ]


def remarks(run: Run, members: list[int]) -> list[Part]:
    several = "framework" in varying([run.results[index].config for index in members])
    said = merged([(str(index + 1), x) for index in members for x in _remarks(run, run.results[index], several)])
    covers = coverage.covers([run.results[index] for index in members], [f"#{index + 1}" for index in members])
    items = Items([(numbers, text) for numbers, (text, _) in said], detail=[level for _, (_, level) in said])
    return [*([items] if said else []), *covers]


def merged(remarks: list[tuple[str, Said]]) -> list[tuple[str, Said]]:
    """Say each thing once, after the numbers of all the rows that it is true of."""
    numbers: dict[Said, list[str]] = {}
    for number, text in remarks:
        numbers.setdefault(text, []).append(f"#{number}")
    return [(joined(rows), text) for text, rows in numbers.items()]


def verdict(result: Result, is_baseline: bool) -> str:
    if is_wrong(result):
        return "differs"
    if result.status != "ok":
        return result.status
    if not (result.comparison or is_baseline) and result.facts.no_effect:
        return "no effect"
    return result.comparison.verdict if result.comparison else "baseline" if is_baseline else DASH


def _lines(run: Run, members: list[int]) -> list[Part]:
    """The lines that account for each difference, and the slowest ones of the baseline."""
    compared = [(index, run.results[index].comparison) for index in members]
    rows = [
        (f"#{index + 1}", lines.changes(found.lines))
        for index, found in compared
        if found and found.verdict in ("faster", "slower") and run.results[index].lines
    ]
    first = run.results[members[0]]
    first = first if first.baseline is None else run.results[first.baseline]
    differing = titled("Lines that differ", [Items(rows, detail=_best_first(run, rows, 2))])
    return [*differing, *as_detail(6, lines.table(first, 3, " of the baseline", narrow=True))]


def _best_first(run: Run, rows: list[tuple[str, str]], level: int) -> list[int]:
    """The levels of rows that each explain a config: this one for the best, or for an only row."""
    best = {f"#{each.best + 1}" for each in run.best}
    return [level if number in best or len(rows) == 1 else 5 for number, _ in rows]


def _why(run: Run, members: list[int]) -> list[Part]:
    rows = [
        (f"#{index + 1}", trace_report.why(found.why) or "no kind of work moved by 2% of the step")
        for index in members
        if (found := run.results[index].comparison) and found.why is not None
    ]
    sizes = {run.results[index].samples_per_step for index in members}
    title = f"Why, from the traces: the change for each {'baseline batch' if len(sizes) > 1 else 'step'}"
    level = 4 if any(run.results[index].lines for index in members) else 2
    return titled(title, [Items(rows, detail=_best_first(run, rows, level))])


def _against_baseline(result: Result, is_baseline: bool) -> list[str | Bar]:
    found = result.comparison
    if found is None:
        return ["1.00x" if is_baseline and result.step_ms else DASH, DASH, verdict(result, is_baseline)]
    # Two decimals would round a narrow interval onto 1.00, against its verdict.
    near = any(bound and abs(bound - 1) < 0.005 for bound in (found.low, found.high))
    digits = 3 if near or found.speedup < 0.1 else 2
    interval = f"{found.low:.{digits}f}-{found.high:.{digits}f}" if found.low and found.high else DASH
    return [f"{found.speedup:.{3 if found.speedup < 0.1 else 2}f}x", interval, verdict(result, is_baseline)]


def _details(run: Run, members: list[int]) -> list[Part]:
    def phase_cells(result: Result) -> dict[str, str]:
        return {
            phase_title(name): f"{'~' if ms and result.phase_estimate else ''}{figure(ms)}"
            for name, ms in (dict.fromkeys((DATA, COMPUTE, *PHASES)) | (result.phase_ms or {})).items()
        }

    def cells(result: Result) -> dict[str, str]:
        checked = result.numerics
        return {
            **phase_cells(result),
            "Samples/s": figure(result.samples_per_s),
            "Tokens/s": figure(result.tokens_per_s),
            "Unpadded": figure(real if (real := result.real_tokens_per_s) != result.tokens_per_s else None),
            "Memory": scaled(result.peak_memory_bytes, "B"),
            "Workers": scaled(result.workers_memory_bytes, "B"),
            "Tensors": scaled(result.tensor_memory.peak_bytes if result.tensor_memory else None, "B"),
            "MFU": percent(result.mfu),
            "J/sample": figure(result.gpu.energy_j_per_sample if result.gpu else None),
            "Numerics": {True: "ok", False: "differs", None: "unknown"}[checked.ok] if checked else DASH,
        }

    rows = [cells(run.results[index].corrected()) for index in members]
    shown = [name for name in rows[0] if any(row.get(name, DASH) != DASH for row in rows)]
    phases = [name for name in phase_cells(run.results[members[0]]) if name in shown]

    def table(names: list[str], level: int) -> Table:
        # With their unit given once, the phases leave room for the rest in 80 columns.
        titles = [
            f"{name} ms" if name in phases and (len(names) <= 6 or not at) else name for at, name in enumerate(names)
        ]
        body: list[list[str | Bar]] = [
            [str(index + 1), *(row.get(name, DASH) for name in names)] for index, row in zip(members, rows, strict=True)
        ]
        return Table(["#", *titles], body, "r" * (1 + len(names)), detail=level)

    return [table(shown, 3)] if len(shown) <= MOST_COLUMNS else [table(phases, 3), table(shown[len(phases) :], 4)]


def _is_wide(result: Result) -> bool:
    found = result.comparison
    return bool(found and found.low and found.unclear_because in ("machine", "processes", "time"))


def _remarks(run: Run, result: Result, several_frameworks: bool) -> list[tuple[str, int]]:
    """Each with its level of detail."""
    remarks, details = [], []
    found = result.comparison
    if said := wall_time.validation(result):
        remarks.append(f"Validation: {said}.")
    if found and (whole := found.with_validation):
        remarks.append(f"With validation, the speed-up is {wall_time.speedup(whole)}.")
    if found and found.regression:
        remarks.append(f"Regression: slower than the baseline by more than {100 * (result.plan.fail_slower or 0):g}%.")
    elif found and result.plan.fail_slower is not None and (found.low or 0) < 1 / (1 + result.plan.fail_slower):
        remarks.append(f"A slow-down of over {100 * result.plan.fail_slower:g}% is neither shown nor ruled out.")
    if found and found.note:
        # The table has each wide interval. How to narrow them is said once, for the config that looks fastest.
        wide = (x.comparison for x in run.results if x.baseline == result.baseline and x.comparison and _is_wide(x))
        is_repeated = _is_wide(result) and found is not max(wide, key=lambda each: each.speedup)
        remarks += [] if is_repeated else [found.note]
        details += [(found.note, 6)] if is_repeated else []
    theirs = run.results[result.baseline or 0].samples_per_step
    if found and theirs and result.samples_per_step not in (None, theirs):
        remarks.append(
            f"The speed-up is for each sample: a step has {result.samples_per_step:,}, and the baseline's {theirs:,}."
        )
    if (timed_ms := result.typical_ms) and abs((result.step_time_ms or timed_ms) / timed_ms - 1) > DRIFT_WORTH_SAYING:
        remarks.append("The machine's speed changed during the run. The figures correct for that.")
        details.append((f"Its raw step time was {duration(timed_ms)}.", 6))
    if found and result.run_id and sum(other.run_id == run.results[0].run_id for other in run.results) > 1:
        details.append((f"Compared with #{(result.baseline or 0) + 1}.", ALWAYS if result.baseline else 2))
    if result.phase_estimate:
        details.append(("The step is timed whole, and the phases marked ~ are estimates.", 3))
    if scaling := scaling_line(result):
        details.append((f"{scaling}.", 1))
    if (count := result.facts.accumulation) and result.config.accumulate == 1:
        remarks.append(f"A step accumulates {count} batches.")
    if result.nodes:
        details.append((f"Measured on {joined(result.nodes)}.", VERBOSE))
    if several_frameworks:
        config = result.config
        remarks.append(
            f"{config.framework}: {config.memory_format}, compile {config.compile}, {config.threads} thread(s)."
        )
    if result.compile_s is not None:
        text = f"Compiling took {compile_time(result)}"
        if result.break_even_steps:
            remarks.append(f"{text}, and pays off after {result.break_even_steps:,} steps.")
        elif structs.replace(result.config, compile="off") in (other.config for other in run.results):
            remarks.append(f"{text}; no gain over the same config uncompiled is shown.")
        else:
            remarks.append(f"{text}.")
    return [*((text, ALWAYS) for text in remarks), *details]
