"""A project's folder that is moved or copied, with a real SQLite store."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support.stored import copy_runs

from profiler_kit import load_run, sync
from profiler_kit.tracking import mlflow, moved


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def locations(database):
    client = MlflowClient(f"sqlite:///{database}")
    experiment = client.get_experiment_by_name("profkit")
    runs = client.search_runs([experiment.experiment_id])
    return experiment.artifact_location, [run.info.artifact_uri for run in runs]


def test_a_copy_leaves_the_original_alone_and_keeps_its_artifacts_when_it_moves(tracked, tmp_path, monkeypatch):
    before, copy, last = files(tracked.folder), tmp_path / "a copy é", tmp_path / "moved"
    shutil.copytree(tracked.folder, copy)
    monkeypatch.chdir(copy)
    assert [(each.status, each.uri) for each in sync()] == [("present", mlflow.tracking_uri(None))]
    assert files(tracked.folder) == before
    experiment, runs = locations(copy / "mlflow.db")
    assert all(each.startswith(f"{copy.as_uri()}/mlruns/") for each in (experiment, *runs))

    copy.rename(last)
    monkeypatch.chdir(tmp_path)
    run = load_run(runs_dir=last / "profkit-runs")
    with mlflow.Tracker(mlflow.uri_of(run)) as tracker:
        assert tracker.fetch(run.mlflow.parent_run_id, None).id == run.id
        copy_runs()
        tracker.upload(load_run("one"), "profkit")
    assert not copy.exists() and len(list(last.glob("mlruns/profkit/*/artifacts/run.json"))) == len(runs) + 1


@pytest.mark.parametrize(("name", "follows"), [("mlflow.db", True), ("another.db", False)])
def test_artifacts_that_did_not_come_along_stay_where_they_are(tracked, tmp_path, name, follows):
    shutil.copy(tracked.folder / "mlflow.db", name)
    experiment, runs = locations(tmp_path / name)
    moved.repoint_artifacts(tmp_path / name)
    assert locations(tmp_path / name) == ((tmp_path / "mlruns/profkit").as_uri() if follows else experiment, runs)


def test_a_store_outside_the_project_is_not_swapped_for_the_projects_own(tmp_path):
    folder, shared = tmp_path / "project/profkit-runs/1", tmp_path / "team/mlflow.db"
    for path in (folder / "run.json", tmp_path / "project/mlflow.db", shared):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert moved.database_of(folder, shared) == shared
    shared.unlink()
    assert moved.database_of(folder, shared) == shared
