"""A job is a config on its way to being measured."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from profiler_kit.core import messages as m
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.values import hide_logins
from profiler_kit.measure.processes import COMPILE_TIMEOUT_S, DEFAULT_TIMEOUT_S
from profiler_kit.measure.sites import Site, Worker


@dataclass(eq=False)
class Job:
    config: Config
    """With any secrets in it. The measurement's copy has none."""

    source: Source
    measurement: Measurement
    device_memory_bytes: int | None = None
    find_max_batch: bool = False
    index: int = 0
    """Its place among the run's results."""

    log: Path | None = None
    needs_bytes: int = 0
    """The most memory that it was seen to take, warm-up included."""

    has_loader: bool = False

    @property
    def plan(self) -> Plan:
        return self.measurement.plan

    @property
    def failed(self) -> bool:
        return self.measurement.failed

    def worker(self, site: Site) -> closing[Worker]:
        config = self.config
        timeout_s = self.plan.timeout_s or (DEFAULT_TIMEOUT_S if config.compile == "off" else COMPILE_TIMEOUT_S)
        return closing(site.worker(config.framework, config.env, self.plan, timeout_s, self.log))

    def fail(self, failure: m.Failed) -> None:
        self.measurement.status = failure.status
        self.measurement.message = self.scrub(" ".join(filter(None, (failure.message, failure.hint))))
        self.measurement.traceback = failure.traceback and self.scrub(failure.traceback)

    def scrub(self, text: str) -> str:
        """The user's errors may quote the secrets that they were given."""
        shown = self.measurement.config.settings()
        for name, value in self.config.settings().items():
            if isinstance(value, str) and len(value) > 3 and value != shown[name]:
                text = text.replace(value, shown[name])
        return hide_logins(text)
