"""The truth that `scripts/bench_lines.py` holds profkit against."""

import bench_lines
import pytest
from bench_lines import Interval


def test_each_of_the_twenty_scripts_marks_one_line():
    assert len({bench_lines.marked_line(name) for name in bench_lines.SCRIPTS}) == 20


@pytest.mark.parametrize(("workers", "share"), [(0, 0.8), (1, 0.5), (2, 0.25)])
def test_a_workers_line_counts_only_while_the_training_waits(workers, share):
    ends = {"step": 1, "wait": 0.5, "line": 0.8}
    intervals = [Interval(kind, at, at + end, workers) for at in range(20) for kind, end in ends.items()]
    assert bench_lines.true_share(intervals) == pytest.approx(share)
