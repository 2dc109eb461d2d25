"""Operators, input shapes, kinds and kernels, each with the largest first."""

from collections import defaultdict

import numpy as np

from profiler_kit.core.explanations import Kernel, Kind, Operator, Shape
from profiler_kit.traces import tree
from profiler_kit.traces.calls import Calls
from profiler_kit.traces.columns import Role, TraceColumns, ms, totals
from profiler_kit.traces.kinds import KINDS, kernel_kind
from profiler_kit.traces.phases import PHASES, SHOWN, Phases

MAX_SHAPES = 100


def _counted(calls: Calls) -> np.ndarray:
    """As in torch's own tables, an operator that only passes the call on to its namesake is one call."""
    trace, parent = calls.trace, calls.parent
    only_child = tree.pick(totals(parent[parent >= 0], None, len(parent)), parent, 0) == 1
    return ~(only_child & (tree.pick(trace.name, parent, -1) == trace.name))


def _sums(calls: Calls, rows: np.ndarray, group: np.ndarray, size: int) -> list[tuple[int, int, float, float | None]]:
    """Each group that has calls: its number, calls, self time and device time."""
    count, own = totals(group, _counted(calls)[rows], size), totals(group, calls.self_ns[rows], size)
    device = None if calls.device_ns is None else totals(group, calls.device_ns[rows], size)
    order = np.lexsort((-own,) if device is None else (-own, -device))
    return [
        (each, int(count[each]), ms(own[each]), None if device is None else ms(device[each]))
        for each in order[count[order] > 0].tolist()
    ]


def operators(calls: Calls, phases: Phases, kind: np.ndarray) -> list[Operator]:
    trace, rows = calls.trace, np.flatnonzero(calls.is_operator)
    name, size = trace.name[rows], len(trace.names)
    by_phase = totals(name * len(PHASES) + phases.of_row[rows], calls.cost_ns[rows], size * len(PHASES))
    by_phase = by_phase.reshape(size, len(PHASES))
    by_kind = totals(name * len(KINDS) + kind[rows], calls.cost_ns[rows] + 1, size * len(KINDS))
    main_kind = by_kind.reshape(size, len(KINDS)).argmax(axis=1)
    return [
        Operator(
            kind=KINDS[main_kind[each]],
            name=trace.names[each],
            calls=count,
            self_ms=own,
            device_ms=device,
            phase_ms={PHASES[phase]: ms(by_phase[each, phase]) for phase in SHOWN if by_phase[each, phase]},
        )
        for each, count, own, device in _sums(calls, rows, name, size)
    ]


def shapes(calls: Calls) -> list[Shape]:
    trace = calls.trace
    rows, width = np.flatnonzero(calls.is_operator & (trace.shapes > 0)), len(trace.shape_texts)
    pairs, group = np.unique(trace.name[rows].astype(np.int64) * width + trace.shapes[rows], return_inverse=True)
    return [
        Shape(
            name=trace.names[pairs[each] // width],
            shapes=trace.shape_texts[pairs[each] % width].replace(", []", "")[:300],
            calls=count,
            self_ms=own,
            device_ms=device,
        )
        for each, count, own, device in _sums(calls, rows, group, len(pairs))[:MAX_SHAPES]
    ]


def kinds(calls: Calls, phases: Phases, kind: np.ndarray) -> list[Kind]:
    trace = calls.trace
    # By piece of work on a GPU: a convolution's layout kernels are not convolution, and a graph's have no operator.
    rows = np.flatnonzero(calls.is_operator if calls.device_ns is None else trace.is_work)
    cost = (calls.self_ns if calls.device_ns is None else trace.end - trace.start)[rows]
    sums = totals(kind[rows].astype(np.int64) * len(PHASES) + phases.of_row[rows], cost, len(KINDS) * len(PHASES))
    return [
        Kind(kind=KINDS[each // len(PHASES)], phase=PHASES[each % len(PHASES)], ms=ms(sums[each]))
        for each in np.argsort(-sums, kind="stable")
        if sums[each]
    ]


def without_operator(calls: Calls) -> dict[str, float]:
    """The device work that no operator launched, by cause."""
    trace = calls.trace
    rows = np.flatnonzero(trace.is_work & (calls.owner < 0))
    cause = tree.pick(trace.named(lambda name: "GraphLaunch" in name).astype(int), calls.launch[rows], 2)
    sums = totals(cause, (trace.end - trace.start)[rows], 3)
    return {name: ms(ns) for name, ns in zip(("outside", "graph", "no_launch"), sums, strict=True) if ns}


def kernels(trace: TraceColumns) -> tuple[list[Kernel], dict[str, float]]:
    """Kernels by name; and by kind, where copies and sets count too."""
    rows, length = np.flatnonzero(trace.role == Role.KERNEL), trace.end - trace.start
    count, total = (totals(trace.name[rows], weights, len(trace.names)) for weights in (None, length[rows]))
    table = [
        Kernel(name=trace.names[at], kind=kernel_kind(trace.names[at]), calls=int(count[at]), total_ms=ms(total[at]))
        for at in np.argsort(-total, kind="stable")
        if count[at]
    ]
    by_kind = defaultdict(float, copy=ms(length[trace.role > Role.KERNEL].sum()))
    for kernel in table:
        by_kind[kernel.kind] += kernel.total_ms
    return table, {kind: round(time, 6) for kind, time in sorted(by_kind.items(), key=lambda item: -item[1]) if time}
