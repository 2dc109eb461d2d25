"""The pseudo-terminal that a worker prints to. Its output reaches the log without secrets, and at a bounded size."""

import os
import re
import selectors
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from profiler_kit.core.secrets import Secrets
from profiler_kit.storage import logs

LAST_LINES = 20
TICK_S = 0.25
BYTES_PER_TICK = 4096
"""Searching text for secrets takes time, so more than this waits until the worker has ended."""

_END_OF_FILE = b"\x04"
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class Terminal:
    """A thread reads all the time, so that a worker's `print` does not wait for a disk or for the parent."""

    def __init__(self, log: Path, secrets: Secrets) -> None:
        import termios  # Windows has none, and can still read stored runs.

        self._log, self._secrets = log, secrets
        self._ours, self.descriptor = os.openpty()
        modes = termios.tcgetattr(self.descriptor)
        modes[1] &= ~termios.OPOST
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(self.descriptor, termios.TCSANOW, modes)
        columns, lines = shutil.get_terminal_size()
        termios.tcsetwinsize(self.descriptor, (min(lines, 10_000), min(columns, 10_000)))
        os.set_blocking(self._ours, False)
        self._unwritten, self._written = bytearray(), ""
        self._lock = threading.Lock()
        self._closed = False
        self._reader = threading.Thread(target=self._read_until_closed, name="profkit-log", daemon=True)
        self._reader.start()

    def last_lines(self) -> str | None:
        """As a terminal would have left them: a progress bar writes over its own line."""
        with self._lock:
            if not self._closed:
                self._read()
            lines = (self._written + self._cleaned(self._unwritten)).split("\n")
        shown = (line.rstrip().rpartition("\r")[2][:300] for line in lines)
        return "\n".join(list(filter(None, shown))[-LAST_LINES:]) or None

    def close(self) -> None:
        """Once the worker has ended."""
        with self._lock:
            self._closed = True
            self._read()
            logs.shorten(self._unwritten)
            self._write(len(self._unwritten))
        os.close(self.descriptor)  # That wakes the thread, which closes the other end.

    def _read_until_closed(self) -> None:
        due = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(self._ours, selectors.EVENT_READ)
            while True:
                with self._lock:
                    if self._closed:
                        break
                    self._read(1)
                    if time.monotonic() >= due:
                        due = time.monotonic() + TICK_S
                        self._write(self._whole_lines())
                        with suppress(OSError):  # Nobody is there to type, so each read gets Ctrl-D.
                            os.write(self._ours, _END_OF_FILE * 256)
                selector.select(TICK_S)
        os.close(self._ours)

    def _read(self, times: int = 64) -> None:
        """A bounded number of times, since a worker may never stop printing."""
        with suppress(OSError):
            for _ in range(times):
                self._unwritten += os.read(self._ours, 1 << 16)
        if len(self._unwritten) > 4 * logs.KEPT_BYTES:
            logs.shorten(self._unwritten)

    def _whole_lines(self) -> int:
        """How much can be written now. A line that is not yet complete may end in half a secret."""
        text = self._unwritten
        size = 1 + max(text.rfind(end, 0, BYTES_PER_TICK) for end in (b"\n", b"\r"))
        size = size or 1 + text.find(b"\n", 0, 16 * BYTES_PER_TICK)
        if (key := text.rfind(b"-----BEGIN", 0, size)) > text.rfind(b"-----END", 0, size):
            end = text.find(b"-----END", key)  # A private key is recognized only with its first line.
            return key if end < 0 else 1 + text.find(b"\n", end)
        return size

    def _write(self, size: int) -> None:
        if size:
            text = self._cleaned(self._unwritten[:size])
            del self._unwritten[:size]
            self._written = (self._written + text)[-64_000:]
            logs.append(self._log, text.encode())

    def _cleaned(self, output: bytearray) -> str:
        return self._secrets.hide_text(_ESCAPES.sub("", output.decode(errors="replace")))
