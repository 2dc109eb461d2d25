"""Give the messages of a watched command's processes to its session, and notice when its steps stop."""

import math
import socket
import threading
import time
from contextlib import suppress

from profiler_kit.core import launch_env, messages as m
from profiler_kit.core.inbox import Inbox
from profiler_kit.measure.commands.watching.process import POLL_S, ScriptProcess
from profiler_kit.measure.commands.watching.session import Session
from profiler_kit.measure.commands.watching.stall_watch import StallWatch

LAST_RANK_S = 15.0
"""How long a rank may outlive the command, as Lightning's do for a moment, and still be measured to its end."""


class Collector(threading.Thread):
    """A thread, so that signals are passed on while it waits for a disk."""

    def __init__(self, inbox: Inbox, session: Session, script: ScriptProcess) -> None:
        super().__init__(daemon=True)
        self._inbox, self._session, self._script = inbox, session, script
        self._heard_at = self._checked_at = time.monotonic()
        self._is_over = self._has_failed = False
        self._stalls = StallWatch(session)
        self.timed_out = False

    def run(self) -> None:
        while True:
            is_over, received = self._is_over, self._inbox.get(POLL_S)
            if is_over and not received:
                return
            try:
                self._take(*received) if received else self._check()
            except Exception as error:  # No fault of ours may end a training run.
                self._has_failed = True
                self._session.receive(m.Stopped(f"profkit stopped measuring: {type(error).__name__}: {error}"))

    def finish(self, exit_code: int) -> None:
        """Once the command has ended."""
        deadline = time.monotonic() + LAST_RANK_S
        while self._session.is_training and not self._has_failed and time.monotonic() < deadline:
            time.sleep(0.01)
        self._inbox.close()
        self._is_over = True
        self.join()
        self._stalls.end(has_failed=exit_code != 0)

    def _take(self, channel: socket.socket, message: m.Message | None) -> None:
        if not self._has_failed:
            self._session.receive(message, channel)
        if self._session.measures(channel):
            self._stalls.heard(message, self._quiet_s())
            self._heard_at = time.monotonic()
        if self._has_failed or self._session.leaves_out(channel):
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR if self._has_failed else socket.SHUT_WR)

    def _check(self) -> None:
        timeout_s = self._session.measurement.plan.timeout_s or math.inf
        if self._quiet_s() > min(timeout_s, self._stalls.patience_s):
            time.sleep(0.5)  # After a pause of the whole job, the main thread has yet to handle SIGCONT.
            if received := self._inbox.get(0):
                self._take(*received)
            elif (quiet_s := self._quiet_s()) > timeout_s:
                self._stalls.report(self._script.pid, timeout_s, is_ended=True)
                self.timed_out = True
                self._script.kill_tree()
                self._heard_at = time.monotonic()
            elif quiet_s > self._stalls.patience_s:
                self._stalls.report(self._script.pid, quiet_s, is_ended=False)
        elif not self._session.is_training and time.monotonic() > self._checked_at + launch_env.CHECK_HOOKS_EVERY_S:
            self._checked_at = time.monotonic()
            if why := launch_env.why_unhooked(self._script.pid, itself=True):
                self._session.note_unhooked(why)

    def _quiet_s(self) -> float:
        """How long a training that should be reporting has not."""
        if self._session.has_stopped or not self._session.is_training:
            return 0.0
        return time.monotonic() - max(self._heard_at, self._script.continued_at)
