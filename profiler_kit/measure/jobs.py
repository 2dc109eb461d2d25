"""A job is a config on its way to being measured."""

import math
import re
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from profiler_kit.core import allocators, messages as m
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.values import HIDDEN, hide_arguments, hide_logins
from profiler_kit.measure.processes import COMPILE_TIMEOUT_S, DEFAULT_TIMEOUT_S
from profiler_kit.measure.sites import Site, Worker

LAST_LINES = 20
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


@dataclass(eq=False)
class Job:
    config: Config
    """With any secrets in it. The measurement's copy has none."""

    source: Source
    measurement: Measurement
    device_memory_bytes: int | None = None
    find_max_batch: bool = False
    reads_memory: bool = True
    index: int = 0
    """Its place among the run's results."""

    log: Path | None = None
    needs_bytes: int = 0
    """The most memory that it was seen to take, warm-up included."""

    loads_ahead: str | None = None
    warmup: int | None = None
    """Set for a script that is too short for the plan's."""

    began: m.Began | None = None
    """What its latest trial said of itself."""

    deadline: float | None = None
    """When its trial is given up, by `time.monotonic`."""

    _log_start: int = 0

    @property
    def plan(self) -> Plan:
        return self.measurement.plan

    @property
    def failed(self) -> bool:
        return self.measurement.failed

    def worker(self, site: Site) -> closing[Worker]:
        config = self.config
        timeout_s = self.plan.timeout_s or (COMPILE_TIMEOUT_S if config.compiles else DEFAULT_TIMEOUT_S)
        self._log_start = self.log.stat().st_size if self.log and self.log.exists() else 0
        env = config.env | ({} if config.allocator == allocators.DEFAULT else {allocators.VARIABLE: config.allocator})
        lifetime_s = self.deadline - time.monotonic() if self.deadline else math.inf
        return closing(site.worker(config.framework, env, self.plan, timeout_s, self.log, lifetime_s))

    def start(self, warmup: int | None = None) -> m.Start:
        steps = warmup or self.warmup or self.plan.warmup
        return m.Start(self.source, self.config, steps, self.plan.memory_limit_bytes, self.plan)

    def fail(self, failure: m.Failed) -> None:
        self.measurement.status = failure.status
        self.measurement.message = self.scrub(" ".join(filter(None, (failure.message, failure.hint))))
        text = self._last_output() if self.config.script else failure.traceback
        self.measurement.traceback = text and self.scrub(text)

    def _last_output(self) -> str | None:
        if not (self.log and self.log.exists()):
            return None
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - 64_000))
            lines = file.read().decode(errors="replace").split("\n")
        # As a terminal would have left it: a progress bar writes over its own line.
        shown = (_COLOURS.sub("", line).rstrip().rpartition("\r")[2][:300] for line in lines)
        return "\n".join(list(filter(None, shown))[-LAST_LINES:]) or None

    def scrub_log(self) -> None:
        if self.log and self._secrets() and self.log.exists():
            with suppress(OSError):
                self.log.write_text(self.scrub(self.log.read_text(errors="replace")))

    def _secrets(self) -> list[tuple[str, str]]:
        """Each one, and what stands for it."""
        shown, arguments = self.config.without_secrets().settings(), self.source.arguments
        pairs = [(value, shown[name]) for name, value in self.config.settings().items()]
        for argument, hidden in zip(arguments, hide_arguments(arguments), strict=True):
            pairs.append((argument.partition("=")[2], HIDDEN) if hidden.endswith(f"={HIDDEN}") else (argument, hidden))
        return [
            (value, hidden) for value, hidden in pairs if isinstance(value, str) and len(value) > 3 and value != hidden
        ]

    def scrub(self, text: str) -> str:
        """The user's errors may quote the secrets that they were given."""
        for value, hidden in self._secrets():
            text = text.replace(value, hidden)
        return hide_logins(text)
