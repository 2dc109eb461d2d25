"""Divide a trace's time into steps and phases: by its ranges where it has them, else by what its operators are."""

import re
from dataclasses import dataclass

import numpy as np

from profiler_kit.traces import tree
from profiler_kit.traces.calls import Calls
from profiler_kit.traces.columns import Role, TraceColumns, ms
from profiler_kit.traces.spans import Spans

PHASES = ("other", "forward", "backward", "update", "data")
"""Where two claim the same moment, the later one here has it."""

OTHER, FORWARD, BACKWARD, UPDATE, DATA = range(len(PHASES))
SHOWN = (DATA, FORWARD, BACKWARD, UPDATE, OTHER)

_RANGES = {
    FORWARD: r"forward|fwd|loss|\w+\.forward",
    BACKWARD: r"backward|bwd|communication",
    UPDATE: r"update|optimizer([ _.]step)?|zero_grad|Optimizer\.(step|zero_grad)#.*",
    DATA: r"data([ _]?load(er|ing)?)?|(load|wait_for|next)[ _]batch|enumerate\(DataLoader\)#.*",
}
_SCOPES = {
    BACKWARD: r"(^|/)(gradient_tape|gradients)/",
    UPDATE: r"(?i)(^|/)(sgd|adamw?|rmsprop|adagrad|loss_scale_optimizer|optimizer)(_\d+)?/|:(Resource)?Apply\w+$",
    DATA: r":IteratorGetNext",
}


@dataclass(frozen=True)
class Phases:
    steps: Spans
    """One for each step mark, in order."""

    step_names: list[str]
    edges: np.ndarray
    labels: np.ndarray
    """The phase between each edge and the next."""

    of_row: np.ndarray
    """Device work has the phase of its launch."""

    def at(self, times: np.ndarray) -> np.ndarray:
        return np.r_[OTHER, self.labels, OTHER][np.searchsorted(self.edges, times, side="right")]

    def spans(self, phase: int) -> Spans:
        chosen = self.labels == phase
        return Spans.union(self.edges[:-1][chosen], self.edges[1:][chosen])

    @property
    def window(self) -> Spans:
        """The steps, or the whole trace if it has none."""
        return Spans.union(self.steps.start, self.steps.end) if self.step_names else Spans(*self.edges[[[0], [-1]]])

    @property
    def divisor(self) -> int:
        return max(1, len(self.step_names))


def phases_of(calls: Calls) -> Phases:
    trace = calls.trace
    is_step = trace.role == Role.STEP
    # A loader that works ahead on another thread keeps no step waiting.
    leading = np.isin(trace.track, trace.track[is_step]) if is_step.any() else True
    is_range = (trace.role == Role.RANGE) & leading
    if "update" in trace.names:
        # An optimizer that is given a closure, as in Lightning, runs forward and backward inside its own range.
        is_range &= ~trace.named(lambda name: name.startswith("Optimizer.step#"))
    by_name = np.array([_phase(_RANGES, name.strip("#[]_ "), whole=True) for name in trace.names])[trace.name]
    claims = [(phase, is_range & (by_name == phase)) for phase in _RANGES]
    claimed = {phase: Spans.union(trace.start[rows], trace.end[rows]) for phase, rows in claims}

    outermost = np.flatnonzero(calls.is_operator & (calls.outermost == np.arange(len(trace.role))))
    outermost = outermost[np.argsort(trace.start[outermost], kind="stable")]
    own = _own_phases(calls, outermost, claimed)
    steps, step_names = steps_of(trace)
    for phase, runs in _runs(trace, outermost[own > OTHER], own[own > OTHER], steps).items():
        claimed[phase] = Spans.union(np.r_[claimed[phase].start, runs.start], np.r_[claimed[phase].end, runs.end])

    edges = np.unique(np.concatenate([[0, trace.end.max() + 1], *(np.r_[s.start, s.end] for s in claimed.values())]))
    labels = np.zeros(len(edges) - 1, np.int8)
    for phase in sorted(claimed):
        labels[claimed[phase].holds(edges[:-1])] = phase
    phases = Phases(steps, step_names, edges, labels, np.zeros(len(trace.role), np.int8))

    # By time, except where an operator says what it is: threads may be in different phases at once.
    sure = np.zeros(len(trace.role), np.int8)
    sure[outermost] = np.where((own == BACKWARD) | (trace.scope[outermost] > 0), own, OTHER)
    sure = tree.pick(sure, calls.outermost, OTHER)
    on_host = np.where(sure > OTHER, sure, phases.at((trace.start + trace.end) // 2))
    phases.of_row[:] = np.where(trace.is_work, tree.pick(on_host, calls.launch, OTHER), on_host)
    return phases


def _phase(patterns: dict[int, str], text: str, *, whole: bool) -> int:
    for phase, pattern in patterns.items():
        if re.fullmatch(pattern, text, re.IGNORECASE) if whole else re.search(pattern, text):
            return phase
    return OTHER


def _own_phases(calls: Calls, rows: np.ndarray, claimed: dict[int, Spans]) -> np.ndarray:
    trace = calls.trace
    # An eager TensorFlow operator is named by its type alone, and says nothing of its phase.
    by_scope = [_phase(_SCOPES, scope, whole=False) or FORWARD * ("/" in scope) for scope in trace.scopes]
    own = np.array(by_scope)[trace.scope[rows]]
    backward = calls.backward_node[rows] >= 0
    if len(trace.scopes) == 1 and (backward.any() or trace.named(lambda name: name.startswith("aten::")).any()):
        # In training, forward is what autograd records; in inference it is all there is.
        own[trace.sequence[rows] >= 0 if backward.any() else slice(None)] = FORWARD
    middle = (trace.start[rows] + trace.end[rows]) // 2
    for phase in sorted(claimed):
        own[claimed[phase].holds(middle)] = phase
    own[backward] = BACKWARD
    return own


def _runs(trace: TraceColumns, rows: np.ndarray, phase: np.ndarray, steps: Spans) -> dict[int, Spans]:
    """The time between two operators of one phase and one step is that phase's too."""
    if not len(rows):
        return {}
    step = np.searchsorted(steps.start, trace.start[rows], side="right")
    first = np.flatnonzero(np.r_[True, (phase[1:] != phase[:-1]) | (step[1:] != step[:-1])])
    start, end = trace.start[rows][first], np.maximum.reduceat(trace.end[rows], first)
    return {int(each): Spans(start[phase[first] == each], end[phase[first] == each]) for each in np.unique(phase)}


def steps_of(trace: TraceColumns) -> tuple[Spans, list[str]]:
    """Marks with one name that overlap are one step, seen from several threads or processes."""
    marks = np.flatnonzero(trace.role == Role.STEP)
    found: list[list[int]] = []
    for row in marks[np.lexsort((trace.start[marks], trace.name[marks]))].tolist():
        start, end, name = int(trace.start[row]), int(trace.end[row]), int(trace.name[row])
        if found and found[-1][2] == name and start < found[-1][1]:
            found[-1][1] = max(found[-1][1], end)
        else:
            found.append([start, end, name])
    start_, end_, names = np.array(sorted(found), np.int64).reshape(-1, 3).T
    return Spans(start_, end_), [trace.names[name] for name in names]


def host_ms(phases: Phases) -> dict[str, float]:
    window = phases.window
    times = {PHASES[phase]: ms(phases.spans(phase).overlap(window) / phases.divisor) for phase in SHOWN}
    return {name: time for name, time in times.items() if time > 0}


def device_ms(calls: Calls, phases: Phases) -> dict[str, float] | None:
    trace = calls.trace
    rows = launched_in_steps(calls, phases)
    busy = {
        PHASES[phase]: ms(Spans.union(trace.start[chosen], trace.end[chosen]).length / phases.divisor)
        for phase in SHOWN
        if len(chosen := rows[phases.of_row[rows] == phase])
    }
    return busy or None


def device_step_ms(calls: Calls, phases: Phases) -> float | None:
    """How long the busiest device needs for what one step launches."""
    trace, rows = calls.trace, launched_in_steps(calls, phases)
    if not (len(rows) and phases.step_names):
        return None
    device = np.unique([track.pid[:100] for track in trace.tracks], return_inverse=True)[1][trace.track[rows]]
    each = np.split(rows[np.argsort(device, kind="stable")], np.flatnonzero(np.diff(np.sort(device))) + 1)
    return ms(max(Spans.union(trace.start[own], trace.end[own]).length for own in each) / phases.divisor)


def launched_in_steps(calls: Calls, phases: Phases) -> np.ndarray:
    rows = np.flatnonzero(calls.launch >= 0)
    return rows[phases.window.holds(calls.trace.start[calls.launch[rows]])]
