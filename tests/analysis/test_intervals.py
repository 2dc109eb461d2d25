import math
import random

import pytest

from profiler_kit.analysis import intervals
from profiler_kit.analysis.intervals import Interval
from profiler_kit.core.config import MIN_ROUNDS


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


def test_spare_rounds_go_by_width_whatever_the_verdict():
    found = {"clear": Interval(0.7, 0.2), "unclear": Interval(0.0, 0.15), "tight": Interval(0.02, 0.03)}
    assert intervals.widest(found, 0.02) == ["clear", "unclear"]
    assert intervals.widest({"done": Interval(0.02, 0.001)}, 0.02) == []


def simulate(rng, candidates, noise):
    """Identical configs under the stopping rule: five rounds, then as many trials again where they are needed."""
    ratios = {candidate: [] for candidate in range(candidates)}
    members, spare = list(ratios), 2 * MIN_ROUNDS * (candidates + 1)
    while members and spare > 0:
        baseline = noise(rng)  # Shared, as in a real round.
        for candidate in members:
            ratios[candidate].append(baseline - noise(rng))
        spare -= len(members) + 1
        found = {candidate: intervals.paired(ratios[candidate], candidates) for candidate in ratios}
        members = intervals.widest(found, 0.02)
    return list(found.values())


NOISES = {
    "quiet": lambda rng: rng.gauss(0, 0.003),
    "at the stopping width": lambda rng: rng.gauss(0, 0.006),
    "noisy": lambda rng: rng.gauss(0, 0.04),
    "now and then a slow process": lambda rng: rng.gauss(0, 0.01) + 0.1 * (rng.random() < 0.1),
}


@pytest.mark.parametrize("noise", NOISES)
def test_intervals_cover_the_truth_under_the_stopping_rule(noise):
    rng = random.Random(1)
    found = [simulate(rng, 1, NOISES[noise])[0] for _ in range(2000)]
    covered = sum(abs(interval.centre) <= interval.half_width for interval in found) / len(found)
    assert 0.93 <= covered <= 0.98


@pytest.mark.parametrize("candidates", [3, 7, 15])
def test_many_candidates_do_not_raise_the_rate_of_false_verdicts(candidates):
    rng = random.Random(2)
    runs = [simulate(rng, candidates, NOISES["noisy"]) for _ in range(500)]
    wrong = sum(any(intervals.verdict(found, 0.02) in ("faster", "slower") for found in run) for run in runs)
    assert wrong / len(runs) <= 0.07
