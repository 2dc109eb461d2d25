"""The patched copy is what is tried, and the user's files stay as they are."""

import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import profiler_kit
from profiler_kit.core.edits import Edit, Edits
from profiler_kit.core.result import Best
from profiler_kit.measure.commands import patching
from profiler_kit.measure.schedule import script_turns
from profiler_kit.measure.schedule.jobs import Job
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
    assert "start it with" not in said and "+ " in said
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


def test_a_baseline_that_the_sandbox_slows_does_not_take_the_supervisor_from_the_patched_copy(monkeypatch):
    monkeypatch.setattr(script_turns.samples, "add_sandbox_time", lambda *_: None)
    baseline, copy = (
        SimpleNamespace(source=SimpleNamespace(edits=edits), supervises_reads=True, measurement=None)
        for edits in (None, Edits(edits=[Edit("train.py", 0, 1, "")]))
    )
    slowed = SimpleNamespace(job=baseline, sandbox_s=9.0, wall_s=10.0, steps=5, needs_reads_supervised=False)
    script_turns.ScriptTurns._keep_out_the_sandbox(SimpleNamespace(_group=[baseline, copy]), [slowed])
    assert baseline.supervises_reads and copy.supervises_reads


COLLECTING = """\
import gc, time, torch
gc.freeze()
gc.callbacks.append(lambda phase, info: time.sleep(0.02 * (info["generation"] == 2)))
model = torch.nn.Linear(2, 1)
for _ in range(10_000):
    model(torch.ones(2)).sum().backward()
    with torch.no_grad():  # An optimizer would import the compiler, which slows each start.
        model.weight -= 0.01 * model.weight.grad
    time.sleep(0.002)
    gc.collect()
"""


@pytest.fixture
def tune(shared_launcher):
    """A search over the one setting that the script needs."""

    def tune(source):
        Path("train.py").write_text(source)
        held = dict.fromkeys(("precision", "memory_format", "compile", "optimizer", "gc_freeze"), "as-is")
        quick = {"steps": 3, "time": 8, "trace": False, "mlflow": False, "peak_flops": "1e12", "peak_bandwidth": "1e11"}
        return profiler_kit.tune(script="train.py", threads=1, allocator="default", numerics=False, **held, **quick)

    return tune


@pytest.fixture
def starts(monkeypatch):
    """For each trial of the fresh rounds' winner, whether it is of the patched copy. The third is interrupted."""
    found, start = [], Job.start

    def noting(job, *arguments):
        if job.index == 1:
            found.append(job.source.edits is not None)
            if len(found) == 3:
                raise KeyboardInterrupt
        return start(job, *arguments)

    monkeypatch.setattr(Job, "start", noting)
    return found


@pytest.mark.slow
def test_the_fresh_rounds_time_the_patched_copy_also_after_an_interruption(tune, starts):
    with suppress(KeyboardInterrupt):
        tune(COLLECTING)
    cut = profiler_kit.load_run()
    assert (cut.interrupted, cut.patch, starts) == (True, None, [True] * 3)
    run = profiler_kit.resume(cut.id)
    assert starts[3:].count(False) <= 1 and starts[4:] == [True] * len(starts[4:])  # One start finds the edits again.
    assert run.results[1].comparison.verdict == "faster" and run.patched.settings == ["gc_collect"]
    subprocess.run(["git", "apply", run.patch], check=True)
    assert Path("train.py").read_text() == COLLECTING.replace("    gc.collect()\n", "")


@pytest.mark.slow
def test_where_the_patched_copy_fails_the_setting_is_proven_from_outside(tune):
    run = tune(COLLECTING.replace("gc.freeze()", "gc.freeze()\nassert open(__file__).read().count('gc.collect') == 2"))
    assert (run.patch, run.patched, run.results[1].comparison.verdict) == (None, None, "faster")
    assert any(note.startswith("There is no patch, because the patched copy failed.") for note in run.notes)
