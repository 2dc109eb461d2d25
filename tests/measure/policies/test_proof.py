"""Stopping a proof early, on made-up noise that goes through the real policy."""

import itertools
import math
import random

import pytest
from support import made_up

from profiler_kit.analysis.comparison import compare_paired
from profiler_kit.analysis.results import results_of
from profiler_kit.core.config import Plan
from profiler_kit.core.measurement import Block
from profiler_kit.measure.policies import proof
from profiler_kit.measure.policies.compare import next_round
from profiler_kit.measure.policies.long_trial import long_trial

NOISES = {
    "normal": lambda rng: rng.gauss(0, 1),
    "heavy tails": lambda rng: rng.gauss(0, 1) / math.sqrt(rng.gammavariate(1.5, 2)),
    "skewed": lambda rng: rng.expovariate(1) - 1,
}
"""Of one trial's log step, with a standard deviation of 1."""


def prove(speedup, noise=lambda: 0.0, **plan):
    """Starts take 30 s. Gives the baseline and the finalist once the policy has had enough."""
    group = [made_up.measurement([]) for _ in range(2)]
    group[0].plan = Plan(**{"sequential": True} | plan)
    for number in itertools.count():
        if not (chosen := next_round(group, number)):
            return group
        for each, ms in zip(group, (10, 10 / speedup), strict=True):
            block = Block(phase_ms={"forward": [ms * math.exp(noise())]}, wall_s=chosen.budget_s)
            each.trials.append(made_up.trial([block], number))
            each.trials[-1].start_s = 30


def proofs(speedup, noise, spread, runs):
    """`spread` is the standard deviation of a round's log ratio."""
    rng = random.Random(1)
    groups = (prove(speedup, lambda: NOISES[noise](rng) * spread / math.sqrt(2)) for _ in range(runs))
    return [compare_paired(*group, 1, 0.02, None) for group in groups]


def test_two_rounds_prove_a_gain_of_two_and_name_the_best():
    (_, result), best = results_of(prove(2), cores=2)
    found = result.comparison
    assert (found.rounds, found.verdict, best.best) == (2, "faster", 1)
    assert (found.low, found.high) == pytest.approx((1.863, 2.147), abs=0.001)  # They agree exactly, which is luck.


@pytest.mark.parametrize(
    ("speedup", "plan"), [(1, {}), (1.05, {}), (0.5, {}), (2, {"sequential": False}), (2, {"rounds": 5})]
)
def test_nothing_but_a_large_gain_in_a_sequential_plan_stops_early(speedup, plan):
    assert len(prove(speedup, **plan)[0].trials) == 5


def test_a_gain_with_a_wide_interval_goes_on_while_there_is_time():
    noise = itertools.chain([0, 0.025, 0, -0.025], itertools.repeat(0))
    group = prove(2, lambda: next(noise))
    assert len(group[0].trials) == 3
    for each in group:
        each.trials.pop()
    assert 1.1 < proof.shown_gain(group, 2).low < 1.2


def test_a_very_large_gain_goes_on_until_it_is_known_within_a_half():
    noise = itertools.chain([0, 0.025, 0, -0.025], itertools.repeat(0))
    assert len(prove(16, lambda: next(noise))[0].trials) == 3


def test_a_resumed_proof_takes_its_last_round_again():
    assert next_round(prove(2), 1)


@pytest.mark.parametrize(("later_ms", "stops"), [(5.0, True), (20.0, False)])
def test_a_gain_that_a_scripts_later_steps_lose_does_not_stop_the_rounds(later_ms, stops):
    group = [made_up.measurement([], script="file") for _ in range(2)]
    for each, ms in zip(group, (10.0, 5.0), strict=True):
        each.plan = Plan(sequential=True)
        each.trials = [made_up.trial([made_up.block([ms] * 20)] * 4, number) for number in range(2)]
    assert long_trial(group, 1, 1.0)
    for each, later in zip(group, (10.0, later_ms), strict=True):
        each.trials[1].later = [made_up.block([later] * 20)] * 15
    assert (next_round(group, 2) is None) == stops


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("spread", [0.03, 0.3])
def test_a_gain_is_claimed_at_most_once_in_twenty_where_there_is_none(noise, spread):
    assert sum(each.verdict == "faster" for each in proofs(1, noise, spread, 400)) <= 20


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("speedup", [1.2, 2])
def test_the_interval_holds_the_truth_wherever_the_rounds_stop(noise, speedup):
    found = proofs(speedup, noise, 0.07, 400)
    assert sum(each.low <= speedup <= each.high for each in found) >= 0.94 * 400
    assert len({each.rounds for each in found}) > 2


@pytest.mark.parametrize(("speedup", "rounds"), [(2, 2), (1.3, 3), (1.15, 4), (1.05, 5)])
def test_most_proofs_take_no_more_rounds_than_a_budget_expects(speedup, rounds):
    assert proof.expected_rounds(speedup) == rounds
    assert sum(min(each.rounds, 5) <= rounds for each in proofs(speedup, "normal", proof.USUAL_SPREAD, 100)) > 55
