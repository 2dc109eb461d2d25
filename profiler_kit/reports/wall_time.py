"""What to say about a script's time outside its steps, and about the whole of a watched run."""

from msgspec import structs

from profiler_kit.core.result import Comparison, Result
from profiler_kit.core.wall_time import COMPILING, EXPLICIT_COLLECTIONS, RareCost, WallTime
from profiler_kit.reports.text import duration, figure, joined, percent

WORTH_NAMING = 0.01
ENDLESS = 10**8
"""Steps. A sampler is given such a length so that it never ends."""


def long_duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 3), ("h", 3600, 2), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds)} s" if seconds >= 1 else duration(1000 * seconds)


def parts(wall: WallTime) -> dict[str, float]:
    """Those that took any time, by their names in a report."""
    seconds = structs.asdict(wall)
    return {name.replace("startup", "start-up"): each for name, each in seconds.items() if each and name != "total"}


def rows(result: Result) -> list[tuple[str, str]]:
    if not (wall := result.wall_s):
        return [("Validation", said)] if (said := validation(result)) else []
    shares = [f"{name} {percent(each / wall.total)}" for name, each in parts(wall).items()]
    found = [
        ("Whole run", f"{long_duration(wall.total)}: {joined(shares)}"),
        ("Rare costs", joined(map(_rare, rare_costs(result)))),
        ("Training", _forecast(result)),
    ]
    return [row for row in found if row[1]]


def rare_costs(result: Result) -> list[RareCost]:
    """Those worth naming. A finding has the line of a `gc.collect()` that is in the loop."""
    is_said = any(each.code == "gc_in_loop" for each in result.findings)
    costs = (each for each in result.rare_costs if (each.share or 0) >= WORTH_NAMING)
    return [each for each in costs if not (is_said and each.name == EXPLICIT_COLLECTIONS)]


def validation(result: Result) -> str:
    """Of a script's trials."""
    if not (ms := result.validation_ms_per_step) or not result.step_time_ms or result.totals:
        return ""
    return f"{duration(ms)} for each step, or {percent(ms / (ms + result.step_time_ms))} of the loop, is left out"


def speedup(found: Comparison) -> str:
    interval = f" ({found.low:.2f}-{found.high:.2f})" if found.low and found.high else ""
    settles = f", which --steps {found.steps_to_settle} would settle" if found.steps_to_settle else ""
    return f"{found.speedup:.2f}x{interval}, {found.verdict}{settles}"


def _rare(cost: RareCost) -> str:
    times = f"{cost.count:,} of them" if cost.name == COMPILING else f"{cost.count:,} time{'s' * (cost.count > 1)}"
    return f"{cost.name} {percent(cost.share)} of the run ({times})"


def _forecast(result: Result) -> str:
    if not (found := result.forecast):
        return ""
    said = []
    if found.epoch_s and (found.epoch_steps or 0) < ENDLESS:
        said.append(f"about {long_duration(found.epoch_s)} for an epoch of {found.epoch_steps:,} steps")
    if found.training_s and (length := found.length):
        bound = "up to " if length.at_most else ""
        said.append(f"{bound}about {long_duration(found.training_s)} for {length.steps:,} steps ({length.source})")
    return joined(said, "; ") + (f", plus any {' and '.join(found.not_seen)}" if said and found.not_seen else "")


def metrics(result: Result) -> dict[str, float | None]:
    """Only those that the result has, so that a workload's CSV gets no empty columns."""
    found: dict[str, float | None] = {"validation_ms_per_step": result.validation_ms_per_step}
    if wall := result.wall_s:
        found |= {f"wall_s_{name}": each for name, each in structs.asdict(wall).items()}
    if forecast := result.forecast:
        found |= {"epoch_s": forecast.epoch_s, "training_s": forecast.training_s}
    return {name: each for name, each in found.items() if each is not None}
