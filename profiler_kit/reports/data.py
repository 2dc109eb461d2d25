"""Results for programs: JSON and CSV."""

import csv
import io
from collections.abc import Iterable
from typing import Any

import msgspec

from profiler_kit.core.config import spell
from profiler_kit.core.result import Result, Run
from profiler_kit.core.search import label
from profiler_kit.reports import memory, side_by_side, wall_time
from profiler_kit.reports.text import DASH, printable


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def run_data(run: Run) -> dict[str, Any]:
    """The run without its raw timings, which stay in run.json."""
    results = [msgspec.structs.replace(result, trials=[], solo_blocks=[]) for result in run.results]
    data: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(run, results=results, unsaved=msgspec.UNSET))
    for result in data["results"]:
        del result["trials"], result["solo_blocks"], result["observed"]
    return data


def metrics(result: Result) -> dict[str, float | None]:
    """A result's figures under the flat names that CSV, MLflow and TensorBoard share.

    `step_time_ms` and the `corrected_` ones are what the reports show. The others are of the steps as they were timed.
    """

    def fields(record: object, *names: str, form: str = "{}") -> dict[str, float | None]:
        return {form.format(name): getattr(record, name, None) for name in names}

    phases, corrected = result.phase_ms or {}, result.corrected()
    return {
        **fields(result.step_ms, "median", "mean", "p95", form="step_ms_{}"),
        **{f"{phase}_ms": phases.get(phase) for phase in ("forward", "backward", "update", *phases)},
        **fields(result, "samples_per_s", "tokens_per_s", "first_step_ms", "compile_s", "break_even_steps"),
        **fields(result, "peak_memory_bytes", "peak_reserved_bytes", "parameters", "flops_per_step", "flops_per_s"),
        **fields(result, "skipped_updates", "timed_steps", "cpu_cores_used"),
        **fields(result.gpu, "utilization_percent", "power_w", "sm_clock_mhz", "energy_j_per_sample", form="gpu_{}"),
        **fields(result.comparison, "speedup"),
        **fields(result.comparison, "low", "high", form="speedup_{}"),
        **fields(result, "scaling_efficiency", "exposed_communication_ms"),
        **fields(result, "page_faults_per_step", "system_ms_per_step"),
        **fields(result.comparison, "step_ms", form="paired_{}"),
        **fields(result, "mfu"),
        **memory.metrics(result.tensor_memory),
        **wall_time.metrics(result),
        **fields(result, "real_tokens_per_s", "trained_parameters", "workers_memory_bytes"),
        **fields(result, "step_time_ms"),
        **fields(corrected, "samples_per_s", "tokens_per_s", "mfu", form="corrected_{}"),
        **{f"corrected_{phase}_ms": ms for phase, ms in (corrected.phase_ms or {}).items()},
    }


def verdict(run: Run, result: Result) -> str | None:
    """The verdict as the reports' tables give it. None where there is none."""
    is_baseline = any(run.results[each.baseline] is result for each in run.results if each.baseline is not None)
    return None if (word := side_by_side.verdict(result, is_baseline)) == DASH else word


def tracked_metrics(run: Run, result: Result) -> dict[str, float]:
    """The metrics for MLflow and TensorBoard, which would show what a baseline lacks as NaN."""
    figures = {"step_time_ms": result.step_time_ms} | metrics(result)  # MLflow's compare page plots the first.
    if verdict(run, result) == "baseline":
        figures |= {"speedup": 1.0, "speedup_low": 1.0, "speedup_high": 1.0, "paired_step_ms": result.step_time_ms}
    return {name: value for name, value in figures.items() if value is not None}


def run_rows(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "run_id": result.run_id or run.id,
            "study": result.study,
            **result.config.settings(),
            "status": result.status,
            **metrics(result),
            "phases_estimated": result.phase_estimate is not None if result.step_ms else None,
            "verdict": result.comparison and result.comparison.verdict,
            "numerics_ok": result.numerics and result.numerics.ok,
            "findings": " ".join(dict.fromkeys(finding.code for finding in result.findings)),
            "message": result.message,
            "nodes": " ".join(result.nodes),
        }
        for result in run.results
    ]


def search_rows(run: Run) -> list[dict[str, Any]]:
    return [
        {"config": label(each.changes), "outcome": each.outcome, "speedup": each.speedup}
        | {"rounds": len(each.rounds), "message": each.message}
        for each in run.search
    ]


def to_csv(rows: Iterable[dict[str, Any]]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    if columns:
        writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return buffer.getvalue()


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = printable(spell("", value))
    # A spreadsheet would run such text as a formula.
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text
