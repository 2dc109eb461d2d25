"""The judge of the numerical check, on made-up samples."""

import numpy as np
import pytest
from msgspec import structs

from profiler_kit.analysis import numerics
from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Compared, Numerics
from profiler_kit.core.training_sample import SNAPSHOT_STEPS, STEPS, TrainingSample, Values
from profiler_kit.measure.schedule.numerics import compare
from profiler_kit.reports.numerics import what_agrees

UPDATE, OTHER = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)


def sample(*, weights_part_at=99, losses_part_at=99, frozen=False):
    def state(step):
        change = (UPDATE + OTHER * (step >= weights_part_at)) * step * (not frozen)
        return {"model.weight": Values("weights", change.astype(np.float32).tobytes(), 1e-7)}

    return TrainingSample(
        bits=7,
        first_step={"outputs": [UPDATE.tobytes()]},
        steps=STEPS,
        states={step: state(step) for step in (0, *SNAPSHOT_STEPS, STEPS)},
        losses=[1.0 + 0.2 * (step >= losses_part_at) for step in range(1, STEPS + 1)],
    )


@pytest.mark.parametrize(
    ("control", "variant", "ok"),
    [
        ({}, {"weights_part_at": 8}, False),
        ({"weights_part_at": 12}, {"weights_part_at": 8}, False),
        ({"weights_part_at": 12, "losses_part_at": 9}, {"weights_part_at": 8}, True),
        ({"weights_part_at": 12, "losses_part_at": 9}, {"weights_part_at": 4}, False),
        ({"losses_part_at": 2}, {"frozen": True}, False),
    ],
)
def test_only_an_unstable_training_may_part_from_the_baseline_and_not_at_its_start(control, variant, ok):
    assert numerics.judge(sample(), sample(**control), sample(**variant)).ok is ok


@pytest.mark.parametrize(
    ("control", "said"),
    [
        ({}, "the first step and the weights after 24 updates"),
        ({"losses_part_at": 9}, "the first step and the weights after 4 updates"),
        ({"weights_part_at": 12}, "the first step and the weights after 8 updates"),
        ({"weights_part_at": 1}, "the first step"),
    ],
)
def test_the_answer_claims_only_the_updates_that_were_judged(control, said):
    found = numerics.judge(sample(), sample(**control), sample())
    assert what_agrees(found, is_script=True) == f"agrees with the script as written in {said}"
    assert ("not compared" in found.message) == bool(control)


@pytest.mark.parametrize(
    ("fields", "said"),
    [({"ranks": 2}, "after 24 updates, on the first of 2 ranks"), ({"states": {}}, "fp32 eager in the first step")],
    ids=["ranks", "as for Keras and Paddle"],
)
def test_the_answer_claims_no_more_than_was_sampled(fields, said):
    configs = Config(model="toy"), Config(model="toy", precision="bf16")
    found = compare(lambda *_: structs.replace(sample(), **fields), *configs)
    assert what_agrees(found, is_script=False).endswith(said)


def test_the_answer_claims_nothing_of_the_shuffle_which_the_check_seeds_itself():
    found = Numerics(ok=True, compared=Compared(samples=960, loaders=2, epochs=3))
    assert "in the data apart from random draws (960 samples" in what_agrees(found, is_script=True)
