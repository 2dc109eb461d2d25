"""Log files of a bounded size, which keep their start and their end."""

import threading
from contextlib import suppress
from pathlib import Path

KEPT_BYTES = 500_000
"""Of the start, and as much of the end."""

_GAP = b"[profkit left out the middle of this output]\n"
_writing = threading.Lock()


def append(path: Path, data: bytes) -> None:
    """Add to a log file. An error is ignored, since a full disk must not end a run."""
    with _writing, suppress(OSError), path.open("a+b") as file:
        file.write(data)
        if file.tell() > 3 * KEPT_BYTES:
            file.seek(0)
            shorten(content := bytearray(file.read()))
            file.truncate(0)
            file.write(content)


def shorten(content: bytearray) -> None:
    """Take the middle out. No word is cut in two, since half a secret would no longer be recognized."""
    if len(content) > 2 * KEPT_BYTES:
        head, gap, _ = content[: KEPT_BYTES + len(_GAP)].partition(_GAP)
        tail = content[-KEPT_BYTES:]
        head = head if gap else head[: 1 + head.rfind(_separator(head), 0, KEPT_BYTES)]
        content[:] = head + _GAP + tail.partition(_separator(tail))[2]


def _separator(text: bytearray) -> bytes:
    return next((each for each in (b"\n", b"\r") if each in text[:-1]), b" ")
