"""Count what the findings about a trace need, and its tables do not show."""

import re

import numpy as np

from profiler_kit.core.explanations import Explanation, TraceEvidence
from profiler_kit.traces import kinds, tree
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import Role, Trace, totals
from profiler_kit.traces.phases import Phases

_WAITS = re.compile(r"(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|(cuda|hip)Memcpy(WithStream)?$")
_REGION = re.compile(r"Torch-Compiled Region: (\d+)/")


def evidence_of(found: Explanation, calls: Calls, phases: Phases) -> TraceEvidence:
    trace = calls.trace
    # A wait outside any operator is one that the loop asked for by name.
    syncs = np.flatnonzero((trace.role == Role.RUNTIME) & (calls.owner >= 0) & trace.named(_WAITS.match))
    syncs = syncs[phases.window.holds(trace.start[syncs])]
    lengths = (trace.end - trace.start)[syncs]
    worst = totals(tree.pick(trace.name, calls.outermost[syncs], 0), lengths, 1).argmax()
    work_ms = sum(each.ms for each in found.kinds if each.kind != kinds.COMMUNICATION) or 1

    def share(kind: str) -> float:
        return sum(each.ms for each in found.kinds if each.kind == kind) / work_ms

    return TraceEvidence(
        explanation=found,
        losses=trace.damage,
        first_damage=trace.first_damage,
        syncs_per_step=len(syncs) / phases.divisor,
        sync_share=lengths.sum() / max(1, phases.window.length),
        sync_operator=plain_name(trace.names[worst]),
        layout_share=share(kinds.LAYOUT),
        cast_share=share(kinds.CASTS),
        optimizer_share=share(kinds.OPTIMIZER),
        resumed_regions=_resumed_regions(trace),
    )


def _resumed_regions(trace: Trace) -> int:
    """What follows a graph break is compiled as a frame of its own, and runs inside the region before it."""
    is_region = trace.named(_REGION.match) & (trace.role < Role.DEVICE_RANGE)
    if not is_region.any():
        return 0
    names = np.unique(trace.name[tree.parents(trace, is_region) >= 0])
    return len({found[1] for name in names if (found := _REGION.match(trace.names[name]))})
