"""A device's timeline: when it works, when it waits, and what the host does meanwhile."""

import numpy as np

from profiler_kit.core.explanations import QUEUED, Gap, Gpu
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import Role, TraceColumns, ms
from profiler_kit.traces.kinds import is_collective
from profiler_kit.traces.phases import OTHER, PHASES, SHOWN, Phases
from profiler_kit.traces.spans import Spans

LONGEST_GAPS = 5
MAX_DEVICES = 64


def devices_of(calls: Calls, phases: Phases) -> tuple[Gpu | None, list[Gpu]]:
    """All devices laid over each other, and each by itself."""
    trace, work = calls.trace, np.flatnonzero(calls.trace.is_work)
    if not len(work):
        return None, []
    pid_of = np.array([track.pid[:100] for track in trace.tracks])
    tracks = np.flatnonzero(np.bincount(trace.track[work]))
    each = []
    for pid in np.unique(pid_of[tracks])[:MAX_DEVICES]:
        own = tracks[pid_of[tracks] == pid]
        each.append(_timeline(calls, phases, work[np.isin(trace.track[work], own)], *_device_and_card(trace, own[0])))
    return each[0] if len(each) == 1 else _timeline(calls, phases, work, f"{len(each)} GPUs"), each


def device_name(trace: TraceColumns, track: int) -> str:
    return _full_name(*_device_and_card(trace, track))


def _full_name(device: str, card: str | None) -> str:
    return f"{device} ({card})" if card else device


def _device_and_card(trace: TraceColumns, track: int) -> tuple[str, str | None]:
    pid, _, process, _ = trace.tracks[track]
    if "/device:" in process:
        return process.partition("/device:")[2].replace(":", " "), None
    cards = trace.fact("deviceProperties")
    known = (
        [card.get("name") for card in cards if isinstance(card, dict) and str(card.get("id")) == pid]
        if isinstance(cards, list)
        else []
    )
    return f"GPU {pid}", str(known[0]) if known and known[0] else None


def _timeline(calls: Calls, phases: Phases, rows: np.ndarray, device: str, card: str | None = None) -> Gpu:
    trace = calls.trace
    rows = rows[np.argsort(trace.start[rows], kind="stable")]
    start, end, role = trace.start[rows], trace.end[rows], trace.role[rows]
    is_kernel = role == Role.KERNEL
    collective = is_kernel & trace.named(is_collective)[rows]

    def busy(chosen: np.ndarray) -> int:
        return Spans.union(start[chosen], end[chosen]).length

    everything = Spans.union(start, end)
    gaps = everything.gaps()
    launch = calls.launch[rows[np.searchsorted(start, gaps.end)]]
    # Work with no launch in the file was launched before the trace began.
    queued = (launch < 0) | (trace.end[launch] <= gaps.start)
    if (calls.launch < 0).all():
        queued[:] = False
    waiting = Spans(gaps.start[~queued], gaps.end[~queued])
    idle = {PHASES[phase]: phases.spans(phase).overlap(waiting) for phase in SHOWN}
    idle[QUEUED] = gaps.length - waiting.length
    longest = np.argsort(gaps.start - gaps.end, kind="stable")[:LONGEST_GAPS]
    return Gpu(
        name=_full_name(device, card),
        device=device,
        card=card,
        kernel_count=int(is_kernel.sum()),
        kernel_ms=ms((end - start)[is_kernel].sum()),
        busy_ms=ms(everything.length),
        span_ms=ms(end.max() - start[0]),
        communication_ms=ms(busy(collective)),
        exposed_communication_ms=ms(busy(role != Role.COPY) - busy((role != Role.COPY) & ~collective)),
        exposed_copy_ms=ms(everything.length - busy(role != Role.COPY)),
        idle_ms={cause: ms(time) for cause, time in sorted(idle.items(), key=lambda item: -item[1]) if time},
        gaps=[
            Gap(
                at_ms=ms(gaps.start[at]),
                ms=ms(gaps.end[at] - gaps.start[at]),
                host="had already launched the next work"
                if queued[at]
                else _doing(calls, phases, gaps.start[at], gaps.end[at], launch[at]),
            )
            for at in longest
        ],
    )


def _doing(calls: Calls, phases: Phases, start: int, end: int, launch: int) -> str:
    """The phase that covers most of the gap, and the innermost call that covers half of it."""
    trace, gap = calls.trace, Spans(np.array([start]), np.array([end]))
    phase = max(SHOWN, key=lambda each: phases.spans(each).overlap(gap))
    middle = (start + end) // 2
    rows = np.flatnonzero((trace.start <= middle) & (trace.end >= middle))
    rows = rows[(trace.role[rows] >= Role.RANGE) & (trace.role[rows] <= Role.RUNTIME)]
    rows = rows[2 * (np.minimum(trace.end[rows], end) - np.maximum(trace.start[rows], start)) >= end - start]
    if launch >= 0 and len(own := rows[trace.track[rows] == trace.track[launch]]):
        rows = own
    call = plain_name(trace.names[trace.name[rows[(trace.end - trace.start)[rows].argmin()]]]) if len(rows) else ""
    if call in ("", PHASES[phase]):
        call = "Python or short operators"
    return call if phase == OTHER else f"{PHASES[phase]}: {call}"
