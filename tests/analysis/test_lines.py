from types import SimpleNamespace

import pytest
from msgspec import structs
from support import made_up

from profiler_kit.analysis.lines import Side, line_changes, lines_of, pooled
from profiler_kit.core.explanations import Explanation
from profiler_kit.core.lines import Line, SampledLines
from profiler_kit.core.source import with_source
from profiler_kit.measure.schedule.samples import add_trials_lines


def line(number, phase, ms, source=""):
    return Line(file="/w/train.py", line=number, function="main", phase=phase, ms_per_step=ms, source=source)


def sampled(*lines, steps=100):
    return SampledLines(steps=steps, samples=400, lines=list(lines), folder="/w")


def traced(*lines, **fields):
    return Explanation(file="", events=1, steps=3, span_ms=1, lines=list(lines), **fields)


def times(lines):
    return {(each.line, each.phase): round(each.ms_per_step, 6) for each in lines}


def test_backward_goes_to_the_forward_lines_at_the_timed_pace_and_its_rest_stays():
    seen = sampled(line(3, "forward", 10), line(9, "backward", 40))
    trace = traced(line(3, "backward", 12), line(4, "backward", 60), phase_ms={"backward": 80})
    found = lines_of(seen, trace, {"forward": 10, "backward": 40}, on_gpu=False)
    assert times(found) == {(4, "backward"): 30, (3, "forward"): 10, (3, "backward"): 6, (9, "backward"): 4}
    assert (found[0].file, found[0].line, found[0].share) == ("train.py", 4, 0.6)


def test_on_a_gpu_kernels_go_to_the_line_that_launched_them_and_nothing_to_the_one_that_waited():
    seen = sampled(line(4, "forward", 50), line(5, "forward", 30), line(8, "data", 20))
    trace = traced(line(3, "forward", 50), waiting_lines=[("/w/train.py", 4)])
    phases = {"data": 20, "forward": 80}
    assert times(lines_of(seen, trace, phases, on_gpu=True)) == {
        (3, "forward"): 50,
        (5, "forward"): 30,
        (8, "data"): 20,
    }
    assert times(lines_of(seen, None, phases, on_gpu=True)) == {(8, "data"): 20}


def test_trials_are_pooled_by_their_steps_and_too_few_samples_name_no_line():
    both = pooled(sampled(line(1, "other", 10), steps=30), sampled(line(1, "other", 2), line(2, "other", 8), steps=10))
    assert times(both.lines) == {(1, "other"): 8, (2, "other"): 2}
    assert lines_of(structs.replace(both, samples=5), None, {"other": 10}, on_gpu=False) == []


def test_a_line_that_moved_is_no_change_and_one_that_was_edited_is_one():
    before = [line(5, "other", 20, "log(loss)"), line(8, "other", 10, "time.sleep(0.01)")]
    after = [line(7, "other", 20, "log(loss)"), line(5, "other", 30, "time.sleep(0.03)"), line(9, "data", 6, "f()")]
    found = line_changes(Side(before, 2000), Side(after, 2000))
    assert [(each.line, each.before_ms, each.after_ms) for each in found] == [(5, 10, 30), (9, 0, 6)]


def test_an_edited_line_needs_less_evidence():
    before, after = ([line(1, "other", ms, f"sleep({ms})"), line(2, "other", 20, "log()")] for ms in (10, 18))
    assert [each.line for each in line_changes(Side(before, 70), Side(after, 70))] == [1]


@pytest.mark.parametrize(("samples", "named"), [(50, 0), (5000, 2)])
def test_a_difference_that_sampling_can_explain_names_no_line(samples, named):
    before, after = ([line(1, "other", ms, "first()"), line(2, "other", 40 - ms, "second(x)")] for ms in (20, 24))
    assert len(line_changes(Side(before, samples), Side(after, samples))) == named


def test_a_line_that_one_side_had_too_few_samples_of_is_no_change():
    before = [line(1, "forward", 36, "model(x)")]
    after = [*before, line(2, "update", 4, "zero_grad()")]
    assert [len(line_changes(Side(before, count), Side(after, count))) for count in (20, 500)] == [0, 1]


def test_the_stored_source_has_no_secret(tmp_path):
    (path := tmp_path / "train.py").write_text('API_KEY = "d41d8cd98f00b204e980"\nfit()\n')
    slow = structs.replace(line(2, "other", 1), file=str(path))
    found = with_source(SampledLines(steps=1, samples=1, lines=[], folder=str(tmp_path)), [slow])
    assert found.source == {"train.py": {1: 'API_KEY = "***"', 2: "fit()"}}


@pytest.mark.parametrize(("in_rounds", "expected"), [(7, 22), (50, 50)])
def test_a_long_trials_samples_count_where_the_rounds_gave_too_few(in_rounds, expected):
    def lines(wanted=bool):
        return structs.replace(sampled(line(1, "other", 10)), samples=in_rounds + 15 * wanted(range(900, 901)))

    trial = structs.replace(made_up.trial([made_up.block([10] * 5)]), later=[made_up.block([10] * 5)])
    measurement = made_up.measurement([trial])
    add_trials_lines(measurement, trial, SimpleNamespace(lines=lines, failure=None))
    assert measurement.sampled.samples == expected
