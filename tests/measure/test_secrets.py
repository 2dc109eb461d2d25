"""No secret in anything that a run stores or prints."""

import gzip
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import made_up
from support.program import MARK, PROFKIT, marked_processes, profkit, wait_for

import profiler_kit
from profiler_kit.core.edits import Edit, Edits, Patched, read_source
from profiler_kit.measure.commands import patching

TRAIN = """
import os, sys, time
print(sys.argv, dict(os.environ))
if "torch" in sys.argv:
    import torch
    net = torch.nn.Linear(2, 2)
def step():
    if "fail" in sys.argv:
        raise PermissionError(f"401 for {os.environ['HF_TOKEN']} and {sys.argv[2]}")
    net(torch.ones(2)).sum().backward() if "torch" in sys.argv else time.sleep(0.005)
print("ends in", *(each[-1] for each in (sys.argv[2], sys.argv[4], os.environ["API_KEY"])))
for _ in range(1000):
    step()
"""
GIVEN = ["--wandb-key", "hunter2a", "--password", "{p}", "+db=pg://me:hunter2b@db", '{"token": "hunter2c"}']


@pytest.fixture(autouse=True)
def script(monkeypatch):
    Path("train.py").write_text(TRAIN)
    monkeypatch.setenv("HF_TOKEN", "hunter2d")


def leaks():
    files = (path for path in Path().rglob("*") if path.is_file())
    read = {path: gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files}
    return [path for path, content in read.items() if b"hunter2" in content + bytes(path)]


@pytest.mark.slow
def test_a_run_with_mlflow_tensorboard_and_a_trace():
    options = ["--arg", "p=hunter2e", "--arg", "how=torch,fail", "--env", "API_KEY=hunter2f", "--tag", "auth=hunter2g"]
    options += ["--step-fn", "step", "--steps", "3", "--rounds", "1", "--peak-flops", "1T", "--peak-bandwidth", "1T"]
    done = profkit("run", *options, "train.py", *GIVEN, "{how}", "--max-token", "1024", cwd=".")
    good, failed = profiler_kit.load_run().results
    assert good.trace and good.mlflow_run_id and list(Path().rglob("events.out.*")), done.stderr
    assert "401 for *** and ***" in failed.message and good.config.args["argv"].endswith("--max-token 1024")
    assert (leaks(), "hunter2" in done.stdout + done.stderr) == ([], False)


def test_a_killed_run_leaves_none_and_resumes_with_each_configs_own(monkeypatch):
    options = ["--no-mlflow", "--arg", "p=hunter2e,hunter2E", "--env", "API_KEY=hunter2f", "--step-fn", "step"]
    command = [PROFKIT, "run", *options, "--steps", "100", "--rounds", "1", "train.py", *GIVEN]
    with subprocess.Popen(command, env=os.environ | {MARK: "secrets"}) as process:
        wait_for(lambda: any("ends in" in path.read_text() for path in Path().rglob("worker.log")))
        process.kill()
    wait_for(lambda: not marked_processes("secrets"))
    assert leaks() == []

    names = {"p_SECRET": "e", "API_KEY": "f"} | {f"PROFKIT_SECRET_{n}": it for n, it in enumerate("abc", 1)}
    for name, letter in (names | {"p_SECRET_2": "E"}).items():
        with pytest.raises(profiler_kit.ProfkitError, match=f"variable {name} "):
            profiler_kit.resume("latest")
        monkeypatch.setenv(name, f"hunter2{letter}")
    run = profiler_kit.resume("latest")
    assert [result.label for result in run.results] == ["train.py p=***", "train.py p=***2"]
    ends = [Path(run.folder, result.folder, "worker.log").read_text().splitlines()[-1] for result in run.results]
    assert (ends, leaks()) == (["ends in a e f", "ends in a E f"], [])


@pytest.mark.slow
def test_watch_stores_none_and_leaves_the_scripts_own_output_alone():
    Path("train.py").write_text(TRAIN.replace("range(1000)", "range(20)"))
    options = ["--no-mlflow", "--step-fn", "step", "--env", "API_KEY=hunter2f", "--output", "report.md"]
    done = profkit("watch", *options, "train.py", *GIVEN, cwd=".")
    assert "ends in a } f" in done.stdout and "hunter2d" in done.stdout and "hunter2" not in done.stderr
    assert (profiler_kit.load_run().script.arguments[:2], leaks()) == (["--wandb-key", "***"], [])


def test_a_profilers_notes_quote_none(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *GIVEN])
    with profiler_kit.Profiler(mlflow=False, trace=False, warmup=0, tag={"auth": "hunter2g"}) as profiler:
        profiler._loop.remark("401 for hunter2a and hunter2d")
        for _ in range(5):
            profiler.step()
    assert ("401 for *** and ***" in profiler.run.notes, leaks()) == (True, [])


def test_an_error_of_ours_quotes_none():
    done = profkit("run", "--env", "API_KEY=hunter2", "--steps", "hunter2", "train.py", cwd=".")
    assert (done.returncode, done.stderr) == (2, "error: --steps must be a number, not '***'.\n")


def test_the_stored_diff_hides_a_secret_that_the_patch_has_to_quote():
    Path("train.py").write_text('password = "hunter2hunter2"\nworkers = 0\n')
    file = str(Path("train.py").resolve())
    text, _, digest = read_source(file)
    run = made_up.run(made_up.result([1.0]))
    run.folder, run.patched = ".", Patched(result=0, settings=["workers"])
    edits = Edits(edits=[Edit(file, len(text) - 2, len(text) - 1, "2")], digests={file: digest})
    patching.publish(edits, SimpleNamespace(progress=SimpleNamespace(run=run)))
    assert "hunter2" in Path(run.patch).read_text()
    assert run.patched.diff[3:] == [' password = "***"', "-workers = 0", "+workers = 2"]
