"""How long the rest of a search will take, from what its trials have taken so far."""

from profiler_kit.analysis.summary import ENERGY_MIN_WINDOW_S
from profiler_kit.core.config import MIN_ROUNDS, Config
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.search import Tried, Tuning, computation, is_checked
from profiler_kit.measure.policies.compare import ROUNDS_IN_BUDGET
from profiler_kit.measure.traits import traits_of

CACHED = 0.25
"""The share of its time that a compilation takes again from the cache."""

USUAL_COMPILE_S = 20.0
UNSEEN = 1.15
"""For what no clock of a trial covers: ending processes, the pauses between turns, and reading back."""

CONFIRMING = 0.3
"""The least share of the budget that is kept for the fresh rounds."""

TRACING_S = 1.0


def timing_s(tuning: Tuning) -> float:
    """How long a trial of the race is timed."""
    return min(1.0, max(0.2, tuning.time_s / 200))


def left_s(tuning: Tuning) -> float:
    return tuning.time_s - tuning.reserved_s - tuning.spent_s


def has_compile_cache(config: Config) -> bool:
    return config.compiles and config.framework in FRAMEWORKS and FRAMEWORKS[config.framework].on_torch


def _process(config: Config) -> object:
    """Workers that agree in this are forked from one process."""
    return config.allocator, config.env


def needs_check(each: Tried, tuning: Tuning) -> bool:
    return tuning.numerics and each.numerics is None and any(is_checked(*x) for x in each.changes.items())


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
        # The first check also samples the baseline and the control.
        starts = 1 if any(other.numerics for other in self._tried) else 3
        return starts * self.trial(self._leader) + self._compile_s * has_compile_cache(each.config)

    def proof(self, each: Tried) -> float:
        """The least that it takes to name it the winner."""
        inspecting = 2 * (TRACING_S + each.timed_s + ENERGY_MIN_WINDOW_S * each.config.device.startswith("cuda"))
        return self.check(each) + MIN_ROUNDS * (self.trial(self._tried[0]) + self.trial(each)) + inspecting

    def spare(self, members: list[Tried]) -> float:
        """What is left after a round with these, whichever of them wins it."""
        everyone = [self._leader, *members]
        kept = max(CONFIRMING * self._tuning.time_s, *map(self.proof, everyone))
        return left_s(self._tuning) - sum(map(self.next_trial, everyone)) - kept


def confirming_s(tuning: Tuning, members: list[Tried]) -> float:
    """The `--time` for the fresh rounds. With more than a tenth of the budget, a small model would gain little."""
    starts_s = UNSEEN * ROUNDS_IN_BUDGET * sum(each.starting_s for each in members)
    fits_s = (left_s(tuning) - starts_s) / (UNSEEN**2 * len(members))
    return round(max(ROUNDS_IN_BUDGET * timing_s(tuning), min(fits_s, max(10.0, tuning.time_s / 10))), 1)
