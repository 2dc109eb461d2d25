"""A whole run: plan it, measure each group, and keep it stored throughout."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from profiler_kit.core.config import MIN_ROUNDS, labels
from profiler_kit.core.errors import Interrupted, ProfkitError
from profiler_kit.core.measurement import Observation
from profiler_kit.core.memory import Predictions
from profiler_kit.core.result import Run, Upload
from profiler_kit.core.secrets import hide_uri
from profiler_kit.measure.commands import patching, stored_jobs
from profiler_kit.measure.policies import long_trial
from profiler_kit.measure.request.configs import Planner, packages_needed
from profiler_kit.measure.request.studies import Request, count_configs
from profiler_kit.measure.request.study import Study
from profiler_kit.measure.schedule import batch_search, neighbours, prediction
from profiler_kit.measure.schedule.groups import compare_group
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.progress import Measuring, Progress
from profiler_kit.measure.subject import subject_of
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import Launchers
from profiler_kit.measure.workers.sites import Here, NoSiteLeft, Site, Sites
from profiler_kit.storage import store

log = logging.getLogger(__name__)


Planning = Callable[[Request, Site], tuple[list[list[Job]], dict[str, Any]]]
"""Gives the groups, and the environment that they will run in."""

Work = Callable[[list[list[Job]], Measuring], None]


@contextmanager
def launchers_for(packages: list[str]) -> Iterator[Launchers]:
    host.check_platform()
    with (
        tempfile.TemporaryDirectory(prefix="profkit-", ignore_cleanup_errors=True) as scratch,
        closing(Launchers(Path(scratch), packages)) as launchers,
    ):
        yield launchers


@contextmanager
def _sites_for(studies: list[Study], cluster: str | None, configs: int) -> Iterator[Sites]:
    packages = packages_needed(studies, here=cluster is None)
    with launchers_for(packages) as launchers:
        if cluster is None:
            yield Here(launchers)
            return
        from profiler_kit.measure.workers.cluster.ray_connection import joined

        log.debug("reserving nodes")
        with joined(cluster):
            from profiler_kit.measure.workers.cluster.pool import Pool

            with closing(Pool(launchers.scratch, packages)) as pool:
                # With one to spare, for a node that is lost.
                pool.reserve(studies, 1 + (1 if configs == 1 else MIN_ROUNDS * configs // 2))
                try:
                    yield pool
                except NoSiteLeft:
                    raise ProfkitError(" ".join(pool.notes), "`ray status` shows the cluster's state.") from None


def _plan(request: Request, site: Site) -> tuple[list[list[Job]], dict[str, Any]]:
    planner = Planner(site)
    return [group for study in request.studies for group in planner.groups(study)], planner.machines.environment


def compare_each(groups: list[list[Job]], on: Measuring) -> None:
    def measure_one(index: int) -> None:
        if len(groups) > 1:
            log.info("[%d/%d] %s", index + 1, len(groups), groups[index][-1].config.model)
        compare_group(groups[index], on)

    log.info("%s", _expectation(groups))
    on.sites.each(measure_one, range(len(groups)))
    patching.offer_best(groups, on)


def dry_run(request: Request) -> Run:
    """The configs that a run would measure. Nothing is built or stored."""
    with _sites_for(request.studies, request.options.ray, 1) as sites:
        groups, environment = sites.use(partial(_plan, request))
    run = Run(id="dry-run", created_utc="", environment=environment, notes=sites.notes)
    _add_rows(run, groups)
    run.notes.append(_expectation(groups))
    if any(job.find_max_batch for group in groups for job in group):
        run.notes.append("For --batch-size max, the size shown is where the search starts.")
    return run


def predict(study: Study, fit_bytes: int | None) -> Predictions:
    """Nothing is timed or stored."""
    with launchers_for(packages_needed([study], here=True)) as here:
        log.debug("starting the framework")
        jobs = [job for group in Planner(here, needs_device=False).groups(study) for job in group]
        for job, label in zip(jobs, labels([job.measurement.config for job in jobs]), strict=True):
            job.measurement.label = label
        return Predictions(fit_bytes=fit_bytes, results=prediction.predict_all(jobs, here, fit_bytes))


def measure(
    request: Request,
    held: ExitStack,
    before_timing: Callable[[], Upload | None],
    plan: Planning = _plan,
    work: Work = compare_each,
) -> Run:
    """The run stays claimed until `held` closes. `before_timing` says where it is meant to be uploaded."""
    with _sites_for(request.studies, request.options.ray, sum(map(count_configs, request.studies))) as sites:
        log.debug(traits_of(request.studies[0]).checking)
        groups, environment = sites.use(partial(plan, request))
        destination = before_timing()
        for job in (job for group in groups for job in group):
            if job.find_max_batch and not job.failed:
                sites.use(partial(batch_search.find_largest, job))

        run = store.create(request.options.runs_dir)
        held.enter_context(store.claimed(store.folder_of(run)))
        run.name, run.tags, run.mlflow = request.options.name, request.options.tag, destination
        run.environment = environment
        run.script = subject_of(request.studies[0]).stored_script([job for group in groups for job in group])
        run.scope = traits_of(request.studies[0]).scope or run.scope
        _add_rows(run, groups)
        run.cluster = request.options.ray and hide_uri(request.options.ray)
        try:
            _measure_groups(run, groups, sites, work)
        except ProfkitError:
            shutil.rmtree(store.folder_of(run), ignore_errors=True)  # Bad usage, met before anything was timed.
            raise
    return run


def resume(run: Run, work: Work = compare_each) -> None:
    if run.watched:
        raise ProfkitError(f"Run {run.id} watched a loop of yours, which profkit cannot take up.", "Watch it again.")
    configs = [result.config for result in run.results]
    needs = [
        Study(
            axes={
                "model": [],
                "device": [c.device],
                "threads": [c.threads],
                "ranks": [c.ranks],
                "framework": [c.framework],
            }
        )
        for c in configs
    ]
    with _sites_for(needs, run.cluster, len(configs)) as sites:
        log.debug(traits_of(configs[0]).checking)
        if groups := sites.use(partial(stored_jobs.unfinished, run)):
            (store.folder_of(run) / store.REPORT_FILE).unlink(missing_ok=True)
            _measure_groups(run, groups, sites, work)
    run.interrupted = False


def _measure_groups(run: Run, groups: list[list[Job]], sites: Sites, work: Work) -> None:
    run.interrupted = True  # Until the end, so that a run that is killed says so.
    try:
        store.keep(run)
        with nullcontext() if run.cluster else neighbours.announced() as others:
            if others and others.seen():
                log.warning("Another profkit run is measuring on this machine. Each may slow the other.")
            sittings = itertools.count(1 + max((t.sitting for r in run.results for t in r.trials), default=0))
            work(groups, Measuring(sites, Progress(run), sittings, others))
        run.interrupted = False
    except KeyboardInterrupt:
        raise Interrupted(str(run.folder)) from None
    finally:
        run.notes += sites.notes
        if any(result.averaged for result in run.results):
            run.scope = traits_of(run.results[0].config).loader_scope or run.scope
        store.keep(run)


def _add_rows(run: Run, groups: list[list[Job]]) -> None:
    jobs = [job for group in groups for job in group]
    names = labels([job.measurement.config for job in jobs], [job.measurement.study for job in jobs])
    for index, (job, label) in enumerate(zip(jobs, names, strict=True)):
        job.index, job.measurement.label, job.measurement.folder = index, label, store.folder_name(index, label)
        asked = job.config.env.get("OMP_NUM_THREADS")
        if asked and job.config.threads and asked != str(job.config.threads):
            message = f"OMP_NUM_THREADS={asked} changed nothing: --threads {job.config.threads} overrides it."
            job.measurement.observations.append(Observation("setting_had_no_effect", "env", message))
    most = max((job.config.threads or 0) * job.config.ranks for job in jobs)
    # `cores` allows for a container's quota, and each may run two threads.
    if most > (room := min(run.environment["logical_cores"], 2 * run.environment["cores"])):
        run.notes.append(
            f"A config takes {most} threads, and this machine runs {room} at once: they wait for each other."
        )
    for group in groups:
        Progress(run).update(group)


def _expectation(groups: list[list[Job]]) -> str:
    jobs = [job for group in groups for job in group]
    text = f"{len(jobs)} configs" if len(jobs) > 1 else "1 config"
    if compared := [group[0].plan for group in groups if len(group) > 1]:
        plan = compared[0]
        text += f" in {plan.rounds or MIN_ROUNDS}{'' if plan.rounds or plan.steps else ' or more'} round"
        text += "s" if plan.rounds != 1 else ""
    seconds = sum(job.plan.time_s for job in jobs if not job.plan.steps)
    if compared:
        seconds += sum(long_trial.allowance_s(job.measurement) for job in jobs if job.plan.default_time)
    timed = [f"about {seconds:g} s" if seconds < 120 else f"about {seconds / 60:.0f} min"] if seconds else []
    if steps := sum(job.plan.steps or 0 for job in jobs):
        timed.append(f"{steps} steps{' a round' if compared else ''}")
    compiling = " and compiling" if any(job.config.compiles for job in jobs) else ""
    untimed = traits_of(jobs[0].config).untimed[bool(compared)]
    return f"{text}: {' and '.join(timed)} to time, plus {untimed}{compiling}."
