"""Find the largest batch that fits."""

import logging
from collections.abc import Callable

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.measure.jobs import Job
from profiler_kit.measure.processes import WorkerFailed
from profiler_kit.measure.sites import Site

CEILING = 1 << 20
MARGIN = 0.95
"""Probes may use this share of the memory, because a process's peak varies from one to the next."""

log = logging.getLogger(__name__)


def largest(fits: Callable[[int], bool], start: int) -> int:
    """Double, then bisect to within 2%. Zero when not even one sample fits."""
    good, bad = 0, None
    size = start
    while True:
        if fits(size):
            good = size
        else:
            bad = size
        if good >= CEILING or (bad is not None and bad - good <= max(1, good // 50)):
            return good
        size = min(2 * good, CEILING) if bad is None else (good + bad) // 2


def settle(job: Job, site: Site) -> None:
    """Give the job its batch size, trying each size alone in a fresh process."""
    limit = job.plan.memory_limit_bytes or job.device_memory_bytes

    def fits(size: int) -> bool:
        log.debug("%s: trying a batch of %d", job.config.model, size)
        config = structs.replace(job.config, batch_size=size)
        try:
            with job.worker(site) as worker:
                # Past the first step, whose update creates the optimizer's state.
                ready = worker.ask(m.Start(job.source, config, 3, limit and int(MARGIN * limit)), m.Ready)
        except WorkerFailed as error:
            if error.failure.status == "out_of_memory":
                return False
            raise
        if ready.samples_per_step is None:
            raise WorkerFailed(m.Failed("error", "The builder ignores `batch_size`, so there is no largest batch."))
        return True

    try:
        size = largest(fits, job.config.samples)
    except WorkerFailed as error:
        error.raise_if_bad_usage()
        job.fail(error.failure)
        return
    if size == 0:
        job.fail(m.Failed("out_of_memory", "Not even a batch of 1 fits."))
    job.config = structs.replace(job.config, batch_size=max(size, 1))
    job.result.config = job.config.without_secrets()
