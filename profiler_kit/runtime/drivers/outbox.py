"""A watched script's end of its socket. Sending never makes the training wait, and raises no SIGPIPE."""

import select
import socket
from contextlib import suppress

from profiler_kit.core import messages as m

MAX_BACKLOG_BYTES = 8 << 20
LAST_WAIT_MS = 5_000
_FLAGS = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)


class Outbox:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._backlog = channel, bytearray()

    def send(self, message: m.Message) -> None:
        """What the socket has no room for goes with a later message. Raises OSError if nothing reads them."""
        self._backlog += m.encode(message)
        self._push()
        if len(self._backlog) > MAX_BACKLOG_BYTES:
            raise OSError("profkit's own process no longer reads the steps")

    def flush(self) -> None:
        """As the script ends, for as long as the other side goes on reading."""
        room = select.poll()
        with suppress(OSError, ValueError):
            room.register(self._channel, select.POLLOUT)
            while self._backlog and room.poll(LAST_WAIT_MS):
                self._push()

    def _push(self) -> None:
        try:
            del self._backlog[: self._channel.send(bytes(self._backlog[: 1 << 18]), _FLAGS)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._backlog.clear()
            raise
