"""Say at once where a watched script is when its steps stop for far longer than usual."""

import logging
import math
import time

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.lines import Stall
from profiler_kit.measure.commands.watching.session import Session
from profiler_kit.measure.stacks.stalls import whereabouts

LEAST_S, TIMES_A_STEP, TIMES_A_PAUSE = 10.0, 20, 3
"""A stall is longer than all of these: a fixed time, so many steps, and so many of the longest pause so far."""

log = logging.getLogger(__name__)


class StallWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._step_s = self._pause_s = self._began_at = 0.0
        self._open: Stall | None = None
        self._is_quiet = self._has_timed_steps = False

    @property
    def patience_s(self) -> float:
        """Each stall is reported once."""
        return math.inf if self._is_quiet else max(LEAST_S, TIMES_A_STEP * self._step_s, TIMES_A_PAUSE * self._pause_s)

    def heard(self, message: m.Message | None, after_s: float) -> None:
        self._is_quiet = False
        if (first := self._session.first) and first.has_timed_steps:  # Start-up and warm-up do not come again.
            self._pause_s = max(self._pause_s, after_s * self._has_timed_steps)
            self._has_timed_steps = True
        if self._open and after_s > self._open.seconds:
            self._open = structs.replace(self._open, seconds=after_s)
        if isinstance(message, m.Started):
            self._step_s = self._step_s or message.warm_up.step_ms / 1000
        elif isinstance(message, m.Timed) and message.block.steps:
            self._step_s = sum(map(sum, message.block.phase_ms.values())) / message.block.steps / 1000
            # A script that has finished its training sends its last steps only as it ends.
            if self._open and message.spans and message.spans.end_ns > 1e9 * (self._began_at + self._open.seconds / 2):
                step = message.spans.first_step_past(int(1e9 * (self._began_at + self._open.seconds / 2)))
                self._open = structs.replace(self._open, after_step=step - 1, is_exact=True)
                self._keep()

    def report(self, pid: int, quiet_s: float, *, is_ended: bool) -> None:
        found, first, self._is_quiet = whereabouts(pid, self._session.ranks_by_pid), self._session.first, True
        if found.is_profkits and not is_ended:
            return
        after_step, self._began_at = first.latest_step if first else 1, time.perf_counter() - quiet_s
        self._open = Stall(after_step=after_step, seconds=quiet_s, where=found.text, file=found.file, line=found.line)
        outcome = "" if is_ended else "The script goes on."
        log.warning("%s", " ".join(filter(None, [f"No step has ended for {quiet_s:.0f} s.", found.text, outcome])))

    def end(self, *, has_failed: bool) -> None:
        """What a script does after its last step is no stall, unless it had to be ended there."""
        if has_failed:
            self._keep()

    def _keep(self) -> None:
        self._session.stalls += [self._open] if self._open else []
        self._open = None
