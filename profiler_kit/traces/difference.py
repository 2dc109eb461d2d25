"""What changed between two traces, per step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from profiler_kit.core.explanations import Change, Explanation, TraceDifference

MAX_ROWS = 50
OUTSIDE = "outside operators"

_BOTH_PHASES = ("layout copies", "dtype casts", "optimizer", "transfers", "communication", "views and allocation")


def changes(before: Mapping[str, float], after: Mapping[str, float]) -> list[Change]:
    names = dict.fromkeys([*before, *after])
    found = [Change(name, round(before.get(name, 0.0), 6), round(after.get(name, 0.0), 6)) for name in names]
    return sorted(found, key=lambda change: -abs(change.ms))[:MAX_ROWS]


def has_phases(*traces: Explanation) -> bool:
    """Whether the traces' operators tell their phase. XLA's do not, so they cannot be compared by phase."""
    return all(sum(kind.ms for kind in each.kinds if kind.phase == "other") < each.work_ms / 2 for each in traces)


def by_kind(found: Explanation, phased: bool, scale: Mapping[str, float] | None = None) -> dict[str, float]:
    """Per step, under names such as "convolution backward". `scale` has a factor for each phase."""
    return _per_step(
        found,
        (
            (
                kind.kind
                if not phased or kind.kind in _BOTH_PHASES or kind.phase == "other"
                else f"{kind.kind} {kind.phase}",
                kind.ms * (scale or {}).get(kind.phase, 1.0),
            )
            for kind in found.kinds
        ),
    )


def _per_step(found: Explanation, times: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    for name, time in times:
        sums[name] += time / max(1, found.steps)
    return sums


def by_module(found: Explanation) -> dict[str, float]:
    """Each module's own time, without its children's, so that no change is listed twice."""
    times = [(module.name, module.forward_ms + module.backward_ms) for module in found.modules]
    inner = [(module.parent, -module.forward_ms - module.backward_ms) for module in found.modules if module.parent]
    return _per_step(found, times + inner)


def _by_operator(found: Explanation) -> dict[str, float]:
    return _per_step(found, ((op.name, op.self_ms if op.device_ms is None else op.device_ms) for op in found.operators))


def difference(before: Explanation, after: Explanation) -> TraceDifference:
    notes = ["A few traced steps carry noise and the profiler's cost. `profkit run` says if a difference is real."]
    if before.basis != after.basis:
        notes.append("One trace gives device time and the other host time.")
    if not (before.steps and after.steps):
        notes.append("A trace without step marks counts as one step.")
    if bool(before.modules) != bool(after.modules):
        notes.append("Only one of the traces has module ranges, so modules are not compared.")
    on_device = before.phase_device_ms and after.phase_device_ms
    return TraceDifference(
        before=before.file,
        after=after.file,
        step=Change("step", before.pace_ms or before.span_ms, after.pace_ms or after.span_ms),
        phases=changes(*(_phases(found, bool(on_device)) for found in (before, after))),
        kinds=changes(*(by_kind(found, has_phases(before, after)) for found in (before, after))),
        modules=changes(by_module(before), by_module(after)) if before.modules and after.modules else [],
        operators=changes(_by_operator(before), _by_operator(after)),
        notes=notes,
    )


def _phases(found: Explanation, with_device: bool) -> dict[str, float]:
    device = {f"{phase}, on the device": time for phase, time in (found.phase_device_ms or {}).items()}
    return found.phase_ms | (device if with_device else {})
