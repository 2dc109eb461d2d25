"""What the parent does about a card that is shared, exclusive, unusable or too small. The workers are real."""

from pathlib import Path

import pytest
from support.program import TOYS, codes

from profiler_kit.core import nvml
from profiler_kit.tracking import series

LIMITED = """
import os, torch
from profiler_kit import Workload

def build(batch_size, most=99, error="CUDA out of memory", only_in_fp32=False):
    def loss(model, batch):
        if len(batch) > most and not (only_in_fp32 and torch.is_autocast_enabled("cpu")):
            raise RuntimeError(error)
        return model(batch * float(os.environ.get("SCALE", 1))).square().mean()

    width = int(os.environ.get("WIDTH", 32))
    return Workload(model=torch.nn.Linear(width, 32), batch=torch.randn(batch_size, width), loss=loss)
"""


@pytest.fixture
def limited():
    Path("limited.py").write_text(LIMITED)
    return f"{Path('limited.py').absolute()}:build"


def test_a_card_that_admits_one_process_is_used_back_to_back_and_its_other_user_is_named(measure, monkeypatch):
    monkeypatch.setattr(nvml, "state_of", lambda *_: nvml.CardState("A card", 30 * 10**9, exclusive=True))
    first, second = measure(":mlp", batch_size="2,4").results
    assert (second.status, second.trials[0].took_turns, "back_to_back" in codes(second)) == ("ok", False, True)
    assert "30.0 GB" in first.findings[codes(first).index("gpu_shared")].message


def test_a_card_that_the_framework_cannot_use_is_named(cli, monkeypatch):
    monkeypatch.setattr(nvml, "card_states", lambda: {"gpu-a": nvml.CardState("NVIDIA L4")})
    done = cli("run", "-m", f"{TOYS}:mlp", "--dry-run")
    assert ("NVIDIA L4" in done.err) == ("on cpu" in done.out)
    assert "NVIDIA L4" not in cli("run", "-m", f"{TOYS}:mlp", "--device", "cpu", "--dry-run").err


def test_the_drivers_readings_between_turns_are_in_no_series(measure):
    from profiler_kit.core.measurement import GpuSample

    result = measure(":mlp", batch_size="2,4").results[0]
    for block in result.trials[0].blocks:
        block.gpu = GpuSample(power_w=100)
    assert not [point for point in series.system(result, 2) if "gpu" in point.name]
    result.trials[0].took_turns = False
    assert [point for point in series.system(result, 2) if "gpu" in point.name]


def test_the_largest_batch_survives_a_kernels_own_limit(measure, limited):
    arg = {"most": 20, "error": "too many blocks"}
    (result,) = measure(limited, batch_size="max", memory_limit="8GB", arg=arg).results
    assert (result.status, result.config.batch_size) == ("ok", 20)


def test_where_fp32_does_not_fit_the_check_takes_a_smaller_batch(measure, limited):
    run = measure(limited, batch_size=16, precision="bf16,bf16", arg={"most": 5, "only_in_fp32": True})
    assert run.results[1].numerics.ok and "batch of 4" in run.results[1].numerics.message


@pytest.mark.parametrize(("env", "ok"), [("SCALE=1,2", False), ("SCALE=1,1.0", True), ("WIDTH=32,8", None)])
def test_an_environment_that_changes_the_results_is_caught(measure, limited, env, ok):
    first, second = measure(limited, env=env).results
    assert (first.numerics, second.numerics and second.numerics.ok) == (None, ok)


def test_a_named_optimizer_of_the_workloads_own_class_keeps_its_learning_rate(measure):
    tiny = {"depth": 1, "width": 16, "heads": 2, "seq_len": 8, "vocab": 32}
    results = measure("gpt", optimizer="adamw-fused,sgd", arg=tiny).results
    assert [result.recipe[0].partition("(), ")[2] for result in results] == ["lr=0.0003, fused=True)", "lr=0.01)"]


def test_a_fault_in_the_analysis_costs_no_timing(measure, monkeypatch):
    monkeypatch.setattr("profiler_kit.analysis.trace_files.explained", lambda *_: 1 / 0)
    (result,) = measure(":mlp", trace=True).results
    assert result.step_ms and "ZeroDivisionError" in result.findings[codes(result).index("not_inspected")].message


def test_the_config_that_is_left_alone_gets_the_whole_time(measure, limited):
    left, failed = measure(limited, batch_size="2,200", steps=None, rounds=None, time=1).results
    assert failed.status == "out_of_memory" and sum(block.wall_s for x in left.trials for block in x.blocks) > 0.5
