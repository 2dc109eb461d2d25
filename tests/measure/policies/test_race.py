"""The search itself, on made-up speeds and noise."""

import itertools
import math
import random

import pytest

from profiler_kit.analysis import intervals
from profiler_kit.analysis.search import conclude
from profiler_kit.core.config import MIN_ROUNDS, Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.core.search import Setting, Starts, Tried, Tuning
from profiler_kit.measure.policies import budget, race

SPACE = {
    "precision": ("bf16", 0.3), "compile": ("on", 0.2), "memory_format": ("channels_last", 0.15),
    "allocator": ("retain", 0.1), "optimizer": ("fused", 0.04), "threads": (1, 0.03),
}  # fmt: skip
SWITCHED = ("precision", "memory_format", "optimizer", "threads")
START_S, TIMED_S, COMPILE_S = 1.0, 1.0, 16.0


def summed(**gains):
    return lambda changes: sum(gains.get(name, 0.0) for name in changes)


def search(log_speed, seed=0, noise=0.03, time_s=300, wrong=None, unchecked=None, fails=None, switched=()):
    """Gives the winner's changes with its interval, if there is one, and the search. `noise` is each trial's."""
    rng, settings = random.Random(seed), [Setting(name=n, value=v, expected=x) for n, (v, x) in SPACE.items()]
    for setting in settings:
        setting.is_switched = setting.name in switched
    tried = [Tried(config=Config(model="toy", threads=2), rounds={0: 0.0}, starting_s=START_S, timed_s=TIMED_S)]
    tuning = Tuning(time_s=time_s, settings=settings, spent_s=START_S + TIMED_S)

    def trial(each, is_switched=False):
        if is_switched:
            each.only_switched, each.turns_s = each.only_switched or not each.rounds, TIMED_S / 2
            each.starting_s, each.timed_s = START_S, TIMED_S
            tuning.spent_s, tuning.switching_s = tuning.spent_s + each.turns_s, tuning.switching_s + each.turns_s
            return log_speed(each.changes) + rng.gauss(0, noise)
        each.only_switched = False
        is_cold = budget.Costs(tuning, tried, tried[0]).is_cold(each)
        each.compile_s = each.compile_s or (COMPILE_S if is_cold else None)
        each.starting_s, each.timed_s = START_S + each.config.compiles * COMPILE_S / 4, TIMED_S
        tuning.spent_s += each.starting_s + TIMED_S + is_cold * COMPILE_S * 3 / 4
        return log_speed(each.changes) + rng.gauss(0, noise)

    for number in itertools.count(1):
        move = race.next_move(tuning, tried)
        if isinstance(move, race.Confirm):
            break
        if isinstance(move, race.CheckNumerics):
            changes = move.config.changes
            tuning.leader = changes if move.config.only_switched else tuning.leader
            tried += [move.config] if move.config not in tried else []
            tuning.spent_s += START_S + move.config.config.compiles * COMPILE_S
            found = Numerics(ok=False if wrong in changes else None if unchecked in changes else True)
            race.take_check(move.config, found, tried)
            continue
        tuning.leader, first = move.leader.changes, trial(move.leader, move.is_switched)
        tried += [move.leader] if move.leader not in tried else []
        move.leader.rounds = move.leader.rounds | {number: 0.0}
        for each in move.members:
            speed = trial(each, move.is_switched)
            tried += [each] if each not in tried else []
            if fails in each.changes:
                race.rule_out(each, tuning.leader, "failed", "It broke.")
            else:
                each.rounds = each.rounds | {number: speed - first}

    tuning.leader, ratios = move.finalist.changes, []
    tried += [move.finalist] if move.finalist not in tried else []
    while tuning.leader and (len(ratios) < MIN_ROUNDS or (len(ratios) < 10 and budget.left_s(tuning) > 10)):
        ratios.append(trial(move.finalist) - trial(tried[0]))
    conclude(tuning, tried)
    interval = intervals.paired(ratios) if ratios else None
    won = interval and intervals.verdict(interval, tuning.tolerance) == "faster"
    return tuning.leader if won else {}, interval, tuning, tried


def test_a_kernel_for_16_bits_waits_for_a_leader_that_has_them():
    kernel = Setting(name="attention", value="cudnn", expected=0.5, needs_16_bits=True)
    tuning = Tuning(
        time_s=300, numerics=False, settings=[kernel, Setting(name="precision", value="bf16", expected=0.3)]
    )
    baseline = Tried(config=Config(model="toy"), rounds={0: 0.0, 1: 0.0}, starting_s=START_S, timed_s=TIMED_S)
    (narrow,) = race.next_move(tuning, [baseline]).members
    conclude(tuning, [baseline])
    assert (narrow.changes, kernel.outcome) == ({"precision": "bf16"}, "unsupported")
    narrow.rounds = {1: 0.5}
    members = race.next_move(tuning, [baseline, narrow]).members
    assert {"precision": "bf16", "attention": "cudnn"} in [each.changes for each in members]


@pytest.mark.parametrize("waiting", [0.5, 0.01])
def test_a_worker_is_tried_with_a_core_of_its_own_where_the_step_waits(waiting):
    settings = [Setting(name="workers", value=1, expected=0.1, with_threads=1)]
    settings += [Setting(name="threads", value=1, expected=0.03)]
    baseline = Tried(config=Config(model="toy"), rounds={0: 0.0}, starting_s=START_S, timed_s=TIMED_S, waiting=waiting)
    first = race.next_move(Tuning(time_s=300, settings=settings), [baseline]).members[0]
    assert first.changes == ({"workers": 1, "threads": 1} if waiting > 0.1 else {"workers": 1})


def test_a_stall_in_the_baselines_turn_leaves_no_false_gain():
    names = {"optimizer": "fused", "threads": 1}
    tuning = Tuning(time_s=300, settings=[Setting(name=x, value=y, expected=0.01) for x, y in names.items()])
    tuning.numerics, tried = False, [Tried(config=Config(model="toy"), starting_s=START_S, timed_s=TIMED_S)]
    race.take_round(tried[0], 0, 0.0, 30)
    for number in itertools.count(1):
        if not isinstance(move := race.next_move(tuning, tried), race.Race):
            break
        tuning.leader, leader_ms = move.leader.changes, 1000 if number == 1 else 30
        for each in (move.leader, *move.members):
            tried += [each] if each not in tried else []
            step_ms = leader_ms if each is move.leader else 30
            race.take_round(each, number, math.log(leader_ms / step_ms), step_ms)
    tuning.leader = move.finalist.changes
    conclude(tuning, tried)
    assert (tuning.leader, [each.speedup for each in tuning.settings]) == ({}, [1, 1])


def move_after_checks(tuning, tried, wrong=None):
    while isinstance(move := race.next_move(tuning, tried), race.CheckNumerics):
        tried += [move.config] if move.config not in tried else []
        race.take_check(move.config, Numerics(ok=wrong not in move.config.changes), tried)
    return move


def outcomes(tuning):
    return {each.name: each.outcome for each in tuning.settings}


@pytest.mark.parametrize(("noise", "switched"), [(0.005, ()), (0.03, SWITCHED), (0.08, ())])
def test_where_nothing_helps_a_gain_is_claimed_under_once_in_twenty(noise, switched):
    assert sum(bool(search(summed(), seed, noise, time_s=120, switched=switched)[0]) for seed in range(200)) <= 10


def test_it_comes_close_to_the_best_and_its_interval_holds_the_truth():
    close, held, needless = [], [], []
    for seed in range(100):
        rng = random.Random(seed)
        gains = {name: rng.choice([-0.3, 0, 0, 0.08, 0.3]) for name in SPACE}
        winner, interval, tuning, _ = search(summed(**gains), seed, noise=0.02)
        close.append(summed(**gains)(winner) >= sum(max(0, gain) for gain in gains.values()) - 0.03)
        needless.append(any(gains[name] <= 0 for name in winner))
        held += [abs(interval.centre - summed(**gains)(winner)) <= interval.half_width] if winner else []
        assert tuning.spent_s <= 330
    # Of 600 seeds, 35 keep a needless setting.
    assert sum(close) >= 90 and sum(needless) <= 6 and sum(held) >= 0.9 * len(held)


@pytest.mark.parametrize("time_s", [45, 60, 120])
def test_a_short_budget_is_kept_and_what_it_left_out_is_named(time_s):
    for seed in range(20):
        winner, _, tuning, _ = search(summed(precision=0.4, compile=0.3, allocator=0.3), seed, time_s=time_s)
        assert tuning.spent_s <= 1.1 * time_s and "precision" in winner
        assert time_s > 60 or outcomes(tuning)["compile"] == "out_of_time"


def test_a_precision_that_pays_only_when_compiled_is_found():
    def speed(changes):
        return 0.36 if {"precision", "compile"} <= changes.keys() else -0.05 * ("precision" in changes)

    assert search(speed, noise=0.01)[0] == {"precision": "bf16", "compile": "on"}


def test_a_setting_that_another_makes_needless_is_dropped():
    def speed(changes):
        return 0.4 if "compile" in changes else 0.2 * ("memory_format" in changes)

    assert search(speed, noise=0.01)[0] == {"compile": "on"}


def test_each_kept_setting_has_its_worth():
    tuning = search(summed(allocator=math.log(1.5), optimizer=math.log(1.1)), noise=0.005)[2]
    worth = {each.name: each.speedup for each in tuning.settings if each.outcome == "kept"}
    assert worth == {"allocator": pytest.approx(1.5, rel=0.02), "optimizer": pytest.approx(1.1, rel=0.02)}


@pytest.mark.parametrize(
    ("fault", "outcome"), [("wrong", "numerics_differ"), ("unchecked", "numerics_unchecked"), ("fails", "failed")]
)
def test_the_fastest_setting_is_not_named_if_it_is_unsound_and_the_others_still_are(fault, outcome):
    for seed in range(10):
        speed = summed(precision=0.7, memory_format=0.2, allocator=0.2)
        winner, _, tuning, tried = search(speed, seed, noise=0.01, **{fault: "precision"})
        assert (winner.keys(), outcomes(tuning)["precision"]) == ({"memory_format", "allocator"}, outcome)
        assert {each.outcome for each in tried if "precision" in each.changes} == {outcome}


def test_switching_needs_one_check_and_its_leader_is_not_called_kept_before_that():
    winner, _, tuning, tried = search(summed(precision=0.4, memory_format=0.2), noise=0.005, switched=SWITCHED)
    assert winner == {"precision": "bf16", "memory_format": "channels_last"}
    (kept,) = (each for each in tried if each.outcome == "kept")
    assert not kept.only_switched and len({id(each.numerics) for each in tried if each.numerics}) == 1
    kept.numerics = None
    conclude(tuning, tried)
    assert "kept" not in {each.outcome for each in (*tried, *tuning.settings)}


@pytest.mark.parametrize("wrong", ["precision", "memory_format", "optimizer"])
def test_of_the_settings_that_fail_a_check_together_only_the_wrong_one_is_lost(wrong):
    gains = {"precision": 0.4, "memory_format": 0.2, "optimizer": 0.1}
    winner, _, tuning, _ = search(summed(**gains), noise=0.005, wrong=wrong, switched=SWITCHED)
    assert (winner.keys(), outcomes(tuning)[wrong]) == (gains.keys() - {wrong}, "numerics_differ")


@pytest.mark.parametrize(("together", "fits"), [(12, True), (1, False)])
def test_a_script_that_takes_30_s_to_start_fits_five_minutes_if_its_trials_start_together(together, fits):
    settings = [Setting(name=x, value=SPACE[x][0], expected=0.1, is_switched=True) for x in SWITCHED]
    tuning = Tuning(time_s=300, spent_s=32, settings=settings, running={}, starts=Starts(together, 30, 3, 2))
    baseline = Tried(config=Config(model="train.py", script="file"), rounds={0: 0.0}, starting_s=31, timed_s=1)
    assert (race.least_time_s(tuning, baseline) < 240) == fits, "the search needs a minute"


@pytest.mark.parametrize(("left_s", "tries"), [(10, [{"compile": "on"}]), (3, None)])
def test_what_the_proof_leaves_of_the_time_goes_to_a_setting_that_is_untried(left_s, tries):
    tuning = Tuning(time_s=60, spent_s=60 - left_s, settings=[Setting(name="compile", value="on", expected=0.2)])
    baseline = Tried(config=Config(model="toy"), rounds={0: 0.0}, starting_s=START_S, timed_s=TIMED_S)
    move = race.untried(tuning, [baseline], [])
    assert (move and [each.changes for each in move.members]) == tries
    assert not move or move.limits_s[0] < left_s


def test_a_failed_check_is_not_escaped_by_changing_the_allocator():
    def tried(changes, ratio, ok=None, **fields):
        numerics = None if ok is None else Numerics(ok=ok)
        return Tried(config=Config(model="toy"), changes=changes, rounds={1: ratio}, numerics=numerics, **fields)

    leader = {"precision": "bf16", "compile": "on", "allocator": "retain"}
    known = [tried({}, -1), tried({"compile": "on"}, -0.5, False, blamed={}), tried(leader, 0, True)]
    settings = [Setting(name=name, value=value, expected=0.1) for name, value in leader.items()]
    move = race.next_move(Tuning(time_s=300, settings=settings, leader=leader), known)
    assert move.members and all("precision" in x.changes or "compile" not in x.changes for x in move.members)


def test_more_workers_go_first_while_the_leader_still_waits_for_data():
    def tried(changes, ratio, waiting):
        config = Config(model="toy").with_settings(changes)
        return Tried(config=config, changes=changes, rounds={1: ratio}, waiting=waiting, starting_s=1)

    values = [("memory_format", "channels_last", 0.15), ("workers", 2, 0.9), ("workers", 1, 0.2), ("workers", 4, 0.01)]
    settings = [Setting(name=name, value=value, expected=gain) for name, value, gain in values]
    move = move_after_checks(
        Tuning(time_s=300, settings=settings), [tried({}, 0, 0.7), tried({"workers": 2}, 0.7, 0.4)]
    )
    assert move.members[0].changes == {"workers": 4}


@pytest.mark.parametrize(
    ("spent_s", "wrong", "kept"),
    [(38, None, ["workers", "optimizer"]), (38, "optimizer", ["workers"]), (45, None, ["workers"])],
    ids=["sound", "wrong together", "no time for the check"],
)
def test_settings_that_helped_apart_are_proved_together_when_no_round_is_left(spent_s, wrong, kept):
    known = [
        Tried(config=Config(model="toy").with_settings(changes), changes=changes, rounds={1: ratio}, starting_s=6)
        for changes, ratio in (({}, 0), ({"workers": 8}, 1), ({"optimizer": "fused"}, 0.3), ({"threads": 2}, 0.03))
    ]
    settings = [Setting(name=name, value=value, expected=0.1) for x in known for name, value in x.changes.items()]
    tuning = Tuning(time_s=120, spent_s=spent_s, settings=settings, leader=known[1].changes)
    finalist = move_after_checks(tuning, known, wrong).finalist
    assert (list(finalist.changes), finalist.numerics.ok) == (kept, True)


@pytest.mark.parametrize("is_switched", [False, True])
def test_the_least_time_goes_to_the_most_promising_setting_though_a_lesser_one_is_cheaper(is_switched):
    lesser = Setting(name="threads", value=2, expected=0.02, is_switched=is_switched)
    tuning = Tuning(time_s=60, spent_s=25, settings=[Setting(name="workers", value=4, expected=2.7), lesser])
    baseline = Tried(config=Config(model="train.py", script="file"), rounds={0: 0.0}, starting_s=11, timed_s=3)
    tuning.time_s = 1.05 * race.least_time_s(tuning, baseline)
    assert race.next_move(tuning, [baseline]).members[0].changes == {"workers": 4}


def test_no_workers_are_never_put_together_with_persistent_ones():
    known = [
        Tried(config=Config(model="toy").with_settings(changes), changes=changes, rounds={1: ratio}, starting_s=1)
        for changes, ratio in (({}, 0), ({"workers": 0}, 0.9), ({"persistent_workers": "on"}, 0.88))
    ]
    settings = [Setting(name=name, value=value, expected=0.3) for x in known for name, value in x.changes.items()]
    move = race.next_move(Tuning(time_s=300, numerics=False, settings=settings), known)
    assert move.leader.changes == {"workers": 0} and all(len(each.changes) < 2 for each in move.members)


def test_a_setting_that_met_only_a_failed_leader_is_not_called_untried():
    known = [
        Tried(config=Config(model="toy"), changes=changes, rounds=rounds)
        for changes, rounds in (({}, {1: 0.0}), ({"workers": 4}, {1: 0.7, 2: 0.0}), ({"workers": 8}, {2: -0.4}))
    ]
    race.rule_out(known[1], {}, "numerics_differ", "Its draws repeat.")
    conclude(Tuning(time_s=60, settings=[most := Setting(name="workers", value=8, expected=0.5)]), known)
    assert most.speedup == pytest.approx(math.exp(0.3))


def test_a_clear_loser_gets_one_round():
    tried = search(summed(threads=-0.6, allocator=0.3))[3]
    assert [(len(each.rounds), each.outcome) for each in tried if "threads" in each.changes] == [(1, "slower")]
