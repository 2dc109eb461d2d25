"""Gather events into columns, a block at a time."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import compress, count
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import structs

from profiler_kit.traces.columns import AllocationEvents, Role, TraceColumns, Track
from profiler_kit.traces.reading import dialects
from profiler_kit.traces.reading.events import NO_ARGS, Args, Event, NotATrace

MAX_SPAN_US = 1e12
"""Eleven days. A time further than this from the others is damage."""

VIEWER_CAP = 1_000_000
"""TensorFlow's export to Chrome JSON stops here without a word."""

_PLAIN_COLUMNS = ("correlation", "sequence", "forward_thread", "shapes", "inputs", "recast")
_args = attrgetter("args")
_KEY = attrgetter("cat", "name", "pid", "tid", "args.scope")
_ALLOCATION = attrgetter("ts", "args.bytes", "args.total", "args.address", "args.device_type", "args.device_id")


def _numbering() -> defaultdict[Any, int]:
    return defaultdict(count().__next__)


def _recast(args: Args) -> int:
    types = bytes(args.types).split(b'"')[1:4:2]
    return int(types[0] != types[1]) if len(types) == 2 else -1


def _inputs(event: Event) -> tuple[bytes, bytes, bytes]:
    """Values differ from call to call, so they are kept only where they decide how much work it is."""
    args, name = event.args, event.name
    return bytes(args.shapes), bytes(args.types), bytes(args.values) if "conv" in name or "attention" in name else b""


class Builder:
    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {}
        self.damage: list[str] = []
        self.first_damage: int | None = None
        self.dropped = self.repaired = self._events = self._asynchronous = 0
        self._keys, self._shapes, self._threads = _numbering(), _numbering(), _numbering()
        self._columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self._names: dict[tuple[str, ...], str] = {}
        self._labels: dict[str, str] = {}
        self._open: defaultdict[object, list[Event]] = defaultdict(list)
        self._inputs = _numbering()
        self._shapes[b""], self._inputs[b"", b"", b""]

    def add(self, events: list[Event]) -> None:
        self._events += len(events)
        slices = [event for event in events if event.ph == "X"]
        others = [event for event in events if event.ph not in "Xsf"]
        if allocations := [event for event in others if event.name == "[memory]"]:
            self._columns["allocation"].append(np.array(list(map(_ALLOCATION, allocations))))
            threads = map(self._threads.__getitem__, map(attrgetter("pid", "tid"), allocations))
            self._append("allocation_thread", threads, np.int32, len(allocations))
        self._asynchronous += sum(event.ph in "benSTpF" for event in others)
        for event in others:
            if event.ph in "MBE" and (whole := self._note(event)):
                slices.append(whole)

        size, args = len(slices), list(map(_args, slices))
        for event in compress(slices, [each.step is not None for each in args]):
            event.cat, event.name = "user_annotation", f"ProfilerStep#{event.args.step}"
        self._append("key", map(self._keys.__getitem__, map(_KEY, slices)), np.int32, size)
        self._append("ts", [event.ts for event in slices], np.float64, size)
        self._append("dur", [event.dur for event in slices], np.float64, size)
        self._append(
            "correlation",
            [a.correlation if a.correlation >= 0 else a.paddle_correlation for a in args],
            np.float64,
            size,
        )
        self._append("sequence", [each.sequence for each in args], np.float64, size)
        self._append("forward_thread", [each.forward_thread for each in args], np.float64, size)
        shapes = self._shapes
        self._append("shapes", [shapes[bytes(each.shapes)] if each.shapes else 0 for each in args], np.int32, size)
        self._append("inputs", [self._inputs[_inputs(e)] if e.args.types else 0 for e in slices], np.int32, size)
        self._append("recast", [_recast(e.args) if e.name == "aten::copy_" else -1 for e in slices], np.int8, size)

    def _append(self, column: str, values: Iterable[Any], dtype: Any, size: int) -> None:
        self._columns[column].append(np.fromiter(values, dtype, size))

    def _take(self, column: str) -> np.ndarray:
        return np.concatenate(self._columns.pop(column, [np.empty(0)]))

    def _note(self, event: Event) -> Event | None:
        """Remember a name or a slice's beginning. An end gives the whole slice."""
        pid, tid = str(event.pid), str(event.tid)
        if event.ph == "M" and event.name in ("process_name", "thread_name"):
            self._names[(pid, tid) if event.name == "thread_name" else (pid,)] = str(event.args.name)
        elif event.ph == "M" and event.name == "process_labels" and event.args.labels:
            self._labels[pid] = event.args.labels
        elif event.ph == "B":
            self._open[pid, tid].append(event)
        elif event.ph == "E":
            if begun := self._open[pid, tid]:
                # Either half may carry the arguments, and those of the end win.
                given = {name: it for name, it in structs.asdict(event.args).items() if it != getattr(NO_ARGS, name)}
                begun[-1].dur, begun[-1].args = event.ts - begun[-1].ts, structs.replace(begun[-1].args, **given)
                return begun.pop()
            self.dropped += 1
        return None

    def finish(self) -> TraceColumns:
        names, tracks, scopes = _numbering(), _numbering(), _numbering()
        scopes[""]
        table = np.zeros((len(self._keys), 4), np.int32)
        for row, (category, name, pid, tid, scope) in enumerate(self._keys):
            pid, tid = str(pid), dialects.thread_of(tid)
            role, name = dialects.classify(category or "", name, self._track(pid, tid), ":" in scope)
            table[row] = role, names[name], tracks[pid, tid], scopes[scope if ":" in scope else ""]
        key, ts, dur = self._take("key").astype(np.int32), self._take("ts"), self._take("dur")
        wanted = table[key, 0] != Role.IGNORED
        sound = np.isfinite(ts) & (dur >= 0) & (dur <= MAX_SPAN_US)
        if sound.any():
            times = ts[sound]
            sound &= np.abs(ts - np.partition(times, len(times) // 2)[len(times) // 2]) <= MAX_SPAN_US
        self.dropped += int((wanted & ~sound).sum()) + sum(map(len, self._open.values()))
        if not len(kept := np.flatnonzero(wanted & sound)):
            where = "" if self.first_damage is None else f"; it is damaged from byte {self.first_damage:,}"
            where += f"; its {self._asynchronous:,} async events are not read" if self._asynchronous else ""
            raise NotATrace(f"it holds no event with a start and a duration{where}")

        origin = ts[kept].min()
        start = np.rint((ts[kept] - origin) * 1000).astype(np.int64)
        end = start + np.rint(dur[kept] * 1000).astype(np.int64)
        order = np.lexsort((table[key[kept], 0], -end, start, table[key[kept], 2]))
        kept = kept[order]
        key = key[kept]
        if self._events in range(VIEWER_CAP, VIEWER_CAP + 2000) and len(scopes) > 1:
            self.damage.append("TensorFlow's export keeps a million events, and this one is full.")
        allocations = self._allocations(origin, tracks)
        return TraceColumns(
            start=start[order],
            end=end[order],
            role=table[key, 0].astype(np.int8),
            name=table[key, 1],
            track=table[key, 2],
            scope=table[key, 3],
            **{column: self._take(column)[kept] for column in _PLAIN_COLUMNS},
            names=list(names),
            scopes=list(scopes),
            shape_texts=["".join(text.decode(errors="replace").split()).replace(",", ", ") for text in self._shapes],
            input_records=list(self._inputs),
            tracks=[self._track(pid, tid) for pid, tid in tracks],
            allocations=allocations,
            metadata=self.metadata,
            origin_ns=int(origin) * 1000 + round(origin % 1 * 1000),
            events=self._events,
            dropped=self.dropped,
            repaired=self.repaired,
            asynchronous=self._asynchronous,
            damage=self.damage,
            first_damage=self.first_damage,
        )

    def _track(self, pid: str, tid: str) -> Track:
        process, thread = self._names.get((pid,), ""), self._names.get((pid, tid), "")
        return Track(pid, tid, process, thread, dialects.device_of(process, self._labels.get(pid, "")))

    def _allocations(self, origin: float, tracks: defaultdict[Any, int]) -> AllocationEvents | None:
        if "allocation" not in self._columns:
            return None
        rows, thread = self._take("allocation"), self._take("allocation_thread")
        rows[:, 0] -= origin
        sound = np.flatnonzero((np.abs(rows[:, 0]) <= MAX_SPAN_US) & (np.abs(rows[:, 1:3]) < 2**53).all(axis=1))
        order = sound[np.argsort(rows[sound, 0], kind="stable")]
        ts, size, total, address, device_type, device_id = rows[order].T
        track = np.array([tracks[str(pid), str(tid)] for pid, tid in self._threads])[thread[order]]
        device = np.where(device_type == 0, -1, np.clip(device_id, 0, 1 << 16)).astype(np.int64)
        return AllocationEvents(np.rint(ts * 1000).astype(np.int64), track, size, total, address, device)
