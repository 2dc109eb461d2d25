"""Put a run into MLflow, so that doing it again, after any interruption, adds only what is missing."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException
from msgspec import structs

from profiler_kit.core import listing
from profiler_kit.core.config import spell
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import data, markdown, side_by_side, tune_report
from profiler_kit.reports.runs import describe
from profiler_kit.storage import store
from profiler_kit.tracking import series
from profiler_kit.tracking.client import sanitize
from profiler_kit.tracking.client.connection import artifacts_of, connect, experiment_id, search
from profiler_kit.tracking.client.digest import digest_of

RUN_ID = "profkit.run_id"
PART = "profkit.part"
"""Which config of the run an MLflow run is, by its folder."""

DIGEST = "profkit.digest"
COMPLETE = "profkit.complete"
ENTRY, SERIES, SIGHTING = "profkit.entry", "profkit.series", "profkit.sighting"
BEST, VERDICT = "profkit.best", "profkit.verdict"
VIEW = "profkit"
PARENT = "all"
SUPERSEDED = "superseded"

_STATES = {"ok": "FINISHED", "interrupted": "KILLED"}


def upload(uri: str, experiment: str, packed: bytes, folder: str) -> dict[str, Any]:
    """The run comes `packed`, since a full disk may have kept it from its file."""
    run = msgspec.msgpack.decode(packed, type=Run)
    if not re.fullmatch(r"[\w-]+", run.id):
        raise ProfkitError(f"{run.id!r} is not a run's id.")
    run.mlflow = run.folder = None
    run.results = [structs.replace(result, mlflow_run_id=None) for result in run.results]
    lock: Any = nullcontext()
    with suppress(OSError):  # Two uploads at once would each create what the other has not yet.
        lock = FileLock(Path(folder, ".upload.lock")).acquire()
    with lock:
        return Uploader(run, Path(folder), uri, experiment).send()


def save_view(uri: str, experiment_id: str) -> str:
    """Save columns for the runs table, which by itself shows no metric. Returns the key for a link to them."""
    columns = ["metrics.`step_time_ms`", "metrics.`speedup`", f"tags.`{VERDICT}`", f"tags.`{BEST}`"]
    client, tag = connect(uri), f"mlflow.sharedViewState.{VIEW}"
    if tag not in client.get_experiment(experiment_id).tags:
        client.set_experiment_tag(experiment_id, tag, json.dumps({"selectedColumns": columns}))
    return VIEW


class Uploader:
    progress = 0
    """How often this process has created or finished an MLflow run. While it rises, an upload is getting on."""

    def __init__(self, run: Run, folder: Path, uri: str, experiment: str) -> None:
        self._run, self._folder, self._uri = run, folder, uri
        self._client = connect(uri, create=True)
        self._outer = self._outer_run()
        self._experiment_id = self._outer.experiment_id if self._outer else experiment_id(self._client, uri, experiment)
        self._digest = digest_of(run)
        self._started = datetime.fromisoformat(run.created_utc).timestamp()
        self._search = {"search.json": data.search_rows(run)} if run.search else {}
        self._added = False
        self._there: dict[str, Any] = {}

    def _outer_run(self) -> Any:
        """The user's own run, if this store has it. MLflow nests only within one experiment."""
        try:
            found = self._run.mlflow_outer_run_id and self._client.get_run(self._run.mlflow_outer_run_id).info
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.lifecycle_stage == "active" else None

    def send(self) -> dict[str, Any]:
        run = self._run
        self._look()
        report = markdown.render(describe(run))
        files = {store.RUN_FILE: store.encode(run), "report.md": report.encode()}
        with suppress(OSError):
            files[store.REPORT_FILE] = (self._folder / store.REPORT_FILE).read_bytes()
        entry = listing.entry_of(run)
        brief = structs.replace(entry, sightings=[], models=sanitize.cut(entry.models, 200))
        if len(msgspec.json.encode(brief)) > sanitize.MAX_TAG:
            brief = structs.replace(brief, name=brief.name and sanitize.cut(brief.name, 200), tags={})
        top = {"mlflow.note.content": report, ENTRY: msgspec.json.encode(brief).decode()}

        parent = None
        if len(run.results) > 1:
            parent = self._open(PARENT, run.name or f"{sanitize.cut(entry.models, 80)}: {len(run.results)} configs", {})
        ids = [self._send_result(result, parent, top, files) for result in run.results]
        if parent and not _is_done(parent):
            rows = data.run_rows(run)
            tags = top | {"mlflow.source.git.commit": entry.commit, "profkit.device": entry.device}
            if best := _best(run):
                name = side_by_side.short_labels(run.results)[run.results.index(best)]
                tags |= {BEST: name, VERDICT: data.verdict(run, best)}
            self._log(parent, tags, best.config.settings() if best else {}, self._summary(best) if best else [])
            self._attach(
                parent, files | {"results.csv": data.to_csv(rows).encode()}, {"results.json": rows} | self._search
            )
            self._close(parent, "KILLED" if run.interrupted else "FINISHED")
        return {
            "experiment_id": self._experiment_id,
            "parent_run_id": parent and parent.info.run_id,
            "run_ids": ids,
            "added": self._added,
        }

    def _look(self) -> None:
        """Find what earlier attempts left. What a user deleted stays deleted."""
        condition = f"tags.`{RUN_ID}` = '{self._run.id}'"
        found = search(self._client, [self._experiment_id], condition, run_view_type=ViewType.ALL)
        for each in sorted(found, key=lambda each: (each.info.lifecycle_stage, not _is_done(each), each.info.run_id)):
            part, current = each.data.tags.get(PART), each.data.tags.get(DIGEST) == self._digest
            if each.data.tags.get(COMPLETE) == SUPERSEDED:
                continue
            if current and part not in self._there:
                self._there[part] = each
            elif each.info.lifecycle_stage == "active":
                self._supersede(each.info)

    def _supersede(self, info: Any) -> None:
        """Mark an MLflow run as outdated: it is from before a resume, or from a request that timed out."""
        name = sanitize.cut(f"(superseded) {info.run_name.removeprefix('(superseded) ')}", sanitize.MAX_KEY)
        self._client.update_run(info.run_id, status="KILLED", name=name)
        self._client.set_tag(info.run_id, COMPLETE, SUPERSEDED)
        with suppress(MlflowException):  # On a team's server, only the experiment's owner may.
            self._client.delete_run(info.run_id)

    def _open(self, part: str, name: str, tags: dict[str, str]) -> Any:
        if part in self._there:
            return self._there[part]
        # The tags that find it again go with the request that creates it.
        created = self._client.create_run(
            self._experiment_id,
            start_time=int(1000 * self._started),
            run_name=sanitize.cut(name, sanitize.MAX_KEY),
            tags={RUN_ID: self._run.id, PART: part, DIGEST: self._digest, **tags}
            | sanitize.texts({"mlflow.user": self._run.environment.get("user")}, sanitize.MAX_KEY),
        )
        Uploader.progress += 1
        return created

    def _close(self, target: Any, state: str) -> None:
        self._client.set_terminated(target.info.run_id, state)
        self._client.set_tag(target.info.run_id, COMPLETE, "true")
        self._added = True
        Uploader.progress += 1

    def _send_result(self, result: Result, parent: Any, top: dict[str, str], files: dict[str, bytes]) -> str:
        run = self._run
        name = run.name if run.name and not parent else result.label
        above = parent.info if parent else self._outer
        target = self._open(result.folder, name, {"mlflow.parentRunId": above.run_id} if above else {})
        if _is_done(target):
            return str(target.info.run_id)
        tags = _tags(result) | {VERDICT: data.verdict(run, result)} | ({} if parent else top)
        if not result.config.revision and (sighting := listing.point_of(run, result)):
            tags |= {SERIES: sighting.series, SIGHTING: msgspec.json.encode(sighting).decode()}
        facts = {
            f"environment.{name}": value
            for name, value in (run.environment | result.environment).items()
            if value != []
        }
        # Named to sort last: the compare page plots the first parameters that differ.
        facts |= {f"took_effect.{name}": value for name, value in result.applied.items()}
        facts["input_shapes"] = spell("", result.input_shapes)
        points = self._summary(result)
        points += [*series.per_step(result), *series.system(result, run.environment["logical_cores"])]
        self._log(target, tags, result.config.settings() | facts, points)

        if parent:
            alone = structs.replace(run, results=[structs.replace(result, baseline=None)], best=[])
            alone.search, alone.tuning = [], None
            files = {store.RUN_FILE: store.encode(alone)}
        tables = {
            f"{name}.json": [{key: value for key, value in row.items() if key != "phase_ms"} for row in rows]
            for name in ("operators", "modules")
            if result.analysis and (rows := msgspec.to_builtins(getattr(result.analysis, name)))
        }
        traces = (self._folder / result.folder / name for name in store.trace_names(result))
        self._attach(target, files, tables | ({} if parent else self._search), filter(Path.is_file, traces))
        self._close(target, _STATES.get(result.status, "FAILED"))
        return str(target.info.run_id)

    def _summary(self, result: Result) -> list[series.Point]:
        figures = data.tracked_metrics(self._run, result)
        return [series.Point(name, value, 0, self._started) for name, value in figures.items()]

    def _log(self, target: Any, tags: dict[str, Any], params: dict[str, Any], points: list[series.Point]) -> None:
        """MLflow keeps one of two points that agree in key, step, time and value, and these always do."""
        run = self._run
        own = {
            "mlflow.source.name": "profkit",
            "profkit.host": run.environment.get("host"),
            "profkit.scope": run.scope,
            "profkit.not_finite": " ".join(sorted({p.name for p in points if not sanitize.is_storable(p.value)}))
            or None,
        }
        theirs = {key: value for key, value in run.tags.items() if not key.startswith(("profkit.", "mlflow."))}
        self._client.log_batch(
            target.info.run_id,
            metrics=[
                Metric(sanitize.key(point.name), point.value, int(point.unix_time * 1000), point.step)
                for point in points
                if sanitize.is_storable(point.value)
            ],
            params=[
                Param(*item)
                for item in sanitize.texts(params, sanitize.MAX_PARAM).items()
                if item[0] not in target.data.params
            ],
            tags=[RunTag(*item) for item in sanitize.texts(theirs | own | tags, sanitize.MAX_TAG).items()],
            synchronous=True,
        )

    def _attach(
        self, target: Any, files: dict[str, bytes], tables: dict[str, list[dict[str, Any]]], traces: Iterable[Path] = ()
    ) -> None:
        artifacts = artifacts_of(target, self._uri)
        with tempfile.TemporaryDirectory() as folder:
            # Not with `log_table`, which appends to what an earlier attempt left.
            for name, content in (files | {name: _table(rows) for name, rows in tables.items()}).items():
                Path(folder, name).write_bytes(content)
            artifacts.log_artifacts(folder)
        for trace in traces:
            artifacts.log_artifact(os.fspath(trace))
        if tables:
            listed = json.dumps([{"path": name, "type": "table"} for name in tables])
            self._client.set_tag(target.info.run_id, "mlflow.loggedArtifacts", listed)


def _best(run: Run) -> Result | None:
    """The config that stands for the run in the table. Several comparisons in one run have none."""
    if run.tuning:
        return tune_report.winner_of(run)
    return run.results[run.best[0].best] if len(run.best) == 1 else None


def _is_done(target: Any) -> bool:
    return bool(target.data.tags.get(COMPLETE) == "true" or target.info.lifecycle_stage == "deleted")


def _table(rows: list[dict[str, Any]]) -> bytes:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return msgspec.json.encode({"columns": columns, "data": [[row.get(name) for name in columns] for row in rows]})


def _tags(result: Result) -> dict[str, Any]:
    code = result.code
    return {
        "mlflow.source.git.commit": code and code.git_commit,
        "profkit.git_clean": code and code.git_clean,
        "profkit.source_sha256": code and code.sha256,
        "profkit.device": result.device_name,
        "profkit.nodes": ", ".join(result.nodes) or None,
        "profkit.study": result.study,
        "profkit.status": result.status,
        "profkit.message": result.message,
        "profkit.phases_estimated": result.phase_estimate is not None,
        "profkit.numerics_ok": result.numerics and result.numerics.ok,
        "profkit.findings": " ".join(dict.fromkeys(finding.code for finding in result.findings)) or None,
    }
