"""Start several of a script's trials together. Each is held before its first step, until it is needed.

So only their start-ups overlap. Warm-up, the search for kernels and the turns still have the machine to themselves.
"""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

from msgspec import structs

from profiler_kit.core import messages as m, nvml
from profiler_kit.measure.schedule import room
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import LocalWorker, WorkerFailed
from profiler_kit.measure.workers.sites import Answer, HeldTrial, Site, Worker

MOST_TOGETHER = 12
PATIENCE_S = 30.0
"""Beyond the time that they would take one after the other. A script may wait for a lock that another holds."""

Request = m.Start | m.Sample
Free = tuple[dict[str, nvml.CardState], int]
"""The cards, and the host's free bytes."""

Wanted = list[tuple[Job, Request]]


def most_together(jobs: Sequence[Job], free: Free) -> int:
    """How many trials like these fit in memory, and are worth starting at once for the cores that there are."""
    needs = [job.needs for job in jobs]
    if any(job.runs_apart or job.starts_alone for job in jobs) or not all(each.start_cpu_s for each in needs):
        return 1
    largest = max(jobs, key=lambda job: (job.needs.device_bytes, job.needs.host_bytes))
    most = min(round(host.usable_cores() * each.start_s / (each.start_cpu_s or math.inf)) for each in needs)
    counts = range(min(max(2, most), MOST_TOGETHER), 1, -1)
    return next((count for count in counts if room.fit_together([], [largest] * count, *free)), 1)


def free_memory(site: Site) -> Free:
    return cards_before(site), site.call(host.free_memory_bytes)


def cards_before(site: Site) -> dict[str, nvml.CardState]:
    """Without the held trials, which would pass for another program."""
    return site.held[0].cards if site.held else site.call(nvml.card_states)


def start_together(site: Site, now: Wanted, later: Wanted) -> None:
    """Start those that are needed `now`, and as many of the `later` ones as can be. Any other held trial ends."""
    unwanted, missing = list(site.held), Wanted()
    for job, request in (*now, *later):
        if found := next((each for each in unwanted if each.key == _key(job, request)), None):
            unwanted.remove(found)
        else:
            missing.append((job, request))
    drop(site, unwanted)
    if not (missing and missing[0] in now and missing[0][0].needs.start_cpu_s):
        return
    count = most_together([job for job, _ in missing], free_memory(site)) - len(site.held)
    if count < 2 or len(batch := missing[:count]) < 2:
        return
    cards, asked_at, known = cards_before(site), time.monotonic(), len(site.held)
    limit_s = PATIENCE_S + sum(job.needs.start_s for job, _ in batch)
    try:
        for job, request in batch:
            site.held.append(HeldTrial(_key(job, request), worker := job.new_worker(site), cards))
            cast(LocalWorker, worker).send(m.Hold(request))  # A script never runs on a cluster.
        for (job, _), each in zip(batch, site.held[known:], strict=True):
            worker = cast(LocalWorker, each.worker)
            worker.end_within(min(job.lifetime_s, asked_at + limit_s - time.monotonic()))
            worker.answer(m.Held)
            worker.end_within(job.lifetime_s)
            each.start_s = time.monotonic() - asked_at
    except WorkerFailed:  # Whether it fails by itself shows when it is started alone.
        give_up([job for job, _ in batch], site)


def is_held(job: Job, site: Site) -> bool:
    return any(each.key == _key(job, job.start()) for each in site.held)


def ask_first(
    job: Job, site: Site, workers: ExitStack, request: Request, expected: type[Answer]
) -> tuple[Worker, Answer, float]:
    """A held trial or else a new one, which ends with `workers`. Its answer, and when it began, less its wait."""
    found = next((each for each in site.held if each.key == _key(job, request)), None)
    if found:
        site.held.remove(found)
    asked_at, worker = time.time(), workers.enter_context(job.worker(site, found.worker if found else None))
    try:
        return worker, worker.ask(request, expected), asked_at - (found.start_s if found else 0.0)
    except WorkerFailed:
        worker.close()
        if job.lifetime_s <= 0 or not (found or site.held):
            raise
    give_up([job], site)  # The wait may be the cause, or the others' memory.
    return ask_first(job, site, workers, request, expected)


def give_up(jobs: Sequence[Job], site: Site) -> None:
    drop(site)
    for job in jobs:
        job.starts_alone = True


def drop(site: Site, trials: list[HeldTrial] | None = None) -> None:
    """End these held trials, or all."""
    for each in list(site.held if trials is None else trials):
        site.held.remove(each)
        each.worker.close()


def _key(job: Job, request: Request) -> object:
    """What a trial is told only as it goes on makes no difference."""
    is_start = isinstance(request, m.Start)
    return job.log, structs.replace(request, least_warmup=0, forward_bounds=None) if is_start else request
