"""The gate judges the validation that was left out of the steps."""

import pytest
from support import made_up

from profiler_kit.analysis.results import results_of
from profiler_kit.core.config import Plan
from profiler_kit.reports import runs, terminal


def script(validation_ms, threads, *, later=False):
    """Steps of 10 ms, with validation after each 100: among the timed ones, or only in two long trials."""

    def blocks(count, ms, at):
        return [made_up.block([10 + at / 100] * 20, validation_ms=ms * (index % 5 == 4)) for index in range(count)]

    trials = [made_up.trial(blocks(5, 0 if later else validation_ms, at * threads), at) for at in range(5)]
    for trial in trials[3:] if later else []:
        trial.later = blocks(25, validation_ms, trial.round * threads)
    measurement = made_up.measurement(trials, script="file", threads=threads)
    measurement.plan = Plan(fail_slower=0.05)
    return measurement


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(("validation_ms", "verdict"), [(1000, "same"), (4000, "slower")])
def test_slower_validation_fails_the_gate_though_the_steps_are_the_same(validation_ms, verdict, later):
    results, _ = results_of([script(1000, 1, later=later), script(validation_ms, 2, later=later)], cores=2)
    found = results[1].comparison
    assert (found.verdict, found.with_validation.verdict, found.regression) == ("same", verdict, verdict == "slower")
    if not later:
        assert found.with_validation.speedup == pytest.approx(2000 / (1000 + validation_ms), rel=0.01)
        assert results[1].validation_ms_per_step == validation_ms / 100
    said = " ".join(terminal.render(runs.describe(made_up.run(*results)), 80).split())
    assert "of the loop, is left out" in said and "With validation, the speed-up is" in said


def test_without_validation_there_is_one_verdict():
    assert results_of([script(0, 1), script(0, 2)], cores=2)[0][1].comparison.with_validation is None
