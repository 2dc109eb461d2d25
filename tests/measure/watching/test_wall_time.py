import json
import time
from pathlib import Path

import pytest
from msgspec import structs
from support.program import SCRIPTS

import profiler_kit
from profiler_kit.reports import data, runs, terminal


def test_the_account_agrees_with_the_scripts_own_meters():
    started = time.perf_counter()
    run = profiler_kit.watch(SCRIPTS / "whole_run.py", steps=60, trace=False, mlflow=False, peak_flops="1T")
    elapsed, own, (result,) = time.perf_counter() - started, json.loads(Path("own.json").read_text()), run.results
    wall = result.wall_s
    assert sum(structs.astuple(wall)[1:]) == pytest.approx(wall.total) and wall.total < elapsed
    assert wall.startup == pytest.approx(own["began_at"] - started, abs=0.1 * wall.total)
    assert wall.steps == pytest.approx(own["steps"], abs=0.02 * wall.total + wall.profiling)
    assert wall.validation == pytest.approx(own["validation"], rel=0.2)
    assert wall.checkpoints == pytest.approx(own["checkpoints"], rel=0.2)

    forecast, epoch_s = result.forecast, (own["steps"] + own["validation"] + own["checkpoints"]) / 3.3
    assert (forecast.epoch_steps, forecast.length.steps, forecast.length.at_most) == (20, 20_000, False)
    assert forecast.epoch_s == pytest.approx(epoch_s, rel=0.3)
    assert forecast.training_s == pytest.approx(1000 * forecast.epoch_s, rel=0.2)
    said = " ".join(terminal.render(runs.describe(run), 80).split())
    assert "Whole run" in said and "for an epoch of 20 steps" in said and "for 20,000 steps (whole_run.py:" in said
    assert data.tracked_metrics(run, result)["wall_s_validation"] == wall.validation
    assert 'data-paint="checkpoints" title' in Path(run.folder, "report.html").read_text()


def test_a_profiler_accounts_for_its_with_block():
    with profiler_kit.Profiler(mlflow=False, trace=False) as profiler:
        for _ in range(8):
            with profiler.phase("forward"):
                time.sleep(0.01)
            profiler.step()
        with profiler.phase("validation"):
            time.sleep(0.1)
            with profiler.phase("checkpoints"):
                time.sleep(0.2)
    wall = profiler.run.results[0].wall_s
    assert wall.steps >= 0.06 and wall.validation >= 0.1 and wall.checkpoints >= 0.2
    assert sum(structs.astuple(wall)[1:]) == pytest.approx(wall.total)
