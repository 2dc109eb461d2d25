"""A run in brief: what `list` and `history` need, without reading its timings."""

import hashlib
import json

from msgspec import Struct, structs

from profiler_kit.core.catalog import is_users
from profiler_kit.core.result import Result, Run


class HistoryPoint(Struct, kw_only=True):
    """One measurement of a config."""

    series: str
    """The same for one config on like hardware."""

    run_id: str
    created_utc: str
    step_ms: float
    commit: str | None = None
    clean: bool | None = None
    user: str | None = None
    noisy: bool = False
    project: str | None = None
    """Of the user's own code. Two projects may both have a `train.py`."""


class Entry(Struct, kw_only=True):
    id: str
    created_utc: str
    name: str | None
    models: str
    configs: int
    measured: int
    baseline_step_ms: float | None
    interrupted: bool = False
    user: str | None = None
    host: str | None = None
    device: str | None = None
    commit: str | None = None
    tags: dict[str, str] = {}
    stored: bool = False
    """Whether it is in the runs folder."""

    mlflow_run_id: str | None = None
    sightings: list[HistoryPoint] = []


class Shift(Struct, kw_only=True):
    """A lasting change of the step time, between the point at `index` and the one before it that counts."""

    index: int
    before_ms: float
    after_ms: float
    from_commit: str | None
    to_commit: str | None


class History(Struct, kw_only=True):
    schema_version: int = 1
    label: str
    hardware: str
    sightings: list[HistoryPoint]
    """Oldest first."""

    shifts: list[Shift]


def series_of(run: Run, result: Result) -> str:
    settings = structs.replace(result.config, revision=None).settings()
    hardware = [result.device_name, run.environment.get("cpu"), run.environment.get("cores")]
    # Settings at their defaults are left out, so that a setting added later starts no new series.
    defaults = type(result.config)(model="").settings()
    chosen = {name: value for name, value in settings.items() if name not in defaults or value != defaults[name]}
    return hashlib.sha256(json.dumps([chosen, hardware], sort_keys=True, default=str).encode()).hexdigest()[:20]


def point_of(run: Run, result: Result) -> HistoryPoint | None:
    if result.status != "ok" or result.step_time_ms is None:
        return None
    config = result.config
    return HistoryPoint(
        series=series_of(run, result),
        run_id=run.id,
        created_utc=run.created_utc,
        step_ms=result.step_time_ms,
        commit=result.code.git_commit if result.code else None,
        clean=result.code.git_clean if result.code else None,
        user=_text(run.environment.get("user")),
        project=result.code.project
        if result.code and (is_users(config.model) or ".py" in config.model or config.script)
        else None,
        noisy=any(finding.code in ("noisy_machine", "concurrent_run") for finding in result.findings),
    )


def entry_of(run: Run) -> Entry:
    results = run.results
    commits = (result.code.git_commit for result in results if result.code and not result.config.revision)
    # A commit measured with --against is an old one, and no point in time of its own.
    sightings = (point_of(run, result) for result in results if not result.config.revision)
    return Entry(
        id=run.id,
        created_utc=run.created_utc,
        name=run.name,
        models=", ".join(dict.fromkeys(result.config.model for result in results)),
        configs=len(results),
        measured=sum(result.status == "ok" for result in results),
        baseline_step_ms=next((result.step_time_ms for result in results if result.step_ms), None),
        interrupted=run.interrupted,
        user=_text(run.environment.get("user")),
        host=_text(run.environment.get("host")),
        device=next((result.device_name for result in results), None),
        commit=next(commits, None),
        tags=run.tags,
        mlflow_run_id=(run.mlflow and run.mlflow.parent_run_id) or next((each.mlflow_run_id for each in results), None),
        sightings=[each for each in sightings if each],
    )


def _text(value: object) -> str | None:
    return None if value is None else str(value)
