"""Lines in traces that are written by hand."""

import pytest
from support.traces import explain, gpu_step, host, launched, mark, node, recorded

PLACES = [["a%20b.py", 10, "forward"], ["train.py", 20, "main"], ["train.py", 30, "hook"]]


def log(*threads, base_ns=0):
    """Each thread is its changes of line: microseconds, the next sequence number and the place."""
    written = [
        {"tid": tid, "at_ns": [1000 * at for at in times], "sequence": sequences, "place": places}
        for tid, (times, sequences, places) in enumerate((zip(*each, strict=True) for each in threads), 1)
    ]
    lines = {"start_ns": base_ns, "places": PLACES, "threads": written}
    return {"baseTimeNanoseconds": base_ns, "profkit": {"lines": lines}}


def rows(found):
    return [(each.file, each.line, each.phase, each.calls, round(1000 * each.ms_per_step)) for each in found.lines]


def test_a_kernel_of_autograds_thread_goes_to_the_forward_line_unless_that_thread_runs_a_line():
    events = [
        *gpu_step(),
        *launched("hooks_kernel", 460, 950, 20, tid=2),
        *launched("ncclDevKernel_AllReduce", 480, 600, 300, tid=2, stream=8),
    ]
    main, autograd = [(90, 5, 0), (250, 6, -1), (700, 6, 1)], [(450, 0, 2), (470, 0, -1)]
    assert rows(explain(events, **log(main, autograd, base_ns=1_790_000_000 * 10**9))) == [
        ("a b.py", 10, "backward", "aten::conv2d", 400),
        ("a b.py", 10, "forward", "aten::conv2d", 300),
        ("train.py", 20, "update", "aten::add_", 50),
        ("train.py", 30, "backward", "hooks_kernel", 20),
    ]


def test_on_a_cpu_a_node_has_the_gap_after_it_and_one_without_a_forward_is_left_out():
    events = [
        mark("ProfilerStep#1", 50, 950),
        recorded("aten::mul", 100, 5, 5),
        recorded("aten::cumsum", 110, 5, 6),
        node("CumsumBackward0", 300, 100, 6, tid=1),
        node("MulBackward0", 410, 50, 5, tid=1),
        host("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 460, 7),
        node("SinBackward0", 470, 200, 4, tid=1),
    ]
    main = [(90, 5, 0), (108, 6, 1), (250, 7, -1), (420, 7, 2), (440, 7, -1), (700, 7, 1)]
    assert rows(explain(events, **log(main))) == [
        ("train.py", 20, "backward", "aten::cumsum", 110),
        ("a b.py", 10, "backward", "aten::mul", 40),
        ("train.py", 30, "backward", None, 20),
    ]


@pytest.mark.parametrize("header", [{}, {"profkit": {"lines": 3}}, log([(90, 5, 7)]), log([(1 << 70, 5, 0)])])
def test_a_trace_without_a_sound_log_has_no_lines(header):
    assert explain(gpu_step(), **header).lines == []
