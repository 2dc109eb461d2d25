import math

import pytest

from profiler_kit.analysis import intervals
from profiler_kit.analysis.intervals import Interval


def test_the_interval_is_students():
    found = intervals.paired([0.08, 0.09, 0.10, 0.11, 0.12])
    assert (found.centre, found.half_width) == pytest.approx((0.1, 2.7764 * 0.0158114 / math.sqrt(5)), rel=1e-4)


def test_four_rounds_carry_no_verdict():
    assert intervals.verdict(intervals.paired([1.0] * 4), 0.02) == "unclear"


@pytest.mark.parametrize(
    ("centre", "half_width", "verdict"),
    [
        (0.005, 0.01, "same"),
        (0.012, 0.005, "same"),
        (0.015, 0.01, "unclear"),
        (0.05, 0.06, "unclear"),
        (0.05, 0.04, "faster"),
        (-0.05, 0.04, "slower"),
    ],
)
def test_verdicts(centre, half_width, verdict):
    assert intervals.verdict(Interval(centre, half_width), 0.02) == verdict


def test_the_gate_needs_the_whole_interval():
    assert intervals.shows_slowdown(Interval(-0.10, 0.04), 0.05)
    assert not intervals.shows_slowdown(Interval(-0.10, 0.06), 0.05)
