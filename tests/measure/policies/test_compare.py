"""The stopping rule itself, on made-up noise."""

import itertools
import math
import random

import pytest
from support import made_up

from profiler_kit.analysis.comparison import compare_paired
from profiler_kit.core.config import Plan
from profiler_kit.core.measurement import Block
from profiler_kit.measure.policies.compare import CLOSE_CALL_S, next_round, starting_s, timed_s


def simulate(configs, log_step, failed=(), start_s=0.0, turn_noise=None, **plan):
    """`log_step(config, round)` is how long that trial's step is. Gives the measurements and the rounds.

    With `turn_noise`, a trial has a turn every 50 ms, and each is off by what that gives.
    """
    group = [made_up.measurement([], "error" if index in failed else "interrupted") for index in range(configs)]
    group[0].plan, rounds = Plan(**plan), []
    for number in itertools.count():
        if not (chosen := next_round(group, number)):
            return group, rounds
        rounds.append(chosen)
        for index in chosen.members:
            level, count = log_step(index, number), max(3, round(chosen.budget_s / 0.05)) if turn_noise else 1
            logs = [level + (turn_noise() if turn_noise else 0) for _ in range(count)]
            blocks = [Block(phase_ms={"forward": [10 * math.exp(x)]}, wall_s=chosen.budget_s / count) for x in logs]
            group[index].trials.append(made_up.trial(blocks, number))
            group[index].trials[-1].start_s = start_s


def wobbling(*sizes):
    return lambda config, round: sizes[config] * (-1) ** round


def test_a_config_alone_gets_one_round_with_all_the_time():
    assert simulate(1, wobbling(0))[1] == [([0], 10)]


def test_narrow_intervals_stop_at_five_rounds():
    assert simulate(2, wobbling(0, 0.001))[1] == [([0, 1], 1)] * 5


def test_spare_time_goes_to_the_wide_intervals_whatever_their_verdict():
    clear, unclear, narrow = (
        lambda round, gap=gap, size=size: gap + size * (-1) ** round for gap, size in ((2, 0.2), (0, 0.15), (0, 0.02))
    )
    _, rounds = simulate(4, lambda config, round: [lambda _: 0, clear, unclear, narrow][config](round))
    assert rounds[5].members == [0, 1, 2]
    assert sum(len(members) * budget_s for members, budget_s in rounds) == pytest.approx(4 * 10, rel=0.05)


def test_costly_starts_get_fewer_and_longer_rounds():
    assert [budget_s for _, budget_s in simulate(2, wobbling(0, 0.2), start_s=30)[1]] == [1] * 5 + [5]


def noisy(rng, between, within):
    group, rounds = simulate(2, lambda *_: rng.gauss(0, between), start_s=0.3, turn_noise=lambda: rng.gauss(0, within))
    return compare_paired(*group, 1, 0.02, None), rounds


def test_where_processes_differ_more_than_steps_the_rounds_are_more_and_shorter():
    rng = random.Random(3)
    by_process, by_step = (noisy(rng, *sizes)[1] for sizes in ((0.05, 0.01), (0, 0.1)))
    assert len(by_process) >= 20 and len(by_step) <= 12
    assert sum(budget_s for _, budget_s in by_process) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize(("sizes", "cause"), [((0.1, 0.01), "processes"), ((0, 0.3), "machine")])
def test_an_unclear_verdict_says_what_keeps_it_so(sizes, cause):
    rng = random.Random(4)
    causes = [found.unclear_because for _ in range(10) if (found := noisy(rng, *sizes)[0]).verdict == "unclear"]
    assert causes.count(cause) > 0.6 * len(causes) >= 3


@pytest.mark.slow
def test_intervals_cover_the_truth_though_the_rounds_adapt():
    rng = random.Random(5)
    found = [noisy(rng, 0.015, 0.04)[0] for _ in range(150)]
    assert sum(each.low <= 1 <= each.high for each in found) >= 0.92 * len(found)


def test_rounds_that_agree_by_luck_do_not_make_the_interval_narrow():
    turns = itertools.cycle([-0.2, 0.0, 0.2, 0.1, -0.1] * 4 + [0.0] * 20)  # The baseline's, then the candidate's.
    group, _ = simulate(2, lambda config, _: 0.03 * config, turn_noise=lambda: next(turns), rounds=5, time_s=5)
    found = compare_paired(*group, 1, 0.02, None)
    assert found.speedup == pytest.approx(math.exp(-0.03)) and found.verdict == "unclear"


@pytest.mark.parametrize(("plan", "rounds"), [({"rounds": 7}, 7), ({"steps": 3}, 5)])
def test_given_counts_are_kept(plan, rounds):
    assert len(simulate(2, wobbling(0, 0.2), **plan)[1]) == rounds


def close_call(gap=0.0, size=0.06, **plan):
    return simulate(2, lambda config, round: config * (gap + size * (-1) ** round), start_s=0.2, **plan)[0]


def test_by_default_a_close_call_goes_on_until_its_trials_have_taken_their_time():
    baseline, candidate = close_call(default_time=True)
    assert CLOSE_CALL_S - 1 < timed_s(baseline) + len(baseline.trials) * starting_s(baseline) <= CLOSE_CALL_S
    assert "--rounds 64 with --time 64," in compare_paired(baseline, candidate, 1, 0.02, None).note


@pytest.mark.parametrize(
    ("case", "goes_on"),
    [
        ({}, False),
        ({"default_time": True, "size": 0.01}, False),
        ({"default_time": True, "gap": 0.2}, False),
        ({"default_time": True, "gap": 0.2, "fail_slower": 0.2}, True),
    ],
)
def test_a_given_time_a_narrow_interval_and_a_clear_difference_get_no_more(case, goes_on):
    assert (timed_s(close_call(**case)[0]) > 10.01) == goes_on


def test_only_the_close_call_among_several_gets_more_time():
    group, _ = simulate(3, lambda at, round: bool(at) * 0.06 * (-1) ** round + (at == 2), default_time=True)
    assert timed_s(group[1]) > 15 and timed_s(group[2]) == pytest.approx(10)


@pytest.mark.slow
def test_intervals_cover_the_truth_though_close_calls_go_on():
    rng = random.Random(6)
    groups = (simulate(2, lambda *_: rng.gauss(0, 0.013), default_time=True)[0] for _ in range(500))
    found = [compare_paired(*group, 1, 0.02, None) for group in groups]
    assert sum(each.low <= 1 <= each.high for each in found) >= 0.9 * len(found)  # 93%, less three standard errors.
    assert sum(each.verdict == "same" for each in found) >= 0.9 * len(found)


def test_a_config_that_only_faults_more_is_slower():
    rng, group = random.Random(7), [made_up.measurement([]) for _ in range(2)]
    for number, (each, more) in itertools.product(range(20), zip(group, (0, 1500), strict=True)):
        faults = [more + rng.choice([0, 0, 1000, 2000]) for _ in range(10)]
        blocks = [made_up.block([50 + 0.002 * count], page_faults=count, system_s=2e-6 * count) for count in faults]
        each.trials.append(made_up.trial(blocks, number))
    found = compare_paired(*group, 1, 0.02, None)
    assert found.verdict == "slower" and found.low < 51.5 / 54.5 < found.high


def test_a_failed_config_gets_no_round():
    assert simulate(3, wobbling(0, 0, 0), failed=[0])[1] == [([1, 2], 1)] * 5


def identical(rng, candidates, noise):
    baseline, *others = simulate(1 + candidates, lambda *_: noise(rng))[0]
    return [compare_paired(baseline, other, candidates, 0.02, None) for other in others]


NOISES = {
    "quiet": lambda rng: rng.gauss(0, 0.003),
    "at the stopping width": lambda rng: rng.gauss(0, 0.006),
    "noisy": lambda rng: rng.gauss(0, 0.04),
    "now and then a slow process": lambda rng: rng.gauss(0, 0.01) + 0.1 * (rng.random() < 0.1),
}


@pytest.mark.parametrize("noise", NOISES)
def test_intervals_cover_the_truth(noise):
    rng = random.Random(1)
    found = [identical(rng, 1, NOISES[noise])[0] for _ in range(2000)]
    assert 0.93 <= sum(each.low <= 1 <= each.high for each in found) / len(found) <= 0.98


@pytest.mark.parametrize("candidates", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (7, 15))])
def test_many_candidates_do_not_raise_the_rate_of_false_verdicts(candidates):
    rng = random.Random(2)
    runs = [identical(rng, candidates, NOISES["noisy"]) for _ in range(500)]
    assert sum(any(each.verdict in ("faster", "slower") for each in run) for run in runs) / len(runs) <= 0.07
