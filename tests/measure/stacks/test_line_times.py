"""A made-up loop, sampled as py-spy does it: at random times, on a clock of its own, and written only on a change."""

import random
from bisect import bisect_right
from collections import Counter

import pytest

from profiler_kit.analysis.lines import lines_of
from profiler_kit.analysis.stacks import Frame
from profiler_kit.core.lines import SampledLines
from profiler_kit.core.measurement import Block
from profiler_kit.measure.commands.watching.slowdown import MOST_GROUPS, StepHistory
from profiler_kit.measure.stacks.line_times import LineTimes
from profiler_kit.measure.stacks.py_spy import SampleWindow, StackSample
from profiler_kit.runtime.phase_spans import spans_of

MS = 10**6
WAIT = (Frame("/lib/python3.11/queue.py", 1, "Queue.get"), Frame("/lib/python3.11/threading.py", 1, "Condition.wait"))


def at(line, *beneath):
    return (Frame("/w/train.py", line, "main"), *beneath)


def window(thread, moments, end_ns, seed, lag_ns=0):
    """`moments` has the time from which each stack runs."""
    draw, now, samples, starts = random.Random(seed), 0, [], [start for start, _ in moments]
    while (now := now + int(draw.expovariate(100) * 1e9)) < end_ns:
        stack = moments[bisect_right(starts, now) - 1][1]
        if not samples or samples[-1].stack != stack:
            samples.append(StackSample(now, stack))
    return SampleWindow(-lag_ns, 100, {thread: [*samples, StackSample(end_ns, ())]})


def sampled(step, steps=400, seed=0, lag_ns=0, workers=()):
    """`step(number)` gives a phase, a stack and milliseconds for each part of that step."""
    now, moments, numbered = 0, [], []
    for number in range(1, steps + 1):
        readings = []
        for phase, stack, ms in step(number):
            moments.append((now, stack))
            if not readings or readings[-1][0] != phase:
                readings.append((phase, now, None))
            now += int(ms * MS)
        numbered.append((number, [*readings, ("other", now, None)]))
    blocks = [spans_of(numbered[first : first + 20], []) for first in range(0, steps, 20)]
    loop, times = window(blocks[0].thread, moments, now, seed, lag_ns), LineTimes()
    for number, thread in enumerate(workers):
        loop.threads.update(window(number, [(i * 5 * MS, thread(i)) for i in range(now // 5 // MS)], now, 9).threads)
    times.add(blocks, loop, [])
    return times.lines()


def measured(step, **how):
    found = Counter()
    for each in sampled(step, **how)[2]:
        found[each.line, each.phase] += each.ms_per_step
    return {key: ms for key, ms in found.items() if ms > 0.2}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lag_ms", [1, 7])
def test_lines_get_their_time_and_phase_whatever_the_samplers_clock_and_validation_gets_none(seed, lag_ms):
    def step(number):
        yield from [("data", at(1), 4), ("forward", at(2), 15), ("forward", at(3), 5), ("other", at(4), 5)]
        if not number % 8:
            yield from [("other", at(5), 400), ("validation", (*at(6), *at(2)), 300)]

    expected = {(1, "data"): 4, (2, "forward"): 15, (3, "forward"): 5, (4, "other"): 5, (5, "other"): 50}
    assert measured(step, seed=seed, lag_ns=lag_ms * MS) == pytest.approx(expected, abs=1.6)


def test_a_short_phase_does_not_go_to_the_line_of_its_only_sample():
    def step(_):
        return [("forward", at(1), 4), ("backward", at(2), 5), *(("update", at(3 + i), 0.1) for i in range(6))]

    blamed, found = [], Counter()
    for seed in range(20):
        steps, samples, lines = sampled(step, steps=40, seed=seed, lag_ns=2 * MS)
        blamed += [each for each in lines if each.phase == "update" and each.ms_per_step > 0.4]
        phase_ms = {"forward": 4, "backward": 5, "update": 0.6}
        given = lines_of(SampledLines(steps=steps, samples=samples, lines=lines), None, phase_ms, on_gpu=False)
        found.update(each.line for each in given)
    assert len(blamed) > 5
    assert found == {1: 20, 2: 20}


def test_a_line_that_is_always_running_is_found():
    assert measured(lambda _: [("other", at(1), 50)]) == pytest.approx({(1, "other"): 50})


def test_a_wait_is_divided_among_the_lines_of_the_thread_that_works_and_not_of_one_that_sleeps():
    def step(_):
        return [("data", at(1, *WAIT), 40), ("forward", at(2), 10)]

    found = measured(step, workers=[lambda i: at(8) if i % 4 else at(9), lambda _: at(20)])
    assert found == pytest.approx({(8, "data"): 30, (9, "data"): 10, (2, "forward"): 10}, abs=2)


def slowdown(data_ms, steps, seed=0):
    history, draw = StepHistory(), random.Random(seed)
    for first in range(1, steps, 250):
        numbers = list(range(first, min(first + 250, steps + 1)))
        forward = [10 * draw.lognormvariate(0, 0.15) for _ in numbers]
        history.add(Block(phase_ms={"data": list(map(data_ms, numbers)), "forward": forward}), numbers)
    assert len(history._groups) <= MOST_GROUPS
    return history.slowdown()


@pytest.mark.parametrize(("steps", "first", "within"), [(300, 200, 0), (100_000, 61_000, 128)])
def test_a_slowdown_has_its_step_and_phase_whatever_stalls_there_were(steps, first, within):
    found = slowdown(lambda number: 20.0 * (number >= first) + 15_000 * (number in (100, first + 50)), steps)
    assert abs(found.step - first) <= within and found.phase == "data"
    assert (found.before_ms, found.after_ms) == pytest.approx((10, 30), rel=0.05)


@pytest.mark.parametrize(
    "data_ms",
    [lambda n: 0.0, lambda n: 400.0 * (n % 8 == 0), lambda n: 20.0 * (300 < n < 600), lambda n: 20.0 * (n < 500)],
    ids=["noise", "rare work", "a slow stretch that ends", "a speed-up"],
)
def test_these_are_no_slowdown(data_ms):
    assert not any(slowdown(data_ms, 1000, seed) for seed in range(5))
