"""A script's connection to profkit. Sending never makes a watched training wait, and raises no SIGPIPE."""

import select
import socket
from contextlib import suppress
from typing import cast

from profiler_kit.core import inbox, messages as m, wire

MAX_BACKLOG_BYTES = 8 << 20
LAST_WAIT_MS = 5_000
REQUEST_WAIT_S = 60
_FLAGS = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)


class Outbox:
    def __init__(self, address: str) -> None:
        self._address, self._backlog = address, bytearray()
        self._connect()

    def _connect(self) -> None:
        self._is_connected, self._channel = True, inbox.connect(self._address)
        self.profkit_pid = inbox.peer(self._channel)[0]
        # A second at a time, so that a pause of the whole job does not use the wait up.
        if not any(self._is_ready(select.POLLIN, 1000) for _ in range(REQUEST_WAIT_S)):
            raise TimeoutError("profkit's own process does not answer")
        self.request = cast(m.Watch, self.receive())

    def after_fork(self) -> None:
        """The child connects for itself, if it ever has something to say."""
        self._channel.close()
        self._is_connected, self._backlog = False, bytearray()

    def receive(self) -> m.Message:
        return wire.receive(self._channel)

    def send(self, message: m.Message) -> None:
        """What the socket has no room for goes with a later message. Raises OSError if nothing reads them."""
        if not self._is_connected:
            self._connect()
        if self.request.source:  # A trial may wait.
            return wire.send(self._channel, message)
        self._backlog += wire.encode(message)
        self._push()
        if len(self._backlog) > MAX_BACKLOG_BYTES:
            raise OSError("profkit's own process no longer reads the steps")

    def is_left_out(self) -> bool:
        """Of a watched process: whether profkit has shut its side, since it measures another process or has ended."""
        return self._is_ready(select.POLLIN, 0)

    def flush(self) -> None:
        """As the script ends, for as long as the other side goes on reading."""
        with suppress(OSError, ValueError):
            while self._backlog and self._is_ready(select.POLLOUT, LAST_WAIT_MS):
                self._push()

    def _is_ready(self, event: int, wait_ms: int) -> bool:
        (poll := select.poll()).register(self._channel, event)
        return bool(poll.poll(wait_ms))

    def _push(self) -> None:
        try:
            del self._backlog[: self._channel.send(bytes(self._backlog[: 1 << 18]), _FLAGS)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._backlog.clear()
            raise
