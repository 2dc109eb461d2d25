import shutil
from pathlib import Path

import pytest
from support.servers import Proxy, team_server

from profiler_kit import load_run
from profiler_kit.storage import store


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    with team_server(tmp_path_factory.mktemp("team é")) as server:
        yield server


@pytest.fixture
def login(monkeypatch):
    def login(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return login


@pytest.fixture
def proxy(team, login):
    """Ada, logged in through a proxy."""
    with Proxy(team.url) as proxy:
        login(team.logins["ada"] | {"MLFLOW_TRACKING_URI": proxy.url})
        yield proxy


@pytest.fixture
def pending(tracked, request):
    """A real comparison in this folder that is meant for an experiment of the test's own, and is not there yet."""
    shutil.copytree(tracked.folder / "profkit-runs", "profkit-runs")
    run = load_run(runs_dir=Path("profkit-runs"))
    run.mlflow.experiment, run.mlflow.error = request.node.name, "Not yet."
    store.save(run)
    return run
