"""Run a loop under the hooks of `watch`, in a process of its own."""

import io
import multiprocessing
import sys
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import profiler_kit.runtime.clock
import profiler_kit.runtime.drivers.survey
from profiler_kit.core import messages, wire
from profiler_kit.core.config import Plan, script_config
from profiler_kit.measure.commands.watching.session import Session
from profiler_kit.measure.request.study import RunOptions
from profiler_kit.runtime import faults
from profiler_kit.runtime.backends.pytorch.hooks.install import follow
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop
from support import loops
from support.program import ROOT


def _watched(loop, arguments, plan, settings):
    if isinstance(loop, str):  # One of those in loops.py.
        profiler_kit.runtime.clock.perf_counter_ns = profiler_kit.runtime.drivers.survey.perf_counter_ns = loops.clock
        profiler_kit.runtime.drivers.survey.queued_ns = lambda: 0
    function = getattr(loops, loop) if isinstance(loop, str) else loop
    plan, config = Plan(**{"trace": False} | plan), script_config(function.__name__, **settings)
    session, said = Session(config, plan, RunOptions(runs_dir=Path("runs"), mlflow=False), None, []), []

    def receive(message):
        said.append(message)
        session.receive(wire.decode(io.BytesIO(wire.encode(message)).read))

    if faulty := arguments.pop("faulty", None):
        faulty()
    steps = StepFinder(UserLoop(plan, session.trace_request, receive))
    faults.report_to(steps.loop.give_up if faulty else None)
    follow(steps, messages.Watch(config, plan))
    returned = function(**arguments)
    faults.guarded(steps.loop.finish)()
    session.conclude("ok", None)
    session.publish()
    edits = next((each.edits for each in said if getattr(each, "edits", None)), None)
    return Watched(session.run, returned, [each.text for each in said if isinstance(each, messages.Warn)], edits)


Watched = namedtuple("Watched", "run returned warnings edits")


def in_new_process(function, *arguments):
    """For hooks and patches, which cannot be taken off again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "profiler_kit.measure.commands.watching.session", "profiler_kit.reports.page"]
    )
    # A function of a test's own file is found by way of the project's root.
    with mock.patch("sys.path", [*sys.path, str(ROOT)]), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def follow_loop(loop, plan=None, settings=None, **arguments):
    """What hooks make of a loop."""
    return in_new_process(_watched, loop, arguments, plan or {}, settings or {})


def watched(name, plan=None, **arguments):
    return follow_loop(name, plan, **arguments).run
