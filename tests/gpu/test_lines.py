"""A kernel's time goes to the line that launched it."""

import pytest
from support.program import SCRIPTS

import profiler_kit


def test_each_kernel_goes_to_the_line_that_launched_it_and_none_to_the_line_that_waits():
    script = SCRIPTS / "gpu_lines.py"
    run = profiler_kit.watch(script, steps=2, mlflow=False, peak_flops="1e15", peak_bandwidth="1e12")
    comments = [text.partition("# ")[2] for text in script.read_text().splitlines()]
    lines = [each for each in run.results[0].analysis.lines if each.ms_per_step > 1]
    found = {(comments[each.line - 1], each.phase): each.ms_per_step for each in lines}
    assert list(found) == [("custom", "backward"), ("model", "forward"), ("update", "update")]
    assert [ms / lines[-1].ms_per_step for ms in found.values()] == pytest.approx([3, 2, 1], rel=0.1)
