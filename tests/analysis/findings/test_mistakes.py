"""A known mistake gets a finding with its place and its cost, and none where it costs little."""

import pytest
from support import made_up
from support.traces import explain, host, launched, mark

from profiler_kit.core.explanations import Explanation, Finding
from profiler_kit.core.facts import (
    AnomalyDetection,
    Attention,
    Facts,
    GpuWaits,
    Loader,
    Mistakes,
    ParameterGroups,
    Place,
    ValidationPass,
)
from profiler_kit.core.measurement import EMPTY_CACHE, GC_COLLECT, TimedCalls
from profiler_kit.core.wall_time import WallTime

HERE, THERE = Place("train.py", 7), Place("model.py", 9)


def findings(calls=(), analysis=None, validation_s=0.0, **mistakes):
    """Of ten steps of 100 ms."""
    result = made_up.of_trials([made_up.trial([made_up.block([100.0] * 10, calls=list(calls))])])
    wall = WallTime(
        total=90 + validation_s, startup=80, steps=10, validation=validation_s, checkpoints=0, profiling=0, other=0
    )
    return made_up.changed(result, facts=Facts(mistakes=Mistakes(**mistakes)), analysis=analysis, wall_s=wall).findings


@pytest.mark.parametrize(
    ("code", "costly", "cheap", "cost"),
    [
        (
            "anomaly_detection",
            {"anomaly_detection": AnomalyDetection(HERE, 15.0, 25.0, 9)},
            {"anomaly_detection": AnomalyDetection(HERE, 1.0, 1.0, 9)},
            "40 ms a step, or 40%",
        ),
        (
            "gc_in_loop",
            {"calls": [TimedCalls(GC_COLLECT, THERE, 1, 50.0), TimedCalls(GC_COLLECT, HERE, 10, 250.0)]},
            {"calls": [TimedCalls(GC_COLLECT, HERE, 1, 300.0)]},
            "and 1 other place(s) takes 30 ms a step, or 30%",
        ),
        (
            "empty_cache_in_loop",
            {"calls": [TimedCalls(EMPTY_CACHE, HERE, 10, 50.0)]},
            {"calls": [TimedCalls(EMPTY_CACHE, HERE, 10, 0.1)]},
            "5.0 ms a step, or 5%",
        ),
        (
            "hand_written_attention",
            {"written_attention": Attention(HERE, 2, 30.0, 18.0)},
            {"written_attention": Attention(HERE, 2, 50.0, 45.0)},
            "12 ms a step, or 12%",
        ),
        (
            "many_parameter_groups",
            {"parameter_groups": ParameterGroups(HERE, 200, 2, 70.0)},
            {"parameter_groups": ParameterGroups(HERE, 200, 2, 2.0)},
            "200 parameter groups where 2 would do, which takes about 10 ms",  # The whole update takes no more.
        ),
        (
            "validation_with_gradients",
            {"validation_pass": ValidationPass(HERE, 90_000_000)},
            {"validation_pass": ValidationPass(HERE, 1_000_000)},
            "90 MB",
        ),
        (
            "long_validation",
            {"validation_pass": ValidationPass(HERE, None), "validation_s": 5.0},
            {"validation_pass": ValidationPass(HERE, None), "validation_s": 3.0},
            "5.0 s, or 33%",
        ),
    ],
)
def test_a_mistake_is_named_only_where_it_costs(code, costly, cheap, cost):
    (found,) = findings(**costly)
    assert (found.code, found.file, found.line) == (code, "train.py", 7)
    assert "train.py:7" in found.message and cost in found.message
    assert findings(**cheap) == []


def test_a_large_mistake_does_not_hide_a_smaller_one():
    attention = Attention(HERE, 2, 4.0, 2.0)
    assert findings(written_attention=attention) == []
    found = findings([TimedCalls(GC_COLLECT, THERE, 10, 600.0)], written_attention=attention)
    assert [each.code for each in found] == ["gc_in_loop", "hand_written_attention"]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("outer", "codes"), [("aten::empty", ["deterministic_fill"]), ("aten::ones", [])])
def test_only_a_fill_within_an_allocation_is_deterministic_modes(outer, codes, on_gpu):
    events = [mark("ProfilerStep#1", 0, 1000), host(outer, 0, 200), host("aten::fill_", 0, 200)]
    events += [host("aten::mm", 200, 800)]
    events += [*launched("fill", 10, 20, 100), *launched("sgemm", 210, 220, 400)] if on_gpu else []
    found = explain(events).findings
    assert [each.code for each in found] == codes
    assert all("20%" in each.message for each in found)


def test_workers_that_start_again_are_placed_at_their_loader():
    result = made_up.of_trials([made_up.trial([made_up.block([100.0] * 10)])], script="file")
    loader = Loader(num_workers=2, epoch_batches=20, epoch_start_ms=900.0, loader_made_at=HERE)
    found, *_ = made_up.changed(result, facts=Facts(loader=loader)).findings
    assert (found.code, found.file, found.line) == ("epoch_start_not_timed", "train.py", 7)
    assert "persistent_workers=True at train.py:7" in found.message


def test_a_traces_findings_get_their_places_from_the_script():
    analysis = Explanation(findings=[Finding("deterministic_fill", "It fills."), Finding("host_sync", "It waits.")])
    assert findings(analysis=analysis) == analysis.findings
    fill, waits = findings(analysis=analysis, deterministic_at=HERE, gpu_waits=[GpuWaits(THERE, 6), GpuWaits(HERE, 1)])
    assert [(each.file, each.line) for each in (fill, waits)] == [("train.py", 7), ("model.py", 9)]
    assert "6 time(s) at model.py:9, 1 time(s) at train.py:7" in waits.message
