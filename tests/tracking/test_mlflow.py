"""Against a real SQLite store."""

import gzip
import json
import math
from pathlib import Path

import pytest
from mlflow import MlflowClient
from msgspec import structs
from support import made_up
from support.stored import FORMAT_1, LATER, copy_runs, holds

from profiler_kit import ProfkitError, compare, load_run, sync
from profiler_kit.core.measurement import Numerics
from profiler_kit.reports import data
from profiler_kit.storage import store
from profiler_kit.tracking import mlflow


@pytest.fixture(scope="module")
def uri(tracked):
    return f"sqlite:///{tracked.folder}/mlflow.db"


@pytest.fixture(scope="module")
def client(uri):
    return MlflowClient(uri)


def test_each_config_is_a_child_run_with_its_figures(tracked, client):
    result = tracked.run.results[1]
    child = client.get_run(result.mlflow_run_id)
    params, metrics, tags = child.data.params, child.data.metrics, child.data.tags
    assert (child.info.run_name.split()[-1], child.info.status) == ("channels_last", "FINISHED")
    assert (params["memory_format"], params["environment.torch"]) == ("channels_last", tracked.run.environment["torch"])
    assert (metrics["step_ms_median"], metrics["speedup"]) == (result.step_ms.median, result.comparison.speedup)
    assert (tags["profkit.verdict"], tags["team"], tags["hub_token"]) == (
        result.comparison.verdict,
        "<b>vision</b>",
        "***",
    )
    assert "system/cpu_utilization_percentage" in metrics
    assert len(client.get_metric_history(result.mlflow_run_id, "steps/backward_ms")) == result.timed_steps == 30
    assert {"trace.json.gz", "operators.json"} <= {item.path for item in client.list_artifacts(result.mlflow_run_id)}
    assert child.info.artifact_uri.startswith((tracked.folder / "mlruns").as_uri())
    assert "| Speed-up |" in client.get_run(tags["mlflow.parentRunId"]).data.tags["mlflow.note.content"]


def test_the_parent_has_the_winners_figures_and_the_baseline_is_marked(client, uri):
    copy_runs(LATER)
    sync("tune", tracking_uri=uri, experiment="tuned")
    run = load_run("tune")
    ids = (run.mlflow.parent_run_id, *(result.mlflow_run_id for result in run.results))
    parent, baseline, winner = (client.get_run(each).data for each in ids)
    assert parent.metrics["step_time_ms"] == winner.metrics["step_time_ms"] == run.results[1].step_time_ms
    assert parent.metrics["speedup"] == run.results[1].comparison.speedup
    assert (parent.params["arg.pause_ms"], parent.tags["profkit.best"]) == ("5", "pause_ms=5")
    assert [each.tags["profkit.verdict"] for each in (parent, baseline)] == ["faster", "baseline"]
    assert baseline.metrics.keys() == winner.metrics.keys()
    wrong = structs.replace(run.results[1], numerics=Numerics(ok=False, message="Other gradients."))
    assert data.verdict(run, wrong) == "differs"


def test_mlflow_runs_can_be_compared_and_stay_paired(tracked, uri):
    compared = compare([result.mlflow_run_id for result in tracked.run.results], tracking_uri=uri)
    now, then = compared.results[1].comparison, tracked.run.results[1].comparison
    assert structs.replace(now, why=None) == structs.replace(then, why=None)
    assert [each.ms for each in now.why] == pytest.approx([each.ms for each in then.why], abs=0.001)


def test_names_and_values_that_mlflow_cannot_hold(client, uri):
    args = {"a(b)": 1, "a[b]": 2, "k" * 2000: 3, "long": "x" * 7000, "../up": 4} | {f"p{n}": n for n in range(150)}
    result = made_up.of_trials([made_up.trial([made_up.block([1.0] * 1500)])], args=args)
    run = made_up.run(result)
    run.results = [structs.replace(run.results[0], flops_per_s=math.inf, tokens_per_s=math.nan)]
    run.folder = str(Path.cwd())
    store.save(run)
    with mlflow.Tracker(uri) as tracker:
        tracker.upload(run, "odd / name?")
        (result,) = run.results
        assert tracker.fetch(result.mlflow_run_id, None).results[0].config.args == args
    params = client.get_run(result.mlflow_run_id).data.params
    assert len([name for name in params if name.startswith("arg.")]) == len(args)
    assert params["arg.long"].endswith("[cut: see run.json]")
    logged = client.get_run(result.mlflow_run_id).data
    assert (
        logged.tags["profkit.not_finite"].endswith("flops_per_s tokens_per_s") and "flops_per_s" not in logged.metrics
    )


def test_what_format_1_logged_opens_whole_and_is_not_uploaded_again(client, uri):
    experiment, ids = client.create_experiment("format 1", artifact_location=Path("artifacts").absolute().as_uri()), {}
    logged = json.loads(gzip.decompress((FORMAT_1 / "mlflow.json.gz").read_bytes()))
    for old in logged:
        tags = {key: ids.get(value, value) for key, value in old["tags"].items()}
        ids[old["id"]] = client.create_run(experiment, tags=tags).info.run_id
        client.log_text(ids[old["id"]], old["run.json"], "run.json")
    fetched = load_run("comparison", tracking_uri=uri)
    then = json.loads(logged[0]["run.json"])
    for result, run_id in zip(then["results"], list(ids.values())[1:], strict=True):
        result |= {"mlflow_run_id": run_id, "trace": None}
    assert holds(json.loads(store.encode(fetched)), {key: then[key] for key in then if key != "mlflow"})

    copy_runs()
    assert [each.status for each in sync("comparison", tracking_uri=uri, experiment="format 1")] == ["present"]
    sync("comparison", tracking_uri=uri, experiment="format 1, again")
    added = {"allocator": "default", "checkpointing": "off", "accumulate": "1", "sharding": "ddp"}
    for old, result in zip(logged[1:], load_run("comparison").results, strict=True):
        now = client.get_run(result.mlflow_run_id).data
        assert now.params == old["params"] | added and now.metrics.items() >= old["metrics"].items()


def test_telemetry_is_off_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    assert mlflow.environment()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    assert mlflow.environment()["MLFLOW_DISABLE_TELEMETRY"] == "false"


def test_an_experiment_may_be_named_by_its_id_and_databricks_needs_a_path(client, uri, monkeypatch):
    from profiler_kit.tracking.client import connection, download

    number = client.create_experiment("by id", artifact_location=Path("artifacts").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", number)
    copy_runs()
    with mlflow.Tracker(uri) as tracker:
        tracker.upload(run := load_run("one"), None)
    assert run.mlflow.experiment_id == number
    with pytest.raises(ProfkitError, match="no experiment with the id 99999"):
        connection.check(uri, "id:99999")
    with pytest.raises(ProfkitError, match="/Shared/profkit"):
        connection.check("databricks", "profkit")
    monkeypatch.setattr(download, "MAX_BYTES", 100)
    with pytest.raises(ProfkitError, match="files are over"):
        download.fetch(uri, run.results[0].mlflow_run_id, ".", True)


def test_a_folder_with_a_space_keeps_its_name(monkeypatch):
    Path("my project").mkdir()
    monkeypatch.chdir("my project")
    assert mlflow.tracking_uri(None).endswith("/my project/mlflow.db")
