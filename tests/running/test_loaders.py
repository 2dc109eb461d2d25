import pytest
import torch
from support.program import codes

from profiler_kit import ProfkitError
from profiler_kit.backends.loaders import SampleCounter


def test_loader_settings_are_compared_with_the_wait_as_a_phase(measure):
    run = measure(":loading", arg={"workers": [0, 2]}, steps=8, trace=True)
    alone, helped = run.results
    assert alone.phase_ms["data"] >= 4 * 5 and "input_bound" in codes(alone)
    assert sum(alone.phase_ms.values()) == pytest.approx(alone.step_ms.mean)
    assert (alone.applied["num_workers"], helped.applied["num_workers"]) == (0, 2)
    assert helped.comparison and not helped.trials[0].took_turns
    assert alone.analysis.phase_ms["data"] >= 4 * 5
    assert "loader" in run.scope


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
