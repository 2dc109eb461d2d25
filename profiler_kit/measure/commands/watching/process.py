"""A watched script's process, which gets each signal as it would if the user had started it directly."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

from profiler_kit.core import launch_env
from profiler_kit.measure.commands.watching import relay

POLL_S = 0.05
# These cannot be caught, or are about profkit's own children, writes and faults.
_NOT_FORWARDED = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGPIPE", "SIGXFSZ", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_TIMERS = ("SIGALRM", "SIGVTALRM", "SIGPROF")


class ScriptProcess:
    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        self._command, self._env = command, env
        self.signals: set[int] = set()
        """Those that profkit got while the script ran."""

        self.continued_at = 0.0
        self._stops = [signal.Signals[name] for name in relay.STOPS]
        self._stop: int | None = None
        self._early: list[int] = []
        self._pipe: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        numbers = _forwarded()
        ignored = {number for number in numbers if signal.getsignal(number) == signal.SIG_IGN}
        with handling(numbers - ignored, self._forward), ExitStack() as stack:
            # The script keeps whatever else it was given, such as a shell's <(...).
            try:
                self._script = subprocess.Popen(self._command, env=self._env, close_fds=False)
            except OSError as error:
                raise launch_env.cannot_start(self._command[0], error) from None
            self.pid = self._script.pid
            early = list(self._early)
            # Only now, so that the script inherits them ignored, as under nohup. It may still set a handler.
            stack.enter_context(handling(ignored, self._forward))
            self._pipe = self._start_relay(stack)
            for number in early:
                self._script.send_signal(number)
            for number in self._early[len(early) :]:
                self._forward(number, None)
            yield

    def _start_relay(self, stack: ExitStack) -> int:
        """Gives the pipe to it."""
        read, write = os.pipe()
        stack.callback(os.close, write)
        stack.callback(setattr, self, "_pipe", None)
        os.set_blocking(write, False)
        # Its code comes on stdin, so that a `pkill -f` matches it only if it matches the script too.
        command = [sys.executable, "-I", "-S", "-", str(self._script.pid), str(read), *self._command]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with suppress(OSError), open(relay.__file__) as code:  # The script runs already, and must be waited for.
                quiet = subprocess.DEVNULL
                process = subprocess.Popen(command, stdin=code, stdout=quiet, stderr=quiet, pass_fds=[read])
                stack.callback(process.wait)
                stack.callback(process.kill)
        finally:
            os.close(read)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return write

    def _forward(self, number: int, _: object) -> None:
        self.signals.add(number)
        if number == signal.SIGCONT:
            self._stop, self.continued_at = None, time.monotonic()
        elif number in self._stops:
            self._stop = number
        if self._pipe is None:
            self._early.append(number)
            return
        try:
            os.write(self._pipe, bytes([number]))
        except OSError:  # The relay is gone.
            self._script.send_signal(number)

    def wait(self) -> int:
        """The exit code, negative for a signal. It polls, since a signal that another thread takes ends no wait."""
        while (code := self._script.poll()) is None:
            if (stop := self._stop) and self._is_stopped():  # The shell waits for profkit to stop too.
                with handling([stop], signal.SIG_DFL):
                    signal.raise_signal(stop)
            time.sleep(POLL_S)
        return code

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._script.pid).status() == psutil.STATUS_STOPPED
        return False

    def kill_tree(self) -> None:
        with suppress(psutil.Error):
            for process in [script := psutil.Process(self._script.pid), *script.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()


def _forwarded() -> set[int]:
    """A Python caller keeps its own timers, and the handlers that it has set outside Python."""
    own = {signal.Signals[name] for name in _NOT_FORWARDED}
    own |= {signal.Signals[name] for name in _TIMERS if callable(signal.getsignal(signal.Signals[name]))}
    return {number for number in signal.valid_signals() - own if signal.getsignal(number) is not None}


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # Only the main thread can set a handler.
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
