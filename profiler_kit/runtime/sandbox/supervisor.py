"""A thread outside the trial, which Linux asks before each of the trial's system calls that names a file."""

import errno
import fcntl
import os
import select
import socket
import struct
import threading
import time
import traceback
from contextlib import suppress

from profiler_kit.runtime.sandbox import kernel, syscalls
from profiler_kit.runtime.sandbox.caller import RESTART, Caller
from profiler_kit.runtime.sandbox.copies import Copies
from profiler_kit.runtime.sandbox.syscall_handler import Answer, Opened, Retry, SyscallHandler

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_GO_THROUGH, _AND_SEND, _SAME_CORE = 1, 2, 1
_QUESTION = struct.Struct("=QI4xi4x8x6Q")


class Supervisor:
    def __init__(self, files: Copies, *, sees_reads: bool = True) -> None:
        """Without `sees_reads`, native code opens a file for reading without asking, and gets the original."""
        self.answers, self._sees_reads = SyscallHandler(files), sees_reads
        self._receiver, self._sender = socket.socketpair()
        self.busy_s = 0.0
        threading.Thread(target=self._serve, daemon=True).start()

    def attach(self) -> None:
        """Called in a new process, before it starts its program."""
        socket.send_fds(self._sender, [b"l"], [listener := kernel.ask_before_file_calls(before_reads=self._sees_reads)])
        os.close(listener)

    def _serve(self) -> None:
        self._listener = socket.recv_fds(self._receiver, 1, 1)[1][0]
        with suppress(OSError):  # From Linux 6.6 on. The caller only waits meanwhile, and so lends its core.
            fcntl.ioctl(self._listener, _SET_FLAGS, _SAME_CORE)
        (ended := select.poll()).register(self._listener, select.POLLHUP)
        while True:
            try:
                fcntl.ioctl(self._listener, _RECEIVE, question := bytearray(_QUESTION.size))
            except OSError:  # The caller was killed, or a signal has interrupted it.
                if ended.poll(0):
                    return os.close(self._listener)
                continue
            started, (key, *call) = time.thread_time(), _QUESTION.unpack(question)
            try:
                self._respond(key, *call)
            except Exception as error:  # Whatever it is, the caller must not wait for ever.
                if not isinstance(error, OSError):
                    traceback.print_exc()
                with suppress(OSError):
                    self._send(key, -(getattr(error, "errno", None) or errno.EIO))
            self.busy_s += time.thread_time() - started

    def _respond(self, key: int, thread: int, number: int, *arguments: int) -> None:
        syscall, caller = syscalls.BY_NUMBER[number], Caller(thread, list(arguments))
        try:
            names = self.answers.names(syscall, caller)
        except PermissionError:  # A program may hide its memory, as `ssh` does. Landlock guards all but attributes.
            return self._send(key, -errno.EPERM if syscall.does == "change" else None)
        self._deliver(key, caller, self.answers.answer(syscall, caller, names))

    def _deliver(self, key: int, caller: Caller, answer: Answer) -> None:
        if isinstance(answer, Opened):
            try:
                given = struct.pack("=QIIII", key, _AND_SEND, answer.descriptor, 0, os.O_CLOEXEC * answer.close_on_exec)
                fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(given))
            finally:
                os.close(answer.descriptor)
        elif isinstance(answer, Retry):
            caller.interrupt()
            with suppress(OSError):  # Before Linux 5.19, the interruption itself makes it take the call again.
                self._send(key, -RESTART)
            caller.go_on_with(*answer)
        else:
            self._send(key, answer)

    def _send(self, key: int, result: int | None) -> None:
        fields = (0, 0, _GO_THROUGH) if result is None else (max(result, 0), min(result, 0), 0)
        fcntl.ioctl(self._listener, _SEND, bytearray(struct.pack("=QqiI", key, *fields)))
