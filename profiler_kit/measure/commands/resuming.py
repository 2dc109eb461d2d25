"""Turn the unfinished part of a stored run back into jobs."""

import os

from msgspec import structs

from profiler_kit.analysis.results import measurement_of
from profiler_kit.core import catalog, secrets, shell, values
from profiler_kit.core.config import UNKNOWN, Config
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Run
from profiler_kit.core.starting import ARGV
from profiler_kit.measure.request import revision, scripts
from profiler_kit.measure.request.configs import Planner, device_id, memory_of
from profiler_kit.measure.request.options import ScriptCall
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers.sites import Site

_AFRESH = "New timings could not be pooled with the old ones. Start a new run."


def unfinished(run: Run, site: Site) -> list[list[Job]]:
    """Each group that has a config left to measure, with its baseline first."""
    members: dict[int, list[int]] = {}
    for index, result in enumerate(run.results):
        members.setdefault(index if result.baseline is None else result.baseline, []).append(index)
    planner = Planner(site)
    groups = [
        [_job(run, index, planner, site) for index in indexes]
        for indexes in members.values()
        if any(run.results[index].status == "interrupted" for index in indexes)
    ]
    if not groups:
        return []
    now, free = planner.environment, ["user", "memory_bytes", "gpus", *(["host"] if run.cluster else [])]
    for name, then in run.environment.items():
        if name in now and now[name] != then and name not in free:
            raise ProfkitError(f"Run {run.id} began with {name} {then}, and here it is {now[name]}.", _AFRESH)
    jobs = [job for group in groups for job in group if not job.failed]
    digests = {job: job.measurement.code and job.measurement.code.sha256 for job in jobs}
    planner.validate(jobs)
    for job, digest in digests.items():
        if job.failed or digest != (job.measurement.code and job.measurement.code.sha256):
            raise ProfkitError(f"The code of {job.config.model} has changed since run {run.id} began.", _AFRESH)
    return groups


def _job(run: Run, index: int, planner: Planner, site: Site) -> Job:
    result = run.results[index]
    config = _with_secrets(result.config)
    if config.script:
        job = _script_job(run, index, config)
        if config.revision and result.code and result.code.git_commit:
            job.source = revision.at_commit(job, result.code.git_commit, site.scratch).source
        return job
    found = planner.machine(config.framework, config.env, result.plan)
    if result.code is None or result.code.file is None:
        raise ProfkitError(f"{config.model} is in no file, so its run cannot be resumed.", "Start a new run.")
    try:
        source = catalog.source_of(
            catalog.canonical(config.model, config.framework, found.classifiers), config.framework
        )
    except ProfkitError as error:
        raise ProfkitError(error.message, "Resume from the folder in which the run began.") from None
    if config.device != "cpu" and found.devices.get(device_id(config.device)) != result.device_name:
        raise ProfkitError(f"Run {run.id} began on a {result.device_name}, which {config.device} is not.", _AFRESH)
    job = Job(config, source, measurement_of(result), device_memory_bytes=memory_of(config.device, found), index=index)
    if config.revision and result.code.git_commit:
        job.source = revision.at_commit(job, result.code.git_commit, site.scratch).source
    return job


def script_call(run: Run) -> ScriptCall:
    """With its secrets, which were never stored, and so come from this environment."""
    assert run.script
    arguments, config = secrets.with_variables(run.script.arguments), run.results[0].config
    for place, argument in enumerate(arguments):
        for name in shell.variables_in(argument):
            _variable(name, f"The *** in `{' '.join(run.script.arguments[max(0, place - 1) : place + 1])}`")
    return ScriptCall(config.model, list(map(shell.expand, arguments)), config.script == "module")


def _script_job(run: Run, index: int, config: Config) -> Job:
    assert run.script
    call = script_call(run)
    if not (call.module or os.path.exists(call.target)):
        raise ProfkitError(f"There is no script {call.target}.", "Resume from the folder in which the run began.")
    config = structs.replace(config, framework=UNKNOWN, device=UNKNOWN, batch_size=None)
    source = scripts.source_of(call, config, torchrun=run.script.torchrun)
    return Job(config, source, measurement_of(run.results[index]), index=index)


def _with_secrets(config: Config) -> Config:
    """Secrets were never stored, so they come from this environment."""
    changes = {}
    for name, stored in config.settings().items():
        kind, _, key = name.partition(".")
        if key and name != f"arg.{ARGV}" and (variable := secrets.variable_for(key, stored)):
            text = _variable(variable, f"The value of {key}")
            changes[name] = values.literal(text) if kind == "arg" and not config.script else text
    return config.with_settings(changes)


def _variable(name: str, what: str) -> str:
    if name not in os.environ:
        hint = f"Set the environment variable {name} to it, and resume again."
        raise ProfkitError(f"{what} is a secret, and was not stored.", hint)
    return os.environ[name]
