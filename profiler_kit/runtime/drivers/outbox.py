"""Turn finished steps into messages, without ever waiting for a GPU while the loop runs."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from profiler_kit.core.messages import Message, Stepped
from profiler_kit.core.result import Block, Memory
from profiler_kit.runtime.clock import Mark, device_ms, host_ms, step_only
from profiler_kit.runtime.cpu import Host


class Step(Struct):
    marks: list[Mark]
    samples: float
    skipped: Any
    """Whether the scaler left out the update. A tensor holds its value once the last mark is reached."""

    compiled: bool


class Outbox:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._host = Host()
        self._usage = self._host.usage()
        self._waiting: deque[tuple[list[Step], Stepped]] = deque()
        self._timed_ms, self._timed = 0.0, 0
        self.memory = Memory(rss_bytes=0)

    @property
    def mean_ms(self) -> float | None:
        return self._timed_ms / self._timed if self._timed else None

    def read_memory(self, allocated: int | None, reserved: int | None) -> None:
        self.memory = Memory(rss_bytes=self._host.peak_rss_bytes(), allocated_bytes=allocated, reserved_bytes=reserved)

    def start_over(self) -> None:
        self._usage = self._host.usage()

    def add(self, steps: list[Step], *, warming_up: bool) -> None:
        before, self._usage = self._usage, self._host.usage()
        used = self._usage.since(before)
        block = Block(
            phase_ms={},
            ended_at=time.time(),
            wall_s=round(used.wall_s, 6),
            cpu_s=round(used.own_s, 6),
            other_cpu_s=round(used.busy_s - used.own_s, 6),
            rss_bytes=self._host.rss_bytes(),
        )
        self._waiting.append((steps, Stepped(block, self.memory, warming_up)))
        self.flush(wait=False)

    def flush(self, *, wait: bool) -> None:
        while self._waiting:
            steps, message = self._waiting[0]
            if event := steps[-1].marks[-1][2]:
                if not (wait or event.query()):
                    return
                event.synchronize()
            self._waiting.popleft()
            _fill(message, steps)
            if not message.warming_up:
                times = message.block.step_ms()
                self._timed_ms, self._timed = self._timed_ms + sum(times), self._timed + len(times)
            self._send(message)


def _fill(message: Stepped, steps: list[Step]) -> None:
    block, kept, samples = message.block, [], 0.0
    for step in steps:
        times = host_ms(marks := step.marks)
        message.evaluation_ms += step_only(times)
        on_gpu = marks[0][2] or marks[-1][2]
        # No event can be recorded while a CUDA graph is captured.
        if step.compiled or (on_gpu and not all(event for _, _, event in marks)):
            message.compiled += 1
        elif step.skipped:
            message.skipped += 1
        else:
            if on_gpu:
                for phase, ms in times.items():
                    block.host_ms[phase] = block.host_ms.get(phase, 0.0) + ms
                step_only(times := device_ms(marks))
            kept.append(times)
            samples += step.samples
    block.samples = None if math.isnan(samples) else int(samples)
    for phase in set().union(*kept):
        block.phase_ms[phase] = [times.get(phase, 0.0) for times in kept]
