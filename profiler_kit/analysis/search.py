"""What the rounds of a search say of its configs. These figures choose a winner, and are no proof of it."""

import math
import statistics
from typing import Any, NamedTuple

from profiler_kit.core.search import Changes, Outcome, Setting, Tried, Tuning, lacks_precision, needs_check

USUAL_SPREAD, USUAL_WEIGHT = 0.05, 2
"""Before any config has two rounds, a round's log ratio is taken to scatter so much, as if from so many rounds."""

OTHERS_WEIGHT = 3
STANDARD_ERRORS = 2.0

MOST_ROUNDS = 10
"""For one config against one leader."""

BASELINE: Any = object()
"""Stands for an axis's value in the baseline."""

_NEED_WORKERS = ("persistent_workers", "prefetch_factor")


class Gain(NamedTuple):
    """A log speed-up, give or take `margin`."""

    centre: float
    margin: float
    rounds: int

    def is_shown(self, least: float) -> bool:
        return self.centre > max(least, self.margin)


def changed(changes: Changes, name: str, value: Any) -> Changes:
    """No workers and an option of the workers exclude each other, so the new one takes the other's place."""
    gone = [name, *(_NEED_WORKERS if (name, value) == ("workers", 0) else ())]
    gone += ["workers"] * (name in _NEED_WORKERS and value is not BASELINE and changes.get("workers") == 0)
    rest = {other: each for other, each in changes.items() if other not in gone}
    return rest if value is BASELINE else rest | {name: value}


def _key(changes: Changes) -> str:
    return repr(sorted(changes.items()))


def _gaps(one: Tried, other: Tried) -> list[float]:
    return [ratio - other.rounds[number] for number, ratio in one.rounds.items() if number in other.rounds]


def _squares(gaps: list[float]) -> float:
    mean = statistics.fmean(gaps)
    return sum((gap - mean) ** 2 for gap in gaps)


class Standings:
    """The speed-ups of a search's configs over one of them."""

    def __init__(self, tried: list[Tried], leader: Changes) -> None:
        self.tried, self._by_key = tried, {_key(each.changes): each for each in tried}
        self.leader = self._by_key[_key(leader)]
        # Only the leader's rounds count, since a change of allocator can take most of the noise away.
        series = [gaps for each in tried if each is not self.leader and (gaps := _gaps(each, self.leader))]
        squares = USUAL_WEIGHT * USUAL_SPREAD**2 + sum(map(_squares, series))
        self._variance = squares / (USUAL_WEIGHT + sum(len(gaps) - 1 for gaps in series))

    def find(self, changes: Changes) -> Tried | None:
        return self._by_key.get(_key(changes))

    def _gain(self, gaps: list[float]) -> Gain | None:
        if not gaps:
            return None
        variance = (OTHERS_WEIGHT * self._variance + _squares(gaps)) / (OTHERS_WEIGHT + len(gaps) - 1)
        return Gain(statistics.fmean(gaps), STANDARD_ERRORS * math.sqrt(variance / len(gaps)), len(gaps))

    def over_leader(self, changes: Changes) -> Gain | None:
        return self._gain(_gaps(found, self.leader)) if (found := self.find(changes)) else None

    def effect(self, name: str, before: Any, after: Any) -> Gain | None:
        """A setting's speed-up, over all the pairs of configs that differ only in it."""
        pairs = [(self.find(changed(x.changes, name, after)), x) for x in self.tried if _has(x, name, before)]
        return self._gain([gap for one, other in pairs if one for gap in _gaps(one, other)])

    def ruled_out(self, changes: Changes) -> Tried | None:
        """The config whose failure rules this one out."""
        if (own := self.find(changes)) and own.blamed is not None:
            return own
        return next((x for x in self.tried if x.blamed and _contains(changes, x.blamed)), None)

    def speeds(self) -> list[float | None]:
        """Each one's log speed-up over the baseline, by way of the earlier config that it met most often."""
        speeds: list[float | None] = [0.0]
        for each in self.tried[1:]:
            earlier = zip(self.tried, speeds, strict=False)
            ways = [(_gaps(each, other), speed) for other, speed in earlier if speed is not None]
            gaps, speed = max(ways, key=lambda way: len(way[0]))
            speeds.append(speed + statistics.fmean(gaps) if gaps else None)
        return speeds


def _has(tried: Tried, name: str, value: Any) -> bool:
    return bool(tried.changes.get(name, BASELINE) == value)


def _contains(changes: Changes, part: Changes) -> bool:
    return all(changes.get(name, BASELINE) == value for name, value in part.items())


def conclude(tuning: Tuning, tried: list[Tried]) -> None:
    """Fill in the outcomes and speed-ups, as they stand. The baseline comes first in `tried`."""
    standings, least = Standings(tried, tuning.leader), math.log1p(tuning.tolerance)
    speeds = standings.speeds()
    top = next(speed for each, speed in zip(tried, speeds, strict=True) if each is standings.leader)
    top = max(filter(None, speeds), default=0.0) if top is None else top  # A finalist may have had no round.
    for each, speed in zip(tried, speeds, strict=True):
        each.speedup, each.over_leader = None if speed is None else math.exp(speed), None
        if each is standings.leader:
            each.outcome = "out_of_time" if needs_check(each, tuning) else "kept"
        elif each.blamed is None and speed is not None:
            gain = standings.over_leader(each.changes) or Gain(speed - top, STANDARD_ERRORS * USUAL_SPREAD, 1)
            culprit = standings.ruled_out(each.changes)
            each.outcome = culprit.outcome if culprit else _outcome(gain, least)
            each.over_leader = math.exp(gain.centre)
    for setting in tuning.settings:
        _conclude_setting(setting, standings, least)
        setting.outcome = standings.leader.outcome if setting.outcome == "kept" else setting.outcome


def speed_against_leader(each: Tried, leaders_speedup: float | None) -> float | None:
    return each.over_leader or (each.speedup and leaders_speedup and each.speedup / leaders_speedup)


def gains_in_turn(winner: Tried, tried: list[Tried]) -> list[tuple[Changes, float]]:
    """The winner's settings, each with its speed-up on top of those before it, so that these multiply to the winner's.

    They lead through configs that were tried. Settings that were not seen to gain apart stay together.
    """
    top = winner.speedup or 1.0

    def speedup(each: Tried) -> float:
        """From its figure against the winner, since the fresh rounds have changed the winner's alone."""
        return top if each is winner else top * (speed_against_leader(each, top) or 0.0)

    ways: list[list[Tried]] = []
    parts = [x for x in tried if x.changes and speedup(x) > 1 and _contains(winner.changes, x.changes)]
    for each in (*sorted((x for x in parts if x is not winner), key=lambda x: len(x.changes)), winner):
        before = [way for way in ways if _contains(each.changes, way[-1].changes) and speedup(way[-1]) < speedup(each)]
        ways.append([*max(before, key=lambda way: (len(way), sum(len(x.rounds) for x in way)), default=[]), each])
    gains, had, so_far = [], Changes(), 1.0
    for each in ways[-1]:
        gains.append(({k: v for k, v in each.changes.items() if k not in had}, speedup(each) / so_far))
        had, so_far = each.changes, speedup(each)
    return gains


def _outcome(gain: Gain, least: float) -> Outcome:
    if -gain.centre > max(least, gain.margin):
        return "slower"
    return "out_of_time" if gain.centre > least and gain.rounds < MOST_ROUNDS else "no_gain"


def _conclude_setting(setting: Setting, standings: Standings, least: float) -> None:
    name, value, leader = setting.name, setting.value, standings.leader.changes
    setting.message = None
    if _has(standings.leader, name, value):
        loss = standings.over_leader(changed(leader, name, BASELINE)) or standings.effect(name, value, BASELINE)
        setting.outcome, setting.speedup = "kept", loss and math.exp(-loss.centre)
        return
    now = leader.get(name, BASELINE)
    gain = standings.over_leader(changed(leader, name, value)) or standings.effect(name, now, value)
    if (
        not gain
        and (own := standings.effect(name, BASELINE, value))
        and (kept := standings.effect(name, BASELINE, now))
    ):
        gain = Gain(own.centre - kept.centre, math.hypot(own.margin, kept.margin), min(own.rounds, kept.rounds))
    setting.outcome, setting.speedup = (_outcome(gain, least), math.exp(gain.centre)) if gain else ("out_of_time", None)
    if not gain and (met := standings.find(changed(leader, name, value))) and met.over_leader:
        setting.outcome, setting.speedup = met.outcome, met.over_leader  # It met only a leader that has since failed.
    if culprit := standings.ruled_out(changed(leader, name, value)):
        setting.outcome, setting.message = culprit.outcome, culprit.message
    elif not gain and lacks_precision(changed(leader, name, value), [setting]):
        setting.outcome, setting.message = "unsupported", "This attention kernel needs bf16 or fp16."
