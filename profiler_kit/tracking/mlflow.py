"""Keep runs in MLflow, and get them back."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from profiler_kit import store
from profiler_kit.errors import ProfkitError
from profiler_kit.records import Run, Upload
from profiler_kit.values import hide_logins

DATABASE = "mlflow.db"


def require() -> None:
    if importlib.util.find_spec("mlflow") is None:
        raise ProfkitError("MLflow is not installed.", "Run `pip install mlflow`, or add --no-mlflow.")


def tracking_uri(given: str | None) -> str:
    # Always explicit: an old `mlruns/` folder would turn MLflow's own default back to the file store.
    return given or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(Path(DATABASE).absolute()))}"


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def environment() -> dict[str, str]:
    """The user's own values win."""
    return {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "1",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        # By default one call to a dead server takes four minutes.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
        "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
        **os.environ,
    }


def upload(run: Run, uri: str | None, experiment: str | None) -> None:
    """Fill in `run.mlflow` and each result's id; a failure is recorded there, not raised."""
    uri = tracking_uri(uri)
    experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "profkit"
    answer = _call(action="upload", uri=uri, experiment=experiment, path=str(store.folder_of(run) / store.RUN_FILE))
    for result, run_id in zip(run.results, answer.pop("run_ids", []), strict=False):
        result.mlflow_run_id = run_id
    run.mlflow = Upload(uri=hide_logins(uri), experiment=experiment, **answer)


def fetch(run_id: str, uri: str | None) -> Run:
    require()
    if not (uri or os.environ.get("MLFLOW_TRACKING_URI") or Path(DATABASE).exists()):
        raise ProfkitError(f"There is no {DATABASE} here to look for run {run_id} in.", "Give --tracking-uri.")
    answer = _call(action="fetch", uri=tracking_uri(uri), run_id=run_id)
    if "error" in answer:
        hint = "Check the id and --tracking-uri. Only runs that profkit logged can be read."
        raise ProfkitError(f"Cannot get run {run_id} from MLflow: {answer['error']}", hint)
    run = store.decode(answer["text"].encode(), f"MLflow run {run_id}")
    run.folder = None
    for result in run.results:
        result.trace = None
        result.mlflow_run_id = run_id if len(run.results) == 1 else None
    return run


def link(run: Run, base: str) -> str | None:
    """The page that shows this run best: its own for one config, and the compare page for several."""
    ids = [result.mlflow_run_id for result in run.results if result.mlflow_run_id and result.step_ms]
    if not ids or not run.mlflow or not run.mlflow.experiment_id:
        return None
    experiment = run.mlflow.experiment_id
    if len(ids) == 1:
        page = f"experiments/{experiment}/runs/{ids[0]}?"
    else:
        runs, experiments = (quote(json.dumps(items, separators=(",", ":"))) for items in (ids, [experiment]))
        page = f"compare-runs?runs={runs}&experiments={experiments}&"
    return _page(base, page)


def table_link(run: Run, base: str) -> str:
    experiment = run.mlflow and run.mlflow.experiment_id
    return _page(base, f"experiments/{experiment}/runs?" if experiment else "experiments?")


def _page(base: str, page: str) -> str:
    parts = urlsplit(base)
    # Without the workflow type, MLflow opens on its page for LLM traces.
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/#/{page}workflowType=machine_learning"


def _call(**request: str) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "profiler_kit.tracking.mlflow_client"],
        input=json.dumps(request),
        env=environment(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    try:
        answer: dict[str, Any] = json.loads(done.stdout)
    except ValueError:
        answer = {"error": done.stderr.strip().rpartition("\n")[2] or f"It ended with code {done.returncode}."}
    if "error" in answer:
        answer["error"] = " ".join(hide_logins(answer["error"]).split())[:400]
    return answer


def reachable(given: str | None) -> tuple[bool, str]:
    """Whether runs can be logged there, and in a sentence why."""
    uri = tracking_uri(given)
    if not (given or os.environ.get("MLFLOW_TRACKING_URI") or Path(DATABASE).exists()):
        if os.access(".", os.W_OK):
            return True, f"The first run will create {DATABASE} here."
        return False, f"This folder is read-only, so {DATABASE} cannot be created. Give --tracking-uri."
    error = _call(action="ping", uri=uri).get("error")
    return not error, f"{hide_logins(uri)}: {error}" if error else hide_logins(uri)
