"""Run the user's command as a shell would, with our hooks in every Python below it."""

import dataclasses
import os
import signal
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core import allocators, launch_env, messages as m, nvml
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError, Unsupported, ending
from profiler_kit.core.inbox import Inbox
from profiler_kit.core.measurement import Status
from profiler_kit.core.options import read_options
from profiler_kit.core.provenance import code_at
from profiler_kit.core.result import Run
from profiler_kit.measure.commands.watching import under_torchrun
from profiler_kit.measure.commands.watching.check import check_settings
from profiler_kit.measure.commands.watching.collector import Collector
from profiler_kit.measure.commands.watching.process import ScriptProcess, handling
from profiler_kit.measure.commands.watching.session import Session, read_watch_options
from profiler_kit.measure.request import scripts
from profiler_kit.measure.request.study import ScriptCall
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
    if plan.warmup == 0 and settings.keys() - {"inference"}:
        raise ProfkitError("A setting is verified in the first step of the warm-up.", "Give --warmup 1 or more.")
    asked = scripts.config_of(call, settings, inference=settings.pop("inference", False))
    try:
        allocator = allocators.variables(asked.allocator, os.environ | asked.env)
    except Unsupported as error:
        raise ProfkitError(str(error)) from None
    rank, world_size = under_torchrun.place()
    skips_check = read_options("watch", given, for_script=True).get("numerics") is False
    trial = settings | {"inference": asked.inference}
    checked = None if skips_check else check_settings(call, trial, plan, options.runs_dir)
    with ExitStack() as stack:
        with suppress(OSError):  # With no room for temporary files, a rank uses the folder for runs.
            if rank:
                scratch = stack.enter_context(tempfile.TemporaryDirectory("", "profkit-", ignore_cleanup_errors=True))
                options = dataclasses.replace(options, runs_dir=Path(scratch, "runs"))
        code = code_at(Path(call.target).absolute()) if call.kind == "file" else None
        session = Session(asked, plan, options, code, call.arguments)
        session.measurement.numerics = checked
        if world_size == 1:
            session.cards = nvml.card_states()
        try:
            exit_code, status, message = _run(call, structs.replace(asked, env=asked.env | allocator), session)
            if (failure := session.failure) and not session.first:
                raise ProfkitError(failure.message, failure.hint)
        except ProfkitError:
            session.discard()
            raise
        session.run.script = scripts.stored(call, exit_code=exit_code)
        session.conclude(status, message)
        # When one rank fails, torchrun tells the others to end, and gives them 30 s.
        with handling((signal.SIGTERM,) if world_size > 1 else (), signal.SIG_IGN):
            if rank:
                problem = under_torchrun.send(session, rank)
                session.discard()
                return Outcome(exit_code, problem=problem, code_is_final=True)
            under_torchrun.merge(session, world_size)
            if not session.measurement.trials:
                session.discard()
                problem = " ".join(filter(None, [message, session.why_unmeasured()]))
                return Outcome(exit_code, problem=problem, code_is_final=world_size > 1 or session.has_stopped)
            session.publish()
    return Outcome(exit_code, session.run, code_is_final=world_size > 1)


def _run(call: ScriptCall, config: Config, session: Session) -> tuple[int, Status, str | None]:
    plan = session.measurement.plan
    inbox = Inbox(m.Watch(config, plan, session.trace_request))
    command = launch_env.command(call.kind, call.target, call.arguments)
    script = ScriptProcess(command, launch_env.environment(config, plan, inbox.address))
    collector = Collector(inbox, session, script)
    session.started_at = time.perf_counter()
    with closing(inbox), script.running():
        inbox.start()
        collector.start()
        code = script.wait()
        session.ended_at = time.perf_counter()
        collector.finish(code)
    if session.shells_ended:
        return 0, "ok", None
    if collector.timed_out:
        return 1, "timeout", f"The script took no step for {plan.timeout_s:g} s, and was ended."
    if code == -signal.SIGINT or (code and {signal.SIGINT, signal.SIGTERM, signal.SIGHUP} & script.signals):
        return code, "interrupted", None
    return (code, "crashed", f"The script {ending(code)}.") if code else (0, "ok", None)
