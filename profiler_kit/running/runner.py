"""A whole run: plan it, measure each group, and keep it stored throughout."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from profiler_kit import store
from profiler_kit.config import MIN_ROUNDS, labels
from profiler_kit.errors import Interrupted, ProfkitError
from profiler_kit.finding import Finding
from profiler_kit.records import Result, Run
from profiler_kit.running import max_batch
from profiler_kit.running.configs import Planner, packages_needed
from profiler_kit.running.jobs import Job
from profiler_kit.running.processes import Launchers
from profiler_kit.running.rounds import Rounds
from profiler_kit.studies import Request

log = logging.getLogger(__name__)


@contextmanager
def launchers_for(packages: list[str]) -> Iterator[Launchers]:
    if sys.platform == "win32":
        raise ProfkitError("profkit measures on Linux and macOS.", "On Windows, run it under WSL.")
    with (
        tempfile.TemporaryDirectory(prefix="profkit-", ignore_cleanup_errors=True) as scratch,
        closing(Launchers(Path(scratch), packages)) as launchers,
    ):
        yield launchers


def rehearse(request: Request) -> Run:
    """The configs that a run would measure. Nothing is built or stored."""
    with launchers_for(packages_needed(request.studies)) as launchers:
        planner = Planner(launchers)
        groups = [group for study in request.studies for group in planner.groups(study)]
    run = Run(id="dry-run", created_utc="", environment=planner.environment, results=_enrol(groups))
    run.notes.append(_expectation(groups))
    if any(job.find_max_batch for group in groups for job in group):
        run.notes.append("For --batch-size max, the size shown is where the search starts.")
    return run


def measure(request: Request) -> Run:
    with launchers_for(packages_needed(request.studies)) as launchers:
        log.debug("starting the framework")
        planner = Planner(launchers)
        groups = [group for study in request.studies for group in planner.groups(study)]
        for job in (job for group in groups for job in group):
            if job.find_max_batch and not job.failed:
                max_batch.settle(job, launchers)

        run = store.create(request.keeping.runs_dir)
        run.name, run.tags = request.keeping.name, request.keeping.tag
        run.environment, run.results = planner.environment, _enrol(groups)
        run.interrupted = True  # Until the end, so that a run that is killed says so.
        folder = store.folder_of(run)
        log.info("%s", _expectation(groups))
        try:
            save(run)
            for number, group in enumerate(groups, 1):
                if len(groups) > 1:
                    log.info("[%d/%d] %s", number, len(groups), group[-1].config.model)
                for job in group:
                    job.log = folder / job.result.folder / store.LOG_FILE
                    job.log.parent.mkdir()
                    job.log.write_text(job.result.traceback or "")
                try:
                    Rounds(run, group, launchers, lambda: save(run)).measure()
                finally:
                    for job in group:
                        _scrub_log(job)
        except ProfkitError:
            shutil.rmtree(folder, ignore_errors=True)  # Bad usage, met before anything was timed.
            raise
        except KeyboardInterrupt:
            save(run)
            raise Interrupted(str(folder)) from None
    run.interrupted = False
    save(run)
    return run


def save(run: Run) -> None:
    """A full disk must not end a run whose results can still be printed."""
    try:
        store.save(run)
    except OSError as error:
        note = f"The run could not be saved in {run.folder}: {error.strerror}."
        if note not in run.notes:
            run.notes.append(note)
            log.warning("%s", note)


def _enrol(groups: list[list[Job]]) -> list[Result]:
    jobs = [job for group in groups for job in group]
    names = labels([job.result.config for job in jobs], [job.result.study for job in jobs])
    for index, (job, label) in enumerate(zip(jobs, names, strict=True)):
        job.index, job.result.label, job.result.folder = index, label, store.folder_name(index, label)
        asked = job.config.env.get("OMP_NUM_THREADS")
        if asked and asked != str(job.config.threads):
            message = f"OMP_NUM_THREADS={asked} changed nothing: --threads {job.config.threads} overrides it."
            job.result.observed.append(Finding("setting_had_no_effect", message))
    for group in groups:
        for job in group[1:]:
            job.result.baseline = group[0].index
    return [job.result for job in jobs]


def _expectation(groups: list[list[Job]]) -> str:
    jobs = [job for group in groups for job in group]
    text = f"{len(jobs)} configs" if len(jobs) > 1 else "1 config"
    if compared := [group[0].plan for group in groups if len(group) > 1]:
        plan = compared[0]
        text += f" in {plan.rounds or MIN_ROUNDS}{'' if plan.rounds or plan.steps else ' or more'} round"
        text += "s" * (plan.rounds != 1)
    seconds = sum(job.plan.time_s for job in jobs if not job.plan.steps)
    timed = [f"about {seconds:g} s" if seconds < 120 else f"about {seconds / 60:.0f} min"] if seconds else []
    if steps := sum(job.plan.steps or 0 for job in jobs):
        timed.append(f"{steps} steps{' in each' * bool(compared)}")
    compiling = " and compiling" if any(job.config.compile != "off" for job in jobs) else ""
    return f"{text}: {' and '.join(timed)} to time, plus warm-up{compiling}."


def _scrub_log(job: Job) -> None:
    if job.log and job.config != job.result.config and job.log.exists():
        job.log.write_text(job.scrub(job.log.read_text(errors="replace")))
