"""py-spy on real scripts."""

import logging
import re
import subprocess

import pytest
from support.program import SCRIPTS

import profiler_kit
from profiler_kit.measure.commands.watching import stall_watch
from profiler_kit.measure.stacks.sampler import StackSampler
from profiler_kit.reports import page
from profiler_kit.reports.page.content import page_of

pytestmark = pytest.mark.slow

SCRIPT = SCRIPTS / "slow_lines.py"
SLOW, HANGS = (
    next(number for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith(mark))
    for mark in ("# slow", "# hangs")
)


def findings(result):
    return {each.code: each for each in result.findings}


@pytest.mark.parametrize("how", ["spawn", "thread"])
def test_the_wait_for_data_goes_to_the_line_in_the_worker(how):
    run = profiler_kit.watch(SCRIPT, [how], mlflow=False, trace=False)
    first = run.results[0].lines[0]
    assert (first.line, first.phase, first.function) == (SLOW, "data", "Rows.__getitem__")
    assert first.source == "time.sleep(0.04)  # slow" and 0.5 < first.share < 0.95
    assert findings(run.results[0])["input_bound"].line == SLOW
    assert re.search(rf"%{SLOW} +time\.sleep\(0\.04\)", re.sub("<[^<>]*>", "", page.render(page_of(run))))


def test_a_run_that_slows_down_and_then_hangs_in_a_forked_worker(monkeypatch, caplog):
    monkeypatch.setattr(stall_watch, "LEAST_S", 1.5)
    with caplog.at_level(logging.WARNING):
        (result,) = profiler_kit.watch(SCRIPT, ["hang"], mlflow=False, trace=False, timeout=6).results
    found = findings(result)
    assert (result.status, found["stalled"].line, found["slowed_down"].line) == ("timeout", HANGS, SLOW)
    assert abs(result.slowdown.step - 41) <= 3 and result.slowdown.phase == "data"
    at_once, at_the_end = caplog.messages[-2:]
    assert at_once.endswith("The script goes on.") and at_the_end.startswith("No step has ended for 6 s. Loader worker")
    assert f"is at slow_lines.py:{HANGS}, in Rows.__getitem__, calling Event.wait. The script waits at" in at_once


def test_a_process_that_cannot_be_read_gives_the_reason():
    with subprocess.Popen(["sleep", "60"]) as other:
        sampler = StackSampler(other.pid, 100)
        sampler.join(30)
        other.kill()
    assert "python" in sampler.failure.lower() and sampler.lines() is None
