"""The state machine that finds a script's steps, given lists of events."""

import sys
from types import ModuleType

import pytest

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.runtime import clock
from profiler_kit.runtime.drivers.steps import Epoch, StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop


class Optimizer:
    pass


MAIN, SECOND = Optimizer(), Optimizer()
TRAINING_DATA, HELD_OUT = Epoch(loader_id=1), Epoch(loader_id=2)


def batch(epoch=TRAINING_DATA, size=4):
    return [("before_batch", epoch), 7, ("after_batch", size, epoch)]


def update(optimizer=MAIN):
    return [("before_update", optimizer), 2, ("after_update", optimizer)]


def evaluation(in_train_mode=False, rows=4):
    return [("forward_without_gradients", in_train_mode, True, rows), 3, ("after_evaluation",)]


# A number is that many milliseconds.
FORWARD, TEACHER = [("forward", True), 3], [("forward_without_gradients", False, False), 3]
EVALUATION = evaluation()
BACKWARD = [("before_backward", True), 5, ("after_backward",)]
STEP = [*batch(), *FORWARD, *BACKWARD, *update()]
PHASES = {"data": 7, "forward": 3, "backward": 5, "update": 2}


@pytest.fixture
def follow(monkeypatch):
    """Gives each step after the first as its phases and samples, and then the time left out as validation."""

    def follow(events):
        now, sent = [0], []
        monkeypatch.setattr(clock, "perf_counter_ns", lambda: now[0] * 10**6)
        loop = UserLoop(Plan(warmup=0, trace=False), m.Trace("", 1, False, None), sent.append)
        finder = StepFinder(loop)
        finder.training_rows = 4
        for event in events:
            if isinstance(event, int):
                now[0] += event
            else:
                getattr(finder, event[0])(*event[1:])
        loop.finish()
        timed = [each for each in sent if isinstance(each, m.Timed)]
        steps = [
            (
                {name: times[index] for name, times in block.phase_ms.items() if times[index]},
                block.samples and block.samples / block.steps,
            )
            for block in (each.block for each in timed)
            for index in range(block.steps)
        ]
        return steps, sum(each.block.validation_ms for each in timed)

    return follow


@pytest.mark.parametrize(
    ("step", "phases", "samples"),
    [
        (STEP, PHASES, 4),
        ([1, *STEP], PHASES | {"other": 1}, 4),
        ([*batch(), *FORWARD, *BACKWARD, 10, *update()], PHASES | {"other": 10}, 4),
        ([*batch(), *FORWARD, *BACKWARD, *STEP], {"data": 14, "forward": 6, "backward": 10, "update": 2}, 8),
        ([*batch(), *FORWARD, *STEP], PHASES | {"data": 14, "forward": 6}, 8),
        ([*batch(), *TEACHER, *FORWARD, *BACKWARD, *update()], PHASES | {"forward": 6}, 4),
        ([*STEP, *BACKWARD, *update(SECOND)], PHASES | {"backward": 10, "update": 4}, 4),
        ([3, *BACKWARD, *update()], {"forward": 3, "backward": 5, "update": 2}, None),
    ],
    ids=[
        "plain",
        "logging",
        "after backward",
        "accumulation",
        "summed losses",
        "teacher",
        "two optimizers",
        "bare tensors",
    ],
)
def test_a_step_is_all_from_one_update_to_the_next(follow, step, phases, samples):
    steps, validation_ms = follow(STEP + step * 5)
    assert (steps[-3:], validation_ms) == ([(phases, samples)] * 3, 0)


@pytest.mark.parametrize(
    ("validation", "ms"),
    [
        (
            [("before_epoch",), *[*batch(HELD_OUT), *EVALUATION] * 3, ("before_batch", HELD_OUT), 1, ("after_epoch",)],
            31,
        ),
        ([*batch(HELD_OUT), *FORWARD] * 2, 20),
        (EVALUATION * 2, 6),
        ([*batch(HELD_OUT), *evaluation(rows=1)], 10),
        ([*batch(HELD_OUT), *TEACHER, *EVALUATION] * 2, 26),
    ],
    ids=["a loader", "in training mode", "no loader", "one batch", "behind a frozen encoder"],
)
def test_validation_is_left_out(follow, validation, ms):
    assert follow(STEP * 3 + validation + STEP * 2) == ([(PHASES, 4)] * 4, ms)


@pytest.mark.parametrize("batches", [1, 3])
def test_validation_that_reads_ahead_ends_with_its_last_batch(follow, batches):
    earlier = [*batch(HELD_OUT), *EVALUATION] * (batches - 1)
    last = [("before_batch", HELD_OUT), ("after_epoch",), *EVALUATION]
    steps, validation_ms = follow([*STEP * 3, ("before_epoch",), *batch(HELD_OUT), *earlier, *last, 100, *STEP * 2])
    assert (steps[2][0], validation_ms) == (PHASES | {"other": 100}, 10 * batches)


def test_an_evaluation_in_every_step_belongs_to_it(follow):
    steps, validation_ms = follow([*STEP, *EVALUATION] * 6)
    assert (steps[-3:], validation_ms) == ([(PHASES | {"forward": 6}, 4)] * 3, 0)


@pytest.mark.parametrize(
    ("work", "phases"),
    [
        ([*evaluation(in_train_mode=True), 10] * 2, {"forward": 9, "other": 20}),
        ([*evaluation(rows=1), 10] * 2, {"forward": 9, "other": 20}),
        ([*batch(HELD_OUT), *TEACHER] * 2, {"data": 21, "forward": 9}),
        ([*batch(), *EVALUATION] * 2, {"data": 21, "forward": 9}),
    ],
    ids=["acting", "acting in eval mode", "a teacher fills a buffer", "answers to the training's prompts"],
)
def test_what_is_not_surely_validation_stays_in_the_step(follow, work, phases):
    steps, validation_ms = follow(STEP * 3 + work + STEP * 2)
    assert (steps[2][0], validation_ms) == (PHASES | phases, 0)


def test_with_an_environment_only_a_loader_shows_validation(follow, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", ModuleType("gymnasium"))
    assert follow(STEP * 3 + EVALUATION + STEP)[1] == 0
    assert follow(STEP * 3 + batch(HELD_OUT) + EVALUATION + STEP)[1] == 10


def test_a_batch_that_an_epochs_end_throws_away_is_not_counted(follow):
    unused = [*batch(), ("before_batch", HELD_OUT), ("after_epoch",), ("before_epoch",)]
    assert follow(STEP + unused + STEP)[0] == [(PHASES | {"data": 14}, 4)]


def test_an_optimizer_that_updates_more_often_takes_over(follow):
    other = [*batch(size=6), *FORWARD, *BACKWARD, *update(SECOND)]
    assert follow(STEP * 2 + other * 4)[0] == [(PHASES, 4), (PHASES, 6), (PHASES, 6)]
