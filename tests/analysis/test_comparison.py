import pytest
from support.made_up import around, block, changed, of_trials, result, run, trial

from profiler_kit import compare
from profiler_kit.core.measurement import Numerics


def test_drift_that_both_sides_share_cancels():
    drift = [10.0, 14.0, 9.0, 20.0, 11.0]
    baseline, candidate = run(result(drift), result([ms / 1.25 for ms in drift], precision="bf16")).results
    assert baseline.comparison is None
    found = candidate.comparison
    assert ((found.speedup, found.low, found.high), found.verdict) == (pytest.approx((1.25,) * 3), "faster")


def test_batch_sizes_are_compared_by_throughput():
    _, larger = run(result(around(10), batch_size=4), result(around(16), batch_size=8)).results
    assert (larger.comparison.speedup, larger.comparison.verdict) == (pytest.approx(1.25), "faster")


def test_unclear_says_what_is_known():
    found = run(result([10.0] * 5), result(around(10, wobble=0.02), precision="bf16")).results[1].comparison
    assert found.verdict == "unclear"
    assert found.note.startswith("No difference beyond 5%")


def test_the_best_is_sound_and_its_ties_are_named():
    wrong = changed(result(around(2), precision="fp16"), numerics=Numerics(ok=False))
    close = [result(around(5), precision="bf16"), result(around(5.02), precision="bf16-true")]
    (best,) = run(result([10.0] * 5), wrong, *close).best
    assert (best.best, best.ties) == (2, [3])


def test_a_config_that_could_not_be_checked_is_never_best():
    unchecked = changed(result(around(2), precision="bf16"), numerics=Numerics(ok=None))
    (best,) = run(result([10.0] * 5), unchecked).best
    assert (best.best, best.ties) == (0, [])


def test_an_unproven_gain_leaves_the_baseline_best():
    (best,) = run(result([10.0] * 5), result(around(9.7, wobble=0.05), precision="bf16")).best
    assert (best.best, best.ties) == (0, [1])


def test_compiling_pays_off_against_the_same_config_uncompiled():
    compiled = result([4.0] * 5, first_step_ms=3004.5, precision="bf16", compile="on")
    results = run(result([10.0] * 5), result([5.0] * 5, precision="bf16"), compiled).results
    assert results[2].break_even_steps == 3001


@pytest.mark.parametrize(
    ("later", "environment", "verdict", "said"),
    [
        (around(20), {}, "slower", None),
        (around(11), {}, "unclear", None),
        ([20.0], {}, "unclear", "No verdict from 1 round"),
        (around(20), {"cpu": "Another"}, "unclear", "No verdict across unlike hardware"),
    ],
)
def test_stored_runs_get_only_the_verdict_that_they_carry(later, environment, verdict, said):
    compared = compare(run(result(around(10))), run(result(later), id="later", **environment))
    found = compared.results[1].comparison
    assert (found.verdict, found.paired) == (verdict, False)
    assert (found.note or "").startswith(said or "")
    assert any("hardware differs" in note for note in compared.notes) == bool(environment)


def test_stored_runs_show_what_differs():
    compared = compare(run(result([10.0])), run(result([9.0], precision="bf16"), id="later", torch="2.12.0"))
    assert {row.name: row.values for row in compared.differences} == {
        "precision": ["fp32", "bf16"],
        "torch": ["2.11.0", "2.12.0"],
    }


@pytest.mark.parametrize(("before", "shown"), [({"flush_denormal": False}, ["environment.flush_denormal"]), ({}, [])])
def test_the_state_of_the_process_is_a_difference_where_both_recorded_it(before, shown):
    first, later = (changed(result([10.0]), environment=state) for state in (before, {"flush_denormal": True}))
    assert [row.name for row in compare(run(first), run(later, id="later")).differences] == shown


def test_a_stored_result_is_held_against_its_own_model():
    def stored(id, *names, **settings):
        return run(*(result(around(10 * len(name)), model=name, **settings) for name in names), id=id)

    compared = compare(stored("a", "s", "large"), stored("b", "large", "new", optimizer="sgd"), fail_slower="5%")
    large, new = compared.results[2:]
    assert (large.baseline, large.comparison.regression, new.baseline, new.comparison) == (1, False, None, None)


def test_too_few_rounds_name_no_best_and_no_ties():
    assert run(result([10]), result([30], precision="bf16")).best == []


@pytest.mark.parametrize(("waited_ms", "speedup"), [(20.0, 1.0), (None, 0.5)])
def test_time_spent_in_line_for_a_core_is_not_held_against_a_config(waited_ms, speedup):
    def side(ms, waited_ms, **settings):
        return of_trials([trial([block([ms] * 2, waited_ms=waited_ms)] * 3, round) for round in range(5)], **settings)

    _, kept_waiting = run(side(10, 0.0), side(20, waited_ms, precision="bf16")).results
    assert (kept_waiting.comparison.speedup, kept_waiting.step_ms.median) == pytest.approx((speedup, 20))
