"""`--against` and `--fail-slower`, in a real repository."""

import json
import subprocess
from pathlib import Path

import pytest

MODEL = """
import time, torch
from profiler_kit import Workload
from speed import PAUSE_S

def build(batch_size):
    model = torch.nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: time.sleep(PAUSE_S))
    return Workload(model=model, batch=torch.randn(batch_size, 2))
"""
GATE = [
    "run",
    "-m",
    "net.py:build",
    "--fail-slower",
    "5%",
    "--steps",
    "3",
    "--warmup",
    "1",
    "--no-mlflow",
    "--no-trace",
]


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def repository():
    Path("net.py").write_text(MODEL)
    Path("speed.py").write_text("PAUSE_S = 0.015")
    Path(".gitignore").write_text("profkit-runs")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")


@pytest.mark.parametrize(
    ("change", "code", "verdict"),
    [("PAUSE_S = 0.05", 3, "slower"), ("PAUSE_S = 0.002", 0, "faster"), ("PAUSE_S = 1 / 0", 1, None)],
)
def test_the_working_tree_against_a_commit(cli, change, code, verdict):
    Path("speed.py").write_text(change)
    before = git("status", "--porcelain"), git("stash", "list"), git("worktree", "list")
    done = cli(*GATE, "--against", "HEAD", "--format", "json")
    old, new = json.loads(done.out)["results"]
    assert (done.code, (new["comparison"] or {}).get("verdict")) == (code, verdict)
    assert (old["status"], old["code"]["git_commit"]) == ("ok", git("rev-parse", "HEAD").strip())
    assert (git("status", "--porcelain"), git("stash", "list"), git("worktree", "list")) == before
    assert Path("speed.py").read_text() == change


def test_an_unsupported_candidate_is_no_pass(cli):
    assert cli(*GATE, "--compile", "off,xla").code == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--against", "nowhere"], "no commit 'nowhere'"),
        (["--against=--output=x"], "no commit"),
        ([], "something to compare with"),
        (["--against", "HEAD", "--rounds", "2"], "--rounds 5"),
    ],
)
def test_a_gate_that_could_not_judge_is_refused(cli, arguments, said):
    done = cli(*GATE, *arguments)
    assert (done.code, said in done.err) == (2, True), done.err
