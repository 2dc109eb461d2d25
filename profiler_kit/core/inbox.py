"""The socket on which a job's processes report in, whoever started them."""

import os
import queue
import shutil
import socket
import struct
import sys
import tempfile
import threading
from contextlib import suppress
from typing import NamedTuple

from profiler_kit.core import messages as m, wire

MAX_UNREAD = 1000
"""Messages. Beyond that many, the sockets fill up."""

_LOCAL_PEERPID = 2


class Received(NamedTuple):
    channel: socket.socket
    message: m.Message | None
    """None once the process has closed its end."""


class Inbox:
    """Each process that connects is sent `request`, and the messages of all arrive in one queue."""

    def __init__(self, request: m.Message) -> None:
        self._request = wire.encode(request)
        self._unread: queue.Queue[Received] = queue.Queue(MAX_UNREAD)
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._closing = False
        # Linux's abstract sockets need no room on a disk, and no TMPDIR can make their names too long.
        self._folder = None if sys.platform == "linux" else tempfile.mkdtemp("", "profkit-", "/tmp")
        self.address = f"{self._folder}/ranks" if self._folder else f"\0profkit-{os.urandom(16).hex()}"
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX, backlog=1024)

    def start(self) -> None:
        """Starts threads, so fork first. Until then, a process that connects waits."""
        self._acceptor.start()

    def get(self, timeout_s: float | None) -> Received | None:
        with suppress(queue.Empty):
            return self._unread.get(timeout=timeout_s)
        return None

    def close(self) -> None:
        """What has been sent can still be got, and another thread must go on getting it."""
        self._closing = True
        if self._acceptor.is_alive():
            with suppress(OSError):
                connect(self.address).close()  # Nothing else ends `accept` on every system.
            self._acceptor.join()
        self._listener.close()
        for channel, reader in list(self._readers.items()):
            with suppress(OSError):
                channel.shutdown(socket.SHUT_RD)
            reader.join()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        with suppress(OSError), self._listener:
            while not self._closing:
                channel = self._listener.accept()[0]
                if peer(channel)[1] != os.geteuid():
                    channel.close()
                    continue
                self._readers[channel] = reader = threading.Thread(target=self._read, args=[channel], daemon=True)
                reader.start()

    def _read(self, channel: socket.socket) -> None:
        try:
            with suppress(EOFError, OSError), channel:
                channel.sendall(self._request, getattr(socket, "MSG_NOSIGNAL", 0))
                while True:
                    self._unread.put(Received(channel, wire.receive(channel)))
        finally:
            self._unread.put(Received(channel, None))
            del self._readers[channel]


def connect(address: str) -> socket.socket:
    """The first message on it is the inbox's request."""
    channel = socket.socket(socket.AF_UNIX)
    try:
        channel.settimeout(None)  # The script may have set a default.
        channel.connect(address)
        if peer(channel)[1] != os.geteuid():
            raise ConnectionRefusedError("profkit's socket belongs to another user")
    except OSError:
        channel.close()
        raise
    return channel


def peer(channel: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end. Off Linux, the socket's folder lets no other user in."""
    if sys.platform == "linux":
        pid, user, _ = struct.unpack("iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, user
    return channel.getsockopt(0, _LOCAL_PEERPID), os.geteuid()
