"""A script's trials on a card, against known answers."""

import pytest
from support.program import SCRIPTS, codes

import profiler_kit

TRAIN = SCRIPTS / "gpu_train.py"


def test_tune_keeps_no_workers_where_the_card_hides_the_loader(shared_launcher, one_setting, allow_writes):
    options = one_setting | {"workers": "0,2", "gc_freeze": "as-is", "time": 1, "allow_writes": allow_writes}
    run = profiler_kit.tune(script=TRAIN, arguments="--load-ms 70 --card-ms 140", **options)
    (baseline,) = run.results
    assert baseline.step_ms.mean == pytest.approx(140, rel=0.1)
    assert [(each.name, each.outcome) for each in run.tuning.settings] == [("workers", "no_gain")]


def test_a_script_that_fills_the_card_is_never_started_beside_another(measure, starts, allow_writes):
    options = {"steps": None, "warmup": None, "time": 0.6, "allow_writes": allow_writes}
    run = measure(script=TRAIN, arguments="--fill 0.9 --card-ms {ms}", arg={"ms": [100, 120]}, **options)
    assert [result.step_ms.mean for result in run.results] == pytest.approx([100, 120], rel=0.1)
    assert all(3 <= result.timed_steps <= 8 for result in run.results)  # By the card's pace, and not the host's.
    assert starts == [0, 0, 0]  # The first shows what the script takes.
    assert "back_to_back" in codes(run.results[1])
    assert not [result for result in run.results if "gpu_shared" in codes(result)]
