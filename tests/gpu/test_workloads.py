"""Workloads on a card, against known answers."""

import json

import pytest
from support.program import GPU_TOYS, codes

import profiler_kit
from profiler_kit.measure.schedule import batch_search

PHASES = "profiler_kit_models.known:phases"


def test_where_the_host_runs_ahead_the_phases_are_the_cards(measure):
    (result,) = measure(PHASES, arg={"ms": [[60, 90, 30]]}, steps=6, trace=True).results
    assert result.phase_ms == pytest.approx({"forward": 60, "backward": 90, "update": 30}, rel=0.1)
    assert result.analysis.phase_device_ms["backward"] == pytest.approx(90, rel=0.1)
    assert sum(result.host_phase_ms.values()) < 60


@pytest.mark.parametrize(("load_ms", "card_ms", "waits_ms"), [(250, 100, 150), (80, 200, 0)])
def test_a_loader_costs_only_what_the_card_cannot_hide(measure, load_ms, card_ms, waits_ms):
    (result,) = measure(f"{GPU_TOYS}:loading", arg={"load_ms": load_ms, "card_ms": card_ms}, steps=5).results
    assert result.phase_ms["forward"] == pytest.approx(card_ms, rel=0.1)
    assert result.phase_ms["data"] == pytest.approx(waits_ms, abs=30)
    assert ("input_bound" in codes(result)) == bool(waits_ms)


def test_a_slow_copy_has_its_own_figure_and_its_own_advice(measure):
    (result,) = measure(f"{GPU_TOYS}:copying", arg={"copy_ms": 100, "card_ms": 100}, steps=4).results
    # A real bus's pace depends on the size, and on where the pages lie.
    assert result.phase_parts_ms["data"]["copy to the device"] == pytest.approx(100, rel=0.6)
    assert result.phase_ms["forward"] == pytest.approx(100, rel=0.1)
    advice = result.findings[codes(result).index("input_bound")].message
    assert "pin_memory" in advice and "workers" not in advice


def test_a_fifth_more_work_is_slower_and_none_is_the_same(measure):
    # With a longer time, each config would also run alone for 5 s, for its power.
    run = measure(PHASES, arg={"percent": [100, 100, 120]}, rounds=5, tolerance="5%", time=1)
    same, more = (result.comparison for result in run.results[1:])
    assert (same.verdict, more.verdict) == ("same", "slower")
    assert more.speedup == pytest.approx(1 / 1.2, rel=0.04)
    # Each round follows the death of the last one's trials.
    assert not [result for result in run.results if "gpu_shared" in codes(result)]


def test_tune_keeps_workers_where_the_loader_sets_the_pace(shared_launcher, one_setting):
    arg = {"load_ms": 120, "card_ms": 60}
    run = profiler_kit.tune(f"{GPU_TOYS}:loading", arg=arg, workers="0,4", time=15, numerics=False, **one_setting)
    _, winner = run.results
    assert (winner.config.workers, winner.comparison.verdict) == (4, "faster")
    assert winner.comparison.speedup == pytest.approx(2, rel=0.15)


def test_only_the_config_that_does_not_fit_is_out_of_memory(measure, card_bytes):
    arg = {"megabytes_per_sample": int(0.3 * card_bytes / 1e6)}
    small, half, too_large = measure(f"{GPU_TOYS}:hungry", arg=arg, batch_size="1,2,4").results
    assert (small.status, half.status, too_large.status) == ("ok", "ok", "out_of_memory")
    assert half.peak_memory_bytes - small.peak_memory_bytes == pytest.approx(0.3 * card_bytes, rel=0.01)
    assert "back_to_back" in codes(half) and "--batch-size" in too_large.message


def test_tune_on_a_full_card_never_starts_a_trial_beside_another(shared_launcher, one_setting, card_bytes, starts):
    arg, given = {"megabytes_per_sample": int(0.6 * card_bytes / 1e6)}, one_setting | {"precision": "fp32,tf32"}
    run = profiler_kit.tune(f"{GPU_TOYS}:hungry", arg=arg, batch_size=1, time=1, **given)
    assert run.search[0].rounds and run.results[0].status == "ok"
    assert set(starts) == {0}


def test_the_largest_batch_is_found(measure):
    limit = f"{1100 / batch_search.MARGIN}MB"
    arg = {"megabytes_per_sample": 200}
    (result,) = measure(f"{GPU_TOYS}:hungry", arg=arg, batch_size="max", memory_limit=limit).results
    assert (result.status, result.config.batch_size) == ("ok", 5)


def test_the_peak_under_cuda_graphs_has_the_activations(measure):
    (result,) = measure(f"{GPU_TOYS}:activations", batch_size=32768, compile="reduce-overhead", warmup=4).results
    assert (result.status, result.applied["cuda_graphs_skipped"]) == ("ok", 0), result.traceback
    assert "setting_had_no_effect" not in codes(result)
    assert 7 * 32768 * 64 * 4 < result.peak_memory_bytes <= result.peak_reserved_bytes


def test_a_built_in_model_runs_in_channels_last(cli):
    small = ["--batch-size", "2", "--input-shape", "3,32,32", "--arg", "width=8", "--steps", "3", "--warmup", "1"]
    peaks = ["--peak-flops", "1e15", "--peak-bandwidth", "1e12"]
    done = cli("run", "--model", "unet", "--channels-last", *small, *peaks, "--no-mlflow", "--format", "json")
    assert done.code == 0, done.err
    (result,) = json.loads(done.out)["results"]
    assert (result["config"]["device"], set(result["applied"]["layouts"])) == ("cuda", {"channels_last"})
    assert 2 * 4 * result["parameters"] < result["peak_memory_bytes"] <= result["peak_reserved_bytes"]


def test_half_precision_runs_soundly(measure):
    plain, half = measure(":mlp", precision="fp32,fp16", warmup=3).results
    assert (plain.status, half.status, half.numerics.ok) == ("ok", "ok", True)
    assert (list(half.applied["dtypes"]), half.applied["loss_scaling"]) == (["float16"], True)
