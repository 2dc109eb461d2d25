"""Real training on a card, under `watch`."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.program import SCRIPTS

import profiler_kit

STEPS, CARD_MS = 150, 30
QUIET = {"mlflow": False, "peak_flops": "1e15", "peak_bandwidth": "1e12"}
MARKED = """
import torch, profiler_kit
from profiler_kit_models.known import occupy

occupy(1, device := torch.device("cuda"))
with profiler_kit.Profiler(mlflow=False, trace=False) as profiler:
    for index in range(16):
        for phase, ms in (("forward", 40), ("backward", 60), ("validation", 500 * (index == 9))):
            with profiler.phase(phase):
                occupy(ms, device)
        profiler.step(samples=7)
"""


@pytest.mark.parametrize("detaches", [True, False])
def test_a_long_training_keeps_its_pace_and_is_timed_to_its_end(detaches, monkeypatch):
    if not detaches:  # As torch sets it where it knows that detaching crashes.
        monkeypatch.setenv("TEARDOWN_CUPTI", "0")
    run = profiler_kit.watch(SCRIPTS / "gpu_train.py", f"--card-ms {CARD_MS} --steps {STEPS} --pace pace", **QUIET)
    (result,) = run.results
    assert float(Path("pace").read_text()) == pytest.approx(CARD_MS, rel=0.08)
    assert result.timed_steps >= STEPS - 15 and result.step_ms.median == pytest.approx(CARD_MS, rel=0.08)
    assert bool(result.analysis and result.analysis.gpu.kernel_count) == detaches
    assert any("--trace-after" in note for note in run.notes) != detaches


def test_under_a_cuda_graph_a_trace_is_taken_when_asked_for_and_each_later_replay_is_timed():
    arguments = f"cuda --steps 40 --device-ms {CARD_MS} --graph-megabytes 100"
    run = profiler_kit.watch("profiler_kit_models.known_script", arguments, module=True, trace_after=20, **QUIET)
    (result,) = run.results
    assert result.analysis and result.timed_steps >= 28 and result.peak_memory_bytes >= 10**8
    assert result.step_ms.median == pytest.approx(CARD_MS, rel=0.1)
    assert any("stays attached" in note for note in run.notes)


def test_marks_of_the_users_own_get_the_cards_times_and_the_drivers_readings():
    Path("marked.py").write_text(MARKED)
    subprocess.run([sys.executable, "marked.py"], check=True)
    (result,) = profiler_kit.load_run().results
    assert (result.phase_ms["forward"], result.phase_ms["backward"]) == pytest.approx((40, 60), rel=0.1)
    assert result.step_ms.mean == pytest.approx(100, rel=0.1) and result.gpu.power_w > 0
    assert result.host_phase_ms["backward"] < 30
