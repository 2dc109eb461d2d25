"""The simulated card behaves as a real one does. On a real card, these tests check that claim."""

import subprocess
import sys

from support.program import ROOT, SCRIPTS


def test_ordinary_cuda_code_runs_and_waits_where_it_should():
    done = subprocess.run([sys.executable, SCRIPTS / "gpu_basics.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_card_reaches_a_python_below_a_shell_and_keeps_the_users_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    (tmp_path / "ask.py").write_text("import pynvml; print(pynvml.nvmlDeviceGetName(0)); raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [ROOT / "scripts/simulated-gpu", "sh", "-c", f"{sys.executable} ask.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-2:]) == (3, ["mine", "Simulated GPU"]), done.stderr
