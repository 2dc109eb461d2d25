"""A process beside a watched script, which passes on the signals that only profkit got.

No process can tell whether a signal was sent to it alone, to its group, or to each process of a job in turn. This one
is in the script's group and job, and has the script's arguments, so it gets whatever the script gets. profkit writes
the number of each signal that it receives to a pipe. One that did not arrive here as well has missed the script.

It imports only the standard library, to start at once and stay small.
"""

import os
import select
import signal
import sys
import time
from collections import deque
from contextlib import suppress

GRACE_S = 0.5
"""How long after profkit a sender that goes through the job's processes may reach this one."""

LEAD_S = 2.0
"""How long before profkit it may, which includes profkit's delay in handling the signal."""

MERGE_S = 0.05
"""The kernel merges a repeat with a signal that is still pending, and may do so in only one of two processes."""

POLL_S = 0.25
STOPS = ("SIGTSTP", "SIGTTIN", "SIGTTOU")


class Relay:
    def __init__(self, script: int) -> None:
        self._script = script
        self._own: deque[tuple[float, int]] = deque(maxlen=1000)
        self._reported: deque[tuple[float, int]] = deque()
        self._matched_at: dict[int, float] = {}
        self._continued_at = 0.0

    def note(self, number: int, _: object) -> None:
        self._own.append((time.monotonic(), number))
        if number == signal.SIGCONT:
            self._continued_at = time.monotonic()

    def serve(self, pipe: int) -> None:
        """Until profkit has ended, and all that it reported is dealt with."""
        open_pipes = [pipe]
        while open_pipes or self._reported:
            due_s = self._reported[0][0] + GRACE_S - time.monotonic() if self._reported else POLL_S
            if select.select(open_pipes, [], [], max(0.0, min(due_s, POLL_S)))[0]:
                if not (numbers := os.read(pipe, 256)):
                    open_pipes.clear()
                self._reported.extend((time.monotonic(), number) for number in numbers)
            elif due_s <= 0:
                self._pass_on(*self._reported.popleft())
            if os.getpgid(self._script) != os.getpgrp():  # The script has left the group, and misses its signals.
                os.setpgid(0, 0)

    def _pass_on(self, at: float, number: int) -> None:
        if own := next((each for each in list(self._own) if each[1] == number and each[0] > at - LEAD_S), None):
            self._own.remove(own)
            self._matched_at[number] = at
            return
        is_repeat = number in self._matched_at and at - self._matched_at[number] < MERGE_S
        # The job was continued meanwhile, and nothing would continue it again.
        is_outdated = number in [signal.Signals[name] for name in STOPS] and self._continued_at > at - MERGE_S
        if not (is_repeat or is_outdated):
            os.kill(self._script, number)


def main(script: int, pipe: int) -> None:
    relay = Relay(script)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, relay.note)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # It was started with all of them blocked.
    with suppress(ProcessLookupError):
        relay.serve(pipe)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
