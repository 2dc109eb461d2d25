"""A worker's life: answer the parent's requests, one at a time, and sleep in between."""

import faulthandler
import os
import re
import socket
import time
import traceback
from pathlib import Path
from typing import cast

from profiler_kit import backends
from profiler_kit import messages as m
from profiler_kit.catalog import Source
from profiler_kit.config import Config
from profiler_kit.errors import NothingTrained, OutOfMemory, ProfkitError, Unsupported
from profiler_kit.records import Numerics
from profiler_kit.worker import environment, loading
from profiler_kit.worker.loop import Loop
from profiler_kit.workload import Workload

_OURS = str(Path(__file__).parents[1]) + os.sep
_FRAMEWORK_OF = {"tensorflow": "tensorflow", "keras": "keras-torch", "paddle": "paddle", "torch": "torch"}


def serve(channel: socket.socket, framework: str) -> None:
    faulthandler.enable()
    # A data loader's child that kept the socket open would hide this process's death from the parent.
    os.register_at_fork(after_in_child=channel.close)
    worker = Worker(channel, framework)
    try:
        while True:
            request = m.receive(channel)
            try:
                answer = worker.answer(request)
            except BaseException as error:  # The user's code may well call sys.exit().
                traceback.print_exc()
                answer = worker.explain(error)
            m.send(channel, answer)
    except (EOFError, ConnectionError):
        return


class Worker:
    loop: Loop

    def __init__(self, channel: socket.socket, framework: str) -> None:
        self._channel = channel
        self._framework = framework
        self._config: Config | None = None

    @property
    def _backend(self) -> backends.Backend:
        return backends.load(self._framework)

    def answer(self, request: m.Message) -> m.Message:
        match request:
            case m.Time():
                return self.loop.time(request.steps, request.lead_steps)
            case m.Start():
                return self._start(request)
            case m.ReadBack():
                return self.loop.step.read_back()
            case m.Trace():
                self.loop.step.trace(request, self._alive)
                return m.Traced()
            case m.EstimatePhases():
                return m.Estimated(cast(backends.WholeStep, self.loop.step).estimate_phases(self._alive))
            case m.CheckNumerics():
                return m.Checked(self._check_numerics(request.source, request.config))
            case m.Describe():
                return environment.complete(self._backend.describe())
            case m.Validate():
                for config in request.configs:
                    self._backend.validate(config)
                builder = loading.find_builder(request.source)
                for config in request.configs:
                    loading.arguments(builder, request.source, config)
                return m.Valid(environment.code_of(builder))
        raise TypeError(f"A worker cannot answer {request!r}")

    def _start(self, request: m.Start) -> m.Ready:
        self._config = config = request.config
        backend = self._backend
        backend.configure(config, request.memory_limit_bytes)
        started = time.perf_counter()
        built = loading.build(loading.find_builder(request.source), request.source, config)
        workload = backend.as_workload(built, config)
        step = backend.prepare(workload, config)
        built_at, build_s = time.time(), time.perf_counter() - started
        self._alive()
        on_cpu = config.device == "cpu"
        self.loop = Loop(step, request.memory_limit_bytes if on_cpu else None, sole_process=on_cpu)
        warm_up = self.loop.warm_up(request.warmup, self._alive)
        loading.check_isolation(request.source)
        return m.Ready(
            warm_up=warm_up,
            memory=self.loop.reset_memory(),
            built_at=built_at,
            build_s=build_s,
            parameters=step.parameters(),
            input_shapes=step.input_shapes(),
            samples_per_step=step.samples_per_step(),
            tokens_per_step=workload.tokens_per_step and int(workload.tokens_per_step),
            recipe=step.recipe(),
        )

    def _check_numerics(self, source: Source, config: Config) -> Numerics:
        def build(config: Config) -> Workload:
            self._backend.configure(config, None)
            return self._backend.as_workload(loading.build(loading.find_builder(source), source, config), config)

        self._config = config
        return self._backend.check_numerics(build, config, self._alive)

    def _alive(self) -> None:
        m.send(self._channel, m.Alive())

    def explain(self, error: BaseException) -> m.Failed:
        if isinstance(error, ProfkitError):
            return m.Failed("error", error.message, bad_usage=True, hint=error.hint)
        if isinstance(error, Unsupported):
            return m.Failed("unsupported", str(error))
        if isinstance(error, NothingTrained):
            return m.Failed("error", f"Nothing would be trained. {error}")
        if isinstance(error, OutOfMemory | MemoryError):
            return m.Failed(
                "out_of_memory", f"{str(error).rstrip('.') or 'Out of memory'}. Try a smaller --batch-size."
            )
        if isinstance(error, ModuleNotFoundError) and error.name in _FRAMEWORK_OF:
            message = f"The model imports {error.name}, which a {self._framework} worker cannot import."
            hint = f"Give --framework {_FRAMEWORK_OF[error.name]}, in an environment that has it."
            return m.Failed("error", message, bad_usage=True, hint=hint)
        if self._config and (known := self._backend.explain(error, self._config)):
            return m.Failed(*known)
        # Keras wraps an error in a page of context, and sets the cause in bold.
        cause = re.findall(r"\x1b\[1m((?:(?!\x1b).)+)\x1b\[0m", str(error), re.DOTALL)[-1:] or [str(error)]
        message = f"{type(error).__name__}: {cause[0].strip()}".partition("\n")[0][:500]
        return m.Failed("error", _encodable(message), _encodable(_users_traceback(error)))


def _users_traceback(error: BaseException) -> str:
    """The traceback without profkit's own frames. The worker's log has all of it."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith((_OURS, "<frozen "))]
        link = link.__cause__ or link.__context__
    return "".join(report.format())


def _encodable(text: str) -> str:
    return re.sub(r"\x1b\[\d+m", "", text).encode(errors="replace").decode()
