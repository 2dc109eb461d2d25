"""How long the rest of a search will take, from what its trials have taken so far."""

import math

from profiler_kit.analysis.summary import ENERGY_MIN_WINDOW_S
from profiler_kit.core.config import MIN_ROUNDS, Config
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.search import Tried, Tuning, computation, is_checked, needs_check, unswitched
from profiler_kit.measure.policies import proof
from profiler_kit.measure.policies.compare import ROUNDS_IN_BUDGET
from profiler_kit.measure.traits import traits_of

CACHED = 0.25
"""The share of its time that a compilation takes again from the cache."""

USUAL_COMPILE_S = 20.0
UNSEEN = 1.15
"""For what no clock of a trial covers: ending processes, the pauses between turns, and reading back."""

CONFIRMING = 0.3
"""The least share of the budget that is kept for the fresh rounds."""

SWITCHING = 0.2
"""After this share of the budget, the running trial takes only the configs that are new or promise much."""

TRACING_S = 1.0


def timing_s(tuning: Tuning) -> float:
    """How long a trial of the race is timed."""
    return min(1.0, max(0.2, tuning.time_s / 200))


def turn_s(tuning: Tuning) -> float:
    """How long a turn of the running trial is timed. A config has two in a round."""
    return timing_s(tuning) / 4


def overlap_s(tuning: Tuning, count: int) -> float:
    """How much sooner so many trials have started together than `Costs.trial` gives for one after the other."""
    starts, batches = tuning.starts, math.ceil(count / tuning.starts.together)
    waiting_s = (count - batches) * (starts.start_s - starts.cpu_s)
    return UNSEEN * (waiting_s + (count - max(batches, count / starts.cores)) * starts.cpu_s)


def _checks_patch(each: Tried, tuning: Tuning) -> bool:
    return (
        tuning.numerics and traits_of(each.config).takes_patches and any(is_checked(*x) for x in each.changes.items())
    )


def left_s(tuning: Tuning) -> float:
    return tuning.time_s - tuning.reserved_s - tuning.spent_s


def has_compile_cache(config: Config) -> bool:
    return config.compiles and config.framework in FRAMEWORKS and FRAMEWORKS[config.framework].on_torch


def _process(config: Config) -> object:
    """Workers that agree in this are forked from one process."""
    return config.allocator, config.env


class Costs:
    """In seconds. A config that has not run is taken to cost what the leader does."""

    def __init__(self, tuning: Tuning, tried: list[Tried], leader: Tried) -> None:
        self._tuning, self._tried, self._leader = tuning, tried, leader
        self._compile_s = max((each.compile_s or 0.0 for each in tried), default=0.0) or USUAL_COMPILE_S

    def is_cold(self, each: Tried) -> bool:
        """Whether its next trial has to compile."""
        built = (computation(other.changes) for other in self._tried if other.rounds)
        return has_compile_cache(each.config) and computation(each.changes) not in built

    def trial(self, each: Tried) -> float:
        like = each if each.rounds else self._leader
        from_cache = CACHED * self._compile_s * (has_compile_cache(each.config) and not like.config.compiles)
        return UNSEEN * (like.starting_s + like.timed_s) + from_cache

    def next_trial(self, each: Tried) -> float:
        is_imported = any(_process(other.config) == _process(each.config) for other in self._tried if other.rounds)
        import_s = self._tuning.import_s if traits_of(each.config).forks_after_import and not is_imported else 0.0
        return self.trial(each) + import_s + (1 - CACHED) * self._compile_s * self.is_cold(each)

    def check(self, each: Tried) -> float:
        if not needs_check(each, self._tuning):
            return 0.0
        # The first check also samples the baseline, and for a precision the control.
        starts = 1 if any(other.numerics for other in self._tried) else 2 + ("precision" in each.changes)
        return starts * self.trial(self._leader) + self._compile_s * has_compile_cache(each.config)

    def turns(self, members: list[Tried]) -> float:
        """Of a round in the running trial, which may have to be started first."""
        leader, usual_s = self._leader, self._leader.turns_s or self._leader.timed_s
        is_running = self._tuning.running == unswitched(leader.changes, self._tuning)
        return sum(each.turns_s or usual_s for each in (leader, *members)) + (0 if is_running else self.trial(leader))

    def proof(self, each: Tried) -> float:
        """The least that it takes to name it the winner."""
        inspecting = 2 * (TRACING_S + each.timed_s + ENERGY_MIN_WINDOW_S * each.config.device.startswith("cuda"))
        tuning, check_s = self._tuning, self.check(each)
        # Its first fresh trial starts with the check's, and the patched copy's check with the fresh rounds.
        is_new, checks_patch = each.only_switched or not each.rounds, _checks_patch(each, tuning)
        is_new &= any(setting.is_switched for setting in tuning.settings)
        with_check = (0 if not check_s else 1 if any(other.numerics for other in self._tried) else 2) + is_new
        baseline, rounds = self._tried[0], MIN_ROUNDS
        if proof.is_worth_stopping(baseline.starting_s + self._leader.starting_s):  # With one to spare, for noise.
            rounds = min(rounds, 1 + proof.expected_rounds(max(1.0, self._leader.speedup or 1.0)))
        trials_s = rounds * self.trial(baseline) + (rounds + is_new + checks_patch) * self.trial(each)
        trials_s -= overlap_s(tuning, with_check) + overlap_s(tuning, 2 * rounds + checks_patch)
        running_on_s = ROUNDS_IN_BUDGET * timing_s(tuning) * traits_of(each.config).has_long_trials
        return check_s + trials_s + running_on_s + inspecting

    def round(self, members: list[Tried], *, is_switched: bool = False) -> float:
        if is_switched:
            return self.turns(members)
        return sum(map(self.next_trial, [self._leader, *members])) - overlap_s(self._tuning, 1 + len(members))

    def spare(self, members: list[Tried], *, is_switched: bool = False) -> float:
        """What is left after a round with these, whichever of them wins it."""
        everyone = [self._leader, *members]
        kept = max(CONFIRMING * self._tuning.time_s, *map(self.proof, everyone))
        return left_s(self._tuning) - self.round(members, is_switched=is_switched) - kept


def confirming_s(tuning: Tuning, members: list[Tried]) -> float:
    """The `--time` for the fresh rounds. With more than a tenth of the budget, a small model would gain little."""
    starts_s = UNSEEN * ROUNDS_IN_BUDGET * sum(each.starting_s for each in members)
    starts_s += _checks_patch(members[-1], tuning) * members[-1].starting_s
    starts_s -= overlap_s(tuning, ROUNDS_IN_BUDGET * len(members))
    fits_s = (left_s(tuning) - starts_s) / (UNSEEN**2 * len(members))
    return round(max(ROUNDS_IN_BUDGET * timing_s(tuning), min(fits_s, max(10.0, tuning.time_s / 10))), 1)
