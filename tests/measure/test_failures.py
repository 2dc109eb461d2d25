"""Whatever goes wrong in a worker costs one row."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.program import PROFKIT, ROOT, TOYS, codes, still_running, wait_for

from profiler_kit import load_run

FAULTS = {
    "raise": ("error", "ValueError: my own bug"),
    "none": ("ok", ""),
    "abort": ("crashed", "SIGSEGV"),
    "exit": ("crashed", "code 7"),
    "hang": ("timeout", "--timeout"),
    "memory": ("out_of_memory", "smaller --batch-size"),
    "nan": ("error", "not finite"),
    "detach": ("error", "Nothing would be trained"),
    "frozen": ("error", "Nothing would be trained"),
}


def test_each_fault_is_a_row_and_the_rest_go_on(measure):
    run = measure(":faulty", arg={"fault": list(FAULTS)}, timeout=5)
    for result, (status, said) in zip(run.results, FAULTS.values(), strict=True):
        assert (result.status, said in (result.message or "")) == (status, True), result.message
        assert (result.step_ms is None) == (status != "ok")
    traceback = run.results[0].traceback
    assert "toys.py" in traceback and str(ROOT / "profiler_kit") not in traceback


def test_a_batch_of_one_fails_rather_than_switch_to_eval(measure):
    one, two = measure(":batch_norm_1d", batch_size="1,2").results
    assert (one.status, "more than 1 value per channel" in one.message, two.status) == ("error", True, "ok")


def test_a_scaler_that_skips_every_update_gives_no_time(measure):
    (result,) = measure(":convnet", precision="fp16", arg={"loss_scale": 1e30}).results
    assert (result.step_ms, result.skipped_updates, codes(result)) == (None, 3, ["updates_skipped"])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (":convnet", {"compile": "xla"}),
        (":convnet", {"compile": "on", "memory_format": "mkldnn"}),
        ("squeezenet1_0", {"memory_format": "mkldnn", "input_shape": "3,32,32"}),
    ],
)
def test_what_cannot_work_is_unsupported(measure, model, options):
    (result,) = measure(model, **options).results
    assert (result.status, result.traceback) == ("unsupported", None)


def test_a_secret_reaches_the_worker_and_no_file(measure):
    run = measure(":faulty", arg="fault=raise", env="API_TOKEN=hunter2")
    assert run.results[0].message == "ValueError: my own bug ***"
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_ended_run_keeps_its_figures_and_leaves_no_process(ending, code):
    command = [PROFKIT, "run", "-m", f"{TOYS}:mlp", "-b", "2,4", "--rounds", "500", "--steps", "50"]
    command += ["--no-trace", "--no-mlflow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as parent:
        try:
            wait_for(lambda: any(b'"round":1' in path.read_bytes() for path in Path().glob("*/*/run.json")))
            family = psutil.Process(parent.pid).children(recursive=True)
            scratch = Path(family[0].environ()["PROFKIT_SCRATCH"])
        finally:
            os.killpg(parent.pid, ending)
        out, err = parent.communicate(timeout=60)
    assert (parent.returncode, b"Traceback" in err, b"interrupted" in out) == (code, False, code == 130)
    assert family and wait_for(lambda: not still_running(family), seconds=20)
    assert not scratch.exists()
    run = load_run()
    assert run.interrupted
    assert [(result.status, result.step_ms.median > 0) for result in run.results] == [("interrupted", True)] * 2
