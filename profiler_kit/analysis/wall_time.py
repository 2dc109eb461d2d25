"""Divide the wall clock of a watched command by what its process has reported, and say how long its training takes."""

import math

from msgspec import structs

from profiler_kit.core.measurement import Measurement
from profiler_kit.core.wall_time import (
    CHECKPOINTS,
    COMPILING,
    PROFILING,
    STEPS,
    Forecast,
    Length,
    RareCost,
    Spent,
    WallTime,
)

REPORTS_EVERY_S = 1.0


def divide(spent: Spent, step_s: float, started_at: float, ended_at: float, process_ended_at: float) -> WallTime:
    """`step_s` is the mean step. The moments are when the command began and ended, and when its training did."""
    parts = dict.fromkeys((STEPS, "validation", CHECKPOINTS, PROFILING), 0.0) | spent.seconds
    added_s = max(0.0, spent.inspected_s - spent.inspected_steps * step_s)
    parts[STEPS], parts[PROFILING] = parts[STEPS] - added_s, parts[PROFILING] + added_s
    if spent.under_way:  # It was killed. Had it gone on like that for longer, it would have reported again.
        longest_s = math.inf if spent.under_way == CHECKPOINTS else REPORTS_EVERY_S + step_s
        parts[spent.under_way] += min(max(0.0, process_ended_at - spent.at), longest_s)
    parts["startup"] = max(0.0, spent.startup_ended_at - started_at)
    # A rank may outlive its command, and a device's clock may run a little fast.
    total, known = ended_at - started_at, sum(parts.values())
    parts = {name: seconds * min(1.0, total / (known or 1.0)) for name, seconds in parts.items()}
    return WallTime(total=total, other=max(0.0, total - sum(parts.values())), **parts)


def rare_costs(spent: Spent, wall: WallTime) -> list[RareCost]:
    """The largest first."""
    costs = [structs.replace(cost, share=cost.seconds / (wall.total or 1.0)) for cost in spent.rare_costs]
    return sorted(costs, key=lambda cost: -cost.seconds)


def forecast(measurement: Measurement, spent: Spent, wall: WallTime, *, is_complete: bool) -> Forecast | None:
    """None where neither an epoch's length nor the training's is known."""
    given, length = measurement.plan.total_steps, spent.length
    epoch_steps = (length and length.epoch_steps) or measurement.facts.epoch_steps or None
    length = Length(steps=given, source="--total-steps") if given else length
    if length and length.steps < spent.steps:  # It was another loop's.
        length = None
    later_s = {
        name: spent.seconds.get(name, 0.0) - spent.early_s.get(name, 0.0) for name in ("validation", CHECKPOINTS)
    }
    not_seen = [name for name, seconds in later_s.items() if seconds < 1e-6]
    step_s = _usual_step_s(measurement, spent, wall)
    pace_s = step_s and step_s + max(0.0, sum(later_s.values())) / spent.steps
    epoch_s = epoch_steps * pace_s if epoch_steps and pace_s else None
    if is_complete and not given:
        return Forecast(epoch_steps=epoch_steps, epoch_s=epoch_s, training_s=wall.total - wall.profiling)
    if not (length and pace_s):
        return Forecast(epoch_steps=epoch_steps, epoch_s=epoch_s, not_seen=not_seen) if epoch_s else None
    training_s = wall.total - wall.profiling + (length.steps - spent.steps) * pace_s
    return Forecast(epoch_steps=epoch_steps, epoch_s=epoch_s, training_s=training_s, length=length, not_seen=not_seen)


def _usual_step_s(measurement: Measurement, spent: Spent, wall: WallTime) -> float | None:
    """The first step and compiling do not come again."""
    compiled = next((cost for cost in spent.rare_costs if cost.name == COMPILING), RareCost(COMPILING, 0, 0.0))
    usual_s = wall.steps - measurement.trials[0].warm_up.first_step_ms / 1000 - compiled.seconds
    if (count := spent.steps - 1 - compiled.count) < 1 or usual_s <= 0:
        return None
    return usual_s / count
