"""Compare configs that were measured in the same rounds."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs

from profiler_kit.analysis import intervals, variance
from profiler_kit.analysis.intervals import Interval
from profiler_kit.analysis.summary import Raw, Summary, blocks_of, counted_steps, full_step_ms, is_averaged, totals_of
from profiler_kit.core.axes import AS_IS
from profiler_kit.core.config import MIN_ROUNDS, Plan, varying
from profiler_kit.core.measurement import Block, Measurement, Trial
from profiler_kit.core.result import Best, Comparison, Result

KEPT_WAITING = 0.01
NOISY_TURNS = 0.03
SAME_MEMORY = 1.05


class Standing(Struct):
    """How a config compares with the others of its group. `Result` has these fields too, and explains them."""

    baseline: int | None = None
    comparison: Comparison | None = None
    break_even_steps: int | None = None
    scaling_efficiency: float | None = None
    pareto_optimal: bool | None = None


def log_step_ms(result: Raw, blocks: list[Block]) -> float | None:
    steps = counted_steps(result, blocks)
    if steps and is_averaged(result, blocks[0]):
        return math.log(full_step_ms(result, totals_of(result, blocks)))
    return math.log(statistics.median(map(sum, steps))) if steps else None


def log_batch_ratio(baseline: Raw, candidate: Raw) -> float:
    """The log ratio of two configs' samples per step. Speed-ups are of throughput, so batch sizes can differ."""
    if baseline.samples_per_step and candidate.samples_per_step:
        return math.log(candidate.samples_per_step / baseline.samples_per_step)
    return 0.0


def can_compare(baseline: Raw, candidate: Raw) -> bool:
    """False if the two differ in a setting that a script did not take: the figure would pass for its effect."""
    if not (without_effect := {*baseline.facts.no_effect, *candidate.facts.no_effect}):
        return True
    names = varying([baseline.config, candidate.config])
    return without_effect.isdisjoint([*names, *(name.partition(".")[0] for name in names)])


def by_sitting(baseline: Raw) -> dict[int, Trial]:
    """A config's trials, by the number that each shares with the trials measured beside it."""
    return {trial.sitting: trial for trial in baseline.trials}


def round_ratios(baseline: Raw, candidate: Raw, trials: dict[int, Trial] | None = None) -> dict[int, float]:
    """The log speed-up in each round that the two shared. With many candidates, pass `by_sitting(baseline)`."""
    trials = trials or by_sitting(baseline)
    ratios = {}
    for trial in candidate.trials:
        if trial.sitting in trials and (gains := _gains(baseline, trials[trial.sitting], candidate, trial)):
            ratios[trial.round] = intervals.trimmed_mean(gains) + log_batch_ratio(baseline, candidate)
    return ratios


def variance_of(baseline: Raw, candidate: Raw) -> variance.Variance | None:
    """The variance within and between processes. None unless they took turns, which tells those two apart."""
    theirs = by_sitting(baseline)
    pairs = [(theirs[ours.sitting], ours) for ours in candidate.trials if ours.sitting in theirs and ours.took_turns]
    turns = [_turn_gains(baseline, first, candidate, second) for first, second in pairs]
    return variance.split(list(round_ratios(baseline, candidate, theirs).values()), turns)


def _gains(baseline: Raw, theirs: Trial, candidate: Raw, ours: Trial) -> list[float]:
    # Not by turns for a script: leaving out the odd ones would hide what it does only now and then.
    if ours.took_turns and not candidate.config.script:
        return _turn_gains(baseline, theirs, candidate, ours)
    gain = _gain(baseline, theirs.blocks, candidate, ours.blocks)
    return [] if gain is None else [gain]


def _turn_gains(baseline: Raw, theirs: Trial, candidate: Raw, ours: Trial) -> list[float]:
    """Each turn against the baseline's turn beside it: what slowed the machine then slowed both."""
    pairs = [([a], [b]) for a, b in zip(theirs.blocks, ours.blocks, strict=False)]
    pairs = [(a, b) for a, b in pairs if not a[0].compilations and not b[0].compilations] or pairs
    return [gain for a, b in pairs if (gain := _gain(baseline, a, candidate, b)) is not None]


def _gain(baseline: Raw, theirs: list[Block], candidate: Raw, ours: list[Block]) -> float | None:
    before, after = log_step_ms(baseline, theirs), log_step_ms(candidate, ours)
    if before is None or after is None:
        return None
    blocks = theirs + ours
    known = all(block.waited_ms is not None and block.finite and not block.skipped for block in blocks)
    if known and any((block.waited_ms or 0) > KEPT_WAITING * sum(block.step_ms()) for block in blocks):
        # Which turn the scheduler kept waiting is luck. The wait is known for a whole turn, hence means.
        running = [_running_ms(side) for side in (theirs, ours)]
        if min(running) > 0:
            return math.log(running[0] / running[1])
    return before - after


def _running_ms(blocks: list[Block]) -> float:
    steps = [ms for block in blocks for ms in block.step_ms()]
    return (sum(steps) - sum(block.waited_ms or 0 for block in blocks)) / len(steps)


def to_comparison(interval: Interval, rounds: int, tolerance: float, fail_slower: float | None) -> Comparison:
    bounded = math.isfinite(interval.half_width)
    return Comparison(
        speedup=interval.ratio,
        low=interval.low if bounded else None,
        high=interval.high if bounded else None,
        verdict=intervals.verdict(interval, tolerance),
        rounds=rounds,
        regression=fail_slower is not None and intervals.shows_slowdown(interval, fail_slower),
    )


def compare_paired(
    baseline: Raw,
    candidate: Raw,
    candidates: int,
    tolerance: float,
    fail_slower: float | None,
    trials: dict[int, Trial] | None = None,
) -> Comparison | None:
    if not (ratios := list(round_ratios(baseline, candidate, trials).values())):
        return None
    # Rounds that agree better than the scatter of their turns allows do so by luck, and such intervals are the ones
    # that miss.
    spread = variance_of(baseline, candidate) if len(ratios) >= MIN_ROUNDS else None
    interval = _interval(baseline.plan, ratios, candidates, spread.within if spread else 0.0)
    comparison = to_comparison(interval, len(ratios), tolerance, fail_slower)
    if comparison.verdict == "unclear":
        comparison.unclear_because = _cause(spread, candidate) if len(ratios) >= MIN_ROUNDS else "time"
        comparison.note = _what_is_known(interval, comparison, candidates, tolerance, _time_s(candidate))
    return comparison


def _interval(plan: Plan, ratios: list[float], candidates: int, least_variance: float = 0.0) -> Interval:
    if plan.sequential:
        return intervals.sequential(ratios, least_variance)
    return intervals.paired(ratios, candidates, least_variance)


def _cause(found: variance.Variance | None, candidate: Raw) -> Literal["machine", "processes", "time"]:
    if found is None:
        return "time" if all(trial.took_turns for trial in candidate.trials) else "machine"
    if found.between > found.within:
        return "processes"
    return "machine" if found.turn_spread > NOISY_TURNS else "time"


def _time_s(candidate: Raw) -> float:
    """The `--time` that it had, which for a close call is more than the plan's."""
    return max(candidate.plan.time_s, round(sum(block.wall_s for block in blocks_of(candidate))))


def _what_is_known(interval: Interval, comparison: Comparison, candidates: int, tolerance: float, time_s: float) -> str:
    if (rounds := comparison.rounds) < MIN_ROUNDS:
        return f"{rounds} round(s) carry no verdict; it takes {MIN_ROUNDS}."
    bound = math.expm1(min(abs(interval.centre) + interval.half_width, 20))
    shrink = intervals.t_critical(4 * rounds - 1, candidates) / intervals.t_critical(rounds - 1, candidates) / 2
    known = f"No difference beyond {math.ceil(bound * 100)}%, and none shown beyond {tolerance * 100:g}%."
    cause = {
        "machine": "The machine's speed keeps changing, so a quieter one would help most.",
        "processes": "Each process has a speed of its own, so more rounds help and longer ones do not.",
        "time": "The steps are steady, and were timed too briefly.",
    }[comparison.unclear_because or "time"]
    return (
        f"{known if bound < 0.5 else 'The rounds disagree too much to tell.'} {cause} "
        f"--rounds {4 * rounds} with --time {4 * time_s:g}, which all rounds share, "
        f"would leave about {shrink:.0%} of the interval's width."
    )


def paired_step_ms(baseline: Raw, baseline_ms: float, candidate: Raw, speedup: float) -> float:
    return baseline_ms * math.exp(log_batch_ratio(baseline, candidate)) / speedup


def compare_group(
    group: list[Measurement], summaries: list[Summary], offset: int = 0
) -> tuple[list[Standing], Best | None]:
    """Compare configs with the first that has figures. `offset` is the group's place among the run's results."""
    measured = [index for index, summary in enumerate(summaries) if summary.step_ms]
    first = measured[0] if measured else 0
    standings = [Standing(baseline=None if index == first else offset + first) for index in range(len(group))]
    measured = [index for index in measured if can_compare(group[first], group[index])]
    if len(measured) < 2:
        return standings, None
    baseline, plan = group[first], group[first].plan
    theirs = by_sitting(baseline)
    ratios = {index: round_ratios(baseline, group[index], theirs) for index in measured}
    for index in measured[1:]:
        found = compare_paired(baseline, group[index], len(measured) - 1, plan.tolerance, plan.fail_slower, theirs)
        if found and (baseline_ms := summaries[first].typical_ms):
            found.step_ms = paired_step_ms(baseline, baseline_ms, group[index], found.speedup)
        standings[index].comparison = found

    def versus(index: int, other: int) -> Interval:
        # Through the baseline, which every config met, even where memory kept these two apart.
        gaps = [ratio - ratios[other][round_] for round_, ratio in ratios[index].items() if round_ in ratios[other]]
        return _interval(plan, gaps, len(measured) - 1) if gaps else Interval(0.0, math.inf)

    for index, twin in _on_fewer_ranks(group, measured).items():
        if ratios[index].keys() & ratios[twin].keys() and group[index].samples_per_step:
            more = group[index].config.ranks / group[twin].config.ranks
            standings[index].scaling_efficiency = versus(index, twin).ratio / more
    configs = {repr(group[index].config): index for index in reversed(measured)}
    for index in measured:
        eager = (repr(structs.replace(group[index].config, compile=mode)) for mode in ("off", AS_IS))
        twin = next((configs[key] for key in eager if key in configs), index)
        compile_s, step_ms = summaries[index].compile_s, summaries[index].typical_ms
        if twin != index and compile_s and step_ms and not group[index].facts.compiler.compile_cache_hits:
            gain = versus(index, twin)
            if intervals.verdict(gain, plan.tolerance) == "faster":
                standings[index].break_even_steps = math.ceil(compile_s * 1000 / (step_ms * (gain.ratio - 1)))

    sound = [index for index in measured if ratios[index] and may_be_best(group[index])]
    # With too few rounds for an interval, all would count as tied.
    has_interval = math.isfinite(versus(first, first).half_width)
    if not (sound and has_interval) or any(group[index].status != "ok" for index in measured):
        return standings, None
    speed = {index: statistics.fmean(ratios[index].values()) for index in sound}
    memory = dict(zip(sound, memory_bytes([(group[index], summaries[index]) for index in sound]), strict=False))

    def beats(index: int, other: int) -> bool:
        if memory[index] * SAME_MEMORY < memory[other]:
            return speed[index] >= speed[other]
        is_faster = intervals.verdict(versus(index, other), plan.tolerance) == "faster"
        return is_faster and memory[index] <= memory[other] * SAME_MEMORY

    if memory and max(memory.values()) > SAME_MEMORY * min(memory.values()):
        for index in sound:
            standings[index].pareto_optimal = not any(beats(other, index) for other in sound if other != index)
    top = max(sound, key=speed.__getitem__)
    leaders = [index for index in sound if intervals.verdict(versus(index, top), plan.tolerance) != "slower"]
    # A change is worth recommending only when it is shown to beat the baseline.
    proven = [index for index in leaders if (found := standings[index].comparison) and found.verdict == "faster"]
    best = max(proven, key=speed.__getitem__, default=first if first in leaders else top)
    ties = [offset + index for index in leaders if index != best]
    return standings, Best(baseline=offset + first, best=offset + best, ties=ties)


def memory_bytes(configs: Sequence[tuple[Raw, Summary | Result]]) -> list[int]:
    """The peak of tensors if all have it, or else the device's. Empty if some have neither."""
    tensors = [raw.tensor_memory.peak_bytes if raw.tensor_memory else None for raw, _ in configs]
    sizes = tensors if all(tensors) else [figures.peak_memory_bytes for _, figures in configs]
    return list(filter(None, sizes)) if all(sizes) else []


def _on_fewer_ranks(results: list[Measurement], members: list[int]) -> dict[int, int]:
    """For each config, its like on the fewest ranks. Their threads may differ, since ranks share the cores."""
    fewest: dict[tuple[str, int | None], int] = {}
    found = {}
    for index in sorted(members, key=lambda index: results[index].config.ranks):
        config = results[index].config
        kind = repr(structs.replace(config, ranks=1, threads=1))
        for key in ((kind, None), (kind, config.threads)):
            if results[twin := fewest.setdefault(key, index)].config.ranks < config.ranks:
                found[index] = twin
    return found


def may_be_best(result: Raw) -> bool:
    """It passed the numerical check, or was given none."""
    return result.numerics is None or result.numerics.ok is True


def is_wrong(result: Raw) -> bool:
    return result.numerics is not None and result.numerics.ok is False
