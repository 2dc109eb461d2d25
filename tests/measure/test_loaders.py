import pytest
import torch
from support import made_up
from support.program import codes

from profiler_kit import ProfkitError
from profiler_kit.core.facts import Facts, Loader
from profiler_kit.runtime.loaders import SampleCounter


def test_loader_settings_are_compared_with_the_wait_as_a_phase(measure):
    run = measure(":loading", workers=[0, 2], steps=8, trace=True)
    alone, helped = run.results
    assert alone.phase_ms["data"] >= 4 * 5 and "input_bound" in codes(alone)
    assert sum(alone.phase_ms.values()) == pytest.approx(alone.step_ms.mean)
    assert (alone.applied["num_workers"], helped.applied["num_workers"]) == (0, 2)
    assert helped.comparison and not helped.trials[0].took_turns
    assert alone.analysis.phase_ms["data"] >= 4 * 5
    assert "loader" in run.scope


def test_workers_without_a_loader_have_no_effect(measure):
    assert "setting_had_no_effect" in codes(measure(":mlp", workers=2).results[0])


def test_epochs_follow_each_other_and_a_short_batch_counts_for_what_it_holds(measure):
    (result,) = measure(":loading", arg={"samples": 9, "sample_ms": 0}, steps=6).results
    assert result.samples_per_s == pytest.approx(3000 / result.step_ms.mean)


def test_batches_that_run_out_are_explained(measure):
    with pytest.raises(ProfkitError, match="ran out"):
        measure(":running_dry", warmup=3)


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda size: (torch.ones(size, 3, 8, 8), torch.ones(size)),
        lambda size: {"names": ["a"] * size, "ids": torch.ones(size, 9)},
        lambda size: torch.ones(2, size),
        lambda size: ([torch.ones(3, 8, 8)] * size, [{}] * size),
    ],
)
def test_samples_are_counted_along_the_batch_wherever_that_is(batch_of):
    counter = SampleCounter(4)
    assert [counter.count(batch_of(size)) for size in (4, 4, 1)] == [4, 4, 1]
    assert SampleCounter(5).count(batch_of(4)) is None


def test_a_loader_with_its_own_batch_size_is_counted_by_that(measure):
    (result,) = measure(":loading", batch_size=8, arg={"own_size": 20, "sample_ms": 0}).results  # As many as features.
    assert result.samples_per_s == pytest.approx(20_000 / result.step_ms.mean)
    assert [finding.code for finding in result.findings if "its own of 20" in finding.message] == [
        "setting_had_no_effect"
    ]


def test_a_batch_of_another_size_gives_no_throughput(measure):
    (result,) = measure(":fixed_batch", batch_size=16).results
    said = [finding.message for finding in result.findings if finding.code == "setting_had_no_effect"]
    assert (result.samples_per_s, ["No input has a batch of 16" in message for message in said]) == (None, [True])


def test_whole_bursts_are_timed_or_a_finding_says_otherwise(measure):
    (result,) = measure(":loading", arg={"workers": 3}, steps=None, warmup=None, time=0.05).results
    assert result.timed_steps % 3 == 0 and "unsettled" not in codes(result)
    assert "unsettled" in codes(measure(":loading", arg={"workers": 3}, steps=2).results[0])


@pytest.mark.parametrize(("epoch_batches", "said"), [(100, True), (5, False), (10**6, False)])
def test_an_epochs_start_that_was_not_timed_is_named_if_it_matters(epoch_batches, said):
    facts = Facts(loader=Loader(epoch_batches=epoch_batches, epoch_start_ms=1510))
    result = made_up.changed(made_up.result([10.0]), facts=facts)
    found = [finding.message for finding in result.findings if finding.code == "epoch_start_not_timed"]
    assert ["150% longer" in message for message in found] == [True] * said
