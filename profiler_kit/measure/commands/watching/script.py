"""Run a script as `python script.py` would, with our hooks in its process."""

import dataclasses
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core import allocators, messages as m, nvml, starting
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError, Unsupported, ending
from profiler_kit.core.measurement import Status
from profiler_kit.core.provenance import code_at
from profiler_kit.core.result import Run, Script
from profiler_kit.core.secrets import Secrets
from profiler_kit.measure.commands.watching import torchrun
from profiler_kit.measure.commands.watching.process import ScriptProcess, handling
from profiler_kit.measure.commands.watching.session import Session, read_watch_options
from profiler_kit.measure.request import scripts
from profiler_kit.measure.request.options import ScriptCall
from profiler_kit.measure.workers import host


@dataclasses.dataclass(frozen=True)
class Outcome:
    exit_code: int
    """The script's, negative for a signal."""

    run: Run | None = None
    """None if nothing was measured, and on the ranks that pass their results to rank 0."""

    problem: str | None = None
    code_is_final: bool = False
    """Whether the script's code must stand, whatever became of the run.

    It does after a fault of ours, and under torchrun, which answers a failure by ending or restarting the training.
    """


def watch_script(call: ScriptCall, given: Mapping[str, Any]) -> Outcome:
    plan, options, settings = read_watch_options(given)
    host.check_platform()
    scripts.check_exists(call, "watch")
    shown = Secrets().hide_arguments(call.arguments)
    if plan.warmup == 0 and settings.keys() - {"inference"}:
        raise ProfkitError("A setting is verified in the first step of the warm-up.", "Give --warmup 1 or more.")
    asked = scripts.config_of(call, settings, inference=settings.pop("inference", False))
    try:
        allocator = allocators.variables(asked.allocator, os.environ | asked.env)
    except Unsupported as error:
        raise ProfkitError(str(error)) from None
    rank, world_size = torchrun.place()
    with ExitStack() as stack:
        with suppress(OSError):  # With no room for temporary files, a rank uses the folder for runs.
            if rank:
                scratch = stack.enter_context(tempfile.TemporaryDirectory("", "profkit-", ignore_cleanup_errors=True))
                options = dataclasses.replace(options, runs_dir=Path(scratch, "runs"))
        code = None if call.module else code_at(Path(call.target).absolute())
        session = Session(asked, plan, options, code, call.arguments)
        if world_size == 1:
            session.cards = nvml.card_states()
        exit_code, status, message = _run(call, structs.replace(asked, env=asked.env | allocator), session)
        if (failure := session.failure) and not session.began:
            session.discard()
            raise ProfkitError(failure.message, failure.hint)
        session.run.script = Script(arguments=shown, exit_code=exit_code)
        session.conclude(status, message)
        # When one rank fails, torchrun tells the others to end, and gives them 30 s.
        with handling((signal.SIGTERM,) if world_size > 1 else (), signal.SIG_IGN):
            if rank:
                problem = torchrun.send(session, rank)
                session.discard()
                return Outcome(exit_code, problem=problem, code_is_final=True)
            torchrun.merge(session, world_size)
            if not session.measurement.trials:
                session.discard()
                problem = " ".join(filter(None, [message, session.why_unmeasured()]))
                return Outcome(exit_code, problem=problem, code_is_final=world_size > 1 or session.has_stopped)
            session.publish()
    return Outcome(exit_code, session.run, code_is_final=world_size > 1)


def _run(call: ScriptCall, config: Config, session: Session) -> tuple[int, Status, str | None]:
    plan = session.measurement.plan
    ours, theirs = socket.socketpair()
    with ours, theirs:
        m.send(ours, m.Watch(config, plan, session.trace_request))
        theirs.set_inheritable(True)
        env = starting.environment(call.target, config, module=call.module, descriptor=theirs.fileno())
        script = ScriptProcess(starting.command(call.target, call.arguments, module=call.module), env)
        # In a thread, so that signals are passed on while it waits for a disk.
        collector = _Collector(ours, session, script)
        with script.running():
            theirs.close()
            collector.start()
            code = script.wait()
            with suppress(OSError):  # What has been sent can still be read.
                ours.shutdown(socket.SHUT_RD)
            collector.join()
    if collector.timed_out:
        return 1, "timeout", f"The script took no step for {plan.timeout_s:g} s, and was ended."
    if code == -signal.SIGINT or (code and {signal.SIGINT, signal.SIGTERM, signal.SIGHUP} & script.signals):
        return code, "interrupted", None
    return (code, "crashed", f"The script {ending(code)}.") if code else (0, "ok", None)


class _Collector(threading.Thread):
    """Gives the script's messages to the session, and ends a script that sends none within `--timeout`."""

    def __init__(self, channel: socket.socket, session: Session, script: ScriptProcess) -> None:
        super().__init__(daemon=True)
        self._channel, self._session, self._script = channel, session, script
        self.timed_out = False

    def run(self) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    self._session.receive(m.decode(self._read))
                    self._channel.settimeout(self._session.measurement.plan.timeout_s)
        except Exception as error:  # No fault of ours may end a training run.
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_RD)
                self._session.receive(m.Stopped(f"profkit stopped measuring: {type(error).__name__}: {error}"))

    def _read(self, size: int) -> bytes:
        while True:
            since = time.monotonic()
            with suppress(TimeoutError):
                return self._channel.recv(size)
            time.sleep(0.5)  # After a pause of the whole job, the main thread has yet to handle SIGCONT.
            if self._script.continued_at < since and not self._session.has_stopped:
                self.timed_out = True
                self._script.kill_tree()
                raise EOFError
