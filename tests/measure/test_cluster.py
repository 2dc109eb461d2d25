import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.isolated import isolated
from support.program import SCRIPTS

from profiler_kit import ProfkitError
from profiler_kit.measure.request.study import Study
from profiler_kit.measure.workers.cluster.node_selection import Offer, choose
from profiler_kit.measure.workers.sites import NoSiteLeft, SiteLost

NET = """
import os, pathlib, time, torch
from layers import layer
from profiler_kit import Workload

def build(batch_size, width=4):
    print("key", os.environ.get("API_KEY"))
    if started := os.environ.get("STARTED"):
        pathlib.Path(started, str(os.getpid())).touch()
        time.sleep(0.3)
    return Workload(model=layer(width), batch=torch.ones(batch_size, 4))
"""


@pytest.fixture(scope="module")
def on_two_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "project").mkdir()
    (folder / "project/net.py").write_text(NET)
    (folder / "project/layers.py").write_text("import torch\nlayer = lambda width: torch.nn.Linear(4, width)")
    short = tempfile.mkdtemp(dir="/tmp")  # Ray's sockets need a short path.
    try:
        done = isolated(sys.executable, SCRIPTS / "cluster.py", cwd=folder, RAY_TMPDIR=short)
    finally:
        shutil.rmtree(short, ignore_errors=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text())


def trials_of(outcome):
    assert outcome["code"] == 0, outcome["err"]
    printed = json.loads(outcome["out"])
    stored = json.loads(Path(printed["folder"], "run.json").read_text())
    return printed, [{trial["round"]: trial["node"] for trial in result["trials"]} for result in stored["results"]]


def test_rounds_spread_over_the_nodes_and_each_stays_on_one(on_two_nodes):
    run, (baseline, candidate) = trials_of(on_two_nodes["spread"])
    assert baseline == candidate and len(baseline) == 5 and len(set(baseline.values())) == 2
    for result in run["results"]:
        assert result["nodes"] == sorted(set(baseline.values()))
        assert Path(result["trace"]).is_file() and result["analysis"]["steps"] == 3
        assert "key ***" in Path(run["folder"], result["folder"], "worker.log").read_text()
        assert result["code"]["file"].endswith("project/net.py") and Path(result["code"]["file"]).is_file()


def test_a_search_runs_on_the_nodes(on_two_nodes):
    run, (baseline, winner) = trials_of(on_two_nodes["tuned"])
    assert run["results"][1]["config"]["args"] == {"width": 4} and baseline == winner and None not in winner.values()


def test_a_lost_nodes_round_is_run_again(on_two_nodes):
    run, (baseline, candidate) = trials_of(on_two_nodes["lost"])
    assert baseline == candidate and sorted(baseline) == [0, 1, 2, 3, 4]
    assert run["results"][1]["comparison"]["rounds"] == 5
    assert any("127.0.0.3 was lost" in note for note in run["notes"])


def test_what_no_node_can_give_is_refused(on_two_nodes):
    refused = on_two_nodes["too_large"]
    assert refused["code"] == 2 and "needs 64 CPU(s)" in refused["err"] and "Traceback" not in refused["err"]


@pytest.mark.parametrize(("address", "said"), [("local", "never starts one"), ("127.0.0.1:1", "Nothing answers")])
def test_no_cluster_is_started_or_waited_for(measure, address, said):
    with pytest.raises(ProfkitError, match=said):
        measure(":mlp", ray=address)


def test_unlike_nodes_are_never_in_one_set():
    kinds = {"a": ("EPYC", 0), "b": ("EPYC", 0), "c": ("Xeon", 0), "d": ("H100", 8)}
    offers = [Offer(id=name, name=name, cpus=8, gpus=gpus, kind=kind) for name, (kind, gpus) in kinds.items()]

    def sets(**axes):
        return ["".join(offer.name for offer in like) for like in choose(offers, [Study(axes=axes)])]

    assert sets() == ["d", "ab", "c"]
    assert sets(device=["cpu"]) == ["ab", "c", "d"]
    assert sets(device=["cuda"], ranks=[1, 8]) == ["d"]


def test_a_node_without_the_framework_is_not_chosen():
    has = {"a": "torch", "b": "torch", "c": "paddlepaddle"}
    offers = [Offer(id=x, name=x, cpus=8, gpus=0, kind=it, packages=frozenset([it])) for x, it in has.items()]
    assert choose(offers, [Study(axes={"framework": ["paddle"]})]) == [offers[2:]]


def test_a_round_that_costs_two_nodes_is_given_up(monkeypatch):
    from profiler_kit.measure.workers.cluster import pool

    def kill(site):
        raise SiteLost("was lost")

    monkeypatch.setattr(pool.ray, "kill", lambda actor: None)
    nodes = pool.Pool(Path(), [])
    nodes._sites = [SimpleNamespace(node=name, actor=None) for name in "abc"]
    nodes._free = list(nodes._sites)
    with pytest.raises(NoSiteLeft, match="may be the cause"):
        nodes.use(kill)
    assert nodes.use(lambda site: site.node) == "c"
