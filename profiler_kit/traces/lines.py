"""Give time to the lines that cause it: on a CPU backward's time, and on a GPU that of all its work."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec
import numpy as np

from profiler_kit.core.line_log import NO_LINE, LineLog
from profiler_kit.core.lines import Line
from profiler_kit.traces import kinds, tree
from profiler_kit.traces.backward import makers_of, nodes_of
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import TraceColumns, ms
from profiler_kit.traces.phases import BACKWARD, PHASES, Phases, launched_in_steps

MAX_NAME = 80


@dataclass(frozen=True)
class _Thread:
    """A thread's changes of line, on the trace's clock."""

    at: np.ndarray
    sequence: np.ndarray
    place: np.ndarray

    def running(self, times: np.ndarray) -> np.ndarray:
        return tree.pick(self.place, np.searchsorted(self.at, times, side="right") - 1, NO_LINE)

    def making(self, sequences: np.ndarray) -> np.ndarray:
        return tree.pick(self.place, np.searchsorted(self.sequence, sequences, side="right") - 1, NO_LINE)


def lines_of(calls: Calls, phases: Phases, kind: np.ndarray) -> list[Line]:
    """The largest first. Only a trace of a script that profkit took says which lines ran."""
    trace = calls.trace
    if not (log := _log_of(trace)):
        return []
    threads = _threads(trace, log)
    if calls.device_ns is None:
        source, at, ns = _backward_spans(calls, threads)
        named, phase = np.full(len(source), -1), np.full(len(source), BACKWARD)
    else:
        work = launched_in_steps(calls, phases)
        # A bucket of gradients is sent from inside whichever node filled it, and is no cost of that node's line.
        work = work[(kind[work] != kinds.KINDS.index(kinds.COMMUNICATION)) | (phases.of_row[work] != BACKWARD)]
        source, ns, phase = calls.launch[work], (trace.end - trace.start)[work], phases.of_row[work]
        # A node is no name for what a line within it calls.
        owner = calls.owner[work]
        at, named = trace.start[source], np.where((owner >= 0) & (calls.backward_node[owner] != owner), owner, work)

    place = np.full(len(source), NO_LINE)
    for track, thread in threads.items():
        own = trace.track[source] == track
        place[own] = thread.running(at[own])
    # In backward, a line runs only in a hook, a custom function or a recomputation.
    node, (of_node, maker) = calls.backward_node[source], _lines_of_nodes(calls, threads)
    by_node = (place == NO_LINE) & (node >= 0)
    place[by_node], named = of_node[node[by_node]], np.where(by_node, maker[node], named)

    is_aten = calls.is_operator & trace.named(lambda name: name.startswith("aten::"))
    called = tree.pick(tree.nearest(calls.parent, is_aten & (tree.above(calls.parent, is_aten) < 0)), named, -1)
    name = tree.pick(trace.name, np.where(called >= 0, called, named), -1)
    times: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    kept = place != NO_LINE
    for *key, code, each_ns in np.c_[place, phase, name, ns][kept].tolist():
        times[key[0], key[1]][code] += each_ns
    lines = [
        Line(
            file=unquote(log.places[index][0]),
            line=log.places[index][1],
            function=unquote(log.places[index][2]),
            calls=plain_name(trace.names[most])[:MAX_NAME] if (most := by_name.most_common(1)[0][0]) >= 0 else None,
            phase=PHASES[in_phase],
            ms_per_step=ms(by_name.total() / phases.divisor),
        )
        for (index, in_phase), by_name in times.items()
    ]
    return sorted(lines, key=lambda line: -line.ms_per_step)


def lines_at(trace: TraceColumns, rows: np.ndarray) -> list[tuple[str, int]]:
    """The files and lines that were running as these events of the host began."""
    if not (log := _log_of(trace)):
        return []
    found = {
        index
        for track, thread in _threads(trace, log).items()
        for index in thread.running(trace.start[rows[trace.track[rows] == track]]).tolist()
    }
    return sorted({(unquote(log.places[index][0]), log.places[index][1]) for index in found - {NO_LINE}})


def _log_of(trace: TraceColumns) -> LineLog | None:
    try:
        return msgspec.convert(trace.fact("profkit", "lines"), LineLog)
    except msgspec.ValidationError:
        return None


def _threads(trace: TraceColumns, log: LineLog) -> dict[int, _Thread]:
    """By track. One whose log is damaged is left out."""
    base_ns = trace.fact("baseTimeNanoseconds") or 0
    if not isinstance(base_ns, int) or abs(start_ns := log.start_ns - base_ns - trace.origin_ns) >= 1 << 62:
        return {}
    whole = {
        str(each.tid): _Thread(np.array(each.at_ns) + start_ns, np.array(each.sequence), np.array(each.place))
        for each in log.threads
        if 0 < len(each.place) == len(each.at_ns) == len(each.sequence) and max(each.place) < len(log.places)
    }
    return {number: whole[track.tid] for number, track in enumerate(trace.tracks) if track.tid in whole}


def _lines_of_nodes(calls: Calls, threads: dict[int, _Thread]) -> tuple[np.ndarray, np.ndarray]:
    """For each node, the line that made it, and that line's operator."""
    trace, maker = calls.trace, makers_of(calls)
    place = np.full(len(maker), NO_LINE)
    for track, thread in threads.items():
        own = tree.pick(trace.track, maker, -1) == track
        place[own] = thread.making(trace.sequence[maker[own]])
    # A reentrant checkpoint of a library's layers makes its nodes inside its own node, where no line runs.
    placed = tree.nearest(calls.parent, place != NO_LINE)
    return tree.pick(place, placed, NO_LINE), np.where(maker >= 0, maker, tree.pick(maker, placed, -1))


def _backward_spans(calls: Calls, threads: dict[int, _Thread]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Backward, cut wherever the node or the line changes: each span's innermost node, start and length."""
    trace, nodes, found = calls.trace, nodes_of(calls), [np.zeros((3, 0), np.int64)]
    outer, end = tree.pick(calls.backward_node, calls.parent, -1), trace.end.copy()
    for track, thread in threads.items():
        if not len(own := nodes[trace.track[nodes] == track]):
            continue
        # The engine's time between two nodes of one pass goes to the first, whose tensors it frees then.
        top = np.flatnonzero((trace.track == track) & (calls.outermost == np.arange(len(end))))
        first, second = top[:-1], top[1:]
        joined = (calls.backward_node[first] >= 0) & (calls.backward_node[second] >= 0)
        joined &= np.searchsorted(thread.at, end[first]) == np.searchsorted(thread.at, trace.start[second])
        end[first[joined]] = trace.start[second[joined]]

        edges = np.unique(np.r_[trace.start[own], end[own], thread.at])
        node = tree.pick(own, np.searchsorted(trace.start[own], edges[:-1], side="right") - 1, -1)
        while (over := (node >= 0) & (end[node] <= edges[:-1])).any():
            node[over] = outer[node[over]]
        found.append(np.array([node, edges[:-1], np.diff(edges)])[:, node >= 0])
    node, start, length = np.concatenate(found, axis=1)
    return node, start, length
