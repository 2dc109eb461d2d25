"""Run the numerical check on a script whose starts are forked from this process, which has imported torch already.

The hooks, the settings and the judge are a trial's. There is no sandbox, so give it only scripts that write nothing.
"""

import functools
import multiprocessing
import os
import runpy
import signal
import sys
import traceback
from contextlib import closing
from typing import Any

import torch
import torch._dynamo

from profiler_kit.core import inbox, messages as m, wire
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan, script_config
from profiler_kit.core.measurement import Numerics
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.measure.schedule import numerics
from profiler_kit.runtime.backends.pytorch.settings import for_scripts  # noqa: F401
from profiler_kit.runtime.drivers.script import ScriptFollower
from profiler_kit.runtime.drivers.seeds import seed_all

TIMEOUT_S = 600


class ScriptFailed(Exception):
    pass


def check(command: list[str], seed: int = 42, **settings: Any) -> Numerics:
    config = script_config(command[0], script="file", seed=seed, **settings)
    try:
        return numerics.compare(functools.partial(take, command), numerics.reference_of(config), config)
    except ScriptFailed as error:
        return Numerics(ok=None, message=f"It failed to run: {error}")


def take(command: list[str], config: Config, sampling: Sampling) -> TrainingSample:
    return _sample(tuple(command), wire.encode(m.Sample(Source(target=""), config, Plan(), sampling)))


@functools.lru_cache(8)
def _sample(command: tuple[str, ...], encoded: bytes) -> TrainingSample:
    parts = iter([encoded[:8], encoded[8:]])
    request: Any = wire.decode(lambda size: next(parts))
    box = inbox.Inbox(m.Watch(request.config, request.plan, source=request.source, sampling=request.sampling))
    if not (child := os.fork()):
        _be_script(list(command), box.address, request.config.seed)
    with closing(box):
        box.start()
        try:
            while (received := box.get(TIMEOUT_S)) and (message := received.message):
                if isinstance(message, m.Sampled):
                    return message.sample
                if isinstance(message, m.Failed | m.NoStep):
                    raise ScriptFailed(getattr(message, "message", "It took no step."))
            raise ScriptFailed("It ended or hung without an answer.")
        finally:
            os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _be_script(command: list[str], address: str, seed: int) -> None:
    try:
        os.setsid()
        multiprocessing.set_start_method("fork", force=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.argv, sys.path[0] = command, os.path.dirname(os.path.abspath(command[0]))
        torch.set_num_threads(1)
        seed_all(seed)
        script = ScriptFollower(address)
        script.follow(torch)
        try:
            runpy.run_path(command[0], run_name="__main__")
        except Exception as error:
            traceback.print_exc()
            sys.last_value = error
        script.finish()
    finally:
        os._exit(0)
