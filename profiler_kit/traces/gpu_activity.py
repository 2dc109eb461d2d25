"""A device's timeline: when it works, when it waits, and what the host does meanwhile."""

import numpy as np

from profiler_kit.core.explanations import QUEUED, Gap, Gpu
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import Role, TraceColumns, ms
from profiler_kit.traces.kinds import COMMUNICATION, KINDS
from profiler_kit.traces.phases import OTHER, PHASES, SHOWN, Phases
from profiler_kit.traces.spans import Spans

LONGEST_GAPS = 5
MAX_DEVICES = 64


def devices_of(
    calls: Calls, phases: Phases, kind: np.ndarray, earlier: TraceColumns
) -> tuple[Gpu | None, list[Gpu], float]:
    """All devices laid over each other, each by itself, and the time of the communication that other work hides.

    `earlier` is the work that was launched before the trace. Its time is neither busy nor idle.
    """
    trace, work = calls.trace, np.flatnonzero(calls.trace.is_work)
    if not len(work):
        return None, [], 0.0
    pid_of = np.array([track.pid[:100] for track in trace.tracks])
    tracks = np.flatnonzero(np.bincount(trace.track[work]))
    each, collective = [], (trace.role == Role.KERNEL) & (kind == KINDS.index(COMMUNICATION))
    for pid in np.unique(pid_of[tracks])[:MAX_DEVICES]:
        own = tracks[pid_of[tracks] == pid]
        rows, before = work[np.isin(trace.track[work], own)], earlier.without(pid_of[earlier.track] != pid)
        each.append(_timeline(calls, phases, collective, rows, before, *_device_and_card(trace, own[0])))
    name = f"{len(each)} {'TPU' if each[0].name.startswith('TPU') else 'GPU'}s"
    together = each[0] if len(each) == 1 else _timeline(calls, phases, collective, work, earlier, name)
    counted = collective & np.isin(pid_of, np.unique(pid_of[tracks])[:MAX_DEVICES])[trace.track]
    hidden_ms = ms((trace.end - trace.start)[counted].sum()) - sum(gpu.exposed_communication_ms for gpu in each)
    return together, each, round(max(0.0, hidden_ms), 6)


def device_name(trace: TraceColumns, track: int) -> str:
    return _full_name(*_device_and_card(trace, track))


def _full_name(device: str, card: str | None) -> str:
    return f"{device} ({card})" if card else device


def _device_and_card(trace: TraceColumns, track: int) -> tuple[str, str | None]:
    pid, _, process, _, device = trace.tracks[track]
    if device and "/device:" in process:
        return device, None
    cards = trace.fact("deviceProperties")
    known = (
        [card.get("name") for card in cards if isinstance(card, dict) and str(card.get("id")) == pid]
        if isinstance(cards, list)
        else []
    )
    return f"GPU {pid}", str(known[0]) if known and known[0] else None


def _timeline(
    calls: Calls,
    phases: Phases,
    is_collective: np.ndarray,
    rows: np.ndarray,
    earlier: TraceColumns,
    device: str,
    card: str | None = None,
) -> Gpu:
    trace = calls.trace
    rows = rows[np.argsort(trace.start[rows], kind="stable")]
    start, end, role = trace.start[rows], trace.end[rows], trace.role[rows]
    is_kernel = role == Role.KERNEL
    collective = is_collective[rows]

    def busy(chosen: np.ndarray) -> int:
        return Spans.union(start[chosen], end[chosen]).length

    everything = Spans.union(start, end)
    left, right = (np.clip(times, start[0], end.max()) for times in (earlier.start, earlier.end))
    gaps = Spans.union(np.r_[start, left], np.r_[end, right]).gaps()
    launch = calls.launch[rows[np.minimum(np.searchsorted(start, gaps.end), len(rows) - 1)]]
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
        span_ms=ms(everything.length + gaps.length),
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
