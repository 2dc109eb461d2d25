import itertools
import time

import mlflow
import pytest
import torch
from support import loops
from support.loops import PHASES, Net, spend
from support.program import codes

import profiler_kit
from profiler_kit import Profiler, ProfkitError
from profiler_kit.measure.commands.watching.tally import MAX_STEPS
from profiler_kit.runtime import clock

QUIET = {"mlflow": False, "trace": False}


@pytest.fixture
def known_clock(monkeypatch):
    monkeypatch.setattr(clock, "perf_counter_ns", loops.clock)


def train(profiler, batches):
    model = Net()
    optimizer = loops.SGD(model.parameters(), lr=0.01)
    for batch in profiler.batches(batches):
        with profiler.phase("forward"), torch.autocast("cpu"):
            loss = model(batch)
        with profiler.phase("backward"):
            loss.backward()
        with profiler.phase("Update"):
            optimizer.step()
        for _ in profiler.batches(loops.loader(8)):
            with profiler.phase("validation"):
                spend(100)
        spend(loops.OTHER)
        profiler.step()


def test_marks_give_the_phases_and_the_loop_outlives_the_steps(known_clock):
    with Profiler("mine", steps=7, **QUIET) as profiler:
        train(profiler, loops.loader(120))
    (result,) = profiler_kit.load_run("mine").results
    assert (result.phase_ms, result.timed_steps, result.samples_per_step) == (PHASES, 7, 4)
    assert (result.config.precision, result.applied["optimizer"]) == ("bf16", "SGD")
    assert "input_bound" in profiler.summary()
    assert not hasattr(torch.autocast.__enter__, "__wrapped__")


def test_it_nests_under_the_users_run_and_leaves_that_active(tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/theirs.db")
    try:
        with mlflow.start_run(experiment_id=mlflow.create_experiment("theirs")) as outer:
            with Profiler(trace_after=1) as profiler:
                for _ in profiler.batches(range(12)):
                    with profiler.phase("forward"):
                        torch.ones(3).sum()
                    profiler.step(samples=3)
            assert mlflow.active_run().info.run_id == outer.info.run_id
            ours = mlflow.get_run(profiler.run.results[0].mlflow_run_id)
    finally:
        mlflow.set_tracking_uri(None)
    assert ours.data.tags["mlflow.parentRunId"] == outer.info.run_id
    assert ours.info.experiment_id == outer.info.experiment_id
    assert {"data_ms", "forward_ms", "samples_per_s"} <= ours.data.metrics.keys()
    assert profiler.run.results[0].analysis.steps == 3
    assert not (tmp_path / "mlflow.db").exists()


def test_a_loop_that_raises_keeps_its_error_and_its_figures():
    def failing():
        with Profiler(**QUIET) as profiler:
            for index in itertools.count():
                time.sleep(0.002 / (10 - index))
                profiler.step()

    with pytest.raises(ZeroDivisionError):
        failing()
    (result,) = profiler_kit.load_run().results
    assert (result.status, result.timed_steps, codes(result)[0]) == ("crashed", 4, "large_remainder")


def test_a_long_loop_keeps_exact_sums_and_a_fair_sample(known_clock):
    with Profiler(warmup=0, **QUIET) as profiler:
        for index in range(40_001):
            spend(1 if index <= 20_000 else 3)
            profiler.step()
    (result,) = profiler.run.results
    kept = [ms for block in result.trials[0].blocks for ms in block.step_ms()]
    assert (result.timed_steps, result.step_ms.mean) == (40_000, 2)
    assert MAX_STEPS / 2 < len(kept) <= MAX_STEPS and 0.25 < kept.count(1) / len(kept) < 0.75


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ProfkitError, match="with Profiler"):
        Profiler(**QUIET).step()
    with pytest.raises(ProfkitError, match="at least 1"):
        Profiler(steps=0)
    with Profiler(**QUIET) as profiler, pytest.raises(ProfkitError, match="Did you mean forward"):
        profiler.phase("foward").__enter__()
    assert profiler.run is None and "Call step()" in profiler.summary()
    assert not list(tmp_path.iterdir())
