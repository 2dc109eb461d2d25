"""Find the largest batch that fits."""

import logging
from contextlib import suppress

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.measure.policies.largest_batch import largest, next_size
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.prediction import Predictor, can_predict
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site

MARGIN = 0.95
"""Probes may use this share of the memory, because a process's peak varies from one to the next."""

log = logging.getLogger(__name__)


def find_largest(job: Job, site: Site) -> None:
    """Give the job its batch size, trying each size alone in a fresh process."""
    limit = job.plan.memory_limit_bytes or job.device_memory_bytes

    def fits(size: int) -> bool:
        log.debug("%s: trying a batch of %d", job.config.model, size)
        config = structs.replace(job.config, batch_size=size)
        try:
            with job.worker(site) as worker:
                # Past the first step, whose update creates the optimizer's state.
                started = worker.ask(m.Start(job.source, config, 3, limit and int(MARGIN * limit)), m.Started)
        except WorkerFailed as error:
            if error.failure.status == "out_of_memory":
                return False
            if largest(tried) and not error.failure.bad_usage:  # Some kernels have limits of their own.
                log.warning("A batch of %d fails, and counts as too large: %s", size, error)
                return False
            raise
        if started.samples_per_step is None:
            raise WorkerFailed(m.Failed("error", "The builder ignores `batch_size`, so there is no largest batch."))
        return True

    tried: dict[int, bool] = {}
    start = None
    if limit and can_predict(job):
        with suppress(WorkerFailed):
            predictor = Predictor(job, site)
            start = predictor.largest_batch(job.config, predictor.room(limit))
    try:
        while size := next_size(tried, start or job.config.samples, predicted=bool(start)):
            tried[size] = fits(size)
    except WorkerFailed as error:
        error.raise_if_bad_usage()
        job.fail(error.failure)
        return
    if (size := largest(tried)) == 0:
        job.fail(m.Failed("out_of_memory", "Not even a batch of 1 fits."))
    job.config = structs.replace(job.config, batch_size=max(size, 1))
    job.measurement.config = structs.replace(job.measurement.config, batch_size=job.config.batch_size)
