"""What a readable trace can still get wrong: steps that it holds in part, and device records that cannot be true."""

import re
from collections.abc import Iterator

import numpy as np

from profiler_kit.traces.calls import Calls, launches_of
from profiler_kit.traces.columns import Role, TraceColumns
from profiler_kit.traces.phases import steps_of
from profiler_kit.traces.spans import Spans

TOLERATED = 0.01
CLOCK_SKEW_NS = 100_000

_LAUNCH = re.compile(r"(cuda|cu|hip)\w*Launch\w*Kernel")


def whole_steps(trace: TraceColumns) -> tuple[TraceColumns, int]:
    """Without a first or last step that the profiler cut short, and how many of those there were."""
    steps, names = steps_of(trace)
    if len(names) < 2 or trace.fact("profkit"):  # Ours start and stop between steps.
        return trace, 0
    starts = np.sort(trace.start[trace.role == Role.OPERATOR])
    counts = np.searchsorted(starts, steps.end) - np.searchsorted(starts, steps.start)
    cut: list[int] = []
    for at in (len(names) - 1, 0):
        others = counts[1:-1] if len(names) > 3 else np.delete(counts, [at, *cut])
        # Where steps differ anyway, only a stub stands out. A single other step may have been a compilation.
        share = 0.02 if len(others) < 2 else 0.25 if np.ptp(others) else 0.9
        if len(others) and counts[at] < share * others.min():
            cut.insert(0, at)
    if not cut:
        return trace, 0
    launch = launches_of(trace)
    inside = Spans(steps.start[cut], steps.end[cut]).holds(np.where(launch >= 0, trace.start[launch], trace.start))
    is_cut_mark = (trace.role == Role.STEP) & trace.named({names[at] for at in cut}.__contains__)
    short = trace.end <= np.where(trace.start < steps.start[-1], steps.end[0], steps.end[-1])
    inside &= (launch >= 0) | (~trace.is_work & short & (trace.role != Role.STEP))
    return trace.without(inside | (is_cut_mark & np.isin(trace.start, steps.start[cut]))), len(cut)


def earlier_work(trace: TraceColumns) -> np.ndarray:
    """Which rows are device work that was launched before the trace began, and so by none of its steps."""
    numbers = trace.correlation[(trace.role == Role.RUNTIME) & (trace.correlation >= 0)]
    if not (len(numbers) and (trace.role == Role.STEP).any()):
        return np.zeros(len(trace.role), bool)
    return trace.is_work & (trace.correlation > 0) & (trace.correlation < numbers.min())


def unread_devices(trace: TraceColumns) -> list[str]:
    """Those that have events, none of which is work that profkit knows."""
    used, working = (
        {trace.tracks[at].device for at in np.unique(x)} for x in (trace.track, trace.track[trace.is_work])
    )
    # A GPU is read, and may have had nothing to do but wait.
    return sorted(device[:100] for device in used - working if device and not re.fullmatch(r"GPU \d+", device))


def impossible_records(calls: Calls) -> Iterator[str]:
    trace = calls.trace
    is_call = (trace.role == Role.RUNTIME) & (trace.correlation >= 0)
    is_launch = is_call & trace.named(_LAUNCH.match)
    launches = np.flatnonzero(is_launch & ~_capturing(trace).holds(trace.start))
    lost = int((~np.isin(trace.correlation[launches], trace.correlation[trace.is_work])).sum())
    if lost > TOLERATED * len(launches):
        yield f"{lost:,} of {len(launches):,} kernel launches have no kernel: the profiler lost the device's records."
    work = np.flatnonzero((calls.launch >= 0) & is_launch[calls.launch])
    start, end = trace.start[work], trace.end[work]
    if (early := int((start < trace.start[calls.launch[work]] - CLOCK_SKEW_NS).sum())) > TOLERATED * len(work):
        yield f"{early:,} kernels start before their launch, so the host's and the device's clocks disagree."
    if len(work) and (end == start).mean() > 0.5:
        yield "Most kernels have no length."
    # A stream runs its kernels in order. The next may start early, and the one after that may not.
    same_stream = trace.track[work][2:] == trace.track[work][:-2]
    if overlong := int((same_stream & (end[:-2] > end[2:] + CLOCK_SKEW_NS)).sum()):
        yield f"{overlong:,} kernel(s) end after later ones in their stream, so their length is wrong."


def _capturing(trace: TraceColumns) -> Spans:
    """While a CUDA graph is captured, a launch runs nothing."""
    begins, ends = (
        np.sort(trace.start[trace.named(re.compile(f"(cuda|cu|hip)Stream{edge}Capture").match)])
        for edge in ("Begin", "End")
    )
    return Spans.union(begins, np.r_[ends, trace.end.max()][np.searchsorted(ends, begins)])
