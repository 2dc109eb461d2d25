"""Predictions against measurements, and the peak that MFU is held against, in real workers."""

import json

import pytest
from support.program import TOYS, codes

import profiler_kit
from profiler_kit.measure.schedule import peaks

BLOCKS = f"{TOYS}:blocks"
EXACT = ("parameters_bytes", "gradients_bytes", "optimizer_bytes")


def test_a_prediction_is_what_is_then_measured(measure):
    axes = {"batch_size": 64, "precision": "fp32,bf16", "checkpointing": "off,on"}
    run, predicted = measure(":blocks", **axes), profiler_kit.memory(BLOCKS, device="cpu", **axes)
    assert [each.config for each in predicted.results] == [each.config for each in run.results]
    for ours, result in zip(predicted.results, run.results, strict=True):
        found, truth = ours.tensor_memory, result.tensor_memory
        assert (found.predicted, truth.predicted) == (True, False)
        assert [getattr(found, name) for name in EXACT] == [getattr(truth, name) for name in EXACT]
        assert found.peak_bytes == pytest.approx(truth.peak_bytes, rel=0.02)
        assert result.config.is_reference or result.numerics.ok


def test_a_model_far_beyond_this_machine_and_card_gets_its_largest_batch_and_the_ways_to_fit_more(cli):
    options = [
        "memory",
        "-m",
        BLOCKS,
        "--arg",
        "width=16384",
        "--arg",
        "rows=512",
        "--device",
        "cuda",
        "--format",
        "json",
    ]
    done = cli(*options, "--fit", "200GB")
    assert done.code == 0, done
    (result,) = json.loads(done.out)["results"]
    assert result["tensor_memory"]["parameters_bytes"] == 4 * 4 * (8 * 16384**2 + 5 * 16384)
    size = result["largest_batch"]
    safe = result["safe_batch"]
    sizes = f"{safe},{safe + 1},{size},{size + 1}"
    with_spare, without, fits, too_large = json.loads(cli(*options, "-b", sizes).out)["results"]
    assert with_spare["tensor_memory"]["peak_bytes"] <= 180e9 < without["tensor_memory"]["peak_bytes"]
    assert with_spare["needed_bytes"] <= 200e9 < without["needed_bytes"] and result["fits"]
    assert fits["tensor_memory"]["peak_bytes"] <= 200e9 < too_large["tensor_memory"]["peak_bytes"]
    ways = {" ".join(way["changes"]): way["largest_batch"] for way in result["ways"]}
    assert min(ways["checkpointing"], ways["ranks sharding"]) > size


def test_a_small_card_keeps_1_gb_for_the_process(cli):
    done = cli("memory", "-m", BLOCKS, "--device", "cuda", "--inference", "--precision", "bf16-true", "--fit", "1GB")
    assert "leaves too little spare in 1.00 GB. No batch is safe." in " ".join(done.out.split())


def test_a_model_that_reads_values_is_told_so_with_the_line(cli):
    done = cli("memory", "-m", BLOCKS, "--arg", "reads_values=true")
    assert (done.code, "Traceback" in done.out) == (1, False)
    assert "reads a tensor's values at " in done.out and "toys.py:" in done.out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["-m", "train.py"], "no script"),
        (["-m", "gpt", "-b", "max"], "--fit 80GB"),
        (["-m", "gpt", "--fit", "80"], "4GB"),
    ],
)
def test_bad_usage_of_memory(cli, arguments, said):
    done = cli("memory", *arguments)
    assert (done.code, said in done.err) == (2, True)


def test_a_config_that_ran_out_of_memory_says_what_would_fit(measure):
    (result,) = measure(":blocks", batch_size=1 << 20, arg={"rows": 1 << 20}, memory_limit="10GB").results
    assert result.status == "out_of_memory"
    assert "--batch-size 4 to fit" in result.message and "With --checkpointing on" in result.message


def test_fsdp_halves_the_weights_and_state_on_each_of_two_ranks_and_is_checked(measure):
    whole, shared = measure(":blocks", ranks=2, sharding="ddp,fsdp", accumulate=2).results
    assert (shared.status, shared.numerics.ok, whole.numerics) == ("ok", True, None), shared
    assert "setting_had_no_effect" not in codes(shared) + codes(whole)
    assert (shared.samples_per_step, shared.flops_per_step) == (2 * 2 * 4, whole.flops_per_step)
    (predicted,) = profiler_kit.memory(BLOCKS, device="cpu", ranks=2, sharding="fsdp", accumulate=2).results
    for name in EXACT:
        half = pytest.approx(getattr(whole.tensor_memory, name) / 2, rel=0.01)
        assert getattr(shared.tensor_memory, name) == half and getattr(predicted.tensor_memory, name) == half
    assert predicted.tensor_memory.peak_bytes == pytest.approx(shared.tensor_memory.peak_bytes, rel=0.05)


def test_a_peak_is_measured_once_and_a_given_one_wins(measure, monkeypatch):
    (first,) = measure(":blocks", trace=True).results
    assert (first.peak.source, first.peak.precision, first.peak.threads) == ("measured", "fp32", 1)
    assert first.mfu == pytest.approx(first.flops_per_s / first.peak.flops_per_s)
    assert first.analysis.roofline.peak == first.peak == profiler_kit.analyze(first.trace).traces[0].roofline.peak
    monkeypatch.setattr(peaks, "_measure", lambda *_: pytest.fail("It was measured again."))
    assert measure(":blocks").results[0].peak == first.peak
    (given,) = measure(":blocks", peak_flops="1M").results
    assert (given.peak.source, given.peak.bytes_per_s, given.mfu) == ("given", first.peak.bytes_per_s, None)
    assert "mfu_above_peak" in codes(given)


def test_an_optimizer_that_updates_all_weights_at_once_is_one_row_of_the_roofline(measure):
    (result,) = measure(":blocks", optimizer="fused", trace=True).results
    (row,) = [row for row in result.analysis.roofline.operators if row.name == "optimizer"]
    assert (row.calls, row.bytes) == (3, pytest.approx(7 * 4 * result.parameters, rel=0.01))


@pytest.mark.usefixtures("shared_launcher")
def test_a_gpus_sharded_update_holds_no_whole_weight():
    options = {"device": "cuda", "ranks": 8, "sharding": "fsdp", "arg": {"width": 256, "depth": 32, "rows": 1}}
    memory = profiler_kit.memory(BLOCKS, **options).results[0].tensor_memory
    assert memory.peak_bytes < 6 * memory.parameters_bytes
