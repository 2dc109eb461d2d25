"""The card's memory, for all processes: a server on an abstract Unix socket, which no file sandbox governs."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress

from simulated_gpu import MEMORY_BYTES

VARIABLE = "SIMULATED_GPU"
LINGER_S = 0.2
"""The driver frees a process's memory only a moment after its death."""

_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_connection, _lock = None, threading.RLock()


def start():
    """Start a server that ends with this process. Gives the variables that put a process on its card."""
    address = f"simulated-gpu-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{address}")
        listener.listen(64)
        subprocess.run(
            [sys.executable, "-m", __name__, str(listener.fileno()), str(os.getpid())],
            env={"PYTHONPATH": _PACKAGES},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each and each != _PACKAGES]
    return {VARIABLE: address, "PYTHONPATH": os.pathsep.join([_PACKAGES, *paths])}


def hold(size):
    """Make `size` bytes this process's share, if they fit. It lasts for as long as its connection does."""
    global _connection
    with _lock:
        _connection = _connection or _connect()
        return _ask(_connection, [os.getpid(), size])


def shares():
    """The bytes of each process, by its id."""
    with _connect() as connection:
        return dict(_ask(connection, None))


def _connect():
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"\0{os.environ[VARIABLE]}")
    return connection


def _ask(connection, request):
    connection.send(json.dumps(request).encode())
    return json.loads(connection.recv(1 << 16))


def _forget_parent():
    global _connection, _lock
    if _connection:
        _connection.close()
    _connection, _lock = None, threading.RLock()


def _serve(listener, owner):
    clients, held, freed_at = [], {}, {}
    while os.path.exists(f"/proc/{owner}"):
        ready = select.select([listener, *clients], [], [], 0.5)[0]
        for client in [each for each, at in freed_at.items() if at < time.monotonic()]:
            del freed_at[client]
            held.pop(client, None)
        for client in ready:
            if client is listener:
                clients.append(listener.accept()[0])
                continue
            with suppress(OSError, ValueError):  # Either is the end of the connection.
                request = json.loads(client.recv(1 << 16))
                answer = list(held.values())
                if request:
                    others = sum(size for each, (_, size) in held.items() if each is not client)
                    if answer := others + request[1] <= MEMORY_BYTES:
                        held[client] = request
                client.send(json.dumps(answer).encode())
                continue
            clients.remove(client)
            client.close()
            freed_at[client] = time.monotonic() + LINGER_S


os.register_at_fork(after_in_child=_forget_parent)

# The server is an orphan, so that the command has no child that it did not start.
if __name__ == "__main__" and not os.fork():
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
