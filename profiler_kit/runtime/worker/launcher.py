"""A process that has imported the framework and nothing else, and forks a fresh worker for each trial."""

import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from profiler_kit.core.config import UNKNOWN
from profiler_kit.core.messages import Failed
from profiler_kit.core.paths import SCRATCH_VARIABLE
from profiler_kit.core.service_messages import Close, Launch, Launched, Reap, Reaped
from profiler_kit.core.wire import receive, send
from profiler_kit.runtime import backends
from profiler_kit.runtime.sandbox.sandbox import trial_folders
from profiler_kit.runtime.sandbox.uploads import record
from profiler_kit.runtime.worker.requests import serve

DYING_S = 10.0


def serve_launches(channel: socket.socket, framework: str, preload: list[str], *, spawn: bool) -> None:
    children: set[int] = set()
    parent, orphaned = os.getppid(), False
    try:
        if framework == UNKNOWN:  # A script imports its own, in a process of its own.
            spawn = False
        elif not spawn and (failure := _import(framework, preload)):
            send(channel, failure)
            return
        else:
            spawn = spawn or not backends.load(framework).forkable
        send(channel, Launched(os.getpid()))
        while not isinstance(request := receive(channel), Close):
            if isinstance(request, Launch):
                descriptor, terminal = socket.recv_fds(channel, 1, 2)[1]
                if (pid := os.fork()) == 0:
                    channel.close()
                    _become_worker(descriptor, framework, terminal, spawn)
                os.close(descriptor)
                os.close(terminal)
                children.add(pid)
                send(channel, Launched(pid))
            elif isinstance(request, Reap):
                children.remove(request.pid)
                send(channel, _end(request.pid))
    except (EOFError, ConnectionError):
        orphaned = True  # The parent is gone, however it went, and the workers go with it.
    finally:
        for pid in children:
            _end(pid)
    if orphaned:
        _remove_scratch_after(parent)


def _remove_scratch_after(parent: int) -> None:
    for _ in range(20):  # Its sockets close a moment before it ends.
        if os.getppid() != parent:
            shutil.rmtree(os.environ[SCRATCH_VARIABLE], ignore_errors=True)
            break
        time.sleep(0.01)


def _import(framework: str, preload: list[str]) -> Failed | None:
    gc.disable()  # Collections would take a sixth of the import, and find next to nothing.
    try:
        backends.load(framework)
    except Exception as error:
        return Failed("error", f"Cannot import {framework}: {error}", traceback.format_exc())
    for module in preload:
        with suppress(Exception):  # The worker meets the same error, and reports it.
            importlib.import_module(module)
    # A worker's first full collection would otherwise copy every shared page, in the middle of a step.
    gc.freeze()
    gc.enable()
    return None


def _become_worker(descriptor: int, framework: str, terminal: int, spawn: bool) -> NoReturn:
    try:
        os.setsid()  # Its own group, so that whatever it starts ends with it.
        for stream in (0, 1, 2):
            os.dup2(terminal, stream)
        os.close(terminal)
        with suppress(OSError):
            # If memory runs out, the kernel should take this process and none of the user's.
            Path("/proc/self/oom_score_adj").write_text("1000")
        if spawn:
            os.set_inheritable(descriptor, True)
            command = [sys.executable, "-P", "-u", "-m", __package__, "worker", framework, str(descriptor)]
            os.execv(sys.executable, command)
        # Forked workers share their addresses. A random offset keeps them from sharing one lucky alignment.
        _offset = [bytearray(16 * (1 + byte)) for byte in os.urandom(1 + os.urandom(1)[0])]
        os.set_inheritable(descriptor, False)
        serve(socket.socket(fileno=descriptor), framework)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _end(pid: int) -> Reaped:
    """Also ends what has left the worker's group. Stopped first, so that none of them can start another."""
    stopped: set[psutil.Process] = set()
    with suppress(psutil.Error):
        while more := set(psutil.Process(pid).children(recursive=True)) - stopped:
            stopped |= more
            for process in more:
                with suppress(psutil.Error):
                    process.suspend()
    for process in stopped:
        with suppress(psutil.Error):
            process.kill()
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    _wait_for_death(stopped)
    uploads = record.read(str(trial_folders(pid)[0]))
    for folder in trial_folders(pid):
        shutil.rmtree(folder, ignore_errors=True)
    return Reaped(code, uploads)


def _wait_for_death(killed: set[psutil.Process]) -> None:
    """A large process takes a while to give its memory back, and the next trial would find the machine fuller."""
    deadline = time.monotonic() + DYING_S
    for process in killed:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
