import psutil
import pytest
from support.program import codes, still_running, wait_for

import profiler_kit


def test_two_ranks_against_one_with_a_straggler(measure):
    run = measure(":ranked", ranks=[1, 2], arg={"fault": "slow"}, steps=6, trace=True)
    one, two = run.results
    fast, slow = two.ranks
    assert (one.ranks, one.scaling_efficiency, one.exposed_communication_ms) == ([], None, None)
    assert two.phase_ms["forward"] >= 49 and fast.phase_ms["communication"] > slow.phase_ms["communication"]
    assert two.samples_per_s == pytest.approx(2 * 4000 / two.step_ms.median)
    assert two.scaling_efficiency == pytest.approx(two.comparison.speedup / 2)
    assert two.findings[codes(two).index("straggler")].message.startswith("Rank 1 works")
    assert "setting_had_no_effect" not in codes(two)
    traces = profiler_kit.analyze(fast.trace, slow.trace).traces
    assert [(trace.rank, trace.steps) for trace in traces] == [(0, 3), (1, 3)]


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("die", "crashed", "Rank 1 was killed by SIGKILL"),
        ("raise", "error", "Rank 1: ValueError"),
        ("hang", "timeout", "s. Rank 1 is at toys.py"),
    ],
)
def test_a_rank_that_fails_is_a_row_and_leaves_no_process(measure, tmp_path, fault, status, said):
    (pids := tmp_path / "pids").mkdir()
    timeout = 8 if fault == "hang" else None
    one, two = measure(":ranked", ranks=[1, 2], arg={"fault": fault, "pids": str(pids)}, timeout=timeout).results
    assert (one.status, two.status, two.step_ms) == ("ok", status, None) and said in two.message
    started = {int(path.name) for path in pids.iterdir()}
    assert len(started) == 6  # The two ranks are tried alone too, and the baseline then starts again.
    wait_for(lambda: not still_running(each for each in psutil.process_iter() if each.pid in started), 10)


def test_ranks_have_no_part_in_inference(measure):
    assert measure(":mlp", ranks=2, inference=True).results[0].status == "unsupported"
