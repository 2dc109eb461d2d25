"""Two users and one real server."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import requests
from support.pages import slices_drawn
from support.program import PROFKIT, TOYS
from support.servers import postgres, team_server

QUICK = ("--device", "cpu", "--steps", "3", "--warmup", "1")


@pytest.fixture(params=["sqlite", "postgresql"])
def server(request, tmp_path_factory):
    if request.param == "sqlite":
        yield request.getfixturevalue("team")
        return
    with ExitStack() as stack:
        uri = stack.enter_context(postgres("db-hunter2"))
        server = stack.enter_context(team_server(tmp_path_factory.mktemp("team"), "--database", uri))
        yield server
        assert not (server.folder / "mlflow.db").exists()
        assert "db-hunter2" not in (server.folder / "server.log").read_text()
        assert not any("db-hunter2" in " ".join(each.cmdline()) for each in psutil.Process().children(recursive=True))


def test_a_teammate_reads_what_another_measured(server, login, cli, monkeypatch):
    login(server.logins["ada"] | {"MLFLOW_EXPERIMENT_NAME": "shared"})
    first = cli(
        "run", "-m", f"{TOYS}:convnet", "-b", "2,4", "--rounds", "1", "--tag", "team=vision", *QUICK, "--format", "json"
    )
    assert first.code == 0, first.err
    ada = json.loads(first.out)

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    login(server.logins["bob"])
    second = cli("run", "-m", f"{TOYS}:convnet", "-b", "2", "--name", "mine", *QUICK)
    assert second.code == 0, second.err
    shutil.rmtree("profkit-runs")

    def listed(*where):
        return [
            (row["user"], row["configs"])
            for row in json.loads(cli("list", "--format", "json", "--experiment", "shared", *where).out)
        ]

    assert (listed(), listed("--where", "team=vision")) == ([("bob", 1), ("ada", 2)], [("ada", 2)])
    shown = json.loads(cli("show", ada["id"], "--format", "json").out)
    assert [result["step_ms"] for result in shown["results"]] == [result["step_ms"] for result in ada["results"]]
    assert "Speed-up" in cli("compare", "mine", ada["mlflow"]["parent_run_id"]).out
    assert len(json.loads(cli("analyze", ada["id"], "--format", "json").out)["traces"]) == 2
    assert [each["user"] for each in json.loads(cli("history", "mine", "--format", "json").out)["sightings"]] == [
        "ada",
        "bob",
    ]
    tags = {tag["key"]: tag["value"] for tag in server.runs("shared")[0]["data"]["tags"]}
    assert tags["mlflow.user"] == "bob" and {"profkit.host", "profkit.device"} <= tags.keys()


def test_the_server_is_private(team):
    assert requests.get(f"{team.url}/api/2.0/mlflow/experiments/search").status_code == 401
    assert not any(path.stat().st_mode & 0o077 for path in team.folder.iterdir() if path.name != "server.log")
    port = int(team.url.rpartition(":")[2])
    assert {
        each.laddr.ip for each in psutil.net_connections() if each.laddr.port == port and each.status == "LISTEN"
    } == {"127.0.0.1"}


def test_a_teammate_sees_the_run_and_its_timeline_in_a_browser(team, pending, login, cli, browser, tmp_path):
    login(team.logins["ada"])
    assert cli("sync").code == 0
    bob = team.logins["bob"]
    (tmp_path / "bob").mkdir()
    command = [PROFKIT, "ui", pending.id]
    with subprocess.Popen(command, cwd="bob", env=os.environ | bob, stdout=subprocess.PIPE, text=True) as ui:
        try:
            lines = [ui.stdout.readline().strip() for _ in range(10)]
            links = dict(zip(lines[::2], lines[1::2], strict=True))
            credentials = {"username": "bob", "password": bob["MLFLOW_TRACKING_PASSWORD"]}
            context = browser.new_context(http_credentials=credentials, viewport={"width": 1400, "height": 1000})
            context.set_default_timeout(90_000)
            page = context.new_page()
            page.goto(links["MLflow, configs side by side"])
            page.get_by_text("Comparing 2 Runs").first.wait_for()
            assert "backward" in slices_drawn(page, links["TensorBoard, timeline"])
            context.close()
        finally:
            ui.terminate()
