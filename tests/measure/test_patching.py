"""The patched copy is what is tried, and the user's files stay as they are."""

import subprocess
from pathlib import Path

import pytest

import profiler_kit
from profiler_kit.core.result import Best
from profiler_kit.measure.commands import patching
from profiler_kit.reports import terminal
from profiler_kit.reports.recommendation import how_to_apply

TRAIN = """\
import argparse, torch, loop
parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int)
args = parser.parse_args()
model = torch.nn.Linear(2, 1)
password = "hunter2hunter2"
torch.manual_seed(0)
torch.set_num_threads(1)
optimizer = torch.optim.SGD(model.parameters(), RATE)
loop.train(model, optimizer, torch.utils.data.DataLoader(torch.randn(400, 2), num_workers=args.workers))
"""
LOOP = """\
import torch
def train(model, optimizer, loader):
    torch.autograd.set_detect_anomaly(True)
    for x in loader:
        model(x).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def run_as_best(monkeypatch):
    """One config stands for the best, which would else take ten starts."""
    offer = patching.offer_best

    def offer_the_first(groups, on):
        on.progress.run.best = [Best(baseline=1, best=0)]
        offer(groups, on)
        on.progress.run.best = []

    def run(rate, **settings):
        Path("train.py").write_text(TRAIN.replace("RATE", rate))
        Path("loop.py").write_text(LOOP)
        quick = {"steps": 2, "trace": False, "mlflow": False, "peak_flops": "1e12", "peak_bandwidth": "1e11"}
        return profiler_kit.run(script="train.py", arguments="--workers 0", optimizer="fused", **quick, **settings)

    monkeypatch.setattr(patching, "offer_best", offer_the_first)
    return run


def test_the_patch_applies_and_the_command_has_what_is_no_edit(run_as_best):
    run = run_as_best("0.01", anomaly_detection="off", workers=1, threads=1)
    (result,) = run.results
    assert profiler_kit.load_run().patch == run.patch == f"{run.folder}/tune.patch", run.notes
    assert (Path("train.py").read_text(), Path("loop.py").read_text()) == (TRAIN.replace("RATE", "0.01"), LOOP)
    assert not [path for path in Path(run.folder).rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert run.patched.diff == Path(run.patch).read_text().splitlines()
    said = terminal.render(how_to_apply(run, result.config, result.config, result.recipe, "", 0), width=200)
    apply, train = (line.strip() for line in said.strip().splitlines()[-2:])
    assert train == "env OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 python train.py --workers 1"
    subprocess.run(apply, shell=True, check=True)
    assert Path("train.py").read_text() == TRAIN.replace("RATE", "0.01, fused=True")
    assert Path("loop.py").read_text() == LOOP.replace("    torch.autograd.set_detect_anomaly(True)\n", "")


@pytest.mark.slow
def test_a_patched_copy_that_trains_something_else_is_not_offered(run_as_best):
    run = run_as_best("1 if open(__file__).read().count('fused') > 1 else 0.01")
    assert (run.patch, run.patched, list(Path(run.folder).glob("*.patch"))) == (None, None, [])
    assert run.notes[-1].startswith("There is no patch, because the patched copy trains something else.")
