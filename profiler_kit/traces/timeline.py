"""One step of a trace, small enough to draw in a page."""

import numpy as np

from profiler_kit.core.explanations import Lane, Timeline, shapes_text
from profiler_kit.traces import tree
from profiler_kit.traces.calls import calls_of, plain_name
from profiler_kit.traces.columns import Role, TraceColumns, ms
from profiler_kit.traces.gpu_activity import device_name
from profiler_kit.traces.integrity import whole_steps
from profiler_kit.traces.kinds import KINDS, kinds_of
from profiler_kit.traces.modules import modules_of
from profiler_kit.traces.phases import PHASES, phases_of

MAX_LANES = 12
MAX_DEPTH = 24
OTHER_STEP = "another step"


def timeline_of(trace: TraceColumns, most: int) -> Timeline:
    """The step of median length with the device work that it launched, in at most `most` slices."""
    trace, _ = whole_steps(trace)
    calls = calls_of(trace)
    phases = phases_of(calls)
    kind, steps = kinds_of(calls, phases), phases.steps
    name, start, end = "The whole trace", 0, int(trace.end.max())
    if phases.step_names:
        middle = np.argsort(steps.end - steps.start, kind="stable")[(len(steps.start) - 1) // 2]
        name, start, end = phases.step_names[middle], int(steps.start[middle]), int(steps.end[middle])
    begun = np.where(calls.launch >= 0, trace.start[calls.launch], trace.start)
    drawn = ~np.isin(trace.role, [Role.STEP, Role.PYTHON, Role.DEVICE_RANGE])
    in_step = drawn & (begun >= start) & (begun <= end)
    if phases.step_names and (calls.launch >= 0).any():  # Work with no launch is from before the trace.
        in_step &= ~trace.is_work | (calls.launch >= 0)
    last = max(end, int(trace.end[in_step].max(initial=0)))
    # Left out, the work of the steps around it would look like idle time.
    rows = np.flatnonzero(in_step | (drawn & (trace.end > start) & (trace.start < last)))
    left, right = np.maximum(trace.start, start), np.minimum(trace.end, last)
    modules = modules_of(calls, phases)

    def details(row: int) -> str:
        row = calls.owner[row] if calls.owner[row] >= 0 else row
        layer = modules.paths[modules.of_row[row]] if modules.of_row[row] >= 0 else ""
        shapes = shapes_text(trace.shape_texts[trace.shapes[row]])
        return "\n".join(f"{what} {text[:120]}" for what, text in (("Layer", layer), ("Shapes", shapes)) if text)

    wanted, length = len(rows), right - left
    # The longest, so that whatever is kept also keeps the slices that hold it.
    rows = np.sort(rows[np.argsort(-length[rows], kind="stable")[:most]])
    busiest = np.argsort(-np.bincount(trace.track[rows], length[rows], 1), kind="stable")[:MAX_LANES]
    lanes = []
    for track in busiest:
        if not len(own := rows[trace.track[rows] == track]):
            continue
        depth = tree.depths(tree.nest(trace.track[own], trace.start[own], trace.end[own]))
        slices = [
            (
                ms(left[row] - start),
                ms(length[row]),
                int(level),
                plain_name(trace.names[trace.name[row]])[:160],
                _paint(trace.role[row], KINDS[kind[row]], PHASES[phases.of_row[row]]) if in_step[row] else OTHER_STEP,
                details(row),
            )
            for row, level in zip(own, depth, strict=True)
            if level < MAX_DEPTH
        ]
        _, tid, _, thread, _ = trace.tracks[track]
        stream = f"{device_name(trace, track)}, {thread or tid}" if trace.role[own[0]] >= Role.KERNEL else None
        lanes.append((bool(stream), slices[0][0], Lane(stream or f"Host, {thread or f'thread {tid}'}", slices)))
    shown = [lane for *_, lane in sorted(lanes, key=lambda item: item[:2])]
    return Timeline(name, ms(last - start), shown, wanted - sum(len(lane.slices) for lane in shown))


def _paint(role: int, kind: str, phase: str) -> str:
    return f"range in {phase}" if role == Role.RANGE else "runtime call" if role == Role.RUNTIME else kind
