"""Wait for the GPU's driver to release what ended workers held.

It does so a moment after their death. Until then they would pass for another program, and leave the next no room.
"""

import time

import psutil

from profiler_kit.core import nvml

MOST_S, POLL_S = 5.0, 0.02


class Release:
    """Counts this machine's live workers, and blocks the end of the last one."""

    def __init__(self) -> None:
        self._workers = 0
        self._before: dict[str, nvml.CardState] = {}

    def started(self) -> None:
        if not self._workers:
            self._before = nvml.card_states()
        self._workers += 1

    def ended(self) -> None:
        self._workers -= 1
        deadline = time.monotonic() + MOST_S
        while self._before and not self._workers and self._is_pending() and time.monotonic() < deadline:
            time.sleep(POLL_S)

    def _is_pending(self) -> bool:
        return any(_is_held(now, self._before.get(name, now)) for name, now in nvml.card_states().items())


def _is_held(now: nvml.CardState, before: nvml.CardState) -> bool:
    if not now.processes:  # Some containers and virtual machines list none.
        return now.is_shared and not before.is_shared
    return not all(map(_is_running, set(now.processes) - set(before.processes)))


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
