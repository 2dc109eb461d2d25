"""The training goes on when profkit's own process, disk or hooks fail."""

import os
import subprocess
from pathlib import Path

import pytest
from support.program import PROFKIT, SCRIPTS, profkit

import profiler_kit
from profiler_kit.measure.commands.watching.session import Session

LOOP = """import time
def step():
    time.sleep(0.002)
for _ in range({}):
    step()
print("trained")
"""


def test_a_fault_while_collecting_leaves_the_script_alone_even_with_a_timeout(monkeypatch, capfd):
    monkeypatch.setattr(Session, "_save", lambda self, save=Session._save: save(self) if self.has_stopped else 1 / 0)
    Path("train.py").write_text(LOOP.format(1200))
    run = profiler_kit.watch("train.py", step_fn="step", timeout=1, mlflow=False, trace=False)
    assert (run.script.exit_code, capfd.readouterr().out) == (0, "trained\n")
    assert "profkit stopped measuring: ZeroDivisionError" in run.notes[0]


def test_with_no_room_on_any_disk_it_trains_and_prints_the_report():
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *unshare], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    Path("full").mkdir()
    Path("train.py").write_text(LOOP.format(30))
    fill = 'mount -t tmpfs -o size=4k,nr_inodes=1 none full && exec "$@"'
    command = [PROFKIT, "watch", "--no-mlflow", "--runs-dir", "full/runs", "--step-fn", "step", "train.py"]
    env = os.environ | {"TMPDIR": os.path.abspath("full")}
    done = subprocess.run([*unshare, "sh", "-c", fill, "sh", *command], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (4, "trained\n"), done.stderr
    assert "Step time" in done.stderr and "could not be saved" in done.stderr


@pytest.mark.slow
def test_where_a_hook_cannot_be_installed_no_setting_is_applied():
    # As if torch had dropped a name that the last of our hooks needs.
    plain = (SCRIPTS / "plain.py").read_text()
    Path("train.py").write_text(f"{plain}\nprint(batches.num_workers, optimizer.defaults['fused'], loss.dtype)")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import wrapt\nwrapt.register_post_import_hook(lambda torch: delattr(torch.cuda, 'CUDAGraph'), 'torch')"
    )
    settings = ["--workers", "1", "--optimizer", "fused", "--precision", "fp16"]
    done = profkit("watch", "--no-mlflow", *settings, "train.py", cwd=".", PYTHONPATH="site")
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("0 None torch.float32\n") and "as it is written, without --precision" in done.stderr
    assert "The settings could not be checked" in done.stderr  # A trial cannot start without the hooks either.
