"""What changed between two traces, per step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from profiler_kit.core.explanations import Change, Explanation, TraceDifference

MAX_ROWS = 50

_BOTH_PHASES = ("layout copies", "dtype casts", "optimizer", "transfers", "communication", "views and allocation")


class WorkKind(NamedTuple):
    """A kind of work, in one phase or in all."""

    kind: str
    phase: str | None = None


Key = TypeVar("Key", bound=str | WorkKind)


def changes(before: Mapping[Key, float], after: Mapping[Key, float]) -> list[Change]:
    keys = dict.fromkeys([*before, *after])
    found = [_change(key, round(before.get(key, 0.0), 6), round(after.get(key, 0.0), 6)) for key in keys]
    return sorted(found, key=lambda change: -abs(change.ms))[:MAX_ROWS]


def _change(key: str | WorkKind, before_ms: float, after_ms: float) -> Change:
    if isinstance(key, str):
        return Change(key, before_ms, after_ms)
    return Change(key.kind if key.phase in (None, "other") else " ".join(map(str, key)), before_ms, after_ms, *key)


def has_phases(*traces: Explanation) -> bool:
    """Whether the traces' operators tell their phase. XLA's do not, so they cannot be compared by phase."""
    shown = [each.exposed() for each in traces]
    return all(sum(kind.ms for kind in each.kinds if kind.phase == "other") < each.work_ms / 2 for each in shown)


def by_kind(found: Explanation, phased: bool, scale: Mapping[str, float] | None = None) -> dict[WorkKind, float]:
    """Per step. `scale` has a factor for each phase."""
    kinds = (WorkKind(x.kind, x.phase if phased and x.kind not in _BOTH_PHASES else None) for x in found.kinds)
    return _per_step(found, zip(kinds, (x.ms * (scale or {}).get(x.phase, 1.0) for x in found.kinds), strict=True))


def _per_step(found: Explanation, times: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    sums: defaultdict[Key, float] = defaultdict(float)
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
