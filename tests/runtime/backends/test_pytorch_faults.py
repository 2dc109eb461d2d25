"""A torch loop trains the same weights, with the same settings, whichever of our hooks fails."""

from functools import cache, partial

import pytest
from support import unharmed
from support.hooked import follow_loop

SETTINGS = {"precision": "bf16", "memory_format": "channels_last", "optimizer": "fused"}
PLAN = {"trace": True, "trace_after": 1, "warmup": 3}


@cache
def without_a_fault():
    return follow_loop(unharmed.two_folds, PLAN, SETTINGS).returned


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("recorder.Recorder._add_steps", 3),
        ("drivers.steps.StepFinder.before_batch", 5),  # While the operators are counted.
        ("drivers.steps.StepFinder.after_backward", 7),  # During the trace.
        ("drivers.steps.StepFinder.forward", 3),
        ("drivers.survey.Survey._note_call", 0),
    ],
)
def test_the_training_goes_on_and_the_run_says_when_measuring_stopped(name, after):
    watched = follow_loop(unharmed.two_folds, PLAN, SETTINGS, faulty=partial(unharmed.sabotage, name, after))
    assert watched.returned == without_a_fault()
    assert "RuntimeError: sabotaged" in " ".join(watched.run.notes)


def test_an_optimizer_that_cannot_be_fused_stays_as_it_was():
    faulty = partial(unharmed.sabotage, "backends.pytorch.settings.optimizer.fuse")
    assert follow_loop(unharmed.two_folds, {}, {"optimizer": "fused"}, faulty=faulty).returned == unharmed.two_folds()


def test_a_model_that_cannot_get_one_setting_gets_none():
    faulty = partial(unharmed.sabotage, "backends.pytorch.settings.layout._ranks")
    watched = follow_loop(unharmed.two_folds, {}, SETTINGS | {"optimizer": None}, faulty=faulty)
    assert watched.returned == unharmed.two_folds()
    assert watched.warnings == ["Convnet trains as the script wrote it, without --precision or --memory-format."]
