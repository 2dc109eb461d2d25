"""How much of this machine's memory a trial takes, and whether the system has run out."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def bytes_beyond(limit: int, pid: int) -> int | None:
    """What a process and all that it started take together, if that is more than `limit`."""
    with suppress(psutil.Error):
        processes = [first := psutil.Process(pid), *first.children(recursive=True)]
        resident = [each.memory_info().rss for each in processes]
        if max(resident) > limit:
            return int(max(resident))
        if sum(resident) > limit:  # Forks share most of their pages. Counting those once is slow.
            together = sum(getattr(each.memory_full_info(), "pss", 0) for each in processes)
            return together if together > limit else None
    return None


def oom_kills() -> int:
    """How many processes Linux has ended for lack of memory."""
    with suppress(OSError):
        if found := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0
