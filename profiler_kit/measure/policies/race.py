"""What `tune` does next: race the configs that are a setting away from the leader, check one, or confirm it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from profiler_kit.analysis.search import BASELINE, MOST_ROUNDS, Gain, Standings, changed
from profiler_kit.core.measurement import Numerics
from profiler_kit.core.search import (
    Changes,
    Outcome,
    Tried,
    Tuning,
    differing,
    is_checked,
    lacks_precision,
    needs_check,
    training,
    unswitched,
)
from profiler_kit.measure.policies.budget import CONFIRMING, SWITCHING, USUAL_COMPILE_S, Costs, left_s, overlap_s

MOST_IN_A_ROUND = 7
HOPELESS = -0.05
"""A setting that is shown to lose this much is not tried again under a later leader."""

HOPELESS_EAGER = -0.3
"""A compiler fuses the casts away, so a precision gets its try with one unless it loses this much without."""

URGENT = 0.05
"""A config that may gain more goes before any that must compile, since each later change would compile again."""

COMPILES_IN_ALL = 3
"""A winner compiles for its first trial, for the numerical check, and a little in each later trial."""

LARGE = 0.2
"""Beside a config that may gain more, the running trial takes only those that may gain a quarter as much."""

STALLED = 2.5
"""A round that found a config's step so many times as long as a later round does had met a stall of the machine."""

SUSPECTS = ("compile", "precision", "attention", "workers", "persistent_workers", "memory_format", "optimizer")
"""Where settings fail together, they are taken away in this order, and any other after these."""


class Race(NamedTuple):
    leader: Tried
    members: list[Tried]
    """Those that have not run before are new, and not yet among the tried."""

    limits_s: list[float]
    """After how long each is given up, so that the fresh rounds still fit."""

    is_switched: bool = False
    """Whether all take turns in one running trial."""


class CheckNumerics(NamedTuple):
    config: Tried


class Confirm(NamedTuple):
    finalist: Tried
    """The baseline, where nothing looks faster. It may be new, and not yet among the tried."""


def next_move(tuning: Tuning, tried: list[Tried]) -> Race | CheckNumerics | Confirm:
    """The baseline comes first in `tried`, and has run. `tuning.leader` is the last `Race`'s."""
    least = math.log1p(tuning.tolerance)
    leader = sound_leader(tuning, tried)
    tried = tried if any(each is leader for each in tried) else [*tried, leader]
    standings = _climb(Standings(tried, leader.changes), least)
    leader, promising = standings.leader, _promising(tuning, standings, least)
    # A check takes fresh starts, so it waits until switching has found all that it can, unless one has failed.
    is_in_doubt = needs_check(leader, tuning) and any(each.numerics and not each.numerics.ok for each in tried)
    if not is_in_doubt and (race := _switched_race(tuning, standings, promising)):
        return race
    if not needs_check(leader, tuning) and (race := _fresh_race(tuning, standings, promising)):
        return race
    if not leader.changes:
        # The fresh rounds have their time in any case, and may show what the race could not.
        ahead = [(gain, each) for each, gain in _rivals(standings) if gain.centre > max(least, gain.margin / 2)]
        leader = max(ahead, key=lambda rival: rival[0].centre, default=(None, leader))[1]
    elif not needs_check(leader, tuning) and (together := _together(tuning, standings, least)):
        # With no time for a round of its own, it can still be proved as a whole.
        both, costs = _tried(standings, together[1]), Costs(tuning, tried, leader)
        if not (
            both.rounds
            or (both.numerics and not both.numerics.ok)
            or (needs_check(both, tuning) and costs.proof(both) > left_s(tuning))
            or costs.is_cold(both)
        ):
            both.starting_s, leader = leader.starting_s, both
    if needs_check(leader, tuning):
        return CheckNumerics(leader)
    return Race(leader, [], []) if leader.only_switched else Confirm(leader)


def sound_leader(tuning: Tuning, tried: list[Tried]) -> Tried:
    """The leader, less the settings that are blamed for its failure, one at a time. It may be new."""
    standings = Standings(tried, tuning.leader)
    leader = standings.leader
    while leader.changes and (culprit := standings.ruled_out(leader.changes)):
        names = culprit.blamed or leader.changes
        leader = _tried(
            standings, changed(leader.changes, next(x for x in (*SUSPECTS, *names) if x in names), BASELINE)
        )
        if not leader.rounds:
            leader.starting_s, leader.timed_s = standings.leader.starting_s, standings.leader.timed_s
            leader.only_switched = True
    return leader


def untried(tuning: Tuning, tried: list[Tried], but: list[Changes]) -> Race | None:
    """A round for settings that the race had no time for, if the proof has left enough to start it."""
    standings = Standings(tried, tuning.leader)
    leader, costs = standings.leader, Costs(tuning, tried, standings.leader)
    late = (each for each in tuning.settings if each.outcome == "out_of_time" and not each.speedup)
    configs = [_tried(standings, changed(leader.changes, each.name, each.value)) for each in late]
    configs = [each for each in configs if each.changes not in but]
    switched = [each for each in configs if _can_take_turns(each, leader, tuning)][:MOST_IN_A_ROUND]
    if switched and costs.turns(switched) < left_s(tuning):
        return Race(leader, switched, [left_s(tuning)] * len(switched), is_switched=True)
    # How long a compilation takes is only a guess, and the time has no other use.
    for each in sorted(configs, key=costs.is_cold):
        if costs.trial(leader) + costs.trial(each) - overlap_s(tuning, 2) < left_s(tuning):
            return Race(leader, [each], [left_s(tuning) - costs.trial(leader) + overlap_s(tuning, 2)])
    return None


def take_round(each: Tried, number: int, ratio: float, step_ms: float) -> None:
    """Its stalled rounds are forgotten, since every other config would seem to gain by them."""
    stalled = {earlier for earlier, ms in each.step_ms.items() if ms > STALLED * step_ms}
    each.rounds = {earlier: x for earlier, x in each.rounds.items() if earlier not in stalled} | {number: ratio}
    each.step_ms = {earlier: x for earlier, x in each.step_ms.items() if earlier not in stalled} | {number: step_ms}


def rule_out(each: Tried, leader: Changes, outcome: Outcome, message: str | None) -> None:
    """The fault is taken to lie in what it has and the leader has not."""
    new = differing(each.changes, leader)
    if outcome in ("numerics_differ", "numerics_unchecked"):
        new = {name: value for name, value in new.items() if is_checked(name, value)}
    each.outcome, each.message, each.blamed = outcome, message, new


def take_check(checked: Tried, found: Numerics, tried: list[Tried]) -> None:
    """A config that the check cannot judge is ruled out too. The answer offers it apart."""
    for each in tried:
        if training(each.changes) == training(checked.changes):
            each.numerics = found
    sound = [{}, *(each.changes for each in tried if each.numerics and each.numerics.ok)]
    for each in tried:
        if each.numerics and not each.numerics.ok:  # Each config that passes narrows the blame.
            within = [changes for changes in sound if not differing(training(changes), each.changes)]
            outcome: Outcome = "numerics_unchecked" if each.numerics.ok is None else "numerics_differ"
            rule_out(each, max(within, key=lambda changes: len(training(changes))), outcome, each.numerics.message)


def least_time_s(tuning: Tuning, baseline: Tried) -> float:
    """For a search that tries what can be switched, or else two settings, and confirms one.

    A setting that promises much has its try and its proof in any case.
    """
    standings, costs = Standings([baseline], {}), Costs(tuning, [baseline], baseline)
    members = [_tried(standings, {each.name: each.value}) for each in tuning.settings]
    switched = [each for each in members if _can_take_turns(each, baseline, tuning)]
    eager = [each for each in members if "compile" not in each.changes and not costs.is_cold(each)]
    members = switched or eager[:2] or members[:1]
    used_s = tuning.time_s - left_s(tuning)
    racing_s = 2 * costs.turns(members) if switched else costs.round(members)
    needed_s = used_s + racing_s + max(map(costs.proof, [baseline, *members]))
    best = max(tuning.settings, key=lambda each: each.expected, default=None)
    if best and best.expected > LARGE and (first := _tried(standings, {best.name: best.value})) in eager:
        raced_s = used_s + costs.round([first], is_switched=first in switched)
        needed_s = max(needed_s, raced_s + costs.proof(first), raced_s / (1 - CONFIRMING))
    return needed_s


def _can_take_turns(each: Tried, leader: Tried, tuning: Tuning) -> bool:
    return unswitched(each.changes, tuning) == unswitched(leader.changes, tuning)


def _rivals(standings: Standings) -> Iterator[tuple[Tried, Gain]]:
    for each in standings.tried:
        gain = standings.over_leader(each.changes)
        if gain and each is not standings.leader and not standings.ruled_out(each.changes):
            yield each, gain


def _is_simpler(changes: Changes, leader: Changes) -> bool:
    return any(changes == changed(leader, name, BASELINE) for name in leader)


def _climb(standings: Standings, least: float) -> Standings:
    """On to each config that is shown to beat the leader, or does as well with a setting less."""
    visited = [standings.leader.changes]
    while True:
        better = [
            (gain.centre, each.changes)
            for each, gain in _rivals(standings)
            if each.changes not in visited
            and (gain.is_shown(least) or (_is_simpler(each.changes, visited[-1]) and not _is_needed(gain, least)))
        ]
        if not better:
            return standings
        visited.append(max(better, key=lambda each: each[0])[1])
        standings = Standings(standings.tried, visited[-1])


def _is_needed(without: Gain, least: float) -> bool:
    """Whether the leader needs a setting. Hysteresis: keeping one needs less evidence than adding it."""
    if without.rounds == 1:
        return -without.centre > least - without.margin / 2
    return -without.centre > max(least, without.margin / (1 if without.rounds >= MOST_ROUNDS else 2))


def _promising(tuning: Tuning, standings: Standings, least: float) -> list[tuple[float, Tried]]:
    """The candidates that are not ruled out, with the most promising first."""
    promising, axes = [], set[frozenset[str]]()
    for expected_gain, changes in sorted(_candidates(tuning, standings, least), key=lambda each: -each[0]):
        if lacks_precision(changes, tuning.settings):
            continue
        each = _tried(standings, changes)
        if not standings.ruled_out(changes) and (each.numerics is None or each.numerics.ok):
            # A second value of one axis can wait for what the first one shows.
            axis = frozenset(differing(changes, standings.leader.changes))
            promising.append((min(expected_gain, URGENT) if axis in axes else expected_gain, each))
            axes.add(axis)
    return sorted(promising, key=lambda each: -each[0])


def _switched_race(tuning: Tuning, standings: Standings, promising: list[tuple[float, Tried]]) -> Race | None:
    leader, members, least_gain = standings.leader, list[Tried](), 0.0
    costs, is_early = Costs(tuning, standings.tried, leader), tuning.switching_s < SWITCHING * tuning.time_s
    for expected_gain, each in promising:
        if len(members) == MOST_IN_A_ROUND or any(x.changes == each.changes for x in members):
            continue
        # A large gain is taken first, and then makes every other turn shorter.
        if expected_gain < least_gain:
            break
        is_wanted = _can_take_turns(each, leader, tuning) and (is_early or expected_gain > URGENT or not each.rounds)
        if is_wanted and costs.spare([*members, each], is_switched=True) >= 0:
            members.append(each)
        elif members or each.rounds or leader.changes or costs.is_cold(each) or costs.spare([each]) < 0:
            continue
        # Also where it needs a fresh trial, whose time the lesser ones must not use up.
        least_gain = max(least_gain, expected_gain / 4 if expected_gain > LARGE else 0.0)
    limit_s = costs.turns(members) + costs.spare(members, is_switched=True) + _slack_s(tuning)
    return Race(leader, members, [limit_s] * len(members), is_switched=True) if members else None


def _slack_s(tuning: Tuning) -> float:
    """An estimate is often off by a little, and a trial that is given up is all lost."""
    return min(USUAL_COMPILE_S, 0.05 * tuning.time_s)


def _fresh_race(tuning: Tuning, standings: Standings, promising: list[tuple[float, Tried]]) -> Race | None:
    costs, members = Costs(tuning, standings.tried, standings.leader), list[Tried]()
    promising = [
        (expected_gain, each)
        for expected_gain, each in promising
        if not _can_take_turns(each, standings.leader, tuning) and costs.spare([each]) >= 0
    ]
    may_compile = not any(expected_gain > URGENT and not costs.is_cold(each) for expected_gain, each in promising)
    # Leave time for a round that puts together what this one finds, and half of it to what is more promising.
    all_s, trial_s = costs.spare([]), costs.trial(standings.leader)
    next_s = 2 * trial_s if all_s >= 4 * trial_s else 0.0
    for expected_gain, each in promising:
        cold = costs.is_cold(each)
        if len(members) == MOST_IN_A_ROUND or any(x.changes == each.changes for x in members):
            continue
        if cold and (not may_compile or any(map(costs.is_cold, members))):
            continue
        if not members or costs.spare([*members, each]) >= (
            next_s if expected_gain > URGENT else max(next_s, all_s / 2)
        ):
            members.append(each)
    if not members:
        return None
    round_s, spare_s = costs.round(members), costs.spare(members)
    limits = [round_s + spare_s / (COMPILES_IN_ALL if costs.is_cold(each) else 1) for each in members]
    return Race(standings.leader, members, [limit + _slack_s(tuning) for limit in limits])


def _tried(standings: Standings, changes: Changes) -> Tried:
    if known := standings.find(changes):
        return known
    checks = (each.numerics for each in standings.tried if training(each.changes) == training(changes))
    config = standings.tried[0].config.with_settings(changes)
    return Tried(config=config, changes=changes, numerics=next(filter(None, checks), None))


def _candidates(tuning: Tuning, standings: Standings, least: float) -> Iterator[tuple[float, Changes]]:
    """The configs that are worth a round, each with how much may come of it."""
    leader = standings.leader.changes
    for setting in tuning.settings:
        name, value, now = setting.name, setting.value, leader.get(setting.name, BASELINE)
        if now == value:
            without = changed(leader, name, BASELINE)
            before = standings.effect(name, BASELINE, value)
            if expected_gain := _doubt(standings.over_leader(without), before, setting.expected, least):
                yield expected_gain, without
            continue
        changes, before = changed(leader, name, value), standings.effect(name, now, value)
        if gain := standings.over_leader(changes):
            yield from _again(gain, changes, least)
        elif name == "workers" and now is not BASELINE and _may_hide_wait(standings.leader, value):
            yield standings.leader.waiting * (1 + now / value), changes
        elif before is None:
            # Once an axis has given its gain, another of its values can add only a part of that.
            yield setting.expected if now is BASELINE else min(setting.expected, 2 * URGENT), changes
        elif name == "precision" and "compile" in leader and now is BASELINE:
            yield from [(setting.expected, changes)] if before.centre > HOPELESS_EAGER else []
        elif before.centre + before.margin > HOPELESS:
            yield max(before.centre, 0.0) + min(before.margin / 4, URGENT / 2), changes
        if setting.with_threads and "threads" not in leader and (waiting := standings.leader.waiting) > 2 * URGENT:
            gain = standings.over_leader(both := changes | {"threads": setting.with_threads})
            yield from _again(gain, both, least) if gain else [(-math.log(1 - waiting), both)]
        if name == "compile" and now is BASELINE and before:  # Else a precision could get in on the compiler's gain.
            yield from _with_precisions(tuning, standings, changes, setting.expected, least)
    if (together := _together(tuning, standings, least)) and len(differing(together[1], leader)) > 1:
        yield together[0] + URGENT, together[1]


def _together(tuning: Tuning, standings: Standings, least: float) -> tuple[float, Changes] | None:
    """The leader with each setting that was shown to help elsewhere and has not met it yet, and their summed gains."""
    leader, best = standings.leader.changes, dict[str, tuple[float, Any]]()
    for setting in tuning.settings:
        name, changes = setting.name, changed(leader, setting.name, setting.value)
        is_added = changes != leader and leader.keys() <= changes.keys()
        if is_added and not (standings.over_leader(changes) or standings.ruled_out(changes)):
            gain = standings.effect(name, leader.get(name, BASELINE), setting.value)
            if gain and gain.is_shown(least) and gain.centre > best.get(name, (0.0, None))[0]:
                best[name] = gain.centre, setting.value
    together = leader
    for name in sorted(best, key=lambda name: best[name][0]):  # Of two that exclude each other, the better stays.
        together = changed(together, name, best[name][1])
    if not best or standings.over_leader(together) or standings.ruled_out(together):
        return None
    return sum(gain for gain, _ in best.values()), together


def _may_hide_wait(leader: Tried, workers: int | None) -> bool:
    """A step that has got faster may wait for data again."""
    return leader.waiting > URGENT and (workers or 0) > (leader.config.workers or 0) > 0


def _again(gain: Gain, changes: Changes, least: float) -> Iterator[tuple[float, Changes]]:
    """It is dropped once it is shown not to beat the leader."""
    if gain.centre + gain.margin > least and gain.rounds < MOST_ROUNDS:
        yield min(URGENT, max(gain.centre, 0.0) + gain.margin / 8), changes


def _doubt(without: Gain | None, before: Gain | None, expected: float, least: float) -> float:
    """How much it matters to see the leader without one of its settings. One lucky round must not keep it."""
    if without is None:
        return URGENT / 2 if before and before.is_shown(least) else 2 * URGENT
    if without.rounds == 1 and -without.centre > 2 * expected + math.log(STALLED):
        return -without.centre  # Nothing in the baseline explains it.
    is_sure = -without.centre > max(least, without.margin * (1.5 if without.rounds >= 3 else 2))
    return 0.0 if is_sure or without.rounds >= MOST_ROUNDS else URGENT


def _with_precisions(
    tuning: Tuning, standings: Standings, compiled: Changes, expected: float, least: float
) -> Iterator[tuple[float, Changes]]:
    for setting in tuning.settings if "precision" not in compiled else ():
        eager = standings.effect("precision", BASELINE, setting.value) if setting.name == "precision" else None
        if eager and eager.centre > HOPELESS_EAGER:
            changes = compiled | {"precision": setting.value}
            gain = standings.over_leader(changes)
            yield from _again(gain, changes, least) if gain else [(expected + setting.expected / 4, changes)]
