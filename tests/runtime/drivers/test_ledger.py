"""The parts of a run, from a loop's events on a clock that moves only when told to."""

import gc
import signal
import time
from types import SimpleNamespace

import pytest
from msgspec import structs

from profiler_kit.analysis import wall_time
from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.wall_time import CHECKPOINTS, COLLECTIONS, EXPLICIT_COLLECTIONS, Length, Spent, WallTime
from profiler_kit.runtime import clock
from profiler_kit.runtime.drivers.garbage import CollectionTimer
from profiler_kit.runtime.drivers.steps import Epoch, StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop


class Script:
    """A step takes 1 s."""

    def __init__(self):
        self.now, self.sent = 0, []
        self.loop = UserLoop(Plan(warmup=0, trace=False), m.Trace("", 1, False, None), self.sent.append)
        self.finder = StepFinder(self.loop)

    def steps(self, count, **how):
        for _ in range(count):
            self.finder.forward(True)
            self.finder.before_backward(True)
            self.now += 1
            self.finder.after_backward()
            self.finder.before_update(self)
            self.finder.after_update(self, **how)

    def validate(self, *seconds):
        epoch = Epoch(loader_id=2)
        for each in seconds:
            self.finder.before_batch(epoch)
            self.finder.after_batch(4, epoch)
            self.finder.forward_without_gradients(False, True)
            self.now += each
            self.finder.after_evaluation()

    def save(self, seconds):
        with self.loop.clock.within(clock.Call(self.loop.clock.phase, CHECKPOINTS, None)):
            self.now += seconds

    def wall(self):
        spent = next(each.spent for each in reversed(self.sent) if isinstance(each, m.TimeSpent))
        parts = structs.asdict(wall_time.divide(spent, 1.0, 0.0, self.now, self.now))
        assert parts.pop("total") == self.now == pytest.approx(sum(parts.values()))
        return {name: round(seconds, 6) for name, seconds in parts.items() if round(seconds, 6)}

    def timed_s(self):
        return sum(sum(each.block.step_ms()) for each in self.sent if isinstance(each, m.Timed)) / 1000


@pytest.fixture
def script(monkeypatch):
    made = Script()
    monkeypatch.setattr(clock, "perf_counter_ns", lambda: int(made.now * 10**9))
    yield made
    made.loop.finish()


def test_each_second_is_in_one_part(script):
    script.now += 7
    script.validate(2, 2)  # A sanity check.
    script.finder.before_epoch()
    script.steps(5)
    script.steps(2, skipped=True)
    script.save(3)
    script.steps(3)
    script.validate(2, 2)
    script.save(3)
    script.steps(2)
    script.validate(2, 2)
    script.now += 5
    script.save(3)
    script.finder.finish()
    assert script.wall() == {"startup": 7, "steps": 12, "validation": 12, "checkpoints": 9, "other": 5}
    assert script.sent[-1].spent.early_s["validation"] == 4


def test_a_checkpoint_stays_in_its_step(script):
    script.steps(3)
    script.save(3)
    script.steps(2)
    script.finder.finish()
    assert (script.timed_s(), script.wall()) == (4 + 3, {"steps": 5, "checkpoints": 3})


def test_a_step_with_too_many_readings_keeps_its_time(script, monkeypatch):
    monkeypatch.setattr(clock, "MAX_MARKS", 20)
    script.steps(2)
    script.save(3)
    for _ in range(100):
        script.finder.forward_without_gradients(True, True)
        script.now += 1
        script.finder.after_evaluation()
        assert len(script.loop.clock.readings) <= 22
    script.steps(1)
    script.finder.finish()
    assert (script.timed_s(), script.wall()) == (2 + 3 + 100, {"steps": 103, "checkpoints": 3})


def test_what_looked_like_inference_becomes_start_up(script):
    script.finder.inference = True
    for _ in range(6):
        script.finder.forward(False)
        script.now += 1
    script.steps(4)
    script.finder.finish()
    assert script.wall() == {"startup": 6, "steps": 4}


@pytest.mark.parametrize(
    ("phase", "parts"),
    [("other", {"steps": 6, "other": 28}), (clock.Call("other", CHECKPOINTS, None), {"steps": 4, "checkpoints": 30})],
)
def test_a_killed_script_went_on_as_it_last_reported_until_a_report_was_due(script, phase, parts):
    script.steps(4)
    script.loop.report(phase)
    script.now += 30
    assert script.wall() == parts


def test_an_epoch_and_the_training_take_their_share_of_validation_and_no_first_step():
    wall = WallTime(total=40, startup=9, steps=19, validation=5, checkpoints=5, profiling=2, other=0)
    seconds, length = {"validation": 5, "checkpoints": 5}, Length(steps=100, source="Trainer")
    spent = Spent(startup_ended_at=9, seconds=seconds, steps=10, at=40, length=length)

    def forecast(total_steps=None, is_complete=False):
        trials, facts = [SimpleNamespace(warm_up=SimpleNamespace(first_step_ms=10_000))], SimpleNamespace(epoch_steps=5)
        measurement = SimpleNamespace(plan=Plan(total_steps=total_steps), facts=facts, trials=trials)
        return wall_time.forecast(measurement, spent, wall, is_complete=is_complete)

    assert (forecast().epoch_s, forecast().training_s) == (10, 38 + 90 * 2)
    assert forecast(total_steps=20).training_s == 38 + 10 * 2
    assert forecast(is_complete=True).training_s == 38
    assert forecast(total_steps=3).training_s is None
    spent.early_s = {"validation": 5}  # As in a loop that validates whenever `step % 2000 == 0`.
    assert (forecast().epoch_s, forecast().not_seen) == (7.5, ["validation"])


def test_collections_that_python_starts_are_told_from_calls():
    timer = CollectionTimer()
    timer.start()
    kept = [[] for _ in range(3 * gc.get_threshold()[0])]
    gc.collect(0)
    timer.stop()
    costs = {cost.name: cost for cost in timer.costs()}
    assert kept and costs[COLLECTIONS].count >= 2 and costs[EXPLICIT_COLLECTIONS].count == 1
    assert all(cost.seconds > 0 for cost in costs.values())


def test_a_signal_during_a_collection_reaches_the_script():
    timer, before = CollectionTimer(), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    kept = [[] for _ in range(200_000)]

    def collect():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
        deadline = time.monotonic() + 5
        while kept and time.monotonic() < deadline:
            gc.collect()

    others, gc.callbacks[:] = gc.callbacks[:], []  # Hypothesis has one in Python, which would swallow the signal.
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            collect()
    finally:
        timer.stop()
        gc.callbacks[:] = others
        signal.signal(signal.SIGVTALRM, before)
