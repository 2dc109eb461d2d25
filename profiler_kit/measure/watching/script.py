"""Run a script as `python script.py` would, with our hooks in its process."""

import dataclasses
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec import structs

from profiler_kit.core import allocators, messages as m, nvml, starting
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError, Unsupported, ending
from profiler_kit.core.measurement import Status
from profiler_kit.core.provenance import code_at
from profiler_kit.core.result import Run, Script
from profiler_kit.core.secrets import Secrets
from profiler_kit.measure import host, scripts
from profiler_kit.measure.options import ScriptCall
from profiler_kit.measure.watching import torchrun
from profiler_kit.measure.watching.session import Session, read_watch_options

_FORWARDED = tuple(each for each in signal.Signals if each.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2"))


@dataclasses.dataclass(frozen=True)
class Outcome:
    exit_code: int
    """The script's, negative for a signal."""

    run: Run | None = None
    """None if nothing was measured, and on the ranks that pass their results to rank 0."""

    problem: str | None = None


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
    with tempfile.TemporaryDirectory(prefix="profkit-", ignore_cleanup_errors=True) as scratch:
        if rank:
            options = dataclasses.replace(options, runs_dir=Path(scratch, "runs"))
        session = Session(
            asked.without_secrets(), plan, options, None if call.module else code_at(Path(call.target).absolute())
        )
        if world_size == 1:
            session.cards = nvml.card_states()
        exit_code, status, message = _run(call, structs.replace(asked, env=asked.env | allocator), session, scratch)
        if (failure := session.failure) and not session.began:
            session.discard()
            raise ProfkitError(failure.message, failure.hint)
        session.run.script = Script(arguments=shown, exit_code=exit_code)
        session.conclude(status, message)
        # When one rank fails, torchrun tells the others to end, and gives them 30 s.
        with _handling((signal.SIGTERM,) if world_size > 1 else (), signal.SIG_IGN):
            if rank:
                problem = torchrun.send(session, rank)
                session.discard()
                return Outcome(exit_code, problem=problem)
            torchrun.merge(session, world_size)
            if not session.measurement.trials:
                session.discard()
                return Outcome(exit_code, problem=" ".join(filter(None, [message, session.why_unmeasured()])))
            session.publish()
    return Outcome(exit_code, session.run)


def _run(call: ScriptCall, config: Config, session: Session, scratch: str) -> tuple[int, Status, str | None]:
    plan, signalled, timed_out = session.measurement.plan, list[int](), False
    ours, theirs = socket.socketpair()
    with ours, theirs:
        m.send(ours, m.Watch(config, plan, session.trace_request))
        theirs.set_inheritable(True)
        # The script also keeps whatever else it was given, such as a shell's <(...).
        env = starting.environment(call.target, config, module=call.module, descriptor=theirs.fileno())
        script = subprocess.Popen(
            starting.command(call.target, call.arguments, module=call.module), env=env, close_fds=False
        )
        theirs.close()

        def forward(number: int, _: object) -> None:
            signalled.append(number)
            if number != signal.SIGINT or not _in_foreground():  # There, Ctrl-C has reached the script already.
                script.send_signal(number)

        with _handling(_FORWARDED, forward):
            try:
                while True:
                    session.receive(m.receive(ours))
                    ours.settimeout(plan.timeout_s)
            except TimeoutError:
                timed_out = True
                _kill_tree(script.pid)
            except (EOFError, OSError, msgspec.DecodeError):
                ours.close()
            code = script.wait()
    if timed_out:
        return 1, "timeout", f"The script took no step for {plan.timeout_s:g} s, and was ended."
    if code == -signal.SIGINT or (code and {signal.SIGINT, signal.SIGTERM, signal.SIGHUP} & {*signalled}):
        return code, "interrupted", None
    return (code, "crashed", f"The script {ending(code)}.") if code else (0, "ok", None)


@contextmanager
def _handling(numbers: tuple[int, ...], handler: object) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # Only the main thread gets signals.
    before = {number: old for number in numbers if (old := signal.getsignal(number)) != signal.SIG_IGN}
    for number in before:
        signal.signal(number, handler)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _kill_tree(pid: int) -> None:
    with suppress(psutil.Error):
        for process in [script := psutil.Process(pid), *script.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
