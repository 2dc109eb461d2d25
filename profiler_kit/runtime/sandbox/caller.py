"""A thread of a trial that waits in a system call, as the supervisor sees it: its memory, its folders and its files."""

import ctypes
import errno
import os
import struct

from profiler_kit.runtime.sandbox import kernel, syscalls

_LONGEST_VARIABLE = 1 << 17
_GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT, _DETACH = 0x4204, 0x4205, 0x4206, 0x4207, 17
_ANY_THREAD = 0x40000000
_RED_ZONE = 128
_POINTER, _VECTOR = struct.Struct("@P"), struct.Struct("@PN")

RESTART = 513
"""As a call's error, it makes Linux take the call again once the thread goes on."""


class Caller:
    def __init__(self, thread: int, arguments: list[int]) -> None:
        self.thread, self.arguments = thread, arguments
        self._free = 0

    def read(self, address: int, size: int) -> bytes:
        """Read the caller's memory. It gives fewer bytes where that memory ends."""
        buffer = ctypes.create_string_buffer(size)
        count = self._transfer(syscalls.READ_MEMORY, buffer, address, size)
        return buffer.raw[:count]

    def write(self, address: int, data: bytes) -> None:
        self._transfer(syscalls.WRITE_MEMORY, ctypes.create_string_buffer(data), address, len(data))

    def _transfer(self, number: int, buffer: ctypes.Array[ctypes.c_char], address: int, size: int) -> int:
        here, there = _VECTOR.pack(ctypes.addressof(buffer), size), _VECTOR.pack(address, size)
        return kernel.call(number, self.thread, here, 1, there, 1, 0)

    def text(self, address: int) -> bytes:
        for size in (256, 4096, _LONGEST_VARIABLE):
            text, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return text
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))

    def texts(self, address: int) -> dict[int, bytes]:
        """By their addresses, those of an array that ends with a null pointer."""
        found = {}
        while address and (pointer := _POINTER.unpack(self.read(address, _POINTER.size))[0]):
            found[pointer], address = self.text(pointer), address + _POINTER.size
        return found

    def opened(self, descriptor: int) -> str:
        """Where an open file or the working folder really is."""
        descriptor = ctypes.c_int(descriptor).value
        name = "cwd" if descriptor == syscalls.AT_FDCWD else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{self.thread}/{name}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF)) from None

    def has_read(self, descriptor: int) -> bool:
        with open(f"/proc/{self.thread}/fdinfo/{descriptor}", "rb") as facts:
            return facts.readline().split()[1] != b"0"

    def interrupt(self) -> None:
        """Make it stop as soon as its call has an answer."""
        for request in (_SEIZE, _INTERRUPT):
            kernel.call(syscalls.PTRACE, request, self.thread, 0, 0)

    def go_on_with(self, index: int, value: str | list[bytes | int]) -> None:
        """After `interrupt`, replace an argument by a path, or by an array of texts and of the addresses of texts."""
        status = os.waitpid(self.thread, _ANY_THREAD)[1]
        try:
            registers = (ctypes.c_uint64 * 34)()
            vector = ctypes.create_string_buffer(_VECTOR.pack(ctypes.addressof(registers), 34 * 8))
            kernel.call(syscalls.PTRACE, _GET_REGISTERS, self.thread, 1, vector)
            self._free = registers[syscalls.STACK_REGISTER] - _RED_ZONE
            if isinstance(value, str):
                data = os.fsencode(value)
            else:
                addresses = [self._push(each) if isinstance(each, bytes) else each for each in value]
                data = b"".join(map(_POINTER.pack, [*addresses, 0]))
            registers[syscalls.ARGUMENT_REGISTERS[index]] = self._push(data)
            kernel.call(syscalls.PTRACE, _SET_REGISTERS, self.thread, 1, vector)
        finally:
            signal = 0 if status >> 16 else os.WSTOPSIG(status)  # It may have stopped for a signal of its own.
            kernel.call(syscalls.PTRACE, _DETACH, self.thread, 0, signal)

    def _push(self, data: bytes) -> int:
        """To the unused part of the stack. Gives the address."""
        self._free = (self._free - len(data) - 1) // 8 * 8
        self.write(self._free, data + b"\0")
        return self._free
