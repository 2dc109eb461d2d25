"""From a trace to its tables, and the evidence for its findings."""

import math
import re

import numpy as np

from profiler_kit.core.explanations import Explanation, TraceEvidence
from profiler_kit.core.peaks import Peak
from profiler_kit.traces import integrity, kinds, phases as phasing, tables, tree
from profiler_kit.traces.calls import Calls, calls_of, plain_name
from profiler_kit.traces.columns import Role, TraceColumns, ms, totals
from profiler_kit.traces.gpu_activity import devices_of
from profiler_kit.traces.kinds import kinds_of
from profiler_kit.traces.lines import lines_at, lines_of
from profiler_kit.traces.memory import memory_of
from profiler_kit.traces.modules import module_table, modules_of
from profiler_kit.traces.phases import Phases
from profiler_kit.traces.roofline import roofline_of


def _of_job(trace: TraceColumns, name: str) -> int | None:
    number = trace.fact("distributedInfo", name)
    return number if isinstance(number, int) and abs(number) < 1 << 31 else None


def explain(trace: TraceColumns, file: str, peak: Peak | None = None, update_bytes: int = 0) -> TraceEvidence:
    trace, partial_steps = integrity.whole_steps(trace)
    is_earlier = integrity.earlier_work(trace)
    earlier, unread = trace.without(~is_earlier), integrity.unread_devices(trace)
    calls = calls_of(trace := trace.without(is_earlier) if is_earlier.any() else trace)
    phases = phasing.phases_of(calls)
    modules, kind = modules_of(calls, phases), kinds_of(calls, phases)
    timed_ms = trace.fact("profkit", "timed_step_ms")
    found = Explanation(
        file=file,
        rank=_of_job(trace, "rank"),
        world_size=_of_job(trace, "world_size"),
        events=trace.events,
        dropped_events=trace.dropped,
        repaired_events=trace.repaired,
        async_events=trace.asynchronous,
        steps=len(phases.step_names),
        partial_steps=partial_steps,
        earlier_device_ms=ms((earlier.end - earlier.start).sum()),
        unread_devices=unread,
        device_step_ms=phasing.device_step_ms(calls, phases),
        step_ms=ms(phases.window.length / phases.divisor) if phases.step_names else None,
        span_ms=ms(trace.end.max()),
        phase_ms=phasing.host_ms(phases),
        phase_device_ms=phasing.device_ms(calls, phases),
        basis="host" if calls.device_ns is None else "device",
        operators=tables.operators(calls, phases, kind),
        shapes=tables.shapes(calls),
        kinds=tables.kinds(calls, phases, kind),
        lines=lines_of(calls, phases, kind),
        memory=memory_of(calls, phases, modules),
        roofline=roofline_of(calls, kind, peak, len(phases.step_names), update_bytes),
    )
    if found.step_ms and isinstance(timed_ms, float) and 0 < timed_ms < math.inf:
        found.tracing_slowdown = found.step_ms / timed_ms
    found.modules, found.unattributed_ms = module_table(calls, phases, modules, kind)
    found.kernels, found.kernel_kinds = tables.kernels(trace)
    if calls.device_ns is not None:
        found.without_operator_ms = tables.without_operator(calls)
        found.device_ms_without_operator = round(sum(found.without_operator_ms.values(), 0.0), 6)
    found.waiting_lines = lines_at(trace, np.flatnonzero((trace.role == Role.RUNTIME) & trace.named(_WAITS.match)))
    found.gpu, found.devices, found.hidden_communication_ms = devices_of(calls, phases, kind, earlier)
    return evidence_of(found, calls, phases)


_WAITS = re.compile(r"(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|(cuda|hip)Memcpy(WithStream)?$")
_OPTIMIZER_STEP = re.compile(r"Optimizer\.step#(\w+)\.step")
_ALLOCATIONS = re.compile(r"aten::(empty(_strided|_permuted)?|resize_)")
_REGION = re.compile(r"Torch-Compiled Region: (\d+)/")


def evidence_of(found: Explanation, calls: Calls, phases: Phases) -> TraceEvidence:
    trace = calls.trace
    # A wait outside any operator is one that the loop asked for by name.
    syncs = np.flatnonzero((trace.role == Role.RUNTIME) & (calls.owner >= 0) & trace.named(_WAITS.match))
    syncs = syncs[phases.window.holds(trace.start[syncs])]
    lengths = (trace.end - trace.start)[syncs]
    worst = totals(tree.pick(trace.name, calls.outermost[syncs], 0), lengths, 1).argmax()

    def share(kind: str) -> float:
        return sum(each.ms for each in found.kinds if each.kind == kind) / found.work_ms

    return TraceEvidence(
        explanation=found,
        losses=[*trace.damage, *integrity.impossible_records(calls)],
        first_damage=trace.first_damage,
        syncs_per_step=len(syncs) / phases.divisor,
        sync_share=lengths.sum() / max(1, phases.window.length),
        sync_operator=plain_name(trace.names[worst]),
        layout_share=share(kinds.LAYOUT),
        cast_share=share(kinds.CASTS),
        optimizer_share=share(kinds.OPTIMIZER),
        fill_share=_fill_share(calls),
        optimizers=[step[1] for name in trace.names if (step := _OPTIMIZER_STEP.match(name))],
        has_16_bit_floats=any(b"Half" in types or b"BFloat16" in types for _, types, _ in trace.input_records),
        resumed_regions=_resumed_regions(trace),
    )


def _fill_share(calls: Calls) -> float:
    """An allocation calls `fill_` only in deterministic mode."""
    allocates = tree.pick(calls.trace.named(_ALLOCATIONS.fullmatch), calls.parent, False)
    fills = allocates & calls.trace.named("aten::fill_".__eq__)
    return float(calls.cost_ns[fills].sum() / max(1, calls.cost_ns.sum()))


def _resumed_regions(trace: TraceColumns) -> int:
    """What follows a graph break is compiled as a frame of its own, and runs inside the region before it."""
    is_region = trace.named(_REGION.match) & (trace.role < Role.DEVICE_RANGE)
    if not is_region.any():
        return 0
    names = np.unique(trace.name[tree.parents(trace, is_region) >= 0])
    return len({found[1] for name in names if (found := _REGION.match(trace.names[name]))})
