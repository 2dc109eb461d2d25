"""Note which of some lines run, in every thread and every Python of a trial that is not timed."""

import json
import os
import sys
import threading
from types import FrameType
from typing import Any


class _LinesRun:
    def __init__(self, wanted_file: str) -> None:
        with open(wanted_file, encoding="utf-8") as file:
            self._wanted = {path: (index, set(lines)) for index, (path, lines) in enumerate(json.load(file).items())}
        self._log = f"{wanted_file}.ran"
        self._by_name: dict[str, tuple[int, set[int]]] = {}
        self._thread, self._settrace = threading.local(), sys.settrace

    def set_other(self, tracer: Any) -> None:
        self._thread.tracer = None if tracer == self.on_call else tracer
        self._settrace(self.on_call)

    def get_other(self) -> Any:
        return getattr(self._thread, "tracer", None)

    def on_call(self, frame: FrameType, event: str, value: Any) -> Any:
        other = (other := self.get_other()) and other(frame, event, value)
        if (name := frame.f_code.co_filename) not in self._by_name:
            self._by_name[name] = self._wanted.get(os.path.realpath(name), (0, set()))
        index, lines = self._by_name[name]
        if not lines:
            return other

        def on_line(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal other
            if event == "line" and (line := frame.f_lineno) in lines:
                lines.discard(line)
                with open(self._log, "a", encoding="utf-8") as log:  # At once, since a trial ends by being killed.
                    log.write(f"{index} {line}\n")
            other = other and (other(frame, event, value) or other)
            return on_line

        frame.f_trace_lines = True
        return on_line


def follow(wanted_file: str) -> None:
    """`wanted_file` has the line numbers of each file. Each line that runs is appended to the file beside it."""
    log = _LinesRun(wanted_file)
    threading.settrace(log.on_call)
    sys.settrace(log.on_call)
    # A thread has one tracer. Another, such as the one that finds --step-fn, would replace this one.
    vars(sys).update(settrace=log.set_other, gettrace=log.get_other)
