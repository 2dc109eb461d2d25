import pytest
from msgspec import structs
from support import made_up
from support.program import codes
from support.stored import copy_runs

from profiler_kit import load_run
from profiler_kit.analysis.results import measurement_of, results_of, with_analyses


def faulting(faults, system_s):
    return made_up.of_trials([made_up.trial([made_up.block([100] * 4, page_faults=faults, system_s=system_s)])])


def test_the_finding_gives_the_share_and_the_setting_to_try():
    result = faulting(80_000, 0.16)
    assert (result.page_faults_per_step, result.system_ms_per_step) == (20_000, 40)
    (message,) = [each.message for each in result.findings if each.code == "page_faults"]
    assert "20,000 page faults" in message and "40%" in message and "--allocator retain" in message


@pytest.mark.parametrize(("faults", "system_s"), [(40, 0.16), (80_000, 0.01), (None, 0.16)])
def test_it_takes_both_the_faults_and_the_time(faults, system_s):
    assert "page_faults" not in codes(faulting(faults, system_s))


def test_a_difference_that_page_faults_make_is_not_put_down_to_the_operators():
    copy_runs()
    stored = load_run("one")
    fast, slow = (measurement_of(stored.results[0]) for _ in range(2))
    fast.trials = [made_up.trial([made_up.block([60] * 3, page_faults=0)], at) for at in range(5)]
    slow.trials = [made_up.trial([made_up.block([100] * 3, page_faults=60_000, system_s=0.12)], at) for at in range(5)]
    results = with_analyses(structs.replace(stored, results=results_of([slow, fast], 2)[0]), [slow, fast])
    (change,) = results[1].comparison.why
    assert (change.name, change.ms) == ("page faults", pytest.approx(-40))
