"""From a trace to its tables, and the evidence for its findings."""

import math

from profiler_kit.core.explanations import Explanation, TraceEvidence
from profiler_kit.traces import phases as phasing
from profiler_kit.traces import tables
from profiler_kit.traces.calls import calls_of
from profiler_kit.traces.columns import Trace, ms
from profiler_kit.traces.device import devices_of
from profiler_kit.traces.evidence import evidence_of
from profiler_kit.traces.kinds import kinds_of
from profiler_kit.traces.memory import memory_of
from profiler_kit.traces.modules import module_table, modules_of


def explain(trace: Trace, file: str) -> TraceEvidence:
    calls = calls_of(trace)
    phases = phasing.phases_of(calls)
    modules, kind = modules_of(calls, phases), kinds_of(calls, phases)
    rank, timed_ms = trace.fact("distributedInfo", "rank"), trace.fact("profkit", "timed_step_ms")
    found = Explanation(
        file=file,
        rank=rank if isinstance(rank, int) and abs(rank) < 1 << 31 else None,
        events=trace.events,
        dropped_events=trace.dropped,
        repaired_events=trace.repaired,
        steps=len(phases.step_names),
        step_ms=ms(phases.window.length / phases.divisor) if phases.step_names else None,
        span_ms=ms(trace.end.max()),
        phase_ms=phasing.host_ms(phases),
        phase_device_ms=phasing.device_ms(calls, phases),
        basis="host" if calls.device_ns is None else "device",
        operators=tables.operators(calls, phases),
        shapes=tables.shapes(calls),
        kinds=tables.kinds(calls, phases, kind),
        memory=memory_of(calls, phases, modules),
    )
    if found.step_ms and isinstance(timed_ms, float) and 0 < timed_ms < math.inf:
        found.tracing_slowdown = found.step_ms / timed_ms
    found.modules, found.unattributed_ms = module_table(calls, phases, modules, kind)
    found.kernels, found.kernel_kinds = tables.kernels(trace)
    if calls.device_ns is not None:
        found.device_ms_without_operator = ms((trace.end - trace.start)[trace.is_work & (calls.owner < 0)].sum())
    found.gpu, found.devices = devices_of(calls, phases)
    return evidence_of(found, calls, phases)
