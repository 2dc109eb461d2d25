"""Talk to MLflow. This runs in a child process, which keeps its import and its chatter out of the caller."""

import json
import os
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from profiler_kit import store
from profiler_kit.config import spell
from profiler_kit.records import Result, Run
from profiler_kit.reports import data, markdown
from profiler_kit.reports.runs import describe
from profiler_kit.tracking import mlflow_limits as limits
from profiler_kit.tracking import series

_STATES = {"ok": "FINISHED", "interrupted": "KILLED"}


def connect(uri: str) -> MlflowClient:
    if not uri.startswith("sqlite:///"):
        return MlflowClient(uri)
    # Two processes that create one database at once can leave it broken.
    with FileLock(sqlite_path(uri) + ".lock"):
        return MlflowClient(uri)


def sqlite_path(uri: str) -> str:
    from sqlalchemy import make_url

    return make_url(uri).database or ""


def upload(uri: str, experiment: str, path: str) -> dict[str, Any]:
    run, client = store.read(Path(path)), connect(uri)
    experiment_id = _experiment(client, uri, experiment)
    report = markdown.render(describe(msgspec.structs.replace(run, folder=None)))
    files = {store.RUN_FILE: store.encode(run), "report.md": report.encode()}
    if (page := Path(path).with_name(store.REPORT_FILE)).is_file():
        files[page.name] = page.read_bytes()
    note = {"mlflow.note.content": limits.cut(report, limits.MAX_TAG)}
    parent = None
    if len(run.results) > 1:
        models = ", ".join(dict.fromkeys(result.config.model for result in run.results))
        name = run.name or f"{limits.cut(models, 80)}: {len(run.results)} configs"
        parent = _create(client, experiment_id, run, name, note)
        table = data.run_rows(run)
        _attach(client, parent, files | {"results.csv": data.to_csv(table).encode()})
        _log_table(client, parent, table, "results.json")

    ids = []
    for result in run.results:
        name = run.name if run.name and not parent else result.label
        ids.append(
            _create(
                client, experiment_id, run, name, _tags(result) | ({"mlflow.parentRunId": parent} if parent else note)
            )
        )
        _log_result(client, ids[-1], run, result)
        alone = msgspec.structs.replace(run, results=[msgspec.structs.replace(result, baseline=None)], best=[])
        _attach(client, ids[-1], {store.RUN_FILE: store.encode(alone)} if parent else files)
        client.set_terminated(ids[-1], _STATES.get(result.status, "FAILED"))
    if parent:
        client.set_terminated(parent)
    return {"experiment_id": experiment_id, "parent_run_id": parent, "run_ids": ids}


def fetch(uri: str, run_id: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = connect(uri).download_artifacts(run_id, store.RUN_FILE, folder)
        return {"text": Path(path).read_text(encoding="utf-8")}


def ping(uri: str) -> dict[str, Any]:
    connect(uri).search_experiments(max_results=1)
    return {}


def _experiment(client: MlflowClient, uri: str, name: str) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        # Left alone, MLflow puts artifacts under the working folder rather than beside its database.
        local = uri.startswith("sqlite:///") and Path(sqlite_path(uri)).absolute().parent / "mlruns" / limits.key(name)
        try:
            return client.create_experiment(name, artifact_location=local.as_uri() if local else None)
        except MlflowException:
            if (found := client.get_experiment_by_name(name)) is None:  # Else another run won the race.
                raise
    if found.lifecycle_stage == "deleted":
        raise MlflowException(f"The experiment {name!r} is deleted. Restore it, or choose another --experiment.")
    return str(found.experiment_id)


def _create(client: MlflowClient, experiment_id: str, run: Run, name: str, tags: dict[str, Any]) -> str:
    own = {
        "mlflow.user": run.environment.get("user"),
        "mlflow.source.name": "profkit",
        "profkit.run_id": run.id,
        "profkit.host": run.environment.get("host"),
        "profkit.scope": run.scope,
    }
    created = client.create_run(
        experiment_id,
        start_time=int(datetime.fromisoformat(run.created_utc).timestamp() * 1000),
        run_name=limits.cut(name, limits.MAX_KEY),
    )
    # Tags go separately, because a request takes only 100 and `log_batch` splits them.
    everything = limits.texts(run.tags | own | tags, limits.MAX_TAG)
    client.log_batch(created.info.run_id, tags=[RunTag(*item) for item in everything.items()])
    return str(created.info.run_id)


def _tags(result: Result) -> dict[str, Any]:
    code, found = result.code, result.comparison
    return {
        "mlflow.source.git.commit": code and code.git_commit,
        "profkit.git_clean": code and code.git_clean,
        "profkit.source_sha256": code and code.sha256,
        "profkit.device": result.device_name,
        "profkit.study": result.study,
        "profkit.status": result.status,
        "profkit.message": result.message,
        "profkit.verdict": found and found.verdict,
        "profkit.phases_estimated": result.phase_estimate is not None,
        "profkit.numerics_ok": result.numerics and result.numerics.ok,
        "profkit.findings": " ".join(dict.fromkeys(finding.code for finding in result.findings)) or None,
    }


def _log_result(client: MlflowClient, run_id: str, run: Run, result: Result) -> None:
    facts = {f"environment.{name}": value for name, value in run.environment.items() if value != []}
    # Named to sort last: the compare page plots the first parameters that differ.
    facts |= {f"took_effect.{name}": value for name, value in result.applied.items()}
    facts["input_shapes"] = spell("", result.input_shapes)
    params = limits.texts(result.config.settings() | facts, limits.MAX_PARAM)
    now = datetime.fromisoformat(run.created_utc).timestamp()
    points = [series.Point(name, value, 0, now) for name, value in data.metrics(result).items() if value is not None]
    points += [*series.per_step(result), *series.system(result, run.environment["logical_cores"])]
    left_out = sorted({point.name for point in points if not limits.is_storable(point.value)})
    client.log_batch(
        run_id,
        metrics=[
            Metric(limits.key(point.name), point.value, int(point.unix_time * 1000), point.step)
            for point in points
            if limits.is_storable(point.value)
        ],
        params=[Param(*item) for item in params.items()],
        tags=[RunTag("profkit.not_finite", " ".join(left_out))] if left_out else [],
    )
    if result.trace and os.path.exists(result.trace):
        client.log_artifact(run_id, result.trace)
    for name in ("operators", "modules") if result.analysis else ():
        rows = msgspec.to_builtins(getattr(result.analysis, name))
        if flat := [{key: value for key, value in row.items() if key != "phase_ms"} for row in rows]:
            _log_table(client, run_id, flat, f"{name}.json")


def _log_table(client: MlflowClient, run_id: str, rows: list[dict[str, Any]], name: str) -> None:
    columns = dict.fromkeys(column for row in rows for column in row)
    client.log_table(run_id, {column: [row.get(column) for row in rows] for column in columns}, name)


def _attach(client: MlflowClient, run_id: str, files: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        client.log_artifacts(run_id, folder)


def main() -> None:
    """A request on stdin, where no process list shows its credentials, and the answer on stdout."""
    request = json.load(sys.stdin)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        try:
            action: Any = {"upload": upload, "fetch": fetch, "ping": ping}[request.pop("action")]
            answer = action(**request)
        except Exception as error:
            answer = {"error": str(error).strip() or type(error).__name__}
        json.dump(answer, answers)
    os._exit(0)


if __name__ == "__main__":
    main()
