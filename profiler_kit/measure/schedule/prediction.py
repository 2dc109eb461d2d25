"""Predict the memory of configs, and find what fits."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.axes import AXES
from profiler_kit.core.config import Config, label_of, varying
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.memory import Alternative, Prediction
from profiler_kit.measure.policies.largest_batch import largest, next_prediction
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site

USABLE = 0.9
"""The share of a device's memory that tensors can be expected to get."""

GPU_PROCESS_BYTES = 10**9
"""What a process may take of a card for its context and libraries."""

SHARDS, WORTH_NAMING = 8, 1.05

log = logging.getLogger(__name__)


class Predictor:
    def __init__(self, job: Job, site: Site) -> None:
        self._job, self._site = job, site
        self._known: dict[str, m.Predicted] = {}

    def predict(self, config: Config) -> m.Predicted:
        if (key := repr(config)) not in self._known:
            log.debug("predicting %s at a batch of %d", _label(config, self._job), config.samples)
            with self._job.worker(self._site) as worker:
                self._known[key] = worker.ask(m.Predict(self._job.source, config), m.Predicted)
        return self._known[key]

    def largest_batch(self, config: Config, room: int) -> int:
        levels: dict[int, list[int]] = {}
        while size := next_prediction(levels, room, config.samples):
            found = self.predict(structs.replace(config, batch_size=size)).levels
            if found in levels.values():
                raise WorkerFailed(m.Failed("error", "The builder ignores `batch_size`, so there is no largest batch."))
            levels[size] = found
        return largest({size: max(each) <= room for size, each in levels.items()})

    def room(self, limit_bytes: int) -> int:
        """What tensors may take of a limit. On a CPU the limit is for the whole process."""
        config = self._job.config
        return int(USABLE * (limit_bytes - (self.predict(config).process_bytes if config.device == "cpu" else 0)))

    def ways(self, config: Config, fit_bytes: int, safe_bytes: int, to_beat: int) -> list[Alternative]:
        """Each change that safely fits a larger batch by itself, and then those that go together."""
        changes = list(_changes(config))
        together = {
            name: value for each in changes for name, value in each.items() if value not in ("bf16-true", "fused")
        }
        found = []
        for each in [*changes, *([together] if len(together) > 1 and together not in changes else [])]:
            with suppress(WorkerFailed):  # Then it is no way for this model.
                changed = structs.replace(config, **each)
                if (size := self.largest_batch(changed, safe_bytes)) > WORTH_NAMING * to_beat:
                    found.append(Alternative(each, self.largest_batch(changed, fit_bytes), size))
        return found


def _label(config: Config, job: Job) -> str:
    changed = [name for name in varying([job.config, config]) if name in AXES and name != "batch_size"]
    return " ".join([job.measurement.label or config.model, *(label_of(x, config.settings().get(x)) for x in changed)])


def _changes(config: Config) -> Iterator[dict[str, Any]]:
    trains = not config.inference and config.framework == DEFAULT_FRAMEWORK
    if trains and config.checkpointing == "off":
        yield {"checkpointing": "on"}
    if config.dtype == "float32":
        yield {"precision": "bf16"}
    if not config.precision.endswith("-true"):
        yield {"precision": "bf16-true"}
    if trains and config.device != "cpu" and config.optimizer is None:
        yield {"optimizer": "fused"}
    if trains and (config.sharding == "ddp" or config.ranks == 1):
        yield {"ranks": config.ranks if config.ranks > 1 else SHARDS, "sharding": "fsdp"}


def predict_all(jobs: list[Job], site: Site, fit_bytes: int | None) -> list[Prediction]:
    """The ways to fit more take many predictions, so only each model's first config gets them."""
    results, predictors = [], dict[str, Predictor]()
    for job in jobs:
        config, result = job.config, Prediction(config=job.measurement.config, label=job.measurement.label)
        is_first = (key := repr((job.source, config.framework, config.env))) not in predictors
        predictor = predictors.setdefault(key, Predictor(job, site))
        try:
            if not job.failed:
                _fill(result, predictor, config, fit_bytes, with_ways=is_first)
        except WorkerFailed as error:
            if len(jobs) == 1:
                error.raise_if_bad_usage()
            job.fail(error.failure)
        if job.failed:
            failed = job.measurement
            result.status, result.message, result.traceback = failed.status, failed.message, failed.traceback
        results.append(result)
    return results


def _fill(result: Prediction, predictor: Predictor, config: Config, fit_bytes: int | None, *, with_ways: bool) -> None:
    found = predictor.predict(config)
    peak, process = found.memory.peak_bytes or 0, found.process_bytes if config.device == "cpu" else GPU_PROCESS_BYTES
    result.tensor_memory, result.notes = found.memory, found.notes
    result.needed_bytes = max(math.ceil(peak / USABLE), peak + process)
    if fit_bytes:
        result.safe_bytes = safe = max(0, min(int(USABLE * fit_bytes), fit_bytes - process))
        result.fits = peak <= safe
        result.safe_batch = predictor.largest_batch(config, safe)
        result.largest_batch = predictor.largest_batch(config, fit_bytes)
        result.ways = predictor.ways(config, fit_bytes, safe, result.safe_batch) if with_ways else []


def can_predict(job: Job) -> bool:
    """Not of a script, whose config names no framework."""
    return job.config.framework in FRAMEWORKS and FRAMEWORKS[job.config.framework].on_torch


def say_what_fits(job: Job, site: Site) -> None:
    """Add to the message of a config that ran out of memory."""
    config, predictor = job.config, Predictor(job, site)
    limit = job.plan.memory_limit_bytes or job.device_memory_bytes
    if not (limit := limit or (config.device == "cpu" and site.call(host.free_memory_bytes) // config.ranks)):
        return
    with suppress(WorkerFailed, ProfkitError):
        room = predictor.room(limit)
        said = f"Its tensors are predicted to take {(predictor.predict(config).memory.peak_bytes or 0) / 1e6:,.0f} MB"
        if (size := predictor.largest_batch(config, room)) >= config.samples:
            said += ", which should fit: the rest went to kernels' scratch space or to other programs."
        else:
            said += f", and {f'--batch-size {size} to fit' if size else 'no batch to fit'}."
            if {"checkpointing": "on"} in _changes(config):
                more = predictor.largest_batch(structs.replace(config, checkpointing="on"), room)
                said += f" With --checkpointing on, a batch of {more} should." if more > size else ""
        job.measurement.message = f"{job.measurement.message} {said}"
