"""Follow every call of one warm-up step, to learn what the hooks alone would put into the wrong phase.

Forward is what adds to the autograd graph. So the survey finds functions that do so before any model is called, and
slow ones that do not and lie between the model and backward. It knows no framework.

A call's time leaves out the waits for a core and for the GPU, which depend on what else is running.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

from profiler_kit.core.measurement import DATA, OTHER
from profiler_kit.core.messages import ForwardBounds
from profiler_kit.runtime import faults, functions
from profiler_kit.runtime.recorder import Recorder

SLOW_NS = 300_000
MAY_HAVE_WAITED_NS = 100_000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _SurveyedCall(NamedTuple):
    at_ns: int
    nodes: int
    marks: int
    weights: object


class _Aside(NamedTuple):
    """A slow call that is no part of the phase that it fell into."""

    at_ns: int
    ns: int
    phase: str
    code: CodeType | None
    """None if no hook can be put around it."""


class Survey:
    def __init__(
        self,
        recorder: Recorder,
        nodes: Callable[[], int],
        loop_code: set[CodeType],
        weights: Callable[[], object] | None,
    ) -> None:
        """`nodes` counts the graph's nodes. `weights` changes with them, and is given where updates are by hand."""
        self._clock, self._count_nodes, self._loop_code, self._weights = recorder.clock, nodes, loop_code, weights
        self._stream = recorder.device.stream
        self._calls: dict[tuple[int, bool], _SurveyedCall] = {}
        self._asides: list[_Aside] = []
        self._builders: dict[CodeType, None] = {}
        self._updaters: list[CodeType] = []
        self._graph_ns = {"forward": 0, OTHER: 0}
        self._without_graph: dict[CodeType, None] = {}
        self._pauses = self._spent_ns = 0

    def pause(self) -> None:
        """For a model's own call, which is all forward. The compiler must not meet the survey either."""
        sys.setprofile(None)
        self._pauses += 1

    def resume(self) -> None:
        self._wait_for_gpu()
        self._queued_ns, self._nodes, self._at_ns = queued_ns(), self._count_nodes(), perf_counter_ns()
        sys.setprofile(faults.guarded(self._on_event))

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        now, nodes, phase = perf_counter_ns(), self._count_nodes(), self._clock.phase
        if (ns := now - self._at_ns) > MAY_HAVE_WAITED_NS:
            before, self._queued_ns = self._queued_ns, queued_ns()
            ns = max(0, ns - (self._queued_ns - before))
        self._spent_ns += ns
        in_c = event.startswith("c_")
        running = frame.f_back if event == "call" else frame
        if nodes != self._nodes and (phase in self._graph_ns or (self._weights and phase == "update")):
            self._note_graph(running, phase if phase == "forward" else OTHER, ns)
        self._nodes = nodes
        caller = frame if in_c else frame.f_back
        own = not in_c and functions.is_users(frame.f_code.co_filename)
        if own or (caller and functions.is_users(caller.f_code.co_filename)):
            if phase != DATA:
                self._wait_for_gpu()
            weights = self._weights() if own and self._weights else None
            point = _SurveyedCall(self._spent_ns, nodes, len(self._clock.readings) + self._pauses, weights)
            if event.endswith("call"):
                self._calls[id(frame), in_c] = point
            elif start := self._calls.pop((id(frame), in_c), None):
                self._note_call(start, point, phase, frame.f_code if own else None)
        if perf_counter_ns() - now > MAY_HAVE_WAITED_NS:
            self._queued_ns = queued_ns()
        self._at_ns = perf_counter_ns()

    def _wait_for_gpu(self) -> None:
        """Else a call such as `.item()` would look slow, by as much as the host happens to be ahead."""
        # Only for this stream: another may wait for a rank that waits for this one's next lines.
        if (stream := self._stream()) is not None and not stream.query():
            stream.synchronize()

    def _note_graph(self, running: FrameType | None, phase: str, ns: int) -> None:
        user = next((each for each in functions.frames(running) if _can_hook(each.f_code)), None)
        if phase == OTHER and user and user.f_code not in self._loop_code:
            self._builders[user.f_code] = None
        else:
            self._graph_ns[phase] += ns

    def _note_call(self, start: _SurveyedCall, end: _SurveyedCall, phase: str, code: CodeType | None) -> None:
        if (start.nodes, start.marks) != (end.nodes, end.marks):
            return
        code = code if code and _can_hook(code) else None
        if start.weights != end.weights:
            self._updaters += [code] if code else []
            return
        if code:
            self._without_graph[code] = None
        if end.at_ns - start.at_ns >= SLOW_NS:
            inside = [each for each in self._asides if each.at_ns >= start.at_ns]
            if code or not any(each.code for each in inside):
                del self._asides[len(self._asides) - len(inside) :]
                self._asides.append(_Aside(start.at_ns, end.at_ns - start.at_ns, str(phase), code))

    @property
    def forward_functions(self) -> list[CodeType]:
        return list(self._builders)

    @property
    def update_functions(self) -> list[CodeType]:
        return list(dict.fromkeys(self._updaters))

    def forward_bounds(self) -> ForwardBounds:
        begins_early = self._mostly_builds_graph(OTHER) and not self._weights
        phases = {"forward": True, OTHER: begins_early or self._builders, "update": self._weights}
        others = dict.fromkeys(_name(each.code) for each in self._asides if each.code and phases.get(each.phase))
        return ForwardBounds(begins_early, not self._mostly_builds_graph("forward"), list(others))

    def other_functions(self, bounds: ForwardBounds) -> list[CodeType]:
        return [code for code in self._without_graph if _name(code) in bounds.other_functions]

    def _mostly_builds_graph(self, phase: str) -> bool:
        """Of the lines in this phase that no hook can tell apart: whether more of their time is forward than not."""
        rest_ns = sum(each.ns for each in self._asides if each.phase == phase and not (each.code and phase != OTHER))
        if phase == OTHER:
            return self._graph_ns[phase] > max(rest_ns, SLOW_NS)
        return self._graph_ns[phase] + 3 * SLOW_NS > rest_ns


def queued_ns() -> int:
    """How long this thread has waited for a core. Only Linux tells."""
    with suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        return int(file.read().split()[1])
    return 0


def _name(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _can_hook(code: CodeType) -> bool:
    """Lambdas and comprehensions are made anew for each call."""
    return functions.is_users(code.co_filename) and not code.co_flags & _RESUMABLE and code.co_name[0] != "<"
