"""A worker's life: answer the parent's requests, one at a time, and sleep in between."""

import dataclasses
import faulthandler
import os
import re
import socket
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from msgspec import structs

from profiler_kit.core import messages as m, wire
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, OutOfMemory, ProfkitError, Unsupported
from profiler_kit.core.facts import Facts, Loader
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.lines import OURS, allow_sampling
from profiler_kit.core.measurement import Observation
from profiler_kit.core.paths import PID_VARIABLE
from profiler_kit.core.provenance import imported_modules
from profiler_kit.core.training_sample import Sampling
from profiler_kit.core.workload import Workload
from profiler_kit.runtime import backends, entropy
from profiler_kit.runtime.backends import checks, nests
from profiler_kit.runtime.drivers import switching
from profiler_kit.runtime.drivers.feeder import Feeder
from profiler_kit.runtime.drivers.workload import WorkloadLoop
from profiler_kit.runtime.worker import builders, environment, isolation, scripts
from profiler_kit.runtime.worker.group import Group, RankFailed

_FRAMEWORK_OF = {framework.imports[0]: name for name, framework in FRAMEWORKS.items()}


def serve(channel: socket.socket, framework: str, rank: int | None = None) -> None:
    faulthandler.enable()
    allow_sampling(int(os.environ[PID_VARIABLE]))
    # A data loader's child that kept the socket open would hide this process's death from the parent.
    os.register_at_fork(after_in_child=channel.close)
    worker = RequestHandler(channel, framework, rank)
    try:
        while True:
            request = wire.receive(channel)
            try:
                answer = worker.answer(request)
            except BaseException as error:  # The user's code may well call sys.exit().
                if not isinstance(error, RankFailed):  # Else the rank has printed its own.
                    traceback.print_exc()
                answer = worker.explain(error)
            if answer:
                wire.send(channel, answer)
    except (EOFError, ConnectionError):
        return


class RequestHandler:
    loop: WorkloadLoop

    def __init__(self, channel: socket.socket, framework: str, rank: int | None) -> None:
        self._send, self._is_rank = partial(wire.send, channel), rank is not None
        self._group: Group | None = None
        self._framework = framework
        self._config: Config | None = None
        self._without_effect: list[Observation] = []
        self._switcher: Any = None

    @property
    def _backend(self) -> backends.Backend:
        return backends.load(self._framework)

    @property
    def _parallel(self) -> Any:
        """Only a backend that passes `check_supported` with several ranks has this."""
        return cast(Any, self._backend).parallel

    def answer(self, request: m.Message) -> m.Message | None:
        """None where the recorder has sent the answer."""
        if isinstance(request, m.Hold):
            watch = structs.replace(scripts.watch_for(request.request), holds=True)
            self._group = scripts.ScriptGroup(watch, self._send)
            return self._group.hold()
        if isinstance(request, m.Start | m.Sample) and isinstance(self._group, scripts.ScriptGroup):
            return self._group.go_on(scripts.watch_for(request))
        if isinstance(request, m.Start | m.Sample) and request.config.script:
            self._group = scripts.ScriptGroup(scripts.watch_for(request), self._send)
            return self._group.next_answer()
        if isinstance(request, m.Start | m.Sample) and _needs_ranks(request) and not self._is_rank:
            checks.check_supported(request.config)
            self._parallel.check_supported(request.config)
            self._group = Group(request, self._send)
            self._group.start_workload(request.config.ranks, serve, request.config.framework)
            return self._group.next_answer()
        if self._group:
            return self._group.answer(request)
        match request:
            case m.Time():
                self.loop.time(request.steps, request.lead_steps)
                return None
            case m.Start():
                return self._start(request)
            case m.CanSwitch() | m.Switch():
                if not self._switcher and (make := getattr(self.loop.step, "switcher", None)):
                    self._switcher = make(self._config, self.loop.feeder)
                return switching.answer(request, self._switcher)
            case m.ReadBack():
                effects = self.loop.read_back()
                effects.observations += self._without_effect
                return effects
            case m.CountFlops():
                return self.loop.with_flops(cast(Any, self.loop.step).count_flops)
            case m.ReadMemory():
                return self.loop.read_memory()
            case m.Predict():
                return self._predict(request.source, request.config)
            case m.TryCompiler():
                cast(Any, self._backend).try_compiler(request.device)
                return m.Compiled()
            case m.MeasurePeak():
                return cast(m.Message, cast(Any, self._backend).measure_peak(request))
            case m.Trace():
                self.loop.trace(request)
                return None
            case m.EstimatePhases():
                self.loop.rewind()
                return m.Estimated(cast(backends.WholeStep, self.loop.step).estimate_phases(self._alive))
            case m.Sample():
                return self._sample(request.source, request.config, request.sampling)
            case m.Describe():
                return environment.complete(self._backend.describe())
            case m.Validate() if request.configs[0].script:
                return m.Valid(scripts.validate(request.source, request.configs[0], request.plan))
            case m.Validate():
                for config in request.configs:
                    self._backend.given(config)
                builder = builders.find_builder(request.source)
                for config in request.configs:
                    builders.arguments(builder, request.source, config)
                return m.Valid(environment.code_of(builder))
        raise TypeError(f"A worker cannot answer {request!r}")

    def _start(self, request: m.Start) -> m.Started:
        self._config = config = request.config
        backend = self._backend
        if self._is_rank:
            config = self._parallel.join(config)
        backend.configure(config, request.memory_limit_bytes)
        build_start = time.perf_counter()
        workload, feeder = self._build(request.source, config)
        step = backend.prepare(workload, config)
        built_at, build_s = time.time(), time.perf_counter() - build_start
        self._alive()
        on_cpu = config.device == "cpu"
        shapes = nests.shapes(step.batch)  # Of the first batch: an epoch's last is short.
        samples, self._without_effect = _samples_per_step(config, step.batch, shapes, feeder)
        for name in ("workers", "persistent_workers"):
            if getattr(config, name) is not None:  # Only a backend that passes `check_axes` with it has this.
                reasons = getattr(backend, name).verify(config, feeder.settings if feeder else Loader())
                self._without_effect += [checks.no_effect(name, reason) for reason in reasons]
        self.loop = WorkloadLoop(
            step, self._send, feeder, request.memory_limit_bytes if on_cpu else None, config.accumulate
        )
        warm_up = self.loop.warm_up(request.warmup, self._parallel.largest if self._is_rank else list)
        isolation.check_isolation(request.source)
        telemetry = self.loop.recorder.telemetry
        memory = telemetry.memory()
        telemetry.reset_memory()  # From here on, the peaks leave out compilation and the search for kernels.
        if on_cpu and not (feeder or self._is_rank):
            telemetry.count_waits()
        started = m.Started(
            warm_up=warm_up,
            memory=memory,
            built_at=built_at,
            build_s=build_s,
            parameters=step.parameters(),
            trained_parameters=step.trained_parameters() or None,
            input_shapes=shapes,
            samples_per_step=samples and samples * config.accumulate,
            tokens_per_step=workload.tokens_per_step and int(workload.tokens_per_step) * config.accumulate,
            recipe=step.recipe(),
            loads_ahead="a loader" if feeder else None,
            facts=Facts(loader=feeder.settings) if feeder else Facts(),
            gpu_ids=step.device.gpu_ids,
            modules=imported_modules(),
        )
        checks.allocator(config, started)
        self._without_effect += started.observations
        return started

    def _build(self, source: Source, config: Config) -> tuple[Workload, Feeder | None]:
        workload = self._backend.as_workload(builders.build(builders.find_builder(source), source, config), config)
        if workload.batches is None:
            return workload, None
        if workload.batch is not None:
            raise ProfkitError("The workload has both `batch` and `batches`.", "Keep one.")
        feeder = Feeder(workload.batches, config.samples)
        return dataclasses.replace(workload, batch=feeder.first), feeder

    def _sample(self, source: Source, config: Config, sampling: Sampling) -> m.Sampled:
        def build(config: Config) -> tuple[Workload, Callable[[], Any] | None]:
            entropy.start(config.seed)
            self._backend.configure(config, None)
            workload, feeder = self._build(source, config)
            return workload, feeder.next if feeder else None

        self._config = config = config if self._is_rank else structs.replace(config, ranks=1)
        if self._is_rank:  # All take the same batch, so that the mean of their gradients is the reference's.
            config = structs.replace(self._parallel.join(config), seed=config.seed)
        with entropy.install(config.seed):
            return m.Sampled(self._backend.sample(build, config, sampling, self._alive))

    def _predict(self, source: Source, config: Config) -> m.Predicted:
        if not FRAMEWORKS[config.framework].on_torch:
            raise Unsupported(f"{config.framework} cannot take a step without its memory. `profkit run` measures it.")
        from profiler_kit.runtime.backends.pytorch.memory_prediction import predict

        self._config = config
        builders.find_builder(source)  # Imports need real tensors.
        return predict(self._backend, lambda on_cpu: self._build(source, on_cpu)[0], config)

    def _alive(self) -> None:
        self._send(m.Alive())

    def explain(self, error: BaseException) -> m.Failed:
        if isinstance(error, RankFailed):
            return error.failure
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
        return m.Failed(
            "error",
            _encodable(message),
            _encodable(_users_traceback(error)),
            missing_file=isinstance(error, FileNotFoundError | ModuleNotFoundError),
        )


def _needs_ranks(request: m.Start | m.Sample) -> bool:
    return request.config.ranks > 1 and (isinstance(request, m.Start) or request.config.sharding == "fsdp")


def _samples_per_step(
    config: Config, batch: Any, shapes: list[list[int]], feeder: Feeder | None
) -> tuple[int | None, list[Observation]]:
    """With the reason, where that is not the config's batch size."""
    if feeder and feeder.own_batch_size:
        said = f"--batch-size changed nothing: the loader has its own of {feeder.own_batch_size}"
        advice = "Pass it the builder's `batch_size`."
        return feeder.first_size, [checks.no_effect("batch_size", f"{said}, and the figures are of that. {advice}")]
    if samples := nests.samples_in(batch, shapes, config.samples):
        return samples, []
    said = f"No input has a batch of {config.batch_size}, so throughput is not given."
    return None, [checks.no_effect("batch_size", f"{said} Make the batch from the builder's `batch_size`.")]


def _users_traceback(error: BaseException) -> str:
    """The traceback without profkit's own frames. The worker's log has all of it."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith((OURS, "<frozen "))]
        link = link.__cause__ or link.__context__
    return "".join(report.format())


def _encodable(text: str) -> str:
    return re.sub(r"\x1b\[\d+m", "", text).encode(errors="replace").decode()
