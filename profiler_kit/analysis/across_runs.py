"""Compare results from different runs. They were measured at different times, so their intervals are wider."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import structs

from profiler_kit.analysis import intervals, validation
from profiler_kit.analysis.comparison import (
    Standing,
    compare_paired,
    log_batch_ratio,
    log_step_ms,
    paired_step_ms,
    to_comparison,
)
from profiler_kit.analysis.why import with_why
from profiler_kit.core.config import MIN_ROUNDS, labels, spell, varying
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Comparison, Difference, Result, Run

DRIFT = 0.25
"""What a machine may drift between two runs. Neither run's own rounds can show it, so it is added."""

_HARDWARE = ("device_name", "cpu", "cores")


def compare_runs(runs: list[Run], tolerance: float, fail_slower: float | None) -> Run:
    """The first run holds the baselines: for each later result, the nearest config of its model."""
    origins, results = [run for run in runs for _ in run.results], [result for run in runs for result in run.results]
    baselines = [index for index, result in enumerate(runs[0].results) if result.step_ms]
    if not baselines:
        raise ProfkitError(f"Run {runs[0].id} measured nothing, so it cannot be the baseline.", "Name another first.")
    later = range(len(runs[0].results), len(results))
    notes: list[str] = []
    standings = [Standing(scaling_efficiency=result.scaling_efficiency) for result in results]
    for index in later:
        result, comparison = results[index], None
        others = [each for each in origins[index].results if each is not result]
        standings[index].baseline = first = _nearest(result, others, results, baselines)
        if first is None:
            notes.append(f"Run {runs[0].id} has nothing to hold {result.config.model} against.")
        if first is None or not result.step_ms:
            continue
        if origins[index].id == origins[first].id and result.folder != results[first].folder:
            comparison = _judge(compare_paired, results[first], result, len(later), tolerance, fail_slower)
            if comparison and (baseline_ms := results[first].step_time_ms):
                comparison.step_ms = paired_step_ms(results[first], baseline_ms, result, comparison.speedup)
        if comparison is None:
            facts = [_facts(origins[i], results[i]) for i in (first, index)]
            unlike = [f"{facts[0][key]} against {facts[1][key]}" for key in _HARDWARE if facts[0][key] != facts[1][key]]
            if unlike:
                notes.append(f"The hardware differs ({unlike[0]}): that ratio compares machines, not settings.")
            comparison = _judge(_unpaired, results[first], result, len(later), bool(unlike), tolerance, fail_slower)
            comparison = comparison and _between_steps(comparison, results[first], result)
        standings[index].comparison = with_why(
            comparison, (results[first], results[first].corrected()), (result, result.corrected())
        )
    if any(each.comparison and not each.comparison.paired for each in standings):
        notes.append(
            f"Stored runs are unpaired: they did not take turns, so intervals are widened by {DRIFT:.0%} for the "
            "machine's drift. To resolve less, give both configs to one `profkit run`, or use --against."
        )

    names = labels([result.config for result in results], [run.name or run.id for run in origins])
    # The figures and findings stay as they were stored.
    copies = [
        structs.replace(
            result,
            label=name,
            step_time_ms=(standing.comparison and standing.comparison.step_ms) or result.step_time_ms,
            study=None,
            run_id=run.id,
            run_name=run.name or run.id,
            plan=structs.replace(result.plan, tolerance=tolerance, fail_slower=fail_slower),
            **structs.asdict(standing),
        )
        for result, run, name, standing in zip(results, origins, names, standings, strict=True)
    ]
    rows = [_facts(run, result) for run, result in zip(origins, results, strict=True)]
    for row, result in zip(rows, results, strict=True):
        recorded = (name for name in result.environment if all(name in each.environment for each in results))
        row |= {f"environment.{name}": result.environment[name] for name in recorded}  # Not recorded is no difference.
    return Run(
        id=" vs ".join(run.id for run in runs),
        created_utc=runs[-1].created_utc,
        environment=runs[0].environment,
        results=copies,
        notes=list(dict.fromkeys(notes)),
        differences=_differences(rows),
    )


def _nearest(result: Result, others: list[Result], results: list[Result], baselines: list[int]) -> int | None:
    """Two models are held against each other only where the first run has just one."""

    def task(each: Result) -> tuple[str, bool]:
        return each.config.model, each.config.inference

    def distance(index: int) -> int:
        return len(varying([results[index].config, result.config]))

    alike = [index for index in baselines if task(results[index]) == task(result)]
    only_one = len({task(results[index]) for index in baselines}) == 1
    # Nor where this run has that one too, and so has only gained a model.
    gained = any(task(each) == task(results[baselines[0]]) for each in others)
    return min(alike or (baselines if only_one and not gained else []), key=distance, default=None)


def _judge(
    compare: Callable[..., Comparison | None], baseline: Result, candidate: Result, *rest: Any
) -> Comparison | None:
    comparison = compare(baseline, candidate, *rest)
    if validation.was_left_out(baseline, candidate) and not (baseline.totals or candidate.totals):
        validation.add_to(comparison, compare(validation.put_back(baseline), validation.put_back(candidate), *rest))
    return comparison


def _unpaired(
    baseline: Result, candidate: Result, candidates: int, unlike: bool, tolerance: float, fail_slower: float | None
) -> Comparison | None:
    sides = [_log_throughputs(baseline), _log_throughputs(candidate)]
    if not all(sides):
        return None
    rounds = min(map(len, sides))
    doubt = None
    if unlike:
        doubt = "No verdict across unlike hardware."
    elif baseline.totals or candidate.totals:
        doubt = "No verdict: a watched loop is one process, and says nothing of how much the next would differ."
    elif rounds < MIN_ROUNDS:
        doubt = f"No verdict from {rounds} round(s): store both runs with --rounds {MIN_ROUNDS}."
    elif any(finding.code in ("noisy_machine", "concurrent_run") for finding in baseline.findings + candidate.findings):
        doubt = "No verdict: other work kept the machine busy during one of the runs."
    within = intervals.unpaired(sides[0], sides[1], candidates)
    interval = intervals.Interval(
        within.centre + log_batch_ratio(baseline, candidate),
        math.inf if doubt else within.half_width + math.log1p(DRIFT),
    )
    comparison = to_comparison(interval, rounds, tolerance, fail_slower)
    comparison.paired, comparison.note = False, doubt
    return comparison


def _between_steps(comparison: Comparison, baseline: Result, candidate: Result) -> Comparison:
    """With the speed-up that the two runs' own step times give. The interval is of the rounds, and only widens."""
    assert baseline.step_time_ms and candidate.step_time_ms
    speedup = paired_step_ms(baseline, baseline.step_time_ms, candidate, 1.0) / candidate.step_time_ms
    low, high = comparison.low and min(comparison.low, speedup), comparison.high and max(comparison.high, speedup)
    return structs.replace(comparison, speedup=speedup, low=low, high=high, step_ms=candidate.step_time_ms)


def _log_throughputs(result: Result) -> list[float]:
    # A baseline may have several trials in one round; its first trial stands for the round.
    trials = {trial.round: trial for trial in reversed(result.trials)}
    logs = (log_step_ms(result, trial.blocks) for trial in trials.values())
    return [-log for log in logs if log is not None]


def _facts(run: Run, result: Result) -> dict[str, Any]:
    facts = dict.fromkeys(_HARDWARE) | result.config.settings() | run.environment
    for gpu in facts.pop("gpus", None) or []:
        if gpu.get("name") == result.device_name:
            facts |= {f"gpu_{key}": value for key, value in gpu.items() if key not in ("device", "name")}
    code = structs.asdict(result.code) if result.code else {}
    short = {key: value[:12] if isinstance(value, str) else value for key, value in code.items() if key != "file"}
    return facts | short | {"device_name": result.device_name, "parameters": result.parameters}


def _differences(facts: list[dict[str, Any]]) -> list[Difference]:
    names = dict.fromkeys(name for row in facts for name in row)
    rows = [Difference(name, [spell(name, row.get(name)) for row in facts]) for name in names]
    return [row for row in rows if len(set(row.values)) > 1]
