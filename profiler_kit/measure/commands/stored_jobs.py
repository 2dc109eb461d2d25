"""Turn the unfinished part of a stored run back into jobs."""

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Run
from profiler_kit.measure.request import revision
from profiler_kit.measure.request.configs import Planner
from profiler_kit.measure.request.machines import Machines
from profiler_kit.measure.schedule.jobs import NOT_POOLED, Job
from profiler_kit.measure.subject import subject_of
from profiler_kit.measure.workers.sites import Site


def unfinished(run: Run, site: Site) -> list[list[Job]]:
    """Each group that has a config left to measure, with its baseline first."""
    members: dict[int, list[int]] = {}
    for index, result in enumerate(run.results):
        members.setdefault(index if result.baseline is None else result.baseline, []).append(index)
    planner = Planner(site)
    groups = [
        [_job(run, index, planner.machines) for index in indexes]
        for indexes in members.values()
        if any(run.results[index].status == "interrupted" for index in indexes)
    ]
    if not groups:
        return []
    groups[0][0].check_environment(planner.machines.environment)
    jobs = [job for group in groups for job in group if not job.failed]
    digests = {job: job.measurement.code and job.measurement.code.sha256 for job in jobs}
    planner.validate(jobs)
    for job, digest in digests.items():
        if job.failed or digest != (job.measurement.code and job.measurement.code.sha256):
            raise ProfkitError(f"The code of {job.config.model} has changed since run {run.id} began.", NOT_POOLED)
    return groups


def _job(run: Run, index: int, machines: Machines) -> Job:
    result = run.results[index]
    job = subject_of(result.config).stored_job(run, result, machines)
    free = ("user", "memory_bytes", "gpus", *(["host"] if run.cluster else []))
    job.index, job.first_environment = index, {name: then for name, then in run.environment.items() if name not in free}
    if job.config.revision and result.code and result.code.git_commit:
        job.source = revision.at_commit(job, result.code.git_commit, machines.site.scratch).source
    return job
