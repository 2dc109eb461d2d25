"""`--precision fp16` against torch's own GradScaler."""

from itertools import pairwise

import pytest
from support import unharmed
from support.hooked import follow_loop
from support.program import codes

from profiler_kit.reports import data, runs, terminal

FP16 = {"precision": "fp16"}


@pytest.mark.parametrize("style", ["clip_norm", "clip_value", "fused", "accumulate", "two", "closure", "checks"])
def test_weights_and_state_are_those_of_a_gradscaler_to_the_bit(style):
    ours = follow_loop(unharmed.overflowing, settings=FP16, style=style)
    history, state = unharmed.overflowing(style, own_scaler=True)
    assert ours.returned == (history, state) and not ours.warnings
    if style != "two":
        skipped = 1 + sum(before == after for before, after in pairwise(history))
        assert ours.run.results[0].updates_skipped == skipped > 4


def test_an_overflow_in_the_middle_of_an_update_is_computed_again():
    assert follow_loop(unharmed.fitting_with_lbfgs, settings=FP16).returned == unharmed.fitting_with_lbfgs()


def test_the_result_counts_the_updates_that_the_warm_up_skipped():
    run = follow_loop(unharmed.overflowing, {"warmup": 10}, FP16, style="fused", bad=()).run
    (result,) = run.results
    assert result.updates_skipped > result.skipped_updates == 0 and "updates_skipped" in codes(result)
    assert f'"updates_skipped": {result.updates_skipped}' in data.to_json(data.run_data(run))
    assert f"Skipped {result.updates_skipped} updates" in " ".join(terminal.render(runs.describe(run)).split())


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_long_overflow_is_said_at_once_and_the_training_recovers(by_hand):
    watched = follow_loop(unharmed.diverging, settings=FP16, by_hand=by_hand)
    assert watched.returned == -10 * 0.125
    assert sum("21 of the last 23 updates" in each for each in watched.warnings) == 1
    assert watched.run.results[0].updates_skipped == 1100
