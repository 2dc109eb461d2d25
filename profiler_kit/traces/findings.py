"""What a trace shows to be wrong, with the evidence and the next thing to try."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from profiler_kit.core.explanations import Explanation
from profiler_kit.core.finding import Finding
from profiler_kit.traces import kinds, tree
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import Role, Trace, totals
from profiler_kit.traces.device import QUEUED
from profiler_kit.traces.phases import Phases

WORTH_SAYING = 0.10
IDLE = 0.30
HEAVY_OPTIMIZER = 0.25
SHORT_KERNEL_MS = 0.03

_WAITS = re.compile(r"(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|(cuda|hip)Memcpy(WithStream)?$")
_REGION = re.compile(r"Torch-Compiled Region: (\d+)/")


def diagnose(found: Explanation, calls: Calls, phases: Phases) -> list[Finding]:
    # What is missing from a file would look like time in which the GPU waits.
    waiting = [] if _is_cut(calls.trace) else [*_input(found), *_idle(found), *_communication(found)]
    return [
        *_damage(calls.trace),
        *waiting,
        *_synchronisation(calls, phases),
        *_conversions(found),
        *_optimizer(found),
        *_graph_breaks(calls.trace),
    ]


def _is_cut(trace: Trace) -> bool:
    return trace.dropped > trace.events / 100 or any(not note.startswith("The first damage") for note in trace.damage)


def _damage(trace: Trace) -> Iterator[Finding]:
    if trace.dropped or trace.repaired or trace.damage:
        counts = f"Of what is there, {trace.dropped:,} event(s) were dropped and {trace.repaired:,} repaired."
        effect = "Their time is missing from the figures." if trace.dropped else "No time is lost."
        if _is_cut(trace):
            effect = "The figures cover only what was read, and a gap may be the missing part. Capture it again."
        yield Finding("trace_damaged", " ".join([*trace.damage[:5], counts, effect]))


def _input(found: Explanation) -> Iterator[Finding]:
    share = found.phase_ms.get("data", 0) / (sum(found.phase_ms.values()) or 1)
    evidence = f"Loading data takes {share:.0%} of the host's step"
    if gpu := found.gpu:  # While the GPU has work, the host may wait for free.
        share = min(share, gpu.idle_ms.get("data", 0) / (gpu.span_ms or 1))
        evidence += f", and the GPU waits for it {share:.0%} of the time"
    if share > WORTH_SAYING:
        yield Finding("input_bound", f"{evidence}. Raise the loader's num_workers, pin memory, or decode ahead.")


def _idle(found: Explanation) -> Iterator[Finding]:
    for gpu in sorted(found.devices, key=lambda device: -device.busy_ms):
        if gpu.kernel_count < 10 or not gpu.span_ms:
            continue
        share = sum(time for cause, time in gpu.idle_ms.items() if cause not in ("data", QUEUED)) / gpu.span_ms
        # Tracing slows the host and not the kernels, so part of the waiting may be of its making.
        untraced = 1 - (1 - share) * max(1.0, found.tracing_slowdown or 1.0)
        if untraced <= IDLE:
            continue
        evidence = f"{gpu.name} waits for the host {untraced:.0%} of the time"
        mean_ms = gpu.kernel_ms / gpu.kernel_count
        if gpu.gaps[0].ms > share * gpu.span_ms / 4 or mean_ms > 10 * SHORT_KERNEL_MS:
            cause = f"; in the longest gap, {gpu.gaps[0].ms:,.1f} ms, the host was in {gpu.gaps[0].host}. Start there."
        else:
            bound = "launch-bound" if mean_ms < SHORT_KERNEL_MS else "limited by the host"
            cause = (
                f", and a kernel takes {1000 * mean_ms:.0f} µs on average: the step is {bound}. "
                "Try a larger batch, or compile the step: with CUDA graphs in torch, or XLA in TensorFlow."
            )
        yield Finding("gpu_idle", evidence + cause)
        return


def _synchronisation(calls: Calls, phases: Phases) -> Iterator[Finding]:
    trace = calls.trace
    # A wait outside any operator is one that the loop asked for by name.
    rows = np.flatnonzero((trace.role == Role.RUNTIME) & (calls.owner >= 0) & trace.named(_WAITS.match))
    rows = rows[phases.window.holds(trace.start[rows])]
    length = (trace.end - trace.start)[rows]
    share = length.sum() / max(1, phases.window.length)
    if share > WORTH_SAYING / 2 or len(rows) >= 5 * phases.divisor:
        worst = totals(tree.pick(trace.name, calls.outermost[rows], 0), length, 1).argmax()
        yield Finding(
            "host_sync",
            f"The host stops to wait for the GPU {len(rows) / phases.divisor:.3g} time(s) a step, for {share:.1%} of "
            f"it, most in {plain_name(trace.names[worst])}. After each wait the GPU's queue is empty. Look for "
            ".item(), .cpu(), a tensor in an `if`, or a copy without non_blocking=True.",
        )


def _communication(found: Explanation) -> Iterator[Finding]:
    gpu = found.gpu
    if gpu and gpu.exposed_communication_ms > WORTH_SAYING * gpu.span_ms:
        yield Finding(
            "exposed_communication",
            f"For {gpu.exposed_communication_ms / gpu.span_ms:.0%} of the time the GPU only communicates; computation "
            f"hides {1 - gpu.exposed_communication_ms / gpu.communication_ms:.0%} of all communication. Check for a "
            "slow rank, then try a larger batch per rank, gradient accumulation or other bucket sizes.",
        )


def _shares(found: Explanation) -> dict[str, float]:
    total = sum(kind.ms for kind in found.kinds if kind.kind != kinds.COMMUNICATION) or 1
    shares: dict[str, float] = defaultdict(float)
    for kind in found.kinds:
        shares[kind.kind] += kind.ms / total
    return shares


def _conversions(found: Explanation) -> Iterator[Finding]:
    shares, of = _shares(found), "device" if found.basis == "device" else "operator"
    if (share := shares[kinds.LAYOUT]) > WORTH_SAYING:
        yield Finding(
            "layout_conversions",
            f"Changing the layout of tensors takes {share:.0%} of {of} time. Try the other --memory-format, "
            "and look for .contiguous() or .reshape() after a permute.",
        )
    if (share := shares[kinds.CASTS]) > WORTH_SAYING:
        yield Finding(
            "dtype_conversions",
            f"Casting tensors takes {share:.0%} of {of} time. Mixed precision casts every weight in every step: "
            "try a larger batch, compiling, or --precision bf16-true.",
        )


def _optimizer(found: Explanation) -> Iterator[Finding]:
    if (share := _shares(found)[kinds.OPTIMIZER]) > HEAVY_OPTIMIZER:
        fused = any(re.match(r"aten::_fused_(adam|sgd)", operator.name) for operator in found.operators)
        advice = (
            "a larger batch"
            if fused
            else "a fused or compiled optimizer (in torch, --optimizer adamw-fused), or a larger batch"
        )
        of = "device" if found.basis == "device" else "operator"
        yield Finding("heavy_optimizer", f"The update takes {share:.0%} of {of} time. Try {advice}.")


def _graph_breaks(trace: Trace) -> Iterator[Finding]:
    """What follows a break is compiled as a frame of its own, and runs inside the region before it."""
    is_region = trace.named(_REGION.match) & (trace.role < Role.DEVICE_RANGE)
    if is_region.any() and (resumed := tree.parents(trace, is_region) >= 0).any():
        count = len({_REGION.match(trace.names[name])[1] for name in np.unique(trace.name[resumed])})  # type: ignore[index]
        yield Finding(
            "graph_breaks",
            f"The compiled model resumes in {count} further region(s) after graph breaks, and nothing is fused "
            "across them. Run with TORCH_LOGS=graph_breaks to see where.",
        )


def stragglers(traces: list[Explanation]) -> Iterator[Finding]:
    """A collective ends for all ranks at once, so the rank that spends least time in them is the one waited for."""
    ranks = {found.rank: (gpu, found.steps) for found in traces if (gpu := found.gpu) and gpu.communication_ms}
    if len(ranks) < max(2, len(traces)) or None in ranks or len({steps for _, steps in ranks.values()}) > 1:
        return
    shares = {rank: gpu.communication_ms / gpu.span_ms for rank, (gpu, _) in ranks.items()}
    last = min(shares, key=shares.__getitem__)
    others = statistics.median(share for rank, share in shares.items() if rank != last)
    if others - shares[last] > WORTH_SAYING:
        yield Finding(
            "straggler",
            f"Rank {last} spends {shares[last]:.0%} of the time in collectives and the others {others:.0%}, so they "
            "wait for it. Compare its trace with another rank's, using --against.",
        )
