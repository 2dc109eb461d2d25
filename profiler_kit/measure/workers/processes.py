"""Start workers, talk to them and end them."""

import copy
import getpass
import logging
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from profiler_kit.core import allocators, messages as m, nvml, wire
from profiler_kit.core.config import UNKNOWN, Plan
from profiler_kit.core.errors import ProfkitError, Unsupported, ending, over_the_limit
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.core.paths import PID_VARIABLE, SCRATCH_VARIABLE
from profiler_kit.core.secrets import LOGIN_VARIABLES, Secrets, hide_uri
from profiler_kit.core.service_messages import Close, Launch, Launched, Reap, Reaped
from profiler_kit.measure.stacks.stalls import whereabouts
from profiler_kit.measure.workers import host_memory, interpreters
from profiler_kit.measure.workers.pseudo_terminal import Terminal
from profiler_kit.measure.workers.release import Release
from profiler_kit.measure.workers.sites import Answer, HeldTrial, Item

DEFAULT_TIMEOUT_S = 600.0
COMPILE_TIMEOUT_S = 3600.0
MEMORY_CHECK_S = 0.2

log = logging.getLogger(__name__)


class WorkerFailed(Exception):
    def __init__(self, failure: m.Failed) -> None:
        super().__init__(failure.message)
        self.failure = failure

    def raise_if_bad_usage(self) -> None:
        if self.failure.bad_usage:
            raise ProfkitError(self.failure.message, self.failure.hint) from None


class Launcher:
    """The parent's end of a process that starts workers, all with one framework and environment."""

    def __init__(
        self, python: str, framework: str, env: dict[str, str], preload: list[str], log: Path, spawn: bool
    ) -> None:
        self._channel, theirs = socket.socketpair()
        role = "spawn" if spawn or sys.platform != "linux" else "fork"
        command = [python, "-P", "-u", "-m", "profiler_kit.runtime.worker", role, framework, str(theirs.fileno())]
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, *preload],
                pass_fds=[theirs.fileno()],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends the rest in order.
            )
        self._log, self.scratch = log, Path(env[SCRATCH_VARIABLE])
        self.secrets = Secrets(env)
        self._up = False
        self.warnings: set[str] = set()
        self._workers: set[int] = set()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def launch(self, terminal: int) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        self._channel.settimeout(DEFAULT_TIMEOUT_S)
        try:
            if not self._up and isinstance(greeting := wire.receive(self._channel), m.Failed):
                raise WorkerFailed(self.secrets.hide_in(greeting))
            self._up = True
            wire.send(self._channel, Launch())
            socket.send_fds(self._channel, [b"s"], [theirs.fileno(), terminal])
            launched = wire.receive(self._channel)
        except (EOFError, OSError):
            ours.close()
            self.close()
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            message = f"The process that starts workers ended. {self.secrets.hide_text(last_line)}".strip()
            raise WorkerFailed(m.Failed("crashed", message)) from None
        finally:
            theirs.close()
        assert isinstance(launched, Launched)
        self._workers.add(launched.pid)
        return launched.pid, ours

    def reap(self, pid: int) -> Reaped | None:
        self._workers.discard(pid)
        with suppress(EOFError, OSError):
            wire.send(self._channel, Reap(pid))
            if isinstance(answer := wire.receive(self._channel), Reaped):
                return answer
        _kill_group(pid)
        return None

    def close(self) -> None:
        with suppress(OSError):
            wire.send(self._channel, Close())
        self._channel.close()
        if self._up:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)  # It ends its workers first.
        for pid in self._workers if self._process.returncode != 0 else ():
            _kill_group(pid)
        self._workers.clear()
        self._process.kill()
        self._process.wait()


class LocalWorker:
    """The parent's end of one worker. The parent blocks while the worker computes."""

    def __init__(self, launcher: Launcher, log: Path, timeout_s: float, lifetime_s: float, release: Release) -> None:
        self._launcher, self._timeout_s, self._deadline = launcher, timeout_s, time.monotonic() + lifetime_s
        self._oom_kills = host_memory.oom_kills()
        self._memory_limit_bytes: int | None = None
        self._secrets = copy.copy(launcher.secrets)
        self._terminal = Terminal(log, self._secrets)
        try:
            self._pid, self._channel = launcher.launch(self._terminal.descriptor)
        except BaseException:
            self._terminal.close()
            raise
        self._channel.settimeout(timeout_s)
        self._open, self._release = True, release
        release.started()
        self.uploads: list[str] = []
        self._ranks: dict[int, int] = {}
        """By process id."""

    def ask(self, request: m.Message, expected: type[Answer]) -> Answer:
        self.send(request)
        answer = self.answer(expected)
        if isinstance(request, m.Start) and isinstance(answer, m.Started) and answer.settings.device == "cpu":
            self._memory_limit_bytes = request.memory_limit_bytes
        return answer

    def send(self, request: m.Message) -> None:
        self._note_secrets(request.request if isinstance(request, m.Hold) else request)
        if isinstance(request, m.Start) and _is_on_cpu(request.config.device):
            self._memory_limit_bytes = request.memory_limit_bytes
        try:
            wire.send(self._channel, request)
        except OSError:
            raise WorkerFailed(self._cause_of_death()) from None

    def answer(self, expected: type[Answer]) -> Answer:
        try:
            while m.is_progress(answer := self._receive()):
                if isinstance(answer, m.Joined):
                    self._ranks[answer.pid] = answer.rank
                if isinstance(answer, m.Warn) and answer.text not in self._launcher.warnings:
                    self._launcher.warnings.add(answer.text)
                    log.warning("%s", answer.text)
        except TimeoutError:
            hung = whereabouts(self._pid, self._ranks).text
            self.close()
            message = f"No progress for {self._timeout_s:g} s. {hung} If it is slow rather than stuck, raise --timeout."
            raise WorkerFailed(m.Failed("timeout", " ".join(message.split()))) from None
        except (EOFError, OSError):
            raise WorkerFailed(self._cause_of_death()) from None
        if isinstance(answer, m.Failed):
            raise WorkerFailed(self._if_killed_for_memory(answer))
        assert isinstance(answer, expected)
        return answer

    def end_within(self, seconds: float) -> None:
        """Give it up unless it has answered by then, even if it makes progress."""
        self._deadline = time.monotonic() + seconds

    def _receive(self) -> m.Message:
        deadline = min(time.monotonic() + self._timeout_s, self._deadline)
        while (limit := self._memory_limit_bytes) and time.monotonic() < deadline:
            if select.select([self._channel], [], [], MEMORY_CHECK_S)[0]:
                break
            if taken := host_memory.bytes_beyond(limit, self._pid):
                self.close()
                raise WorkerFailed(m.Failed("out_of_memory", f"{over_the_limit(taken, limit)}."))
        self._channel.settimeout(max(0.001, deadline - time.monotonic()))
        return self._secrets.hide_in(wire.receive(self._channel))

    def _note_secrets(self, request: m.Message) -> None:
        """The user's code may print what it is given, or quote it in an error."""
        if isinstance(request, m.Validate | m.Start | m.Sample | m.Predict):
            self._secrets.hide_arguments(request.source.arguments)
            for config in request.configs if isinstance(request, m.Validate) else [request.config]:
                config.without_secrets(self._secrets)

    def last_output(self) -> str | None:
        return self._terminal.last_lines()

    def _cause_of_death(self) -> m.Failed:
        code = self.close()
        if code is None:
            return m.Failed("crashed", "The worker was lost.")
        return self._if_killed_for_memory(m.Failed("crashed", f"The worker {ending(code)}."))

    def _if_killed_for_memory(self, failure: m.Failed) -> m.Failed:
        """Linux takes a trial's processes first: its worker, a rank, or a loader's worker, whose script then raises."""
        if failure.status in ("crashed", "error") and host_memory.oom_kills() > self._oom_kills:
            return m.Failed("out_of_memory", f"The system ran out of memory. {failure.message} Try a smaller batch.")
        return failure

    def close(self) -> int | None:
        if not self._open:
            return None
        self._open = False
        with self._channel, closing(self._terminal):
            reaped = self._launcher.reap(self._pid)
        self._release.ended()
        if not reaped:
            return None
        self.uploads = [self._secrets.hide_text(name) for name in reaped.uploads]
        return reaped.exit_code


class Launchers:
    """This machine as a site: one launcher for each framework and environment, started when first needed."""

    KEPT = 8

    node: str | None = None
    reserved_cores: int | None = None

    def __init__(self, scratch: Path, preload: list[str]) -> None:
        self.scratch = scratch
        self._preload, self._release = preload, Release()
        self.held: list[HeldTrial] = []
        self._launchers: dict[tuple[object, ...], Launcher] = {}

    def worker(
        self,
        framework: str,
        env: dict[str, str],
        plan: Plan,
        timeout_s: float,
        log: Path | None = None,
        lifetime_s: float = math.inf,
    ) -> LocalWorker:
        python = plan.python.get(DEFAULT_FRAMEWORK if framework == UNKNOWN else framework)
        key = (framework, python, plan.spawn, *sorted(env.items()))
        launcher = self._launchers.pop(key, None)
        if launcher is None or not launcher.alive:
            environ, preload = self._environ() | env, self._preload if framework == DEFAULT_FRAMEWORK else []
            try:
                environ |= allocators.variables(environ.pop(allocators.VARIABLE, allocators.DEFAULT), environ)
            except Unsupported as error:
                raise WorkerFailed(m.Failed("unsupported", str(error))) from None
            if python:
                paths = (str(interpreters.import_path(self.scratch)), environ.get("PYTHONPATH"))
                environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            output = self.scratch / "launcher.log"
            launcher = Launcher(python or sys.executable, framework, environ, preload, output, plan.spawn)
        self._launchers[key] = launcher
        if len(self._launchers) > self.KEPT:  # Each holds an imported framework in memory.
            self._launchers.pop(next(iter(self._launchers))).close()
        return LocalWorker(launcher, log or self.scratch / "worker.log", timeout_s, lifetime_s, self._release)

    def call(self, function: Callable[..., Item], *arguments: Any) -> Item:
        return function(*arguments)

    def _environ(self) -> dict[str, str]:
        # What the user's code prints goes to a log.
        environ = {name: value for name, value in os.environ.items() if name not in LOGIN_VARIABLES}
        environ |= {SCRATCH_VARIABLE: str(self.scratch), PID_VARIABLE: str(os.getpid())}
        if "MLFLOW_TRACKING_URI" in environ:
            environ["MLFLOW_TRACKING_URI"] = hide_uri(environ["MLFLOW_TRACKING_URI"])
        # A cache of the run's own makes the first compilation cold and later rounds cheap. Importing
        # torch puts its default folder into the environment, and that is no choice of the user's.
        default = None
        with suppress(OSError, KeyError):
            default = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        if environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default):
            environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "compiled")
        return environ

    def close(self) -> None:
        while self.held:
            self.held.pop().worker.close()
        while self._launchers:
            self._launchers.popitem()[1].close()


def _is_on_cpu(device: str) -> bool:
    """On a GPU, --memory-limit is the card's. A script says where it runs only once it has warmed up."""
    return device == "cpu" or (device == UNKNOWN and not nvml.card_states())


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
