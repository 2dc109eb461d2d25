"""Messages as bytes on a socket or pipe: MessagePack, after its length."""

import socket
from collections.abc import Callable
from functools import reduce
from operator import or_

from msgspec import msgpack

from profiler_kit.core import service_messages  # noqa: F401  The decoder must know these too.
from profiler_kit.core.messages import Message

_decoder = msgpack.Decoder(reduce(or_, Message.__subclasses__()))


def encode(message: Message) -> bytes:
    body = msgpack.encode(message)
    return len(body).to_bytes(8) + body


def decode(read: Callable[[int], bytes]) -> Message:
    """Block for the next message. Raises EOFError once the other side is gone."""

    def exactly(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := read(min(size - len(data), 1 << 20))):
                raise EOFError
            data += chunk
        return data

    message: Message = _decoder.decode(exactly(int.from_bytes(exactly(8))))
    return message


def send(channel: socket.socket, message: Message) -> None:
    channel.sendall(encode(message))


def receive(channel: socket.socket) -> Message:
    return decode(channel.recv)
