"""What a script's verdict covers, on made-up step times that go through the real policy."""

import math
import random

import pytest
from support import made_up

from profiler_kit.analysis import coverage
from profiler_kit.analysis.comparison import compare_paired
from profiler_kit.analysis.results import results_of
from profiler_kit.core.config import Plan
from profiler_kit.core.measurement import Block, Trial, WarmUp
from profiler_kit.measure.policies.compare import next_round
from profiler_kit.measure.policies.long_trial import long_trial
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.script_turns import ScriptTurns
from profiler_kit.reports.coverage import covers

DEFAULT, STATED = Plan(default_time=True, fail_slower=0.05), Plan(time_s=10, fail_slower=0.05)
TURN = 20


def steady(ms):
    return lambda step: ms


def with_rare(ms, extra_ms, every):
    return lambda step: ms + extra_ms * (step % every == 0)


def with_stage(before_ms, after_ms, first):
    return lambda step: after_ms if step >= first else before_ms


def jitter(rng, side):
    bias = rng.gauss(0, 0.002)
    return lambda step, ms: ms * math.exp(bias + rng.gauss(0, 0.02))


def processes_differ(rng, side):
    bias = rng.gauss(0, 0.07)
    return lambda step, ms: ms * math.exp(bias + rng.gauss(0, 0.1))


def spikes(rng, side):
    """One step in 50 waits, for 10 ms or more. One in 2,000 waits over 400 ms."""
    return lambda step, ms: ms + (min(5000, 10 * rng.paretovariate(1)) if rng.random() < 0.02 else 0)


def load_comes_and_goes(rng, side):
    """For about 3 s at a time, everything takes twice as long."""
    factor = rng.choice([1, 2])

    def noise(step, ms):
        nonlocal factor
        factor = 3 - factor if rng.random() < 1 / 300 else factor
        return ms * factor * rng.uniform(0.97, 1.03)

    return noise


def measure(scripts, noise=jitter, plan=DEFAULT, seed=0, took_turns=True):
    """Five rounds of each script, which is a function from a step's number to its time."""
    rng, group = random.Random(seed), [made_up.measurement([], script="file", threads=at + 1) for at in range(2)]
    for each in group:
        each.plan = plan
    for number in range(5):
        planned, noises = long_trial(group, number, 1.0), [noise(rng, side) for side in range(2)]
        for each in group:
            warm_up = WarmUp(first_step_ms=10, steps=5, step_ms=10)
            each.trials.append(Trial(round=number, sitting=number, took_turns=took_turns, warm_up=warm_up))
        last, later_s = 6, 0
        while last < 86 or (planned and not planned.is_over(last, later_s / 2 / planned.seconds)):
            for each, script, disturbed in zip(group, scripts, noises, strict=True):
                times = [disturbed(step, script(step)) for step in range(last + 1, last + TURN + 1)]
                block = Block(phase_ms={"forward": times}, wall_s=sum(times) / 1000)
                (each.trials[-1].blocks if last < 86 else each.trials[-1].later).append(block)
                later_s += block.wall_s * (last >= 86)
            last += TURN
    return group


def judged(*scripts, **options):
    results, best = results_of(measure(scripts, **options), cores=2)
    return results, results[1].comparison, best


def said(results):
    return covers(results, ["#1", "#2"])[0].text


@pytest.mark.parametrize(("ms", "verdict"), [(10, "same"), (11, "slower"), (8, "faster")])
def test_uniform_steps_keep_their_verdict_and_get_one_long_trial(ms, verdict):
    results, found, best = judged(steady(10), steady(ms))
    assert (found.verdict, best.best) == (verdict, int(ms < 10))
    assert [bool(trial.later) for trial in results[1].trials] == [False, False, False, True, False]
    assert results[1].coverage.ran_to > 700 and said(results).startswith("Timed: steps 7 to 86 of the script. One")


def test_work_in_every_500th_step_is_timed_and_fails_the_gate():
    results, found, _ = judged(steady(10), with_rare(10, 5000, 500))
    steps = results[1].coverage.last_step - 6
    assert (found.verdict, found.regression, results[1].coverage.found.steps) == ("slower", True, [500])
    assert results[1].step_ms.mean == pytest.approx(10 + 5000 / steps, rel=0.02)
    assert found.step_ms == pytest.approx(results[1].step_ms.mean, rel=0.01) and "In two long trials" in said(results)


@pytest.mark.parametrize(
    ("ms", "plan", "reaches"), [(25, DEFAULT, True), (25, Plan(time_s=20), False), (50, DEFAULT, False)]
)
def test_only_the_default_time_is_stretched_to_pass_step_500(ms, plan, reaches):
    assert (coverage.weigh(measure([steady(ms)] * 2, plan=plan)).ran_to > 500) is reaches


def test_where_the_budget_allows_no_second_long_trial_the_verdict_is_unclear_and_names_the_steps():
    results, found, best = judged(steady(10), with_rare(10, 5000, 500), plan=STATED)
    assert (found.verdict, found.unclear_because, found.regression, best) == ("unclear", "later_steps", False, None)
    assert found.steps_to_settle == 500 and "--steps 500" in found.note and found.low < 0.6
    assert "in step 500" in said(results) and sum(bool(trial.later) for trial in results[1].trials) == 1


def test_a_checkpoint_on_both_sides_lowers_a_speed_up_and_leaves_its_verdict():
    for plan in (DEFAULT, STATED):
        results, found, best = judged(with_rare(10, 200, 150), with_rare(5, 200, 150), plan=plan)
        assert (found.verdict, best.best, results[0].coverage.found.every) == ("faster", 1, 150)
        assert found.low < (10 + 200 / 150) / (5 + 200 / 150) + 0.03 and found.high > 1.7


def test_training_after_a_sweep_decides_the_best_config():
    scripts = with_stage(6, 45, 101), with_stage(6, 20, 101)
    results, found, best = judged(*scripts, took_turns=False)
    work = results[0].coverage.found
    assert (found.verdict, best.best, work.steps, round(work.ms)) == ("faster", 1, [101], 45)
    assert judged(*scripts, plan=Plan(time_s=8), took_turns=False)[2] is None


def test_a_small_later_slow_down_shows_against_the_trial_beside_it():
    results, found, _ = judged(steady(10), with_stage(10, 11.5, 200))
    assert found.verdict == "slower" and results[1].coverage.found.steps[0] == pytest.approx(200, abs=2)


def test_a_stall_that_the_second_long_trial_does_not_repeat_is_noise():
    stalls = iter([1000, 0])
    results, found, _ = judged(steady(10), lambda step: 10 + (next(stalls) if step == 300 else 0))
    assert (found.verdict, results[1].coverage.found, results[1].coverage.last_step) == ("same", None, 86)


def test_a_busy_spell_in_one_long_trial_does_not_hide_rare_work():
    spells = iter([20] * 100)
    rare = with_rare(10, 5000, 500)
    results, found, _ = judged(steady(10), lambda step: rare(step) + (next(spells, 0) if step > 406 else 0))
    assert (found.verdict != "same", results[1].coverage.found.steps) == (True, [500])


def test_a_single_config_names_its_later_stage():
    (alone,) = measure([with_stage(6, 45, 51)] * 2)[:1]
    del alone.trials[1:]
    assert "from step 51 on" in covers(results_of([alone], cores=2)[0], ["it"])[0].text


def test_steps_that_did_not_end_in_time_leave_no_same():
    group = measure([steady(10), steady(10)])
    del group[1].trials[3].later[20:]
    group[1].trials[3].unfinished_s = 10.0
    results, _ = results_of(group, cores=2)
    assert (results[1].comparison.unclear_because, results[1].coverage.found.steps) == ("later_steps", [486])


@pytest.mark.parametrize("seconds", [3, 10, 60])
def test_a_stated_time_holds_the_long_trials_too(seconds):
    group = measure([steady(seconds * 1.25)] * 2, plan=Plan(time_s=100))
    for each in group:
        each.plan, each.trials = Plan(time_s=seconds), each.trials[:3]
    planned = long_trial(group, 3, seconds / 10)
    assert planned.seconds == pytest.approx({3: 1.5, 10: 5, 60: 15}[seconds], rel=0.02)


def test_no_further_round_gets_the_time_that_a_long_trial_took():
    assert next_round(measure([steady(12.5)] * 2, processes_differ, STATED), 5) is None
    assert next_round(measure([steady(12.5)] * 2, processes_differ, DEFAULT), 5)


def rates(noise, plan, runs):
    """Of identical scripts: the false verdicts with and without the long trials, and how often those had a say."""
    false = before = revised = 0
    for seed in range(runs):
        group = measure([steady(10)] * 2, noise, plan, seed, took_turns=noise is not load_comes_and_goes)
        early = compare_paired(*group, 1, plan.tolerance, None).verdict
        changes = bool(coverage.weigh(group).ratios)
        verdict = results_of(group, cores=2)[0][1].comparison.verdict if changes else early
        false, before = false + (verdict in ("faster", "slower")), before + (early in ("faster", "slower"))
        revised += verdict != early
    return false, before, revised


@pytest.mark.parametrize("noise", [processes_differ, spikes, load_comes_and_goes])
def test_noise_gives_no_more_false_verdicts_than_without_long_trials(noise):
    for plan in (DEFAULT, STATED):
        false, before, revised = rates(noise, plan, 30)
        assert false <= before and revised <= 2


@pytest.mark.parametrize(("extra_ms", "steps"), [(400, 16), (0, 10)])
def test_a_round_after_the_first_times_whole_intervals_of_the_long_steps(extra_ms, steps):
    measurement = made_up.measurement([[5.0]])
    times = list(map(with_rare(5 if extra_ms else 30, extra_ms, 16), range(7, 87)))
    warm_up = WarmUp(first_step_ms=5, steps=5, step_ms=5)
    measurement.trials = [Trial(round=0, sitting=0, warm_up=warm_up, blocks=[Block(phase_ms={"data": times})])]
    job = Job(measurement.config, None, measurement, None)
    assert ScriptTurns([job], 3)._stretch(job, 1, 0.3) == steps
