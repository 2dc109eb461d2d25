"""Log which line is running during a trace, so that backward's operators and a GPU's kernels can be given to lines.

It uses `sys.settrace`, which runs between operators and adds no event to the trace. The profiler's own `with_stack`
knows only the first line of each function.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import time_ns
from types import CodeType, FrameType, FunctionType
from typing import Any
from urllib.parse import quote

import torch

from profiler_kit.core.line_log import NO_LINE, LineLog, ThreadLines
from profiler_kit.runtime import faults, functions

MAX_EVENTS = 100_000
"""Calls and lines in one stretch of a phase. Beyond them it is mostly plain Python, which logging slows severalfold."""

MAX_CHANGES = 500_000
"""Of one thread's line, in the whole trace."""

USER, LIBRARY, COMPILED, BACKWARD, IGNORED = range(5)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMPILED_FOLDERS = (f"{_TORCH}_inductor{os.sep}", f"{_TORCH}_functorch{os.sep}_aot_autograd{os.sep}")


class LineTracer:
    """Follows the thread that makes it, and autograd's threads, from now until `stop`."""

    def __init__(self) -> None:
        self.start_ns = time_ns()
        self.places: dict[tuple[str, int, str], int] = {}
        self.kinds: dict[tuple[str, str], int] = {}
        self.waiting = {id(frame) for frame in functions.frames()}
        """The frames that have stayed on one line so far. Such a line, as `trainer.fit()`, holds the whole loop."""

        self._threads: dict[int, _ThreadTracer] = {}
        self._stopped = False
        self.follow()

    def follow(self, stands_in: bool = True) -> None:
        """Follow the calling thread, or go on following it for another `MAX_EVENTS`."""
        if not self._stopped:
            tid = threading.get_native_id()
            if tid not in self._threads:
                self._threads[tid] = _ThreadTracer(self, tid)
            self._threads[tid].resume(stands_in)

    def follow_backward(self, outputs: Any, stands_in: bool) -> None:
        """A GPU's backward runs on a thread of autograd's, which only a hook can reach."""
        # Compiled autograd would compile the hook.
        if not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
            tid = threading.get_native_id()
            hook = faults.guarded(lambda _: None if threading.get_native_id() == tid else self.follow(stands_in))
            for output in outputs:
                if isinstance(output, torch.Tensor) and output.grad_fn and not output.is_cpu:
                    output.grad_fn.register_prehook(hook)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """All that runs meanwhile belongs to the line that is running now."""
        if thread := self._threads.get(threading.get_native_id()):
            thread.pause()
        try:
            yield
        finally:
            self.follow()

    def forget(self) -> None:
        for thread in self._threads.values():
            thread.log = ThreadLines(thread.log.tid)
        self.follow()

    def stop(self) -> None:
        self._stopped = True
        for thread in self._threads.values():
            thread.events_left = 0  # Only a thread itself can remove its trace function.
        if own := self._threads.get(threading.get_native_id()):
            own.give_up()

    def log(self) -> LineLog:
        places = [(quote(os.fsencode(file)), line, quote(function)) for file, line, function in self.places]
        return LineLog(self.start_ns, places, [thread.log for thread in self._threads.values()])


class _ThreadTracer:
    def __init__(self, tracer: LineTracer, tid: int) -> None:
        self._tracer, self.log, self.events_left = tracer, ThreadLines(tid), 0
        self._stack: list[tuple[FrameType | None, int, bool]] = [(None, BACKWARD, True)]
        """The frames that decide the line: each with its kind, and whether a library below it stands in for a line."""

    def resume(self, stands_in: bool) -> None:
        self.give_up()
        self._stack[0] = None, BACKWARD, stands_in
        # A debugger or a coverage tool keeps its place.
        if sys.gettrace() is None and len(self.log.place) < MAX_CHANGES:
            for frame in reversed(list(functions.frames())):
                if self._enter(frame):
                    frame.f_trace = self._on_event
            self._log_line()
            self.events_left = MAX_EVENTS
            sys.settrace(self._on_call)

    def pause(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        while frame := self._stack[-1][0]:
            self._stack.pop()
            if frame.f_trace == self._on_event:
                frame.f_trace = None

    def give_up(self) -> None:
        self.pause()
        self._log_line()

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        self.events_left -= 1
        code = frame.f_code
        if self.events_left >= 0 and self._tracer.kinds.get((code.co_filename, code.co_qualname)) == IGNORED:
            return None  # Most calls end here.
        try:
            if self.events_left < 0:
                self.give_up()
            elif self._enter(frame):
                _, kind, stands_in = self._stack[-1]
                if kind == BACKWARD:
                    self._tracer.follow_backward(frame.f_locals[code.co_varnames[0]], stands_in)
                self._log_line()
                return self._on_event
        except Exception as error:
            self.give_up()
            faults.report(error)
        return None

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        top, kind, stands_in = self._stack[-1]
        if frame is not top or (kind > LIBRARY and event != "return"):
            return
        self.events_left -= 1
        if self.events_left < 0:
            self.give_up()
            return
        if event == "return":
            self._stack.pop()
            frame.f_trace = None
        elif kind == USER and stands_in:
            self._stack[-1] = frame, kind, False
        self._tracer.waiting.discard(id(frame))
        self._log_line()

    def _enter(self, frame: FrameType) -> bool:
        """Put a frame on the stack, if it decides the line."""
        _, outer, stands_in = self._stack[-1]
        if outer == COMPILED:
            return False
        code, kinds = frame.f_code, self._tracer.kinds
        if (kind := kinds.get(key := (code.co_filename, code.co_qualname))) is None:
            kind = kinds[key] = _kind_of(code)
        if kind == IGNORED or (kind == LIBRARY and not stands_in):
            return False
        if kind == USER:
            stands_in = stands_in and id(frame) in self._tracer.waiting
        self._stack.append((frame, kind, stands_in))
        return True

    def _log_line(self) -> None:
        frame, kind, _ = self._stack[-2 if self._stack[-1][1] == COMPILED else -1]
        place, places, log = NO_LINE, self._tracer.places, self.log
        if frame and kind != BACKWARD:
            code = frame.f_code
            place = places.setdefault((code.co_filename, frame.f_lineno or 0, code.co_qualname), len(places))
        if not log.place or log.place[-1] != place:
            log.place.append(place)
            log.sequence.append(torch._C._autograd._get_sequence_nr())
            log.at_ns.append(time_ns() - self._tracer.start_ns)


def _kind_of(code: CodeType) -> int:
    file = code.co_filename
    if file.startswith(_TORCH):
        if code.co_qualname.startswith("_TorchDynamoContext.__call__.") or file.startswith(_COMPILED_FOLDERS):
            _keep_compiler_out()
            return COMPILED
        return BACKWARD if code.co_name == "_engine_run_backward" else IGNORED
    if file.startswith("<") or functions.is_ours(code):
        return IGNORED
    return USER if functions.is_users(file) else LIBRARY if "-packages" + os.sep in file else IGNORED


def _keep_compiler_out() -> None:
    """Within compiled code, dynamo would compile the trace functions too."""
    if skip := getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None):
        for method in vars(_ThreadTracer).values():
            if isinstance(method, FunctionType):
                skip(method.__code__)
