"""Pinned memory and the attention kernel: applied from outside, and then as a patch that runs without profkit."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import SCRIPTS, codes

from profiler_kit.core.edits import new_files
from profiler_kit.measure.schedule.jobs import Job


@pytest.fixture
def given(measure, allow_writes, monkeypatch):
    """Runs a script with a setting. Gives its result, and the source with the setting's edits."""
    jobs, make = [], Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, *args, **kwargs: jobs.append(job) or make(job, *args, **kwargs))

    def run(name, *arguments, **settings):
        script = Path(shutil.copy(SCRIPTS / name, ".")).resolve()
        options = {"steps": 2, "warmup": None, "allow_writes": allow_writes, "arguments": list(arguments)}
        *_, result = measure(script=script, **options | settings).results
        assert result.status == "ok", result.message
        edits = next(job.started.edits for job in jobs if job.started and job.started.edits)
        return result, new_files(edits).get(str(script), b"").decode()

    return run


def bare(source, *arguments):
    Path("bare.py").write_text(source)
    done = subprocess.run([sys.executable, "bare.py", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr
    return done.stdout


def test_only_the_copies_that_are_safe_stop_waiting(given):
    result, patched = given("gpu_copies.py", "plain", pin_memory="as-is,on")
    assert result.numerics.ok and "setting_had_no_effect" not in codes(result), result.numerics.message
    assert result.facts.loader.pin_memory and result.facts.mistakes.copies_to_gpu.blocking == 1  # The buffer's.
    assert {each.place.line for each in result.facts.mistakes.gpu_waits} <= {30, 35}  # None is profkit's own.
    source = (SCRIPTS / "gpu_copies.py").read_text()
    assert patched == (
        source.replace("batch_size=4", "batch_size=4, pin_memory=True")
        .replace("inputs.to(device", "inputs.to(device, non_blocking=True")
        .replace("double().cuda(", "double().cuda(non_blocking=True")
    )
    assert bare(patched, "plain") == bare(source, "plain")


def test_a_batch_that_the_script_overwrites_is_not_pinned(given):
    result, patched = given("gpu_copies.py", "overwrites", pin_memory="on")
    assert (patched, result.facts.no_effect) == ("", ["pin_memory"])
    assert any("changes a batch on the host after its copy at gpu_copies.py:26" in x.message for x in result.findings)


@pytest.mark.parametrize(
    "kernel", ["math", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cudnn", "flash", "efficient"))]
)
def test_attention_runs_with_the_kernel_and_so_does_the_patched_script(given, kernel):
    is_checked = kernel != "math"  # The check takes three more starts.
    result, patched = given("gpu_attention.py", attention=["as-is"] * is_checked + [kernel])
    assert result.facts.operators.attention_kernels == {kernel: 1} and not result.facts.no_effect
    assert not is_checked or result.numerics.ok, result.numerics.message
    node = bare(patched).lower()
    assert "attention" not in node if kernel == "math" else kernel in node


def test_a_kernel_that_cannot_take_the_inputs_is_reported_and_breaks_nothing(measure):
    (result,) = measure("gpt", arg={"depth": 1, "width": 64}, batch_size=1, attention="cudnn").results
    assert result.status == "ok" and "setting_had_no_effect" in codes(result), result.message
    assert "cudnn" not in result.facts.operators.attention_kernels
    assert bare("\n".join(["import torch", *result.recipe, "print(torch._C._get_sdp_priority_order()[0])"])) == "3\n"
