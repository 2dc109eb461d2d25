"""Keep runs in MLflow, and get them back."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar, cast
from urllib.parse import quote, unquote, urlsplit

import msgspec

from profiler_kit.core import wire
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.listing import Entry, HistoryPoint
from profiler_kit.core.measurement import Rank
from profiler_kit.core.result import Result, Run, Upload
from profiler_kit.core.secrets import HIDDEN, Secrets, hide_uri
from profiler_kit.core.service_messages import Tracked, TrackingRequest
from profiler_kit.core.values import absolute_uri
from profiler_kit.storage import store
from profiler_kit.tracking import moved

DATABASE = "mlflow.db"
NOT_YET = "The run has not been uploaded yet."
TIMEOUT_S = 8
"""For one request. With MLflow's import, a silent server then costs under 15 s where its defaults cost minutes."""

Record = TypeVar("Record")
Traced = TypeVar("Traced", Result, Rank)


class TrackingError(ProfkitError):
    def __init__(self, message: str, answer: Tracked) -> None:
        super().__init__(message)
        self.store_failed = answer.store_failed
        """Whether the next run would fare no better."""

        self.foreign_store = answer.foreign_store
        """Whether another version of MLflow made the database."""


def require() -> None:
    if importlib.util.find_spec("mlflow") is None:
        raise ProfkitError("MLflow is not installed.", "Run `pip install mlflow`, or add --no-mlflow.")


def chosen_uri(given: str | None) -> str | None:
    return given or os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(given: str | None) -> str:
    # Always explicit: an old `mlruns/` folder would turn MLflow's own default back to the file store.
    return absolute_uri(chosen_uri(given) or f"sqlite:///{DATABASE}")


def uri_of(run: Run) -> str | None:
    """The store that the run was meant for. An SQLite file that was moved or copied with it is followed."""
    if not run.mlflow or not run.folder or not run.mlflow.uri.startswith("sqlite:///"):
        return run.mlflow.uri if run.mlflow else None
    from sqlalchemy import make_url

    url = make_url(run.mlflow.uri)
    return url.set(database=str(moved.database_of(Path(run.folder), Path(url.database or "")))).render_as_string()


def experiment_name(given: str | None) -> str:
    """`id:N` stands for the experiment with that id."""
    by_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
    return given or os.environ.get("MLFLOW_EXPERIMENT_NAME") or (f"id:{by_id}" if by_id else "profkit")


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def shown_uri(uri: str) -> str:
    return hide_uri(re.sub(r"^(https?://)[^/]*@", r"\1", uri))


def intent(uri: str | None, experiment: str | None) -> Upload:
    return Upload(uri=shown_uri(tracking_uri(uri)), experiment=experiment_name(experiment), error=NOT_YET)


def environment() -> dict[str, str]:
    """The environment for MLflow's client: profkit's defaults, under the user's own values."""
    return {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "1",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": str(TIMEOUT_S),
        "PGCONNECT_TIMEOUT": str(TIMEOUT_S),
        **os.environ,
    }


class Tracker:
    """One tracking store, through a child process that lives as long as this does."""

    def __init__(self, uri: str | None) -> None:
        require()
        self.uri = tracking_uri(uri)
        self.shown = shown_uri(self.uri)
        env = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"} | environment()  # The child repeats whole actions instead.
        self._user = env.get("MLFLOW_TRACKING_USERNAME") if is_server(self.uri) else None
        if is_server(self.uri) and (found := re.match(r"(\w+://)([^/]*)@(.*)", self.uri)):
            name, _, password = map(unquote, found[2].partition(":"))
            self.uri = found[1] + found[3]
            if name != HIDDEN:
                env |= {"MLFLOW_TRACKING_USERNAME": name, "MLFLOW_TRACKING_PASSWORD": password}
                self._user = name if password else None  # A name alone is a token.
        self._env = env
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "profiler_kit.tracking.client"],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()

    def _ask(self, action: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(wire.encode(TrackingRequest(action, {"uri": self.uri, **arguments})))
            self._process.stdin.flush()
            answer = cast(Tracked, wire.decode(self._process.stdout.read))
        except (OSError, EOFError, msgspec.DecodeError):
            answer = Tracked(error="MLflow's client ended. Check that `import mlflow` works.", store_failed=True)
        if answer.error is None:
            return answer.result
        message = Secrets(self._env).hide_text(answer.error)
        raise TrackingError(" ".join(message.split())[:400], answer)

    def problem(self, experiment: str | None) -> TrackingError | None:
        """Why an upload would fail, as far as that is known beforehand."""
        try:
            self._ask("check", experiment=experiment_name(experiment))
        except TrackingError as error:
            return error
        return None

    def upload(self, run: Run, experiment: str | None) -> bool:
        """Record the outcome in the run, and say whether anything was added. A failure is also raised."""
        attempt = intent(self.uri, experiment)
        if self._user:  # So that a run has one user, here and on the server.
            run.environment["user"] = self._user
        try:
            packed, folder = msgspec.msgpack.encode(run), str(store.folder_of(run))
            answer = self._ask("upload", experiment=attempt.experiment, packed=packed, folder=folder)
        except TrackingError as error:
            if run.mlflow is None or run.mlflow.error:  # Else it is whole in another store.
                run.mlflow = msgspec.structs.replace(attempt, error=error.message)
            raise
        self._note_ids(run, attempt.experiment, answer)
        return bool(answer["added"])

    def _note_ids(self, run: Run, experiment: str, answer: dict[str, Any]) -> None:
        pairs = zip(run.results, answer["run_ids"], strict=True)
        run.results = [msgspec.structs.replace(result, mlflow_run_id=run_id) for result, run_id in pairs]
        ids = {name: answer[name] for name in ("experiment_id", "parent_run_id")}
        run.mlflow = Upload(uri=self.shown, experiment=experiment, **ids)

    def table_view(self, run: Run) -> str | None:
        """The key of a view that gives the runs table our figures. None where it cannot be saved."""
        if run.mlflow and run.mlflow.experiment_id:
            with suppress(TrackingError):
                return str(self._ask("save_view", experiment_id=run.mlflow.experiment_id))
        return None

    def entries(self, experiment: str | None) -> list[Entry]:
        return [
            msgspec.structs.replace(entry, mlflow_run_id=run_id, stored=False)
            for run_id, text in self._ask("entries", experiment=experiment)
            for entry in _decoded(text, Entry)
            if re.fullmatch(r"[0-9a-f]{32}", run_id)
        ]

    def sightings(self, series: str, experiment: str | None) -> list[HistoryPoint]:
        texts = self._ask("sightings", experiment=experiment, series=series)
        return [each for text in texts for each in _decoded(text, HistoryPoint)]

    def fetch(self, run_id: str, folder: Path | None) -> Run:
        """With a `folder`, the run and its traces are put there."""
        with tempfile.TemporaryDirectory() as scratch:
            answer = self._ask("fetch", run_id=run_id, folder=str(folder or scratch), traces=folder is not None)
            run = store.read(Path(folder or scratch, store.RUN_FILE))
        self._note_ids(run, "", answer)
        run.results = [
            _without_absent_trace(msgspec.structs.replace(result, ranks=list(map(_without_absent_trace, result.ranks))))
            for result in run.results
        ]
        run.folder = run.folder if folder else None
        return run


def _without_absent_trace(each: Traced) -> Traced:
    return each if each.trace and os.path.isfile(each.trace) else msgspec.structs.replace(each, trace=None)


def _decoded(text: str, kind: type[Record]) -> list[Record]:
    """The record in a tag, or none if it is damaged: anyone with a login can edit one."""
    try:
        return [msgspec.json.decode(text, type=kind)]
    except (msgspec.DecodeError, RecursionError):
        return []


def link(run: Run, base: str) -> str | None:
    """The report, within the run's own page."""
    if not run.mlflow or not run.mlflow.experiment_id:
        return None
    top = run.mlflow.parent_run_id or next((result.mlflow_run_id for result in run.results), None)
    return top and _page(base, f"experiments/{run.mlflow.experiment_id}/runs/{top}/artifacts/{store.REPORT_FILE}?")


def run_links(run: Run, base: str) -> dict[str, str]:
    links = {"MLflow, this run": page} if (page := link(run, base)) else {}
    ids = [result.mlflow_run_id for result in run.results if result.mlflow_run_id and result.step_ms]
    if run.mlflow and links and len(ids) > 1:
        runs, experiments = (quote(json.dumps(x, separators=(",", ":"))) for x in (ids, [run.mlflow.experiment_id]))
        links["MLflow, configs side by side"] = _page(base, f"compare-runs?runs={runs}&experiments={experiments}&")
    return links


def table_link(run: Run, base: str, view: str | None) -> str:
    experiment = run.mlflow and run.mlflow.experiment_id
    query = f"viewStateShareKey={view}&" if view else ""
    return _page(base, f"experiments/{experiment}/runs?{query}" if experiment else "experiments?")


def _page(base: str, page: str) -> str:
    parts = urlsplit(base)
    # Without the workflow type, MLflow opens on its page for LLM traces.
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/#/{page}workflowType=machine_learning"
