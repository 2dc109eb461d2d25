"""The recorder's stages, on a step whose times are known."""

import itertools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from profiler_kit.core import messages as m
from profiler_kit.runtime import clock
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.workload import WorkloadLoop


@pytest.fixture
def loop_of(monkeypatch):
    def loop_of(forward_ms, skipped=(), compiling=(), **device):
        """Step n's forward takes the nth of `forward_ms`, and its update 1 ms."""
        state, sent, numbered = SimpleNamespace(now=0, graphs=0), [], enumerate(forward_ms)
        monkeypatch.setattr(clock, "perf_counter_ns", lambda: state.now * 10**6)

        def run(mark):
            number, ms = next(numbered)
            mark("forward")
            state.now += ms
            mark("update")
            state.now += 1
            state.graphs += number in compiling
            return number in skipped

        step = SimpleNamespace(run=run, device=Device(**device), graphs=lambda: state.graphs, is_finite=lambda: True)
        step.min_warmup_steps, step.layer_ranges = 0, nullcontext
        return WorkloadLoop(step, sent.append), sent

    return loop_of


def test_a_block_has_each_timed_steps_phases_and_not_the_dropped_ones(loop_of):
    loop, sent = loop_of([90, 10, 20, 30], skipped=[0, 2], compiling=[0])
    block = loop.time(3, lead_steps=1).block
    assert block.phase_ms == {"forward": [10, 20, 30], "update": [1, 1, 1]}
    assert (block.lead_steps, block.skipped, block.compilations, [each.block for each in sent]) == (1, [1], 1, [block])


def test_warm_up_lasts_until_the_time_stops_falling(loop_of):
    loop, _ = loop_of([999, 399, 199, 99, 59, 58, 58], compiling=[0])
    found = loop.warm_up(None)
    assert (found.first_step_ms, found.steps, found.step_ms, found.settled, found.compilations) == (
        1000,
        5,
        59,
        True,
        0,
    )


def test_warm_up_outlasts_skipped_updates_up_to_a_limit(loop_of):
    assert loop_of(itertools.repeat(59), skipped=range(5))[0].warm_up(None).steps == 4 + 2
    endless = loop_of(itertools.repeat(59), skipped=range(99))[0].warm_up(None)
    assert (endless.steps, endless.settled) == (24, False)


def test_a_given_warm_up_is_exact_and_only_shows_progress(loop_of):
    loop, sent = loop_of(itertools.repeat(1))
    assert (loop.warm_up(13).steps, sum(each.block.steps for each in sent), all(map(m.is_progress, sent))) == (
        13,
        13,
        True,
    )


def test_a_device_without_events_is_waited_for_at_each_mark(loop_of):
    waits = []
    loop_of([1, 1], wait=lambda: waits.append(None))[0].time(2)
    assert len(waits) == 2 * 2 + 1 + 2  # The marks, the one that ends the block, and before and after it.


@pytest.mark.parametrize("available", [2, 1])
def test_a_trace_has_a_range_for_each_phase_and_is_stopped_whatever_happens(loop_of, available):
    seen = []

    @contextmanager
    def new_range(name):
        seen.append(name)
        yield
        seen.append(f"/{name}")

    tracer = SimpleNamespace(steps=2, new_range=new_range, save=m.Traced)
    tracer.end_step, tracer.stop = lambda: seen.append("step"), lambda: seen.append("stop")
    loop, sent = loop_of([1] * available, start_tracer=lambda request: tracer)
    with nullcontext() if available == 2 else pytest.raises(StopIteration):
        loop.trace(m.Trace("", 2, False, None))
    assert seen == ["forward", "/forward", "update", "/update", "step"] * available + ["stop"]
    assert (m.Traced() in sent) == (available == 2)
