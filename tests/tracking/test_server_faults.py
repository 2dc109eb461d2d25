"""Whatever the server does, the measurement stays, and `sync` completes the upload once."""

import json
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support.program import PROFKIT, TOYS, wait_for
from support.servers import free_port

from profiler_kit import load_run
from profiler_kit.storage import store
from profiler_kit.tracking import mlflow

RUN = ("run", "-m", f"{TOYS}:mlp", "--device", "cpu", "--steps", "3", "--no-trace")


@pytest.fixture
def short_pauses(tmp_path_factory, monkeypatch, session_launchers):
    """MLflow's client waits a tenth as long between its attempts. The workers' launcher has started before."""
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("import time\ntime.sleep = lambda s, sleep=time.sleep: sleep(s / 10)")
    monkeypatch.setenv("PYTHONPATH", str(site))


def assert_whole_and_once(team, run):
    found = team.runs(run.mlflow.experiment)
    assert len(found) == len(run.results) + (len(run.results) > 1)
    assert {each["info"]["status"] for each in found} == {"FINISHED"}
    for result in load_run(run.folder).results:
        points = team.api(
            "metrics/get-history", run_id=result.mlflow_run_id, metric_key="steps/step_ms", max_results=999
        )
        assert Counter(point["step"] for point in points["metrics"]) == Counter(range(result.timed_steps))
        files = {file["path"] for file in team.api("artifacts/list", run_id=result.mlflow_run_id)["files"]}
        assert {"run.json", *["trace.json.gz"] * bool(result.trace)} <= files


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("down", "cannot be reached"),
        ("silent", "does not answer"),
        (429, "429"),
        (503, "503"),
        ("login", "refused the login"),
    ],
)
def test_a_failing_server_costs_no_measurement(fault, said, team, proxy, login, cli, short_pauses):
    proxy.fault = lambda number, path: None if fault == "login" else fault
    login({"MLFLOW_HTTP_REQUEST_TIMEOUT": "2"} if fault == "silent" else {})
    login({"MLFLOW_TRACKING_PASSWORD": "wrong-password"} if fault == "login" else {})
    login({"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"} if fault == "down" else {})
    done = cli(*RUN, "--experiment", str(fault))
    assert (done.code, "Step time" in done.out) == (4, True)
    assert done.err.index(said) < done.err.index("timing") < done.err.rindex(said)

    login(team.logins["ada"] | {"MLFLOW_HTTP_REQUEST_TIMEOUT": "60"})
    assert cli("sync").code == 0
    assert_whole_and_once(team, load_run())


def test_an_upload_that_dies_at_any_request_is_completed_once(team, proxy, pending, short_pauses):
    """The server carries out one request more each time, and its answer is lost."""
    with mlflow.Tracker(None) as tracker:
        lost = set()

        def fault(number, path):
            nonlocal dead
            if dead:
                return 400  # Not tried again, which would only add pauses.
            if "search" not in path and "/get" not in path and (request := (path, seen[path])) not in lost:
                lost.add(request)
                dead = True
                return "lost"
            seen[path] += 1

        proxy.fault = fault
        for _ in range(60):
            dead, seen = False, Counter()
            try:
                tracker.upload(pending, pending.mlflow.experiment)
                break
            except mlflow.TrackingError:
                assert pending.mlflow.error
        assert len(lost) > 10
        assert not tracker.upload(pending, pending.mlflow.experiment)
    store.save(pending)
    assert_whole_and_once(team, pending)


def test_syncs_that_are_killed_or_run_at_once_duplicate_nothing(team, proxy, pending, cli):
    proxy.fault = lambda number, path: "silent" if "artifacts" in path else None
    with subprocess.Popen([PROFKIT, "sync"]) as killed:
        wait_for(lambda: proxy.requests > 6)
        killed.kill()
    proxy.fault = lambda number, path: None
    proxy.ended.set()
    both = [subprocess.Popen([PROFKIT, "sync"], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [each.wait() for each in both] == [0, 0]
    assert [each["status"] for each in json.loads(cli("sync", "--format", "json").out)] == ["present"]
    assert_whole_and_once(team, pending)


def test_a_deleted_experiment_is_named_and_another_can_be_given(team, proxy, pending, cli):
    assert cli("sync").code == 0
    team.api("experiments/delete", experiment_id=team.experiment_id(pending.mlflow.experiment))
    refused = cli("sync")
    assert (refused.code, "deleted" in refused.out) == (4, True)
    assert cli("sync", "--experiment", "afresh").code == 0
    assert_whole_and_once(team, load_run())


def test_a_login_in_the_uri_is_kept_nowhere(team, cli, login):
    password = team.logins["bob"]["MLFLOW_TRACKING_PASSWORD"]
    Path("chatty.py").write_text(f"import os, runpy\nprint(os.environ)\nbuild = runpy.run_path({TOYS!r})['mlp']")
    login({"MLFLOW_TRACKING_URI": team.url.replace("//", f"//bob:{password}@"), "MLFLOW_TRACKING_TOKEN": password})
    done = cli("run", "-m", "chatty.py:build", *RUN[3:], "--experiment", "logins", "--env", "FRESH=launcher")
    assert (done.code, "environ(" in next(Path().rglob("worker.log")).read_text()) == (0, True), done.err
    kept = [path for path in (*Path().rglob("*"), *team.folder.glob("artifacts/**/*")) if path.is_file()]
    assert not [path for path in kept if password.encode() in path.read_bytes()]
    assert password not in done.out + done.err + json.dumps(team.runs("logins"))


def test_a_server_cannot_choose_where_files_are_written(team, proxy, pending, cli, tmp_path):
    elsewhere = f'"artifact_uri": "{(tmp_path / "elsewhere").as_uri()}"'.encode()
    proxy.rewrite = lambda body: re.sub(rb'"artifact_uri": ?"[^"]*"', elsewhere, body)
    assert (cli("sync").code, Path("elsewhere").exists()) == (4, False)

    proxy.rewrite = lambda body: body
    assert cli("sync").code == 0
    proxy.rewrite = lambda body: body.replace(b'"folder":"01-', b'"folder":"../../../01-')
    done = cli("analyze", load_run().mlflow.parent_run_id)
    assert (done.code, "outside its own" in done.err, list(Path().glob("01-*"))) == (2, True, [])


def test_a_teammate_who_may_not_delete_can_still_replace_a_run(team, pending, login, cli):
    login(team.logins["ada"])
    assert cli("sync").code == 0
    longer = load_run()
    longer.results[0].trials.append(longer.results[0].trials[0])  # As resuming does.
    store.save(longer)
    login(team.logins["bob"])
    assert cli("sync").code == 0
    states = Counter(
        (each["info"]["status"], "superseded" in each["info"]["run_name"])
        for each in team.runs(longer.mlflow.experiment)
    )
    assert states == {("KILLED", True): 3, ("FINISHED", False): 3}
    fetched = load_run(load_run().mlflow.parent_run_id, runs_dir="none")
    assert (len(fetched.results[0].trials), fetched.environment["user"], load_run().environment["user"]) == (
        6,
        "bob",
        "bob",
    )


def test_an_upload_outlasts_a_rate_limit_for_as_long_as_it_gets_on(team, proxy, pending, cli, short_pauses):
    """Each of its three runs is refused twice, which is more than the attempts that a dead server gets."""
    creations = iter([429, 429, None] * 3)
    proxy.fault = lambda number, path: next(creations) if path.endswith("runs/create") else None
    assert cli("sync").code == 0
    assert_whole_and_once(team, load_run())
