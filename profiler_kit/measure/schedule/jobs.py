"""A job is a config on its way to being measured."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from profiler_kit.core import allocators, messages as m
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import UNKNOWN, Config, Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.work import Work
from profiler_kit.measure.request.study import ScriptCall
from profiler_kit.measure.schedule import samples
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import COMPILE_TIMEOUT_S, DEFAULT_TIMEOUT_S
from profiler_kit.measure.workers.sites import Site, Worker

NOT_POOLED = "New timings could not be pooled with the old ones. Start a new run."


class Needs(NamedTuple):
    """The most memory that a config's trials took, warm-up included, and their start. Zero until one has run."""

    device_bytes: int = 0
    host_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()
    start_s: float = 0.0
    start_cpu_s: float | None = None
    """What its first trial took until its first step. None unless its trials can be held there."""


@dataclass(eq=False)
class Job:
    config: Config
    """With any secrets in it. The measurement's copy has none."""

    source: Source
    measurement: Measurement
    device_memory_bytes: int | None = None
    find_max_batch: bool = False
    call: ScriptCall | None = None
    inspected: bool = False
    index: int = 0
    """Its place among the run's results."""

    log: Path | None = None
    needs: Needs = field(default_factory=Needs)
    runs_apart: bool = False
    """Whether it has turned out not to fit beside its baseline."""

    starts_alone: bool = False
    """Whether a trial of it has failed after it was started together with others."""

    loads_ahead: str | None = None
    warmup: int | None = None
    """Set for a script that is too short for the plan's."""

    supervises_reads: bool = True
    """False once a script has shown that its native code opens many files, and none that the trial wrote."""

    started: m.Started | None = None
    """What its latest trial said of itself."""

    counted: Work | None = None
    """Of the latest trial that had steps to spare for counting, if its steps differ."""

    deadline: float | None = None
    """When its trial is given up, by `time.monotonic`."""

    first_environment: dict[str, Any] = field(default_factory=dict)
    """In a run that is resumed, the machine and the versions of its earlier trials."""

    _worker: Worker | None = None

    @property
    def plan(self) -> Plan:
        return self.measurement.plan

    @property
    def failed(self) -> bool:
        return self.measurement.failed

    @property
    def on_gpu(self) -> bool:
        """Of a script, known once it has run."""
        return self.measurement.config.device not in ("cpu", UNKNOWN)

    @property
    def lifetime_s(self) -> float:
        return self.deadline - time.monotonic() if self.deadline else math.inf

    def new_worker(self, site: Site) -> Worker:
        config = self.config
        timeout_s = self.plan.timeout_s or (COMPILE_TIMEOUT_S if config.compiles else DEFAULT_TIMEOUT_S)
        env = config.env | ({} if config.allocator == allocators.DEFAULT else {allocators.VARIABLE: config.allocator})
        return site.worker(config.framework, env, self.plan, timeout_s, self.log, self.lifetime_s)

    @contextmanager
    def worker(self, site: Site, held: Worker | None = None) -> Iterator[Worker]:
        worker = self._worker = held or self.new_worker(site)
        try:
            with closing(worker):
                yield worker
        finally:
            samples.add_uploads(self.measurement, worker.uploads)

    def start(self, warmup: int | None = None) -> m.Start:
        steps = warmup or self.warmup or self.plan.warmup
        return m.Start(self.source, self.config, steps, self.plan.memory_limit_bytes, self.plan, self.supervises_reads)

    def check_environment(self, now: dict[str, Any]) -> None:
        for name, then in self.first_environment.items():
            if now.get(name, then) != then:
                raise ProfkitError(f"The run began with {name} {then}, and here it is {now[name]}.", NOT_POOLED)

    def check_resumed(self, started: m.Started) -> None:
        """Only a trial shows which versions, device and modules the user's code takes."""
        self.check_environment(started.versions)
        known = self.measurement
        if not (self.first_environment and known.trials):
            return
        if started.settings and (device := started.device_name or host.cpu_name()) != known.device_name:
            raise ProfkitError(f"The run began on a {known.device_name}, and this is a {device}.", NOT_POOLED)
        for name, then in ((known.code and known.code.modules) or {}).items():
            if started.modules.get(name, then) != then:
                raise ProfkitError(f"The module {name} has changed since the run began.", NOT_POOLED)

    def fail(self, failure: m.Failed) -> None:
        self.measurement.status = failure.status
        self.measurement.message = " ".join(filter(None, (failure.message, failure.hint)))
        printed = self._worker if traits_of(self.config).prints_traceback else None
        self.measurement.traceback = printed.last_output() if printed else failure.traceback
