"""Tensor memory through a step: its peak, and who holds it."""

import numpy as np

from profiler_kit.core.explanations import Holder, MemoryUse
from profiler_kit.traces import tree
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import ms, totals
from profiler_kit.traces.modules import Modules
from profiler_kit.traces.phases import OTHER, PHASES, Phases

BUCKETS = 200
MAX_HOLDERS = 8
EARLIER = "(made before the trace)"


def memory_of(calls: Calls, phases: Phases, modules: Modules) -> MemoryUse | None:
    trace, events = calls.trace, calls.trace.allocations
    if events is None or not len(events.time):
        return None
    gpus = events.device[events.device >= 0]
    device = int(np.bincount(gpus).argmax()) if len(gpus) else -1
    chosen = np.flatnonzero(events.device == device)
    time, size, address = events.time[chosen], events.bytes[chosen], events.address[chosen]
    recorded = bool((events.total[chosen] >= 0).all())
    level = events.total[chosen] if recorded else np.cumsum(size)
    peak = int(level.argmax())

    alive = np.array([peak])
    if (address >= 0).all():
        latest = peak - np.unique(address[peak::-1], return_index=True)[1]
        alive = np.r_[latest[size[latest] > 0], peak]
    makers = _operators_at(calls, events.track[chosen[alive]], time[alive])
    at_peak, names = makers[-1], tree.pick(trace.name, tree.pick(calls.outermost, makers[:-1], -1), -1)
    held = totals(names + 1, size[alive[:-1]], len(trace.names) + 1)
    holders = [
        Holder(plain_name(trace.names[at - 1]) if at else "(outside any operator)", int(held[at]))
        for at in np.flatnonzero(held)
    ]
    if holders and level[peak] > held.sum():
        holders.append(Holder(EARLIER, int(level[peak] - held.sum())))

    inside = (phases.steps.start <= time[peak]) & (time[peak] <= phases.steps.end)
    start, end = (phases.steps.start[inside][0], phases.steps.end[inside][0]) if inside.any() else time[[0, -1]]
    module = modules.of_row[at_peak] if at_peak >= 0 else -1
    return MemoryUse(
        device="cpu" if device < 0 else f"GPU {device}",
        peak_bytes=int(level[peak]),
        absolute=recorded and device >= 0,
        peak_phase=PHASES[phases.at(time[[peak]])[0]],
        peak_operator=plain_name(trace.names[trace.name[calls.outermost[at_peak]]]) if at_peak >= 0 else None,
        peak_module=modules.paths[module] if module >= 0 else None,
        holders=sorted(holders, key=lambda holder: -holder.bytes)[:MAX_HOLDERS],
        series=_series(time, level, start, end),
        phases=_phases_within(phases, start, end),
    )


def _operators_at(calls: Calls, track: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The innermost operator that was running at each of these moments, or -1."""
    trace = calls.trace
    rows = np.flatnonzero(calls.is_operator & (trace.start <= time.max()) & (trace.end >= time.min()))
    tracks, start, end = np.r_[trace.track[rows], track], np.r_[trace.start[rows], time], np.r_[trace.end[rows], time]
    order = np.lexsort((start, tracks))
    found = np.empty(len(order), np.int64)
    found[order] = tree.pick(
        np.r_[rows, -np.ones(len(time), int)][order], tree.nest(tracks[order], start[order], end[order]), -1
    )
    return found[len(rows) :]


def _series(time: np.ndarray, level: np.ndarray, start: int, end: int) -> list[tuple[float, int]]:
    """Each bucket's highest and last point, so that thinning loses no peak and invents no plateau."""
    inside = np.flatnonzero((time >= start) & (time <= end))
    bucket = ((time[inside] - start) * (BUCKETS / max(1, end - start))).astype(int)
    last = np.r_[bucket[1:] != bucket[:-1], True]
    kept = np.unique(np.r_[inside[last], inside[np.lexsort((level[inside], bucket))][last]])
    return [(round(ms(time[at] - start), 3), int(level[at])) for at in kept]


def _phases_within(phases: Phases, start: int, end: int) -> list[tuple[str, float, float]]:
    found = []
    for phase in set(phases.labels.tolist()) - {OTHER}:
        spans = phases.spans(phase)
        first, last = np.maximum(spans.start, start), np.minimum(spans.end, end)
        wide = last - first > (end - start) / BUCKETS
        found += [(PHASES[phase], ms(a - start), ms(b - start)) for a, b in zip(first[wide], last[wide], strict=True)]
    return sorted(found, key=lambda item: item[1])
