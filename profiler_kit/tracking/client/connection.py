"""Open a tracking store without ever changing one that is not ours to change."""

import os
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient, __version__
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from profiler_kit.core.errors import ProfkitError
from profiler_kit.tracking import moved
from profiler_kit.tracking.client import sanitize

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


class ForeignStore(ProfkitError):
    pass


@cache
def connect(uri: str, create: bool = False) -> MlflowClient:
    if not uri.startswith(_DATABASES):
        return MlflowClient(uri)
    if (path := sqlite_path(uri)) and not (path.exists() and path.stat().st_size):
        if not create:
            raise ProfkitError(f"There is no MLflow store at {path}.")
        _create(path)
    _refuse_other_schema(uri)
    client = MlflowClient(uri)
    if path:
        moved.repoint_artifacts(path)
    return client


def sqlite_path(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///"):
        return None
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute()


def _create(path: Path) -> None:
    """Under a lock and another name: a database that two processes make, or that is cut short, stays broken."""
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import URL, create_engine

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists() and path.stat().st_size:
            return
        partial = path.with_name(f"{path.name}.partial")
        for left in (partial, Path(f"{partial}-journal")):
            left.unlink(missing_ok=True)
        engine = create_engine(URL.create("sqlite", database=str(partial)))
        _initialize_tables(engine)
        engine.dispose()
        MlflowClient(engine.url.render_as_string())  # This adds the default experiment, for which processes race too.
        partial.replace(path)


def _refuse_other_schema(uri: str) -> None:
    """MLflow would migrate an older database as it opens it, and lock out the MLflow that made it."""
    from mlflow.store.db.utils import _get_latest_schema_revision, _get_schema_version
    from sqlalchemy import create_engine, exc, inspect

    engine = create_engine(uri)
    try:
        known = not inspect(engine).get_table_names() or _get_schema_version(engine) == _get_latest_schema_revision()
    except exc.DatabaseError as error:
        if "not a database" not in str(error):
            raise
        known = False
    finally:
        engine.dispose()
    if not known:
        raise ForeignStore(
            f"This database was not made by MLflow {__version__}, so it is left as it is.",
            "Give another --tracking-uri, such as sqlite:///profkit.db, or back it up and run `mlflow db upgrade`.",
        )


def check(uri: str, experiment: str) -> None:
    """Fail as an upload would, as far as that shows without writing."""
    if uri.startswith("databricks") and not experiment.startswith(("/", "id:")):
        said = f"Databricks names an experiment by a path, which {experiment!r} is not."
        raise ProfkitError(said, "Give one, as in --experiment /Shared/profkit.")
    if (path := sqlite_path(uri)) and not (path.exists() and path.stat().st_size):
        if path.parent.exists() and not os.access(path.parent, os.W_OK):
            raise ProfkitError(f"{path.parent} is read-only.", "Give another --tracking-uri.")
        return
    _find_experiment(connect(uri), experiment)


def _find_experiment(client: MlflowClient, name: str) -> str | None:
    found = client.get_experiment_by_name(name) if not name.startswith("id:") else _by_id(client, name[3:])
    if found and found.lifecycle_stage == "deleted":
        hint = "Restore it with `mlflow experiments restore`, or give another --experiment."
        raise ProfkitError(f"The experiment {name!r} is deleted.", hint)
    return str(found.experiment_id) if found else None


def _by_id(client: MlflowClient, number: str) -> Any:
    try:
        return client.get_experiment(number)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        hint = "Check MLFLOW_EXPERIMENT_ID, or give --experiment."
        raise ProfkitError(f"There is no experiment with the id {number}.", hint) from None


def experiment_id(client: MlflowClient, uri: str, name: str) -> str:
    if found := _find_experiment(client, name):
        return found
    location = None
    if path := sqlite_path(uri):
        # Left alone, MLflow puts artifacts under the working folder. An old file store gets nothing added to it.
        folder = "mlartifacts" if any(path.parent.glob("mlruns/*/meta.yaml")) else "mlruns"
        location = (path.parent / folder / sanitize.key(name)).as_uri()
    try:
        return str(client.create_experiment(name, artifact_location=location))
    except MlflowException:
        if found := _find_experiment(client, name):  # Another run won the race.
            return found
        raise


def artifacts_of(run: Any, uri: str) -> Any:
    """A server says where a run's files go. It may not point at this machine's disk, or send the login elsewhere."""
    place, server = urlsplit(run.info.artifact_uri), urlsplit(uri)
    elsewhere = place.scheme in ("http", "https", "mlflow-artifacts") and place.netloc not in ("", server.netloc)
    if server.scheme in ("http", "https") and (place.scheme in ("", "file") or elsewhere):
        raise ProfkitError(
            f"The server keeps this experiment's artifacts at {run.info.artifact_uri}, which profkit will not touch.",
            "Start it with --serve-artifacts, and use a new --experiment.",
        )
    return get_artifact_repository(run.info.artifact_uri, tracking_uri=uri)


def search(client: MlflowClient, experiments: list[str], condition: str, **options: Any) -> list[Any]:
    found: list[Any] = []
    token = None
    while experiments:
        page = client.search_runs(experiments, condition, max_results=1000, page_token=token, **options)
        found += page
        if not (token := page.token):
            break
    return found
